"""Where a tensor's elements lie. Reshapes, slices and transposes are only new views."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from shoal.backends.cpu_acc.codegen.values import I8, U8
from shoal.backends.weight_store import weight_store
from shoal.graph.ir import Array, DType

ALIGNMENT = 64

Place = Literal["arena", "argument", "constant"]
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
        return tuple(stride // self.array.itemsize if size > 1 else 0 for size, stride in axes)

    @cached_property
    def byte_offset(self) -> int:
        return int(self.array.ctypes.data - self.buffer.array.ctypes.data)

    @property
    def has_dense_rows(self) -> bool:
        """Whether neighbours along the last axis are neighbours in memory."""
        return self.shape[-1] == 1 or self.strides[-1] == 1

    def map(self, rearrange: Rearrangement) -> "TensorView":
        return replace(self, array=rearrange(self.array))

    def __getitem__(self, index: tuple[slice, ...]) -> "TensorView":
        return self.map(lambda array: array[*index, ...])  # type: ignore[arg-type]

    def broadcast(self, shape: Sequence[int]) -> "TensorView":
        return self.map(lambda array: np.broadcast_to(array, shape))

    def reshape(self, shape: Sequence[int]) -> "TensorView":
        """Raises ValueError where that would take a copy."""
        return self.map(reshaping(shape))

    def coincides(self, other: "TensorView") -> bool:
        return self.buffer is other.buffer and all(
            getattr(self, name) == getattr(other, name)
            for name in ("byte_offset", "shape", "strides", "flipped")
        )


def reshaping(shape: Sequence[int]) -> Rearrangement:
    return lambda array: array.reshape(shape, copy=False)


def constant_view(value: ArrayLike, dtype: DType | None = None) -> TensorView:
    """A large one goes to disk at once, so that only one is in memory at a time."""
    return Allocation("constant", weight_store().kept(np.asarray(value, dtype))).whole


def merged(views: Sequence[TensorView], axes: Iterable[int]) -> list[int]:
    """The sizes of these neighbouring axes, with as many of them merged as every view allows."""
    sizes: list[int] = []
    previous = 0
    for axis in axes:
        if (size := views[0].shape[axis]) == 1:
            continue
        if sizes and all(view.strides[previous] == size * view.strides[axis] for view in views):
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
