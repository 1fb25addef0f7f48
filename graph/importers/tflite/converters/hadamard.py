"""The rotation that ai-edge-quantizer puts before a layer whose weights it has rotated."""

import math

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.importers.tflite.operation import Operation, converts, expect_floats
from shoal.graph.ir import Tensor

_LARGEST_MATRIX = 64


@converts("aeq.hadamard_rotation", options="hadamard_size random_binary_vector")
def hadamard_rotation(op: Operation, x: Tensor) -> Tensor:
    """Multiplies each run of `size` values by a Hadamard matrix.

    That is a Kronecker product of smaller ones, which are applied one at a time.
    """
    expect_floats(x)
    b, size = op.builder, int(op.custom_option("hadamard_size"))
    if size < 1 or size & (size - 1):
        raise ModelError(f"its size, {size}, is no power of two")
    if set(op.custom_option("random_binary_vector")) != {1}:
        raise UnsupportedUse("its random signs must all be 1")
    y, inner = x, 1
    while inner < size:
        side = min(size // inner, _LARGEST_MATRIX)
        signs = (-1.0) ** np.bitwise_count(np.bitwise_and(*np.indices((side, side))))
        matrix = b.constant(signs / math.sqrt(side), x.dtype)
        if inner == 1:
            y = b.apply(ops.MatMul(), b.reshape(y, -1, side), matrix)
        else:
            y = b.apply(ops.MatMul(), matrix, b.reshape(y, -1, side, inner))
        inner *= side
    return b.reshape(y, *(b.size(x, axis) for axis in range(x.rank)))
