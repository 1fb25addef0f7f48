"""The shape and strides of an array whose sizes are symbolic, with the views that NumPy has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from shoal.graph.ir import Array, DType
from shoal.graph.ops.slicing import slice_extent
from shoal.graph.shapes.symbolic import exact_quotient, is_symbolic, same

_Axis = tuple[int, int]  # a size and a stride


@dataclass(frozen=True, eq=False)
class Layout:
    """Strides are in bytes, and `start` counts from the start of the buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    start: int = 0

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> SimpleNamespace:
        runs = self._runs()
        is_dense = len(runs) < 2 and all(same(stride, self.itemsize) for _, stride in runs)
        return SimpleNamespace(c_contiguous=is_dense)

    def view(self, dtype: DType) -> "Layout":
        assert dtype.itemsize == self.itemsize
        return replace(self, dtype=dtype)

    def transpose(self, *order: Any) -> "Layout":
        axes = self._axes()
        return self._with([axes[axis] for axis in np.ravel(order)])

    def swapaxes(self, first: int, second: int) -> "Layout":
        axes = self._axes()
        axes[first], axes[second] = axes[second], axes[first]
        return self._with(axes)

    def reshape(self, *sizes: Any, copy: bool = False) -> "Layout":
        """Raises ValueError where that would take a copy."""
        shape = list(sizes[0] if isinstance(sizes[0], Sequence) else sizes)
        if free := [at for at, size in enumerate(shape) if same(size, -1)]:
            shape[free[0]] = self.size // -math.prod(shape)
        runs, axes = self._runs() or [(1, self.itemsize)], list[_Axis]()
        left, stride = runs.pop()
        for size in reversed(shape):
            if same(left, 1) and runs:
                left, stride = runs.pop()
            axes.append((size, stride))
            # The last run needs no division, as the sizes have one product.
            rest = exact_quotient(left, size) if runs else left
            if rest is None and (exact_quotient(size, left) is not None or left != size):
                raise ValueError("the axes are not neighbours in memory")
            left, stride = 1 if rest is None else rest, stride * size
        if runs:
            raise ValueError("the axes are not neighbours in memory")
        return self._with(axes[::-1])

    def __getitem__(self, index: Any) -> "Layout":
        items = list(index) if isinstance(index, tuple) else [index]
        old, new, start = self._axes(), list[_Axis](), self.start
        skipped = len(old) - sum(item is not None and item is not ... for item in items)
        for item in items:
            if item is None:
                new.append((1, 0))
            elif item is ...:
                new, old = new + old[:skipped], old[skipped:]
            elif isinstance(item, slice):
                size, stride = old.pop(0)
                first, count = slice_extent(size, item)
                new.append((count, stride * (item.step or 1)))
                start += first * stride
            else:
                size, stride = old.pop(0)
                start += (item + size if item < 0 else item) * stride
        return replace(self._with(new + old), start=start)

    def __array_function__(self, function: Callable[..., Any], _: Any, args: Any, __: Any) -> Any:
        return _FUNCTIONS[function](*args) if function in _FUNCTIONS else NotImplemented

    def _axes(self) -> list[_Axis]:
        return list(zip(self.shape, self.strides, strict=True))

    def _with(self, axes: Sequence[_Axis]) -> "Layout":
        return replace(self, shape=tuple(n for n, _ in axes), strides=tuple(s for _, s in axes))

    def _runs(self) -> list[_Axis]:
        """The axes, with those merged that continue each other in memory."""
        runs: list[_Axis] = []
        for size, stride in self._axes():
            if runs and same(runs[-1][1], size * stride):
                runs[-1] = runs[-1][0] * size, stride
            elif not same(size, 1):
                runs.append((size, stride))
        return runs


def empty(shape: Sequence[int], dtype: DType) -> Array:
    """An array that is never touched, and only gives a layout."""
    if not is_symbolic(*shape):
        return np.empty(shape, dtype)
    strides = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return cast(Array, Layout(tuple(shape), tuple(strides), dtype))


def _move_axes(layout: Layout, source: Any, destination: Any) -> Layout:
    rank = len(layout.shape)
    sources, places = (normalize_axis_tuple(axes, rank) for axes in (source, destination))
    order = [axis for axis in range(rank) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return layout.transpose(order)


def _expand_dims(layout: Layout, axes: Sequence[int]) -> Layout:
    rank = len(layout.shape) + len(axes)
    return layout[tuple(None if axis in axes else slice(None) for axis in range(rank))]


def _broadcast_to(layout: Layout, shape: Sequence[int]) -> Layout:
    axes = [(1, 0)] * (len(shape) - len(layout.shape)) + layout._axes()
    strides = []
    for (size, stride), wanted in zip(axes, shape, strict=True):
        is_kept = not same(size, 1) and size == wanted
        if not is_kept and size != 1:
            raise ValueError(f"{layout.shape} cannot be broadcast to {shape}")
        strides.append(stride if is_kept else 0)
    return replace(layout, shape=tuple(shape), strides=tuple(strides))


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Layout]] = {
    np.moveaxis: _move_axes,
    np.expand_dims: _expand_dims,
    np.broadcast_to: _broadcast_to,
}
