"""Fits a photo to a model's size."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import ArrayLike
from PIL import Image

from shoal.graph.ir import Array
from shoal.graph.limits import PIXELS
from shoal.jobs.options import Resize
from shoal.jobs.preprocess.decoding.jpeg import EXIF, PROGRESSIVE, SCAN, Jpeg, header_markers
from shoal.jobs.preprocess.decoding.photo import Size, decode, size_of
from shoal.jobs.preprocess.interpolation import POINT_FILTERS, resample

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Frame(NamedTuple):
    """Where the model's input lies on the upright photo, in the photo's own pixels."""

    size: Size
    view: tuple[float, float, float, float]  # a box; a letterbox's reaches past the edges

    def to_pixels(self, boxes: ArrayLike) -> Array:
        """Boxes [..., 4] in fractions of the model's input, as clipped pixels of the photo."""
        left, top, right, bottom = self.view
        pixels = np.multiply(boxes, [right - left, bottom - top] * 2) + [left, top] * 2
        return np.asarray(np.clip(pixels, 0, self.size * 2))

    def locate(self, points: Array) -> Array:
        """Points [..., (x, y)] in fractions of the model's input, as pixels, unclipped."""
        left, top, right, bottom = self.view
        return np.asarray(points * np.array([right - left, bottom - top]) + [left, top])


class Photo(NamedTuple):
    """What preprocessing leaves for the task."""

    frame: Frame
    input_size: Size
    # For a job that draws or crops:
    data: bytes | None = None  # the file
    image: Image.Image | Array | None = None  # in RGB, if it has been decoded at its full size

    def __reduce__(self) -> tuple[Any, ...]:
        """Between the stages of a lane, a file travels encoded."""
        return Photo, self[:3] if self.data else tuple(self)


class Picture(NamedTuple):
    """One that is decoded already, such as a video's frame."""

    pixels: Array  # upright RGB: [height, width, 3]


class Placement(NamedTuple):
    source: tuple[float, float, float, float]  # the part of the photo that is used
    target: Box  # the part of the model's input that it fills
    size: Size  # of that input


class Resizer:
    """Decodes a photo to a model's size. A subclass says where the photo is placed."""

    mode: str  # "RGB", or "L" for grey
    max_pixels: int
    filter: str = "bilinear"  # Pillow's name for it, or OPENCV_LINEAR
    fill: tuple[int, ...] = (0,)  # around the photo: one value, or one for each channel

    def place(self, whole: Size) -> Placement:
        raise NotImplementedError

    def __call__(self, data: bytes) -> tuple[Array, Frame]:
        """Pixels [height, width] or [height, width, 3], from the bytes of a file."""
        return self._cut(data) or self._resample(*self._decode(data))

    def prepared(self, item: bytes | Picture, keeps_photo: bool) -> tuple[Array, Photo]:
        """The pixels, and what the task needs to know of the photo."""
        source: Image.Image | Array
        kept: tuple[Any, ...] = ()
        if isinstance(item, Picture):
            source = (
                item.pixels if self.mode == "RGB" else Image.fromarray(item.pixels).convert("L")
            )
            pixels, frame = self._resample(source, size_of(source))
            kept = None, item.pixels
        elif keeps_photo:
            source, whole = self._decode(item)
            pixels, frame = self._resample(source, whole)
            kept = item, source if size_of(source) == whole and self.mode == "RGB" else None
        else:
            pixels, frame = self(item)
        return pixels, Photo(frame, size_of(pixels), *kept * keeps_photo)

    def _cut(self, data: bytes) -> tuple[Array, Frame] | None:
        """The same pixels, a quarter cheaper, for a plain JPEG that is at the model's scale."""
        markers = header_markers(data)
        if self.mode != "RGB" or SCAN not in markers or EXIF in markers:
            return None
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            source, target, size = self.place((width, height))
            left, top = int(source[0]), int(source[1])
            cut = (left, top, left + size[0], top + size[1])
            at_scale = source == cut and target == (0, 0, *size)
            if colours != "YCbCr" or not at_scale or width * height > self.max_pixels:
                return None
            if markers.intersection(PROGRESSIVE):
                Jpeg(data)  # libjpeg does not notice that whole scans are missing
            pixels = simplejpeg.decode_jpeg(data)
        except (ValueError, KeyError, ZeroDivisionError):  # damaged: the general path decides
            return None
        return pixels[top : cut[3], left : cut[2]], Frame((width, height), cut)

    def _decode(self, data: bytes) -> tuple[Image.Image | Array, Size]:
        return decode(data, self.mode, self.max_pixels, self._scale)

    def _resample(self, image: Image.Image | Array, whole: Size) -> tuple[Array, Frame]:
        """`whole` is the photo's size, from which the image may have been reduced."""
        source, target, size = self.place(whole)
        held = size_of(image)
        across, down = held[0] / whole[0], held[1] / whole[1]
        left, top, right, bottom = source
        width, height = target[2] - target[0], target[3] - target[1]
        reduced = (left * across, top * down, right * across, bottom * down)
        pixels = resample(image, (width, height), _within(reduced, held), self.filter)
        if (width, height) != size:
            padded = np.empty((size[1], size[0], *pixels.shape[2:]), np.uint8)
            padded[:] = self.fill if len(self.fill) > 1 else self.fill[0]
            padded[target[1] : target[3], target[0] : target[2]] = pixels
            pixels = padded
        across, down = (right - left) / width, (bottom - top) / height
        x, y = left - target[0] * across, top - target[1] * down
        return pixels, Frame(whole, (x, y, x + size[0] * across, y + size[1] * down))

    def _scale(self, whole: Size) -> float:
        """How much of the photo's width and height the decoder must keep."""
        if self.filter in POINT_FILTERS and math.prod(whole) <= self.max_pixels:
            return 1.0  # a reduced JPEG is smoother than what the model's maker gives it
        source, target, _ = self.place(whole)
        return max((target[i + 2] - target[i]) / (source[i + 2] - source[i]) for i in (0, 1))


@dataclass(frozen=True)
class Fit(Resizer):
    """How photos become pixels of one size. Where `size` is None, each keeps its own."""

    size: Size | None = None
    mode: str = "RGB"
    resize: Resize = "stretch"
    crop_fraction: float = 1.0
    crop_exact: bool = True  # whether to crop a photo that already has the size
    max_pixels: int = field(default_factory=lambda: PIXELS.value)  # the driver's, on every board

    def place(self, whole: Size) -> Placement:
        """In whole pixels, so that a crop that has the right size is not resampled."""
        size = self.size or whole
        if self.resize == "letterbox":
            return Placement((0, 0, *whole), _centred(whole, size, 1), size)
        if self.resize == "crop" and (whole != size or self.crop_exact):
            return Placement(_centred(size, whole, self.crop_fraction), (0, 0, *size), size)
        return Placement((0, 0, *whole), (0, 0, *size), size)


def _centred(shape: Size, outer: Size, fraction: float) -> Box:
    """The largest box of these proportions inside `outer`, shrunk by `fraction` and centred."""
    scale = fraction * min(outer[0] / shape[0], outer[1] / shape[1])
    width, height = (max(1, round(side * scale)) for side in shape)
    left, top = (outer[0] - width) // 2, (outer[1] - height) // 2
    return left, top, left + width, top + height


def _within(box: tuple[float, ...], size: Size) -> tuple[float, float, float, float]:
    return box[0], box[1], min(box[2], size[0]), min(box[3], size[1])
