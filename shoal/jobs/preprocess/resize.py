"""Fits a photo to a model's size."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import ArrayLike
from PIL import Image

from shoal.graph.ir import Array
from shoal.graph.limits import PIXELS
from shoal.jobs.options import Resize
from shoal.jobs.preprocess.decoding.jpeg import Jpeg
from shoal.jobs.preprocess.decoding.photo import Size, decode

EXIF_MARKER = b"\xff\xe1"  # which a JPEG's compressed data never holds
PROGRESSIVE_MARKER = b"\xff\xc2"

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


@dataclass(frozen=True)
class Fit:
    """How photos become pixels of one size. Where `size` is None, each keeps its own."""

    size: Size | None = None
    mode: str = "RGB"  # or "L", for grey
    resize: Resize = "stretch"
    crop_fraction: float = 1.0
    crop_exact: bool = True  # whether to crop a photo that already has the size
    max_pixels: int = field(default_factory=lambda: PIXELS.value)  # the driver's, on every board

    def __call__(self, data: bytes) -> tuple[Array, Frame]:
        """Pixels [height, width] or [height, width, 3], from the bytes of a file."""
        return self._cut(data) or self._resample(data)

    def _cut(self, data: bytes) -> tuple[Array, Frame] | None:
        """The same pixels, a quarter cheaper, for a plain JPEG that is at the model's scale."""
        if self.mode != "RGB" or not data.startswith(b"\xff\xd8") or EXIF_MARKER in data:
            return None
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            size = self.size or (width, height)
            (left, top, right, bottom), target = self._boxes((width, height), size)
            at_scale = (right - left, bottom - top) == size and target == (0, 0, *size)
            if colours != "YCbCr" or not at_scale or width * height > self.max_pixels:
                return None
            if PROGRESSIVE_MARKER in data:
                Jpeg(data)  # libjpeg does not notice that whole scans are missing
            pixels = simplejpeg.decode_jpeg(data)
        except (ValueError, KeyError):  # damaged or unusual: the general path decides
            return None
        return pixels[top:bottom, left:right], Frame((width, height), (left, top, right, bottom))

    def _resample(self, data: bytes) -> tuple[Array, Frame]:
        image, whole = decode(data, self.mode, self.max_pixels, self._scale)
        size = self.size or whole
        source, target = self._boxes(whole, size)
        across, down = image.width / whole[0], image.height / whole[1]
        left, top, right, bottom = source
        width, height = target[2] - target[0], target[3] - target[1]
        reduced = (left * across, top * down, right * across, bottom * down)
        image = image.resize((width, height), Image.Resampling.BILINEAR, _within(reduced, image))
        if image.size != size:  # cropping past the edges pads with black
            image = image.crop((-target[0], -target[1], size[0] - target[0], size[1] - target[1]))
        across, down = (right - left) / width, (bottom - top) / height
        x, y = left - target[0] * across, top - target[1] * down
        return np.asarray(image), Frame(whole, (x, y, x + size[0] * across, y + size[1] * down))

    def _boxes(self, whole: Size, size: Size) -> tuple[Box, Box]:
        """The part of the photo that is used, and the part of the model's input that it fills.

        Both are whole pixels, so that a crop that has the right size is not resampled.
        """
        if self.resize == "letterbox":
            return (0, 0, *whole), _centred(whole, size, 1)
        if self.resize == "crop" and (whole != size or self.crop_exact):
            return _centred(size, whole, self.crop_fraction), (0, 0, *size)
        return (0, 0, *whole), (0, 0, *size)

    def _scale(self, whole: Size) -> float:
        """How much of the photo's width and height resizing keeps."""
        source, target = self._boxes(whole, self.size or whole)
        return max((target[i + 2] - target[i]) / (source[i + 2] - source[i]) for i in (0, 1))


def _centred(shape: Size, outer: Size, fraction: float) -> Box:
    """The largest box of these proportions inside `outer`, shrunk by `fraction` and centred."""
    scale = fraction * min(outer[0] / shape[0], outer[1] / shape[1])
    width, height = (max(1, round(side * scale)) for side in shape)
    left, top = (outer[0] - width) // 2, (outer[1] - height) // 2
    return left, top, left + width, top + height


def _within(box: tuple[float, ...], image: Image.Image) -> tuple[float, float, float, float]:
    return box[0], box[1], min(box[2], image.width), min(box[3], image.height)
