"""Short runs of layers as networks have them, for backends that fuse or share memory."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.conformance.case import COMMON, FLOAT, PAIR, Case, CaseBuilder, each
from shoal.backends.conformance.reductions import probabilities
from shoal.graph import ops
from shoal.graph.ir import Tensor

RELU6 = (0.0, 6.0)


def examples() -> Iterator[Case]:
    yield from each("chain/residual", (*COMMON, "uint8-float"), _residual)
    yield from each("chain/inverted_residual", COMMON, _inverted_residual)
    yield from each("chain/squeeze_excite", PAIR, _squeeze_excite)
    yield from each("chain/shared_intermediate", PAIR, _shared_intermediate)
    yield from each("chain/classifier", PAIR, _classifier)
    yield from each("chain/attention", FLOAT, _attention)
    yield from each("chain/feed_forward", FLOAT, _feed_forward)


def _residual(s: CaseBuilder) -> Tensor:
    x = s.data((1, 7, 6, 16))
    y = s.op(ops.HardSwish(), s.layer(ops.Conv(padding="same"), x, (16, 3, 3, 16)))
    return s.op(ops.Clip(0.0), s.op(ops.Sub(), x, y))


def _inverted_residual(s: CaseBuilder) -> Tensor:
    x = s.data((1, 10, 9, 8))
    y = s.layer(ops.Conv(clamp=RELU6), x, (48, 1, 1, 8))
    y = s.layer(ops.Conv(padding="same", groups=48, clamp=RELU6), y, (48, 3, 3, 1))
    return s.op(ops.Add(), s.layer(ops.Conv(), y, (8, 1, 1, 48)), x)


def _squeeze_excite(s: CaseBuilder) -> Tensor:
    x = s.layer(ops.Conv(padding="same", groups=12), s.data((2, 5, 5, 12)), (12, 3, 3, 1))
    gate = s.layer(ops.Conv(), s.op(ops.Mean((1, 2), keep_dims=True), x), (12, 1, 1, 12))
    return s.op(ops.Mul(), x, s.op(ops.Sigmoid(), gate))


def _shared_intermediate(s: CaseBuilder) -> list[Tensor]:
    """One tensor is an output, feeds windows with different padding, and is added to itself."""
    x = s.layer(ops.Conv(), s.data((1, 6, 6, 4)), (8, 1, 1, 4))
    pooled = s.op(ops.MaxPool((3, 3), padding="same"), x, quantization=x.quantization)
    wide = s.layer(ops.Conv(padding="same"), x, (8, 5, 5, 8))
    return [x, s.op(ops.Concat(3), x, pooled), s.op(ops.Add(), wide, wide)]


def _classifier(s: CaseBuilder) -> Tensor:
    x = s.layer(ops.Conv((2, 2), padding="same", clamp=RELU6), s.data((1, 8, 8, 3)), (8, 3, 3, 3))
    x = s.op(ops.AveragePool((2, 2), (2, 2)), x, quantization=x.quantization)
    logits = s.layer(ops.Dense(), s.op(ops.Reshape(), x, s.sizes(1, -1)), (10, 32))
    return s.op(ops.Softmax(1), logits, quantization=probabilities(s))


def _attention(s: CaseBuilder) -> Tensor:
    x, mask = s.data((1, 10, 24)), s.data((1, 1, 1, 10))

    def heads(*order: int) -> Tensor:
        split = s.op(ops.Reshape(), s.layer(ops.Dense(), x, (24, 24)), s.sizes(1, 10, 3, 8))
        return s.op(ops.Transpose(order), split)

    scores = s.op(ops.MatMul(), heads(0, 2, 1, 3), heads(0, 2, 3, 1))
    scores = s.op(ops.Add(), s.op(ops.Div(), scores, s.constant(8**0.5, np.float32)), mask)
    mixed = s.op(ops.MatMul(), s.op(ops.Softmax(3), scores), heads(0, 2, 1, 3))
    return s.op(ops.Reshape(), s.op(ops.Transpose((0, 2, 1, 3)), mixed), s.sizes(1, 10, 24))


def _feed_forward(s: CaseBuilder) -> Tensor:
    x = s.data((1, 7, 16))
    y = s.layer(ops.Dense(), s.op(ops.Gelu(), s.layer(ops.Dense(), x, (40, 16))), (16, 40))
    return s.op(ops.LayerNorm((2,)), s.op(ops.Add(), y, x), s.fixed((16,)), s.fixed((16,)))
