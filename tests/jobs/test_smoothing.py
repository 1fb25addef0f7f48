"""Native resizing gives Pillow's bytes."""

import numpy as np
import pytest
from PIL import Image

from shoal.jobs.preprocess.smoothing import resize_smoothly


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
def test_any_sizes_and_boxes(filter):
    random = np.random.default_rng(0)
    for _ in range(300):
        height, width, *size = random.choice([1, 2, 3, 4, 5, 7, 16, 33, 100], 4).tolist()
        pixels = random.choice(np.uint8([0, 255, 3, 128, 200]), (height, width, 3))
        box = 0, 0, width, height
        if random.random() < 0.7:
            (left, right), (top, bottom) = np.sort(random.random((2, 2))) * [[width], [height]]
            box = left, top, right, bottom
        # In one call, the order of the two passes depends on Pillow's version and on the sizes.
        how, (left, top, right, bottom) = Image.Resampling[filter.upper()], box
        narrowed = Image.fromarray(pixels).resize((size[0], height), how, (left, 0, right, height))
        expected = narrowed.resize(size, how, (0, top, size[0], bottom))
        np.testing.assert_array_equal(resize_smoothly(pixels, tuple(size), box, filter), expected)
