"""Makes floats of one panel of packed weights, in scratch memory, and multiplies by those."""

import numpy as np

from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import F32, Index, Value
from shoal.backends.cpu_acc.kernels import multiply_add
from shoal.backends.cpu_acc.kernels.accumulation import Sums, Walk
from shoal.backends.cpu_acc.kernels.blockwise.weights import VECTORS, PackedWeights
from shoal.backends.cpu_acc.kernels.tiling import RegisterTile
from shoal.backends.cpu_acc.targets import Target


def tile_heights(target: Target) -> tuple[int, ...]:
    return (12, 4, 1) if target.is_avx512 else (8, 4, 1) if target.is_arm else (6, 2, 1)


def dequantize(kernel: Kernel, weights: PackedWeights, panel: Index, floats: Pointer) -> None:
    """Into `floats [depth, columns]`."""
    bits, lanes = weights.op.bits, kernel.target.lanes
    for block in kernel.range(0, weights.blocks):
        parameters = [weights.parameters(kernel, panel, block, at) for at in range(VECTORS)]
        for word in kernel.range(0, weights.words):
            place = floats + (block * weights.words + word) * (32 // bits * weights.columns)
            for vector, (scales, zeros) in enumerate(parameters):
                codes = (weights.codes_at(kernel, panel, block, word) + vector * lanes).load(lanes)
                for row, shift in enumerate(range(0, 32, bits)):
                    real = (((codes >> shift) & (2**bits - 1)).to(F32) - zeros) * scales
                    (place + (row * weights.columns + vector * lanes)).store(real)


def multiply(kernel: Kernel, floats: Pointer, x: Pointer, depth: int, rows: int) -> list[Value]:
    """The panel's registers for each row of `x [rows, depth]`."""
    target = kernel.target
    tile = RegisterTile(target, multiply_add.for_floats(target, F32), 1, rows, VECTORS, 1)
    sums = Sums(kernel, tile, tile.columns, kernel.constant(np.zeros(tile.columns), F32))
    sums.add(Walk(0, depth, (), depth, False), x, floats)
    return sums.results(())[1]
