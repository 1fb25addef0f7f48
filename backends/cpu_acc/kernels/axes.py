"""How a window slides along an axis. Kernels see every window as two-dimensional."""

from collections.abc import Sequence
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.row_access import BufferAccess, row_access
from shoal.backends.cpu_acc.codegen.views import Rearrangement, TensorView
from shoal.graph.ops.window import Window
from shoal.graph.shapes.symbolic import is_symbolic, larger, smaller, surely_at_least


class Axis(NamedTuple):
    """Tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def reach(self, outputs: int) -> int:
        """The inputs, padding included, from the first to the last that so many outputs read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def input(self, output: int, tap: int) -> int:
        return output * self.stride + tap * self.dilation - self.before

    def row_access(self, x: TensorView) -> BufferAccess | None:
        """Of `x [..., H, W, C]`, if this is the axis down."""
        return row_access(x, -3, self.stride, self.reach(1), self.before)

    @property
    def is_padded(self) -> bool:
        """With symbolic sizes, whether it may be."""
        end = self.reach(self.outputs) - self.before
        return not (surely_at_least(0, self.before) and surely_at_least(self.inputs, end))

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(*self)

    @property
    def interior(self) -> tuple[int, int]:
        """The range of outputs whose windows meet no padding. It ends early if there are none."""
        end = (self.inputs + self.before - self.reach(1)) // self.stride + 1
        return larger(-(-self.before // self.stride), 0), smaller(end, self.outputs)


Axes = tuple[Axis, Axis]  # down and across


def window_axes(window: Window, inputs: Sequence[int], outputs: Sequence[int]) -> list[Axis]:
    befores = [before for before, _ in window.pads(inputs)]
    columns = inputs, outputs, window.kernel, window.strides, window.dilations, befores
    return [Axis(*numbers) for numbers in zip(*columns, strict=True)]


def as_plane(axes: Sequence[Axis]) -> Axes:
    """A single axis runs down, where threads share it and its length stays out of the code."""
    return axes[0], axes[1] if len(axes) > 1 else Axis(1, 1)


def as_image(rank: int) -> Rearrangement:
    """Gives `[N, L, C]` the width that `as_plane` adds."""
    return lambda array: array[:, :, None] if rank == 3 else array
