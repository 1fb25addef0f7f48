"""Examples on int16 activations."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.conformance.case import Case, CaseBuilder, Drawing, all_of, on_data
from shoal.graph import ops
from shoal.graph.ir import Tensor
from shoal.graph.quantization import Quantization

IMAGE, ODD = (1, 7, 6, 11), (3, 37)
BINARY = ops.Add(), ops.Sub(), ops.Mul(), ops.Maximum(), ops.SquaredDifference(), ops.PRelu()
UNARY = ops.Sigmoid(), ops.Tanh(), ops.LeakyRelu(0.1), ops.Clip(0.0, 6.0), ops.HardSwish()


def examples() -> Iterator[Case]:
    drawings: dict[str, Drawing] = {
        "conv/3x3": lambda s: s.layer(ops.Conv(padding="same"), s.data(IMAGE), (9, 3, 3, 11)),
        "depthwise/3x3": lambda s: s.layer(ops.Conv(groups=11), s.data(IMAGE), (11, 3, 3, 1)),
        "dense/past_32_bits": _long_sums,
        "matmul/batched": on_data(ops.MatMul(), (2, 9, 16), (2, 16, 12)),
        "activation/tabulated": all_of(UNARY, ODD, low=-7),
        "arithmetic/rescaled": all_of(BINARY, ODD, ODD),
        "quantize/between_widths": _between_widths,
        "mean/pixels": on_data(ops.Mean((1, 2)), IMAGE),
        "average_pool/3x3": _pooled,
        "softmax/rows": on_data(ops.Softmax(1), ODD),
    }
    return (Case(name, "int16", drawing) for name, drawing in drawings.items())


def _long_sums(s: CaseBuilder) -> Tensor:
    units = Quantization.per_tensor(2**-17)
    weights = s.constant(s.random.integers(100, 128, (5, 1500)), np.int8, units)
    bias = s.constant(s.random.integers(-(2**32), 0, 5), np.int64)
    x = s.data((2, 1500), 1, 3)
    result = Quantization.per_tensor(x.quantized.scale * 2)
    return s.op(ops.Dense(), x, weights, bias, quantization=result)


def _between_widths(s: CaseBuilder) -> list[Tensor]:
    x, byte = s.data(ODD), np.dtype(np.int8)
    narrow = s.apply(ops.Quantize(byte), x, quantization=Quantization.per_tensor(0.02, -9))
    return [narrow, s.apply(ops.Quantize(x.dtype), narrow, quantization=x.quantization)]


def _pooled(s: CaseBuilder) -> Tensor:
    x = s.data(IMAGE)
    return s.op(ops.AveragePool((3, 3), padding="same"), x, quantization=x.quantization)
