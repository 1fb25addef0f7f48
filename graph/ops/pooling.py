"""Pooling over the spatial axes of `[N, *spatial, C]`."""

import math
from dataclasses import replace
from functools import reduce
from typing import Literal

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.numeric import Clamped
from shoal.graph.ops.rules import same_batch
from shoal.graph.ops.window import Padding, Window, bordered
from shoal.graph.work import elements

__all__ = ["ArgMaxPool", "AveragePool", "LpPool", "MaxPool", "PlaceOfMax", "Pool"]

# Windows of up to this many floats are added one by one in float32, as ONNX Runtime does.
LONGEST_ORDERED_SUM = 256


class Pool(Clamped):
    symbols = same_batch
    kernel: tuple[int, ...]
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: Padding = "valid"
    ceil_mode: bool = False

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.strides, self.dilations, self.padding, self.ceil_mode)

    def infer(self, x: Tensor) -> Spec:
        return Spec((x.shape[0], *self.window.output(x.shape[1:-1]), x.shape[-1]), x.dtype)

    def operations(self, node: Node) -> int:
        return elements(node.output) * math.prod(self.kernel)


class MaxPool(Pool):
    def real(self, x: Array) -> Array:
        return self.clamped(self._largest(x))

    def fixed_point(self, node: Node, x: Array) -> Array:
        return np.asarray(np.clip(self._largest(x), *self.stored_bounds(node.output)))

    def _largest(self, x: Array) -> Array:
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return reduce(np.maximum, (tap for _, tap in self.window.taps(x, lowest)))


class PlaceOfMax(Pool):
    """Where each window's first largest float lies in it, counted row by row, as a float."""

    def real(self, x: Array) -> Array:
        return np.asarray(np.argmax([tap for _, tap in self.window.taps(x, -np.inf)], 0))


class AveragePool(Pool):
    """`count_padding` counts the declared padding as zeros; otherwise it is left out."""

    count_padding: bool = False

    def counts(self, sizes: tuple[int, ...]) -> Array:
        """The divisor of each output pixel, `[1, *output, 1]`, for these spatial input sizes."""
        window, ones = self.window, np.ones((1, *sizes, 1), np.int32)
        if not self.count_padding:
            return _sums(window, ones)
        padded = bordered(ones, [(0, 0), *window.pads(sizes), (0, 0)], 1)
        counts = _sums(replace(window, padding="valid"), padded)
        return counts[:, *map(slice, window.output(sizes))]

    def real(self, x: Array) -> Array:
        return self.clamped(_sums(self.window, x) / self.counts(x.shape[1:-1]).astype(x.dtype))

    def fixed_point(self, node: Node, x: Array) -> Array:
        sums, counts = _sums(self.window, x.astype(np.int64)), self.counts(x.shape[1:-1])
        means = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return np.asarray(np.clip(means, *self.stored_bounds(node.output)))


class LpPool(Pool):
    """The p-norm of each window, or with `average` the p-th root of the mean of p-th powers."""

    p: float = 2.0
    average: bool = False

    def real(self, x: Array) -> Array:
        powers = _sums(self.window, np.abs(x) ** self.p)
        if self.average:
            powers = powers / _sums(self.window, np.ones_like(x[:1, ..., :1]))
        return self.clamped(powers ** (1 / self.p))


def _sums(window: Window, x: Array) -> Array:
    """A long window is summed one axis at a time, and in float64 if it holds floats."""
    if math.prod(window.kernel) <= LONGEST_ORDERED_SUM:
        return reduce(np.add, (tap for _, tap in window.taps(x, 0)))
    sums = x.astype(np.float64) if x.dtype.kind == "f" else x
    axes = window.kernel, window.strides, window.dilations, window.pads(x.shape[1:-1])
    for axis, (size, stride, dilation, pads) in enumerate(zip(*axes, strict=True), 1):
        line = Window((size,), (stride,), (dilation,), (pads,), window.ceil_mode)
        turned = np.moveaxis(sums, axis, 1)
        flat = turned.reshape(*turned.shape[:2], math.prod(turned.shape[2:]))
        flat = reduce(np.add, (tap for _, tap in line.taps(flat, 0)))
        sums = np.moveaxis(flat.reshape(*flat.shape[:2], *turned.shape[2:]), 1, axis)
    return sums.astype(x.dtype)


class ArgMaxPool(Op):
    """Where `pool` finds each result: the index of a pixel among all those of its image."""

    symbols = same_batch
    pool: MaxPool
    column_major: bool = False

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.pool.infer(x).shape, np.dtype(np.int64))

    def operations(self, node: Node) -> int:
        return self.pool.operations(node)

    def evaluate(self, node: Node, x: Array) -> Array:
        sizes, window = x.shape[1:-1], self.pool.window
        order: Literal["F", "C"] = "F" if self.column_major else "C"
        pixels = np.arange(math.prod(sizes)).reshape((1, *sizes, 1), order=order)
        values = np.stack([tap for _, tap in window.taps(x.astype(np.float64), -np.inf)])
        indices = np.stack([tap for _, tap in window.taps(pixels, -1)])
        return np.asarray(np.take_along_axis(indices, values.argmax(0, keepdims=True), 0)[0])
