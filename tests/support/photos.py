"""A made-up photo, and how far apart two pictures are."""

import io

import numpy as np
from PIL import Image


def scene(width, height):
    """Smooth, and unlike any of its turns or mirror images."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((np.dstack([x, y, x * y]) * 255).astype(np.uint8))


def opened(data):
    return Image.open(io.BytesIO(data))


def distance(pixels, image):
    assert pixels.shape == np.shape(image)
    return np.abs(pixels.astype(int) - np.asarray(image)).max()
