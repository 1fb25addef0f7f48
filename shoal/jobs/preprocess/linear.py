"""OpenCV's linear resizing, with its rounding, as one native pass."""

import numpy as np

from shoal.backends.cpu_acc.codegen.code import Code
from shoal.backends.cpu_acc.codegen.memory import pointer_at
from shoal.backends.cpu_acc.codegen.values import I32, I64, U8
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.native import native

WEIGHT_ONE = 2048  # OpenCV's weights have 11 fractional bits
LANES = 4  # a vector holds one pixel


def resize_linear(pixels: Array, size: Size, box: tuple[float, float, float, float]) -> Array:
    """The part of the bytes [height, width] or [height, width, channels] that is in `box`."""
    source = np.ascontiguousarray(np.atleast_3d(pixels), np.uint8)
    height, width, channels = source.shape
    across = _taps(box[0], box[2], size[0], width, channels)
    down = _taps(box[1], box[3], size[1], height, width * channels)
    result = np.empty((size[1], size[0], *pixels.shape[2:]), np.uint8)
    kernel = native(_kernel, channels)
    kernel(*(array.ctypes.data for array in (source, result, across, down)), *size)
    return result


def _taps(start: float, end: float, count: int, length: int, stride: int) -> Array:
    """For each of `count` new pixels, the offsets of two old ones and then their weights."""
    centres = (start + (np.arange(count) + 0.5) * ((end - start) / count) - 0.5).astype(np.float32)
    before = np.floor(centres)
    weight = np.rint((centres - before) * WEIGHT_ONE).astype(np.int64)
    offsets = np.stack([before, before + 1]).astype(np.int64).clip(0, length - 1) * stride
    return np.array([*offsets, WEIGHT_ONE - weight, weight]).T.copy()


def _kernel(target: Target, channels: int) -> Code:
    """It blends the two nearest columns, and then the two nearest rows."""
    code = Code(target, 6)
    *addresses, width, height = code.parameters
    source, result, across, down = map(pointer_at, addresses, (U8, U8, I64, I64))
    for y in code.range(0, height):
        top, bottom, *down_weights = ((down + (4 * y + at)).load() for at in range(4))
        for x in code.range(0, width):
            left, right, *weights = ((across + (4 * x + at)).load() for at in range(4))
            total = code.number(2, I32, LANES)
            for row, weight in zip((top, bottom), down_weights, strict=True):
                a, b = ((source + (row + at)).load(channels, LANES).to(I32) for at in (left, right))
                wide = (a * weights[0].to(I32) + b * weights[1].to(I32)) >> 4
                total += wide * weight.to(I32) >> 16
            (result + (width * y + x) * channels).store((total >> 2).to(U8), channels)
    return code
