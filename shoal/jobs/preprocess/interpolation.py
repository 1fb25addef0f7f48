"""Resamples a picture with the filter that a model's maker uses."""

import numpy as np
from PIL import Image

from shoal.graph.ir import Array
from shoal.jobs.preprocess.decoding.photo import Size

OPENCV_LINEAR = "OpenCV's linear"
POINT_FILTERS = (OPENCV_LINEAR, "nearest")  # they skip pixels as they shrink; the others average
PILLOW_FILTERS = {kind.value: kind.name.lower() for kind in Image.Resampling}

WEIGHT_ONE = 2048  # OpenCV's weights have 11 fractional bits
STRIP_ROWS = 32  # so that the temporary arrays stay in the cache


def size_of(image: Image.Image | Array) -> Size:
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def as_image(image: Image.Image | Array) -> Image.Image:
    return image if isinstance(image, Image.Image) else Image.fromarray(image)


def resample(
    image: Image.Image | Array, size: Size, box: tuple[float, float, float, float], filter: str
) -> Array:
    """The part of the picture in `box`, at this size."""
    if filter != OPENCV_LINEAR:
        return np.asarray(as_image(image).resize(size, Image.Resampling[filter.upper()], box))
    pixels = np.asarray(image)
    return pixels if size_of(image) == size and box == (0, 0, *size) else _linear(pixels, size, box)


def _linear(pixels: Array, size: Size, box: tuple[float, float, float, float]) -> Array:
    """Blends the two nearest columns, then the two nearest rows, and rounds as OpenCV does."""
    height, width, channels = np.atleast_3d(pixels).shape
    rows = pixels.reshape(height, -1)
    columns, across = _taps(box[0], box[2], size[0], width)
    columns = (columns[..., None] * channels + np.arange(channels)).reshape(2, -1)
    across = across.repeat(channels, axis=1)
    lines, down = _taps(box[1], box[3], size[1], height)

    used, lines = np.unique(lines, return_inverse=True)
    wide = np.empty((len(used), columns.shape[1]), np.int32)
    for start in range(0, len(used), STRIP_ROWS):
        strip = slice(start, start + STRIP_ROWS)
        left, right = (rows[used[strip]].take(tap, axis=1) for tap in columns)
        np.right_shift(left * across[0] + right * across[1], 4, out=wide[strip])

    result = np.empty((size[1], columns.shape[1]), np.uint8)
    for start in range(0, size[1], STRIP_ROWS):
        strip = slice(start, start + STRIP_ROWS)
        pair = wide[lines[:, strip]]
        pair *= down[:, strip, None]
        pair >>= 16
        result[strip] = (pair[0] + pair[1] + 2) >> 2
    return result.reshape(size[1], size[0], *pixels.shape[2:])


def _taps(start: float, end: float, count: int, length: int) -> tuple[Array, Array]:
    """For each of `count` new pixels, two old ones and their weights: both [2, count]."""
    centres = (start + (np.arange(count) + 0.5) * ((end - start) / count) - 0.5).astype(np.float32)
    before = np.floor(centres)
    weight = np.rint((centres - before) * WEIGHT_ONE).astype(np.int32)
    indices = np.stack([before, before + 1]).astype(np.intp).clip(0, length - 1)
    return indices, np.stack([WEIGHT_ONE - weight, weight])
