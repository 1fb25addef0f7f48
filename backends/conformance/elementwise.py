"""Examples of operators that work element by element."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from shoal.backends.conformance.case import (
    COMMON,
    EVERY,
    FLOAT,
    PAIR,
    Case,
    CaseBuilder,
    Drawing,
    all_of,
    each,
    on_data,
)
from shoal.graph import ops
from shoal.graph.ir import Tensor

IMAGE = (1, 5, 3, 12)
ODD = (3, 37)

ACTIVATIONS = {
    "relu": ops.Clip(0.0),
    "relu6": ops.Clip(0.0, 6.0),
    "leaky_relu": ops.LeakyRelu(0.1),
    "elu": ops.Elu(0.7),
    "sigmoid": ops.Sigmoid(),
    "tanh": ops.Tanh(),
    "silu": ops.Silu(),
    "softplus": ops.Softplus(),
    "hard_sigmoid": ops.HardSigmoid(),
    "hard_swish": ops.HardSwish(),
    "gelu": ops.Gelu(),
    "gelu_tanh": ops.Gelu(approximate=True),
}
FUNCTIONS = (
    *(ops.Abs(), ops.Neg(), ops.Sign(), ops.Square(), ops.Exp(), ops.Erf(), ops.Sin(), ops.Cos()),
    *(ops.Floor(), ops.Ceil(), ops.Round()),
)
OF_POSITIVES = (ops.Sqrt(), ops.Rsqrt(), ops.Log(), ops.Reciprocal())
RARE_FUNCTIONS = (
    *(ops.Tan(), ops.Asin(), ops.Acos(), ops.Atan(), ops.Log1p(), ops.Expm1()),
    *(ops.Sinh(), ops.Cosh(), ops.Asinh(), ops.Acosh(), ops.Atanh()),
)
COMPARISONS = (
    *(ops.Equal(), ops.NotEqual(), ops.Less(), ops.LessEqual()),
    *(ops.Greater(), ops.GreaterEqual()),
)


def examples() -> Iterator[Case]:
    for name, activation in ACTIVATIONS.items():
        formats = COMMON if name in ("relu6", "sigmoid", "hard_swish") else FLOAT
        yield from each(f"activation/{name}", formats, on_data(activation, ODD, low=-9))
    yield from each("function/any_sign", FLOAT, all_of(FUNCTIONS, ODD, low=-4))
    yield from each("function/positive", FLOAT, all_of(OF_POSITIVES, ODD, low=0.1))
    for function in RARE_FUNCTIONS:
        low, high = (1.5, 9.0) if isinstance(function, ops.Acosh) else (-0.9, 0.9)
        drawing = all_of([function], ODD, low=low, high=high)
        yield from each(f"{function.kind.lower()}/floats", FLOAT, drawing)
    yield from each("atan2/floats", FLOAT, on_data(ops.Atan2(), ODD, (37,)))
    yield from each("lookup/bytes", ("int8", "uint8"), _lookup)
    yield from each("bits/int32", FLOAT, _bits)
    yield from each("logic/connectives", FLOAT, _connectives)
    yield from _arithmetic()
    yield from _conversions()
    yield from each("logic/compare", FLOAT, _compare)
    yield from each("logic/select", FLOAT, _select)


def _arithmetic() -> Iterator[Case]:
    yield from each("add/same_shape", EVERY, on_data(ops.Add(clamp=(0.0, 6.0)), IMAGE, IMAGE))
    yield from each("add/both_broadcast", PAIR, on_data(ops.Add(), (2, 1, 5), (3, 1)))
    yield from each("add/scalars", FLOAT, on_data(ops.Add(), (), ()))
    yield from each("sub/same_shape", COMMON, on_data(ops.Sub(), ODD, ODD))
    yield from each("sub/from_scalar", PAIR, lambda s: s.op(ops.Sub(), s.fixed(()), s.data(ODD)))
    yield from each("mul/same_shape", EVERY, on_data(ops.Mul(), IMAGE, IMAGE))
    yield from each("mul/by_channel", COMMON, on_data(ops.Mul(), IMAGE, (1, 1, 1, 12)))
    yield from each("mul/by_pixel", PAIR, on_data(ops.Mul(), (1, 5, 3, 1), IMAGE))
    yield from each("prelu/slopes", PAIR, lambda s: s.op(ops.PRelu(), s.data(IMAGE), s.fixed([12])))
    for op in (ops.Maximum(), ops.Minimum(), ops.SquaredDifference()):
        yield from each(f"binary/{op.kind.lower()}", PAIR, on_data(op, ODD, (37,)))
    for divide in (ops.Div(), ops.Pow()):
        yield from each(f"binary/{divide.kind.lower()}", FLOAT, on_data(divide, ODD, ODD, low=0.3))
    yield from each("binary/int32", FLOAT, _plain_integers)


def _conversions() -> Iterator[Case]:
    quantized = ("int8", "uint8", "int8-float")
    yield from each("quantize/floats", quantized, _quantize)
    yield from each("quantize/to_int8", ("int8", "uint8", "int8-single"), _requantize(np.int8))
    yield from each("quantize/to_uint8", ("int8", "int8-float"), _requantize(np.uint8))
    yield from each(
        "dequantize/8_bits", quantized[:2], lambda s: s.apply(ops.Dequantize(), s.data(ODD))
    )
    yield from each("cast/types", FLOAT, _casts)
    yield from each("bit_cast/to_int32", FLOAT, on_data(ops.BitCast(np.dtype(np.int32)), ODD))
    roundings = [ops.RoundToInt8((1,), asymmetric) for asymmetric in (False, True)]
    yield from each("round_to_int8/rows", FLOAT, all_of(roundings, ODD))


def _bits(s: CaseBuilder) -> list[Tensor]:
    a, counts = s.integers(ODD, -999, 999), s.integers((37,), 0, 20)
    operators = ops.BitAnd(), ops.BitOr(), ops.BitXor(), ops.ShiftLeft(), ops.ShiftRight()
    return [s.op(op, a, counts) for op in operators]


def _connectives(s: CaseBuilder) -> list[Tensor]:
    a, b = s.integers(ODD, 0, 2, bool), s.integers((37,), 0, 2, bool)
    return [s.op(op, a, b) for op in (ops.And(), ops.Or(), ops.Xor())]


def _lookup(s: CaseBuilder) -> Tensor:
    table = s.random.permutation(256) + np.iinfo(s.dtype).min
    x = s.data(ODD)
    return s.op(ops.Lookup(s.dtype, tuple(table.tolist())), x, quantization=x.quantization)


def _plain_integers(s: CaseBuilder) -> list[Tensor]:
    a, b = s.integers(ODD, -50, 50), s.integers((37,), 1, 9)
    return [s.op(op, a, b) for op in (ops.Add(), ops.Mul(), ops.Div(), ops.FloorDiv(), ops.Mod())]


def _compare(s: CaseBuilder) -> list[Tensor]:
    a, b = s.integers(ODD, 0, 4), s.integers((37,), 0, 4)
    return [s.op(op, a, b) for op in COMPARISONS]


def _select(s: CaseBuilder) -> Tensor:
    a, b, mask = s.data(ODD), s.data((3, 1)), s.integers((37,), 0, 2, bool)
    condition = s.op(ops.And(), s.op(ops.Less(), a, b), s.op(ops.Not(), mask))
    return s.op(ops.Select(), condition, a, b)


def _quantize(s: CaseBuilder) -> list[Tensor]:
    """Eighths fall on ties with the first scale, and beyond both ends of its range."""
    eighths = s.apply(ops.Cast(np.dtype(np.float32)), s.integers(ODD, -300, 300))
    x = s.apply(ops.Mul(), eighths, s.constant(0.125, np.float32))
    ranges = (np.array([-30.0, 33.75]), np.array([-21.3, 40.1]))
    return [s.op(ops.Quantize(s.dtype), x, quantization=s.fitted(span)) for span in ranges]


def _requantize(dtype: DTypeLike) -> Drawing:
    return lambda s: s.op(
        ops.Quantize(np.dtype(dtype)), s.data(ODD), quantization=s.fitted(np.array([-1, 2]), dtype)
    )


def _casts(s: CaseBuilder) -> list[Tensor]:
    x, counts = s.data(ODD, -90, 90), s.integers(ODD, -2, 3, np.int64)
    pairs = ((x, np.int32), (counts, np.float32), (counts, bool), (counts, np.uint8))
    return [s.apply(ops.Cast(np.dtype(dtype)), source) for source, dtype in pairs]
