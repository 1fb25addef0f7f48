"""Resizing as models' makers do it: scale the whole photo, then crop it or pad it."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from shoal.graph.limits import PIXELS
from shoal.jobs.options import Resize
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.interpolation import OPENCV_LINEAR
from shoal.jobs.preprocess.resize import Placement, Resizer


@dataclass(frozen=True)
class Scaler(Resizer):
    """Stretches the photo to `size`, and takes the centre of that. Subclasses keep its shape."""

    size: Size
    crop: Size | None = None
    mode: str = "RGB"
    filter: str = "bilinear"
    fill: tuple[int, ...] = (0,)
    rounds_to_even: bool = False  # where a crop starts: torchvision does, and others round down
    max_pixels: int = field(default_factory=lambda: PIXELS.value)

    verb: ClassVar[str] = "stretch to"

    def scaled(self, whole: Size) -> Size:
        return self.size

    def window(self, scaled: Size) -> Size:
        """The size of the model's input."""
        return self.crop or scaled

    def offset(self, spare: int) -> int:
        """Where the input starts on the scaled photo. `spare` is negative where it is padded."""
        return round(spare / 2) if self.rounds_to_even and spare > 0 else int(spare / 2)

    def place(self, whole: Size) -> Placement:
        width, height = (max(side, 1) for side in self.scaled(whole))
        size = self.window((width, height))
        x, y = self.offset(width - size[0]), self.offset(height - size[1])
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + size[0], width), min(y + size[1], height)
        source = (
            left * whole[0] / width, top * whole[1] / height,
            right * whole[0] / width, bottom * whole[1] / height,
        )  # fmt: skip
        return Placement(source, (left - x, top - y, right - x, bottom - y), size)

    @property
    def resize(self) -> Resize:
        """The nearest choice of --resize."""
        return "crop" if self.crop else "stretch"

    @property
    def input_size(self) -> Size:
        """For a square photo."""
        return self.place((1, 1)).size

    def __str__(self) -> str:
        crop = f", then the central {_shown(self.crop)}" if self.crop else ""
        return f"{self.verb} {_shown(self.size)} with {self.filter} interpolation{crop}"


@dataclass(frozen=True)
class Cover(Scaler):
    """Scales the photo until it covers `size`, or until its longer side reaches `longest`."""

    longest: int | None = None
    multiple: int = 1  # both sides are rounded down to one

    verb = "scale to cover"

    def scaled(self, whole: Size) -> Size:
        side = 0 if self.size[0] * whole[1] >= self.size[1] * whole[0] else 1
        length: float = self.size[side]
        if self.longest and max(whole) / whole[side] * length > self.longest:
            length = self.longest * whole[side] / max(whole)
        fitted, other = round(length), int(length * whole[1 - side] / whole[side])
        fitted, other = (max(n - n % self.multiple, self.multiple) for n in (fitted, other))
        return (other, fitted) if side else (fitted, other)

    def __str__(self) -> str:
        return super().__str__() + (f", at most {self.longest} long" if self.longest else "")


@dataclass(frozen=True)
class Letterbox(Scaler):
    """Scales the photo to fit inside `size`, and pads it: to `size`, or only to the `stride`."""

    filter: str = OPENCV_LINEAR
    fill: tuple[int, ...] = (114,)
    stride: int | None = None

    verb = "letterbox to"

    def scaled(self, whole: Size) -> Size:
        scale = min(self.size[0] / whole[0], self.size[1] / whole[1])
        return round(whole[0] * scale), round(whole[1] * scale)

    def window(self, scaled: Size) -> Size:
        if self.stride is None:
            return self.crop or self.size
        width, height = (math.ceil(side / self.stride) * self.stride for side in scaled)
        return width, height

    @property
    def resize(self) -> Resize:
        return "letterbox"

    def __str__(self) -> str:
        stride = f", padded only to a multiple of {self.stride}" if self.stride else ""
        return super().__str__() + stride


def _shown(size: Size) -> str:
    return "{}x{}".format(*size)
