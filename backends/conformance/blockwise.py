"""Dense layers with packed weights."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from shoal.backends.conformance.case import FLOAT, Case, CaseBuilder, Dims, Drawing, each
from shoal.graph.ir import Tensor
from shoal.graph.ops import BlockDense


def examples() -> Iterator[Case]:
    drawings = {
        "row": _layer(BlockDense(4, 32, 96), (1,), 70),
        "rows": _layer(BlockDense(4, 32, 80), (2, 13), 35, np.uint8),
        "rounded-row": _layer(BlockDense(4, 64, 128, rounds_input=True), (1,), 33),
        "rounded-rows": _layer(BlockDense(4, 32, 70, rounds_input=True), (11,), 40, np.uint8),
        "8-bit": _layer(BlockDense(8, 16, 48), (2,), 19, np.uint8),
        "2-bit": _layer(BlockDense(2, 32, 64), (2,), 19, np.float32),
    }
    for name, drawing in drawings.items():
        yield from each(f"block_dense/{name}", FLOAT, drawing)


def block_dense(
    b: CaseBuilder, op: BlockDense, x: Tensor, outputs: int, zeros: DTypeLike | None
) -> Tensor:
    """`zeros` is the type of each block's zero. With None, all have the middle of the range."""
    shape = outputs, -(-op.depth // op.block)
    codes = b.constant(b.random.integers(0, 256, (*shape, op.block * op.bits // 8)), np.uint8)
    scales = b.constant(b.random.uniform(-1, 1, shape) / 2**op.bits, np.float32)
    if zeros is None:  # and, as when a model was trained in them, the scales fit halves
        scales = b.constant(scales.constant.astype(np.float16), np.float32)
        return b.apply(op, x, codes, scales, b.constant(2 ** (op.bits - 1), np.uint8))
    return b.apply(op, x, codes, scales, b.constant(b.random.uniform(0, 2**op.bits, shape), zeros))


def _layer(op: BlockDense, rows: Dims, outputs: int, zeros: DTypeLike | None = None) -> Drawing:
    return lambda b: block_dense(b, op, b.data((*rows, op.depth)), outputs, zeros)
