"""Operators that make tensors from sizes alone."""

import zlib
from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.operation import Operation, converts
from shoal.graph.importers.onnx.tensors import NeedsSizes, element_type
from shoal.graph.ir import Array, Tensor


@converts("Constant")
def constant(
    o: Operation,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Tensor:
    forms: list[tuple[Any, Any]] = [(value, None), (sparse_value, None)]
    forms += [(value_float, np.float32), (value_floats, np.float32)]
    forms += [(value_int, np.int64), (value_ints, np.int64)]
    (given,) = (o.constant(*form) for form in forms if form[0] is not None)
    return given


@converts("ConstantOfShape")
def constant_of_shape(o: Operation, shape: Tensor, value: Array | None = None) -> Tensor:
    fill = o.constant(np.float32(0) if value is None else value.reshape(()))
    return o.apply(ops.BroadcastTo(), fill, listed(shape))


@converts("Range")
def arange(
    o: Operation, start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1
) -> Tensor:
    return o.apply(ops.Range(), start, limit, delta)


@converts("EyeLike")
def eye_like(o: Operation, x: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    ones = o.compute(ops.Equal(), diagonals(o, x), k)
    return o.cast(ones, element_type(dtype) if dtype else o.file_type(x))


@converts("RandomNormal", "RandomNormalLike")
def noise(
    o: Operation,
    like: Tensor | None = None,
    shape: tuple[int, ...] = (),
    dtype: int = 0,
    seed: float = 0.0,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    if o.is_repeated:
        raise UnsupportedUse("in a loop it would draw the same numbers each time")
    element = element_type(dtype) if dtype else like.dtype if like else np.dtype(np.float32)
    own_seed = zlib.crc32(f"{seed} {o.fresh_name('seed')}".encode())  # nodes must draw apart
    op = ops.Noise(own_seed, element)
    drawn = o.widened(o.apply(op, o.shape(like) if like else o.sizes(*shape)))
    return o.compute(ops.Add(), o.compute(ops.Mul(), drawn, scale), mean)


def diagonals(o: Operation, x: Tensor) -> Tensor:
    """For each element of the last two axes, its column less its row."""
    rows, columns = (o.count_up_to(o.size(x, axis)) for axis in (x.rank - 2, x.rank - 1))
    return o.apply(ops.Sub(), columns, o.apply(ops.Unsqueeze((1,)), rows))


def listed(shape: Tensor) -> Tensor:
    """A list of sizes whose length, the result's rank, must be known."""
    if not shape.is_static:
        raise NeedsSizes("the rank of its result is not known before it runs")
    return shape
