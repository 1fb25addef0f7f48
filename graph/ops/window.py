"""Sliding windows over the spatial axes of a channels-last tensor `[N, *spatial, C]`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shoal.graph.ir import Array, Shape
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.shapes.symbolic import is_symbolic, larger, smaller

Pads = tuple[tuple[int, int], ...]  # before and after, for each spatial axis
Padding = Pads | Literal["valid", "same", "same_lower"]  # "same" puts the odd one after


@dataclass(frozen=True)
class Window:
    """Empty `strides` or `dilations` mean ones. `ceil_mode` adds a last, partial window."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: Padding = "valid"
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        for name in ("strides", "dilations"):
            object.__setattr__(self, name, getattr(self, name) or (1,) * len(self.kernel))
        if min(self.kernel + self.strides + self.dilations, default=1) < 1:
            raise ValueError("kernel sizes, strides and dilations must be positive")

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def output(self, sizes: Shape) -> Shape:
        if len(sizes) != len(self.kernel):
            raise ValueError(
                f"a {len(self.kernel)}-D window does not fit {len(sizes)} spatial axes"
            )
        return tuple(None if n is None else self._count(axis, n) for axis, n in enumerate(sizes))

    def pads(self, sizes: Sequence[int]) -> Pads:
        """The padding as declared, for an input of these spatial sizes."""
        return tuple(self._pad(axis, size) for axis, size in enumerate(sizes))

    def taps(self, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each kernel position, the input values `[N, *output, C]` that it meets."""
        sizes = x.shape[1:-1]
        # From the first value that one kernel position meets to the last.
        reaches = [
            max((self._count(axis, size) - 1) * self.strides[axis] + 1, 0)
            for axis, size in enumerate(sizes)
        ]
        pads = [
            (before, max(reach + span - 1 - before - size, 0))
            for (before, _), reach, span, size in zip(
                self.pads(sizes), reaches, self.spans, sizes, strict=True
            )
        ]
        padded = bordered(x, [(0, 0), *pads, (0, 0)], fill)
        for position in np.ndindex(*self.kernel):
            axes = zip(position, self.dilations, reaches, self.strides, strict=True)
            yield position, padded[:, *(slice(k * d, k * d + n, step) for k, d, n, step in axes)]

    def _pad(self, axis: int, size: int) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return self.padding[axis]
        if self.padding == "valid":
            return 0, 0
        stride = self.strides[axis]
        needed = larger((-(-size // stride) - 1) * stride + self.spans[axis] - size, 0)
        before = needed // 2 if self.padding == "same" else needed - needed // 2
        return before, needed - before

    def _count(self, axis: int, size: int) -> int:
        if self.padding in ("same", "same_lower") and is_symbolic(size) and not self.ceil_mode:
            return -(-size // self.strides[axis])
        before, after = self._pad(axis, size)
        stride, room = self.strides[axis], size + before + after - self.spans[axis]
        count = (-(-room // stride) if self.ceil_mode else room // stride) + 1
        if (
            self.ceil_mode
        ):  # a last window that would start in the padding after the input is left out
            count = larger(smaller(count, -(-(size + before) // stride)), count - 1)
        if count < 0:
            raise ValueError(f"a window of {self.spans[axis]} does not fit a size of {size}")
        return count


def bordered(x: Array, pads: Sequence[Sequence[int]], fill: Array | float = 0) -> Array:
    """`pads` says how much of `fill` goes before and after each axis."""
    # A crop or a stride may hide from the shape rule that the padded tensor is too large.
    extents = (size + sum(pad) for size, pad in zip(x.shape, pads, strict=True))
    TENSOR_BYTES.check(math.prod(extents) * x.itemsize)
    return np.pad(x, pads, constant_values=np.array(fill, x.dtype))
