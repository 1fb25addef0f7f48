"""Where a tensor's elements lie. Reshapes, slices and transposes are only new views."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import mul
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from shoal.backends.cpu_acc.codegen.layout import Layout
from shoal.backends.cpu_acc.codegen.values import I8, U8
from shoal.backends.weight_store import weight_store
from shoal.graph.ir import Array, DType
from shoal.graph.shapes.symbolic import is_symbolic, same, same_shape

ALIGNMENT = 64

Place = Literal["arena", "argument", "constant", "size"]
Rearrangement = Callable[[Array], Array]  # a NumPy function that makes a view, not a copy


@dataclass(frozen=True, eq=False)
class Allocation:
    """`array` is a constant's value. Elsewhere it is never touched, and only gives the layout."""

    place: Place
    array: Array

    @property
    def whole(self) -> "TensorView":
        return TensorView(self, self.array)


@dataclass(frozen=True, eq=False)
class TensorView:
    """Part of a buffer.

    A `flipped` view holds 8-bit integers with their top bit inverted, as the other signedness,
    because that is the one that the target's dot product takes.
    """

    buffer: Allocation
    array: Array
    flipped: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def stored(self) -> DType:
        """The type that the bytes have."""
        if self.flipped:
            return U8 if self.dtype == I8 else I8
        return U8 if self.dtype.kind == "b" else self.dtype

    @property
    def flip(self) -> int:
        """What is added to an element to give the integer that is stored."""
        return (128 if self.dtype == I8 else -128) if self.flipped else 0

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """In elements, and 0 along an axis of one."""
        axes = zip(self.shape, self.array.strides, strict=True)
        return tuple(
            stride // self.array.itemsize if is_symbolic(size) or size > 1 else 0
            for size, stride in axes
        )

    @cached_property
    def byte_offset(self) -> int:
        if isinstance(self.array, Layout):
            return self.array.start
        return int(self.array.ctypes.data - self.buffer.array.ctypes.data)

    @property
    def has_dense_rows(self) -> bool:
        """Whether neighbours along the last axis are neighbours in memory."""
        return same(self.shape[-1], 1) or same(self.strides[-1], 1)

    def map(self, rearrange: Rearrangement) -> "TensorView":
        return replace(self, array=rearrange(self.array))

    def __getitem__(self, index: tuple[slice, ...]) -> "TensorView":
        bounds = (end for cut in index for end in (cut.start, cut.stop))
        return self._for_sizes(bounds).map(lambda array: array[*index, ...])  # type: ignore[arg-type]

    def box(self, starts: Sequence[int], sizes: Sequence[int]) -> "TensorView":
        """A part that is known to lie inside, unless it is empty."""
        if not is_symbolic(*starts, *sizes):
            return self[tuple(slice(at, at + n) for at, n in zip(starts, sizes, strict=True))]
        start = self.byte_offset + sum(map(mul, starts, self.array.strides))
        layout = Layout(tuple(sizes), self.array.strides, self.dtype, start)
        return replace(self, array=cast(Array, layout))

    def broadcast(self, shape: Sequence[int]) -> "TensorView":
        return self._for_sizes(shape).map(lambda array: np.broadcast_to(array, shape))

    def reshape(self, shape: Sequence[int]) -> "TensorView":
        """Raises ValueError where that would take a copy."""
        return self._for_sizes(shape).map(reshaping(shape))

    def coincides(self, other: "TensorView") -> bool:
        mine, theirs = ((v.byte_offset, *v.shape, *v.strides, v.flipped) for v in (self, other))
        return self.buffer is other.buffer and same_shape(mine, theirs)

    def _for_sizes(self, sizes: Iterable[int]) -> "TensorView":
        """The same view, in a form that takes these sizes even if they are symbolic."""
        if not is_symbolic(*sizes):
            return self
        layout = Layout(self.shape, self.array.strides, self.dtype, self.byte_offset)
        return replace(self, array=cast(Array, layout))


def reshaping(shape: Sequence[int]) -> Rearrangement:
    return lambda array: array.reshape(shape, copy=False)


def constant_view(value: ArrayLike, dtype: DType | None = None) -> TensorView:
    """A large one goes to disk at once, so that only one is in memory at a time."""
    return Allocation("constant", weight_store().kept(np.asarray(value, dtype))).whole


_SIZES = Allocation("size", np.empty((), U8))


def size_argument(size: int) -> TensorView:
    """A kernel gets a size as it gets an address: this view starts so many bytes after zero."""
    return TensorView(_SIZES, cast(Array, Layout((), (), U8, size)))


def merged(views: Sequence[TensorView], axes: Iterable[int]) -> list[int]:
    """The sizes of these neighbouring axes, with as many of them merged as every view allows."""
    sizes: list[int] = []
    previous = 0
    for axis in axes:
        if same(size := views[0].shape[axis], 1):
            continue
        if sizes and all(same(view.strides[previous], size * view.strides[axis]) for view in views):
            sizes[-1] *= size
        else:
            sizes.append(size)
        previous = axis
    return sizes or [1]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def aligned_bytes(count: int) -> Array:
    spacious = np.empty(count + ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT
    return spacious[start : start + count]
