"""The outlines of objects: of a mask, and of a rotated box."""

import numpy as np
from contourpy import contour_generator

from shoal.graph.ir import Array

OUTSIDE = -1e4  # a mask's value beyond its edge, which closes every contour
LEAST_AREA = 1 / 32  # of a prototype's cell, which is half a pixel of the input


def mask_polygon(coefficients: Array, prototypes: Array, box: Array) -> Array | None:
    """Where the weighted prototypes are over 0 inside the box, in fractions of the input.

    The contour is interpolated between the prototypes' cells, so no large mask is ever made.
    """
    cells = np.array(prototypes.shape[:0:-1])
    low, high = (box.reshape(2, 2) * cells - 0.5).clip(-0.5, cells - 0.5)
    first, last = np.floor(low).astype(int), np.ceil(high).astype(int)
    (left, top), (right, bottom) = np.maximum(first, 0), np.minimum(last + 1, cells)
    values = np.einsum("k,kyx->yx", coefficients, prototypes[:, top:bottom, left:right])
    if not (values > 0).any():
        return None
    # Half a cell lies beyond the outer cells' centres. It has their values.
    columns, rows = (np.arange(a, b + 1) for a, b in zip(first, last, strict=True))
    grid = np.full((len(rows) + 2, len(columns) + 2), OUTSIDE)
    grid[1:-1, 1:-1] = values.take(rows - top, 0, mode="clip").take(columns - left, 1, mode="clip")
    contours = contour_generator(z=grid, line_type="Separate").lines(0)
    rings = [(np.asarray(line)[:-1] + first - 1).clip(low, high) for line in contours]
    rings = [_without_straight_runs(ring) for ring in rings if area(ring) > LEAST_AREA]
    return (_joined(rings) + 0.5) / cells if rings else None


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
