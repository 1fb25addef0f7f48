"""Operators that give the same elements another shape or order, or that make shapes."""

import numpy as np

from shoal.graph import ops
from shoal.graph.importers.tflite.flatbuffer import integers
from shoal.graph.importers.tflite.operation import (
    Operation,
    constant_axis,
    constant_integers,
    converts,
    expect_integers,
    expect_same_type,
    resolve_axis,
)
from shoal.graph.ir import Tensor
from shoal.graph.limits import RANK


@converts("RESHAPE")
def reshape(op: Operation, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape and shape.rank == 1 and shape.dtype.kind == "i":
        return op.apply(ops.Reshape(), x, shape)
    sizes = integers(op.options("ReshapeOptions").new_shape) or op.output.shape
    is_scalar = sizes == (0,) and 0 not in x.shape  # as the first converter wrote it
    return op.builder.reshape(x, *(() if is_scalar else sizes))


@converts("SQUEEZE")
def squeeze(op: Operation, x: Tensor) -> Tensor:
    axes = integers(op.options("SqueezeOptions").squeeze_dims)
    if not axes:
        axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        if x.rank - len(axes) > len(op.output.shape):  # dynamic sizes were squeezed too
            axes = tuple(axis for axis, size in enumerate(op.stored_shape(0)) if size == 1)
    return op.apply(ops.Squeeze(tuple(sorted({resolve_axis(axis, x.rank) for axis in axes}))), x)


@converts("EXPAND_DIMS")
def expand_dims(op: Operation, x: Tensor, axis: Tensor) -> Tensor:
    return op.apply(ops.Unsqueeze((constant_axis(axis, x.rank + 1),)), x)


@converts("TRANSPOSE")
def transpose(op: Operation, x: Tensor, order: Tensor) -> Tensor:
    axes = [resolve_axis(axis, x.rank) for axis in constant_integers(order, "permutation")]
    return op.builder.transpose(x, axes)


@converts("REVERSE_SEQUENCE")
def reverse_sequence(op: Operation, x: Tensor, lengths: Tensor) -> Tensor:
    options = op.options("ReverseSequenceOptions")
    axes = (resolve_axis(axis, x.rank) for axis in (options.batch_dim, options.seq_dim))
    return op.apply(ops.ReverseSequence(*axes), x, op.builder.sizes(lengths))


@converts("TILE")
def tile(op: Operation, x: Tensor, repeats: Tensor) -> Tensor:
    return op.apply(ops.Tile(), x, op.builder.sizes(repeats))


@converts("BROADCAST_TO")
def broadcast_to(op: Operation, x: Tensor, shape: Tensor) -> Tensor:
    return op.apply(ops.BroadcastTo(), x, op.builder.sizes(shape))


@converts("FILL")
def fill(op: Operation, shape: Tensor, value: Tensor) -> Tensor:
    return broadcast_to(op, op.builder.reshape(value), shape)


@converts("ZEROS_LIKE")
def zeros_like(op: Operation, x: Tensor) -> Tensor:
    return broadcast_to(op, op.zero(x), op.builder.shape(x))


@converts("RANGE")
def range_(op: Operation, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    expect_same_type(start, limit, delta)
    return op.apply(ops.Range(), start, limit, delta)


@converts("SHAPE")
def shape_of(op: Operation, x: Tensor) -> Tensor:
    return op.apply(ops.ShapeOf(op.output.dtype), x)


@converts("RANK")
def rank(op: Operation, x: Tensor) -> Tensor:
    return op.builder.constant(x.rank, np.int32)


@converts("BROADCAST_ARGS")
def broadcast_args(op: Operation, first: Tensor, second: Tensor) -> Tensor:
    expect_integers(first, second)
    b, length = op.builder, max(first.size, second.size)
    RANK.check(length)
    first, second = (b.sizes(*[1] * (length - shape.size), shape) for shape in (first, second))
    stretches = b.compute(ops.Equal(), first, 1)
    return b.cast(b.apply(ops.Select(), stretches, second, first), op.output.dtype)
