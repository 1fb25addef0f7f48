"""Pillow's bilinear and bicubic resizing of RGB arrays, with its rounding, as one native call."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.code import Code, Variable
from shoal.backends.cpu_acc.codegen.memory import Pointer, pointer_at
from shoal.backends.cpu_acc.codegen.values import I32, I64, U8, Index, Value, join, least
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.native import native

BITS = 22  # of a weight's fraction
ROWS = 4  # a vector holds a pixel of each
LANES = 4 * ROWS


def _triangle(x: Array) -> Array:
    return np.asarray(np.maximum(1 - x, 0))


def _cubic(x: Array) -> Array:
    """Keys's, with a = -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return np.where(x < 1, near, far * (x < 2))


# How far each reaches, and its weight at a distance.
FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, _triangle),
    "bicubic": (2, _cubic),
}


class _Taps(NamedTuple):
    table: Array  # for each new pixel: the first old one that it reads, and then the weights
    weights: int  # for each
    first: int  # of all the old pixels that are read
    end: int


def resize_smoothly(
    pixels: Array, size: Size, box: tuple[float, float, float, float], filter: str
) -> Array:
    """The part of the bytes [height, width, 3] that is in `box`."""
    source, (width, height) = np.ascontiguousarray(pixels, np.uint8), size
    across = _taps(box[0], box[2], width, source.shape[1], filter)
    down = _taps(box[1], box[3], height, source.shape[0], filter)
    # Both have room for a vector that passes the end of a row.
    narrowed = np.empty((down.end - down.first, 3 * width + LANES), np.uint8)
    result = np.empty(3 * width * height + LANES, np.uint8)
    arrays = source, narrowed, result, across.table, down.table
    sizes = source.shape[1], width, height, across.weights, down.weights, down.first, down.end
    native(_kernel)(*(array.ctypes.data for array in arrays), *sizes)
    return result[:-LANES].reshape(height, width, 3)


@lru_cache(maxsize=256)
def _taps(start: float, end: float, count: int, length: int, filter: str) -> _Taps:
    reach, weight_at = FILTERS[filter]
    step = float(np.float32(end) - np.float32(start)) / count  # Pillow's box is in float32
    centres, stretch = float(np.float32(start)) + (np.arange(count) + 0.5) * step, max(step, 1.0)
    edges = centres + np.array([[-reach * stretch], [reach * stretch]]) + 0.5
    low, high = edges.astype(np.int64).clip(0, length)
    taps = max(int((high - low).max()), 1)
    first = np.minimum(low, length - taps)
    places = first + np.arange(taps)[:, np.newaxis]
    weights = weight_at(np.abs((places - centres + 0.5) * (1 / stretch)))
    weights *= (places >= low) & (places < high)
    totals = weights.sum(axis=0)
    scaled = weights / np.where(totals, totals, 1) * (1 << BITS)
    table = np.vstack([first, np.trunc(scaled + np.copysign(0.5, scaled))]).T
    return _Taps(table.astype(np.int32, order="C"), taps, int(first[0]), int(first[-1]) + taps)


def _kernel(target: Target) -> Code:
    """It narrows all the rows that are needed, rounds them to bytes, and then blends rows."""
    code = Code(target, 12)
    *addresses, old_width, width, height, across_taps, down_taps, first, end = code.parameters
    source, narrowed, result, across, down = map(pointer_at, addresses, (U8, U8, U8, I32, I32))
    pitch = 3 * width + LANES

    def narrow(y: Index, loaded: int) -> None:
        numbers = [least(y + row, end - 1) for row in range(ROWS)]
        rows = [source + 3 * old_width * number for number in numbers]

        def column(at: Value) -> Value:
            return join([(row + 3 * at).load(loaded, 4) for row in rows])

        for x in code.range(0, width):
            blended = _blended(code, across + (across_taps + 1) * x, across_taps, column)
            for row, number in enumerate(numbers):
                (narrowed + pitch * (number - first) + 3 * x).store(blended.bits_as(I32).lane(row))

    for y in code.range(first, end, ROWS):
        with code.when(end - y > ROWS):
            narrow(y, 4)  # the byte after a pixel is there, though it is not used
        with code.when(end - y <= ROWS):
            narrow(y, 3)
    for y in code.range(0, height):
        for x in code.range(0, 3 * width, LANES):

            def part(at: Value, x: Index = x) -> Value:
                return (narrowed + pitch * (at - first) + x).load(LANES)

            blended = _blended(code, down + (down_taps + 1) * y, down_taps, part)
            (result + 3 * width * y + x).store(blended)
    return code


def _blended(code: Code, taps: Pointer, count: Value, load: Callable[[Value], Value]) -> Value:
    first, total = taps.load().to(I64), Variable(code.number(1 << BITS - 1, I32, LANES))
    for at in code.range(0, count):
        total.value += load(first + at).to(I32) * (taps + 1 + at).load()
    return (total.value >> BITS).at_least(0).at_most(255).to(U8)
