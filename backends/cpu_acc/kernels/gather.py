"""Picks slices by indices. Those that arrive as data are checked before they are used."""

import math
from collections.abc import Sequence

from shoal.backends.cpu_acc.codegen.blocks import Position, address, cover, store_moved
from shoal.backends.cpu_acc.codegen.kernel import BAD_INDEX, Extent, Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import I64, Index, offset_of
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view, merged
from shoal.backends.cpu_acc.kernels.mapping import copy, forward, reshaped
from shoal.graph.ir import Array, Node
from shoal.graph.ops import Gather, GatherElements, GatherNd
from shoal.graph.shapes.symbolic import is_symbolic

_MOST_SHUFFLED = 1024  # channels whose new order is written into the code


def gather(steps: Steps, node: Node) -> None:
    op, (x, indices) = node.op, node.inputs
    assert isinstance(op, Gather)
    source, destination = steps.read(x), steps.write(node.output)
    if indices.value is not None and indices.rank == 1:
        return take(steps, source, op.axis, indices.value, destination)
    batches = math.prod(x.dims[: op.batch_dims])
    shape = (batches, math.prod(x.dims[op.batch_dims : op.axis]), x.dims[op.axis], -1)
    points = reshaped(steps, steps.read(indices), (batches, -1, 1))
    return _pick(steps, reshaped(steps, source, shape), points, destination)


def gather_nd(steps: Steps, node: Node) -> None:
    op, (x, indices) = node.op, node.inputs
    assert isinstance(op, GatherNd)
    batches, depth = math.prod(x.dims[: op.batch_dims]), indices.dims[-1]
    shape = (batches, 1, *x.dims[op.batch_dims :][:depth], -1)
    points = reshaped(steps, steps.read(indices), (batches, -1, depth))
    _pick(steps, reshaped(steps, steps.read(x), shape), points, steps.write(node.output))


def gather_elements(steps: Steps, node: Node) -> None:
    op, (x, indices), output = node.op, map(steps.read, node.inputs), steps.write(node.output)
    assert isinstance(op, GatherElements)
    (*outer, length), kernel = indices.shape, steps.kernel()
    for line in kernel.positions(outer, kernel.rows):
        for step in kernel.range(0, length):
            position = (*line, step)
            index = checked_index(kernel, indices, position, x.shape[op.axis])
            source = address(kernel, x, (*position[: op.axis], index, *position[op.axis + 1 :]))
            (block,) = cover(position, [1], steps.target.lanes)
            store_moved(kernel, x, source.gather(block.offsets((1,))), output, block)
    steps.add(kernel, Extent(math.prod(outer), 6 * indices.array.size))


def take(steps: Steps, x: TensorView, axis: int, indices: Array, destination: TensorView) -> None:
    """`numpy.take` with a constant list."""
    size = x.shape[axis]
    is_last = axis == len(x.shape) - 1 and not is_symbolic(size)
    if is_last and len(indices) <= _MOST_SHUFFLED and ((-size <= indices) & (indices < size)).all():
        return _shuffle(steps, x, (indices % size).tolist(), destination)
    return take_computed(steps, x, axis, constant_view(indices), destination)


def take_computed(
    steps: Steps, x: TensorView, axis: int, indices: TensorView, destination: TensorView
) -> None:
    x = reshaped(steps, x, (1, math.prod(x.shape[:axis]), x.shape[axis], -1))
    _pick(steps, x, indices.reshape((1, -1, 1)), destination)


def _pick(steps: Steps, x: TensorView, points: TensorView, output: TensorView) -> None:
    """`x [batch, outer, *indexed, run]` and `points [batch, count, coordinates]`."""
    (batches, outer, *indexed, run), count = x.shape, points.shape[1]
    whole = output if output.array.flags.c_contiguous else steps.temporary(output.shape, x.dtype)
    destination = whole.reshape((batches, outer, count, run))
    x = forward(steps, x)
    kernel, lanes = steps.kernel(), steps.target.vector_bytes // x.dtype.itemsize
    for batch, group in kernel.positions((batches, outer), kernel.parts):
        for row in kernel.range(*kernel.rows):
            coordinates = [
                checked_index(kernel, points, (batch, row, at), size)
                for at, size in enumerate(indexed)
            ]
            source = address(kernel, x, (batch, group, *coordinates, 0))
            for start, width in kernel.spans(run, 4 * lanes):
                for block in cover((batch, group, row, start), [width], lanes):
                    store_moved(
                        kernel, x, (source + start).gather(block.offsets((1,))), destination, block
                    )
    cycles = batches * outer * count * (4 + run / lanes * 2)
    steps.add(kernel, Extent(count, cycles, 1, batches * outer))
    copy(steps, whole, output)


def checked_index(kernel: Kernel, indices: TensorView, position: Position, size: int) -> Index:
    index = address(kernel, indices, position).load().to(I64) - indices.flip
    with kernel.when((index < -size) | (index >= size)):
        kernel.leave(BAD_INDEX)
    return (index < 0).select(index + size, index)


def _shuffle(steps: Steps, x: TensorView, order: Sequence[int], destination: TensorView) -> None:
    *outer, rows = merged([x, destination], range(len(x.shape) - 1))
    x, destination = (view.reshape((*outer, rows, view.shape[-1])) for view in (x, destination))
    # Bytes cross between the 16-byte parts of a register only slowly.
    lanes = 16 if x.dtype.itemsize == 1 else steps.target.vector_bytes // x.dtype.itemsize
    kernel, offsets = steps.kernel(), [at * x.strides[-1] for at in order]
    for position in kernel.positions(outer, kernel.parts):
        for row in kernel.range(*kernel.rows):
            source = kernel.pointer(x) + offset_of((*position, row), x.strides[:-1])
            for block in cover((*position, row, 0), [len(order)], lanes):
                value = source.gather(tuple(offsets[c[0]] if c else None for c in block.cells))
                store_moved(kernel, x, value, destination, block)
    cycles = destination.array.size / lanes * 4
    steps.add(kernel, Extent(rows, cycles, 1, math.prod(outer)))
