"""The input indices that a sliding window reads."""

from collections.abc import Sequence
from typing import NamedTuple

from shoal.backends.gpu_acc.kernels.indexing import coordinate, offset, strides_of
from shoal.graph.ops.window import Pads, Window


class WindowAccess(NamedTuple):
    """C expressions in an output pixel's flat position, and in a flat position in the window."""

    element: str  # its index in the input
    inside: str  # false in the padding

    @property
    def reads_padding(self) -> bool:
        return self.inside != "(1)"


class SlidingWindow(NamedTuple):
    """A window over `x [N, *spatial, C]`. Each tap covers `depth` neighbouring channels."""

    window: Window
    pads: Pads
    x: Sequence[int]
    output: Sequence[int]  # [N, *spatial]
    depth: int
    item_stride: int

    def forward(self, pixel: str, tap: str) -> WindowAccess:
        """The index is a term of the pixel plus a term of the tap, so loops can hoist either."""
        window, (image, *pitches, _) = self.window, strides_of(self.x)
        by_pixel = [image, *(p * s for p, s in zip(pitches, window.strides, strict=True))]
        by_tap = [*(p * d for p, d in zip(pitches, window.dilations, strict=True)), 1]
        before = sum(pitch * pad for pitch, (pad, _) in zip(pitches, self.pads, strict=True))
        index = (
            f"({offset(pixel, self.output, by_pixel, self.item_stride)} - {before})"
            f" + {offset(tap, self._taps, by_tap, by_tap[0] * self._taps[0])}"
        )
        tests = []
        for axis, (pad, _) in enumerate(self.pads):
            stride, size = window.strides[axis], self.x[axis + 1]
            if pad > 0 or (self.output[axis + 1] - 1) * stride + window.spans[axis] - pad > size:
                place, step = self._along(axis, pixel, tap)
                tests.append(f"({place} * {stride} - {pad} + {step} < {size})")
        return WindowAccess(index, f"({' & '.join(tests) or 1})")

    def backward(self, pixel: str, tap: str) -> WindowAccess:
        """For a transposed convolution: the input, if any, that adds this tap to this pixel."""
        image, *pitches, _ = strides_of(self.x)
        terms = [
            offset(pixel, self.output, [image] + [0] * len(pitches), self.item_stride),
            coordinate(tap, self._taps, len(pitches)),
        ]
        tests = []
        for axis, (cut, _) in enumerate(self.pads):
            place, step = self._along(axis, pixel, tap)
            spread, stride = f"({place} + {cut} - {step})", self.window.strides[axis]
            terms.append(f"{spread} / {stride} * {pitches[axis]}")
            tests.append(f"({spread} % {stride} == 0) & ({spread} / {stride} < {self.x[axis + 1]})")
        return WindowAccess(" + ".join(terms), f"({' & '.join(tests) or 1})")

    @property
    def _taps(self) -> tuple[int, ...]:
        return (*self.window.kernel, self.depth)

    def _along(self, axis: int, pixel: str, tap: str) -> tuple[str, str]:
        """The pixel's coordinate, and the tap's distance from the start of the window."""
        step = f"{coordinate(tap, self._taps, axis)} * {self.window.dilations[axis]}"
        return coordinate(pixel, self.output, axis + 1), step
