"""Gives the numbers of a table's cell the type and shape of an input, which JSON cannot say."""

import math
from dataclasses import dataclass

import numpy as np

from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor


@dataclass(frozen=True)
class Numbers:
    are_real: bool  # whether a quantised input gets them quantised, and not as they are

    def __call__(self, array: Array, tensor: Tensor) -> Array:
        shape = [size or 1 for size in tensor.shape]
        if array.ndim <= 1 and None not in tensor.shape[1:] and array.size == math.prod(shape):
            array = array.reshape(shape)
        if tensor.quantization and self.are_real:
            return array if array.dtype.kind == "f" else array.astype(np.float64)
        with np.errstate(invalid="ignore"):
            cast = array.astype(tensor.dtype)
        if tensor.dtype.kind in "biu" and (lost := array[cast != array]).size:
            raise InputError(
                f"input {tensor.name!r} is {tensor.dtype}, which cannot hold {lost[0]}"
            )
        return cast
