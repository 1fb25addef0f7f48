"""Suppression and polygons, against plain references."""

import numpy as np
import pytest
from PIL import Image

from shoal.jobs.postprocess.detection.polygons import mask_polygon
from shoal.jobs.postprocess.detection.suppression import BLOCK, suppress, suppress_rotated


def crowd(count):
    random = np.random.default_rng(count)
    starts, sizes = random.uniform(0, 60, (count, 2)), random.uniform(5, 40, (count, 2))
    angles, groups = random.uniform(-1, 2, count), random.integers(0, 3, count)
    return np.hstack([starts, starts + sizes]), angles, groups


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


@pytest.mark.parametrize("iou", [0, 0.3, 0.7])
def test_a_box_yields_only_to_one_that_is_kept(iou):
    boxes, _, groups = crowd(100)
    kept = []
    for at, box in enumerate(boxes):
        if all(groups[k] != groups[at] or overlap(boxes[k], box) <= iou for k in kept):
            kept.append(at)
    assert 5 < len(kept) < 100
    assert suppress(boxes, groups, iou, 100).tolist() == kept
    assert suppress(boxes, groups, iou, 5).tolist() == kept[:5]


def test_a_rotated_box_yields_to_any_better_one():
    boxes, angles, groups = crowd(BLOCK + 40)
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.moveaxis([[cos, -sin], [sin, cos]], -1, 0) * sizes[:, None]
    own = axes @ axes.transpose(0, 2, 1) / 12
    mixed, apart = (own[:, None] + own) / 2, centres[:, None] - centres
    roots = np.sqrt(np.linalg.det(own))
    distance = np.einsum("abi,abij,abj->ab", apart, np.linalg.inv(mixed), apart) / 8
    distance += np.log(np.linalg.det(mixed) / np.outer(roots, roots)) / 2
    overlaps = 1 - np.sqrt(np.abs(1 - np.exp(-distance)))
    is_beaten = np.tril((overlaps > 0.6) & (groups[:, None] == groups), -1).any(axis=1)
    assert 0 < is_beaten[BLOCK:].sum() < 40
    kept = suppress_rotated(boxes, angles, groups, 0.6, len(boxes))
    assert kept.tolist() == np.flatnonzero(~is_beaten).tolist()


def filled(polygon, size):
    """The pixels whose centres lie inside, by the even-odd rule."""
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    inside = np.zeros(x.shape, bool)
    for (x0, y0), (x1, y1) in zip(polygon * size, np.roll(polygon, 1, 0) * size, strict=True):
        if y0 != y1:
            inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) / (y1 - y0) * (x1 - x0))
    return inside


@pytest.mark.parametrize("box", [(-9, -9, 200, 200), (20.3, 10.6, 131.2, 90.5)])
def test_a_polygon_covers_the_enlarged_mask_with_its_parts_and_holes(box):
    size = (160, 128)
    y, x = np.mgrid[:32, :40]
    ring, disc = 3 - np.abs(np.hypot(x - 13, y - 15) - 8), 7 - np.hypot(x - 36, y - 20)
    values = np.maximum(ring, disc).astype(np.float32)
    mask = np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR)) > 0
    y, x = np.indices(mask.shape)
    mask &= (box[0] <= x) & (x < box[2]) & (box[1] <= y) & (y < box[3])
    polygon = mask_polygon(np.float32([-2]), -values[None], np.divide(box, size * 2), size)
    drawn = filled(polygon, size)
    assert (drawn & mask).sum() / (drawn | mask).sum() > 0.99


@pytest.mark.parametrize("box", [(1.1, 0.2, 1.3, 0.4), (-1, -1, -0.5, -0.5), (0.6, 0.6, 0.4, 0.4)])
def test_a_box_with_no_pixels_has_no_polygon(box):
    assert mask_polygon(np.ones(1), np.ones((1, 8, 8)), np.array(box), (32, 32)) is None
