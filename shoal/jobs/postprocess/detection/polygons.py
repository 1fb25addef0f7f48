"""The outlines of objects: of a mask, and of a rotated box."""

import math

import numpy as np

from shoal.graph.ir import Array
from shoal.jobs.postprocess.tasks import without_nan
from shoal.jobs.preprocess.decoding.photo import Size

OUTSIDE = -1e4  # a mask's value beyond its edge, which closes every contour
LEAST_AREA = 1 / 32  # of a prototype's cell, which is half a pixel of the input


def mask_polygon(coefficients: Array, prototypes: Array, box: Array, size: Size) -> Array | None:
    """Where the weighted prototypes are over 0 inside the box, in fractions of the input.

    The contour is interpolated between the prototypes' cells, so no large mask is ever made.
    """
    cells = np.array(prototypes.shape[:0:-1])
    pixels = np.ceil(box.reshape(2, 2) * size)  # a mask has whole pixels of an input of `size`
    low, high = np.minimum(np.maximum(pixels / size, 0), 1) * cells - 0.5
    left, top, right, bottom = *map(math.floor, low), *map(math.ceil, high)
    x, y = max(left, 0), max(top, 0)
    values = np.einsum("k,kyx->yx", coefficients, prototypes[:, y : bottom + 1, x : right + 1])
    if not (without_nan(values, "masks") > 0).any():
        return None
    # Half a cell lies beyond the outer cells' centres. It has their values.
    columns, rows = np.arange(left - 1, right + 2), np.arange(top - 1, bottom + 2)
    xs, ys, heights = np.full((3, len(rows), len(columns)), OUTSIDE)
    xs[:], ys[:] = columns, rows[:, None]
    values = values.take(rows[1:-1] - y, 0, mode="clip")
    heights[1:-1, 1:-1] = values.take(columns[1:-1] - x, 1, mode="clip")
    rings = [np.minimum(np.maximum(ring, low), high) for ring in _zero_contours(xs, ys, heights)]
    rings = [_without_straight_runs(ring) for ring in rings if area(ring) > LEAST_AREA]
    return (_joined(rings) + 0.5) / cells if rings else None


def _zero_contours(xs: Array, ys: Array, heights: Array) -> list[Array]:
    """`contour_generator` takes longer to check its arguments than this takes to draw."""
    # Only jobs with masks load it.
    from contourpy import FillType, LineType, SerialContourGenerator, ZInterp

    generator = SerialContourGenerator(
        xs, ys, heights, np.zeros(heights.shape, bool), corner_mask=False, quad_as_tri=False,
        line_type=LineType.Separate, fill_type=FillType.OuterOffset, z_interp=ZInterp.Linear,
    )  # fmt: skip
    return [np.asarray(line)[:-1] for line in generator.lines(0)]


def area(polygon: Array) -> float:
    x, y = (polygon - polygon[0]).T
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2


def _without_straight_runs(ring: Array) -> Array:
    """Clipping lines many points up along the box's edges."""
    closed = np.concatenate([ring[-1:], ring, ring[:1]])
    is_level = closed[1:] == closed[:-1]
    is_repeat = is_level[:-1].all(axis=1)
    if is_repeat.any():
        return _without_straight_runs(ring[~is_repeat])
    return np.asarray(ring[~(is_level[1:] & is_level[:-1]).any(axis=1)])


def _joined(rings: list[Array]) -> Array:
    """One polygon, in which a line of no width leads to each further part or hole, and back."""
    polygon, *others = sorted(rings, key=len, reverse=True)
    for ring in others:
        start = _nearest(ring, polygon[_nearest(polygon, ring[0])])
        at = _nearest(polygon, ring[start])
        polygon = np.concatenate([polygon[: at + 1], ring[start:], ring[: start + 1], polygon[at:]])
    return polygon


def _nearest(points: Array, point: Array) -> int:
    return int(np.square(points - point).sum(axis=1).argmin())


def rotated_corners(boxes: Array, angles: Array) -> Array:
    """[n, 4, (x, y)], clockwise from what was the top left, for boxes in pixels."""
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    x, y = np.moveaxis(halves[:, None] * [(-1, -1), (1, -1), (1, 1), (-1, 1)], -1, 0)
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    return np.asarray(np.stack([x * cos - y * sin, x * sin + y * cos], -1) + centres[:, None])
