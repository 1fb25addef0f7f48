"""Resamples a picture with the filter that a model's maker uses."""

import numpy as np
from PIL import Image

from shoal.graph.ir import Array
from shoal.jobs.preprocess.decoding.photo import Size, as_image, size_of

OPENCV_LINEAR = "OpenCV's linear"
POINT_FILTERS = (OPENCV_LINEAR, "nearest")  # they skip pixels as they shrink; the others average
PILLOW_FILTERS = {kind.value: kind.name.lower() for kind in Image.Resampling}


def resample(
    image: Image.Image | Array, size: Size, box: tuple[float, float, float, float], filter: str
) -> Array:
    """The part of the picture in `box`, at this size. An array is in RGB."""
    if size_of(image) == size and box == (0, 0, *size):
        return np.asarray(image)
    # Only jobs that need LLVM load it.
    if filter == OPENCV_LINEAR:
        from shoal.jobs.preprocess.linear import resize_linear

        return resize_linear(np.asarray(image), size, box)
    is_rgb = isinstance(image, np.ndarray) or image.mode == "RGB"
    if is_rgb and filter in ("bilinear", "bicubic"):
        from shoal.jobs.preprocess.smoothing import resize_smoothly

        return resize_smoothly(np.asarray(image), size, box, filter)
    return np.asarray(as_image(image).resize(size, Image.Resampling[filter.upper()], box))
