"""Resamples a picture with the filter that a model's maker uses."""

import numpy as np
from PIL import Image

from shoal.graph.ir import Array
from shoal.jobs.preprocess.decoding.photo import Size

OPENCV_LINEAR = "OpenCV's linear"
POINT_FILTERS = (OPENCV_LINEAR, "nearest")  # they skip pixels as they shrink; the others average
PILLOW_FILTERS = {kind.value: kind.name.lower() for kind in Image.Resampling}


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
    if size_of(image) == size and box == (0, 0, *size):
        return np.asarray(image)
    from shoal.jobs.preprocess.linear import resize_linear  # only jobs that need LLVM load it

    return resize_linear(np.asarray(image), size, box)
