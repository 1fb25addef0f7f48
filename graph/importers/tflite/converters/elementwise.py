"""Operators on each element."""

import math
from functools import partial, reduce

import numpy as np

from shoal.graph import ops
from shoal.graph.blockwise import Blocks
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.tflite.flatbuffer import Table
from shoal.graph.importers.tflite.operation import (
    Operation,
    clamp_of,
    converts,
    expect_alike,
    expect_floats,
    expect_integers,
    expect_same_type,
)
from shoal.graph.ir import Array, DType, Op, Tensor
from shoal.graph.quantization import Quantization, rescale, round_ties_away

_FUNCTIONS: dict[str, Op] = {
    "ABS": ops.Abs(),
    "CEIL": ops.Ceil(),
    "COS": ops.Cos(),
    "ELU": ops.Elu(),
    "EXP": ops.Exp(),
    "FLOOR": ops.Floor(),
    "HARD_SWISH": ops.HardSwish(),
    "LOG": ops.Log(),
    "LOGICAL_NOT": ops.Not(),
    "LOGISTIC": ops.Sigmoid(),
    "NEG": ops.Neg(),
    "RELU": ops.Clip(0, math.inf),
    "RELU6": ops.Clip(0, 6),
    "RELU_0_TO_1": ops.Clip(0, 1),
    "RELU_N1_TO_1": ops.Clip(-1, 1),
    "ROUND": ops.Round(),
    "RSQRT": ops.Rsqrt(),
    "SIGN": ops.Sign(),
    "SIN": ops.Sin(),
    "SQRT": ops.Sqrt(),
    "SQUARE": ops.Square(),
    "TANH": ops.Tanh(),
    "COMPLEX_ABS": ops.ComplexPart("magnitude"),
    "IMAG": ops.ComplexPart("imaginary"),
    "REAL": ops.ComplexPart("real"),
}
_ARITHMETIC: dict[str, tuple[type[ops.Binary], str]] = {
    "ADD": (ops.Add, "AddOptions"),
    "DIV": (ops.Div, "DivOptions"),
    "MUL": (ops.Mul, "MulOptions"),
    "SUB": (ops.Sub, "SubOptions"),
}
_PAIRS: dict[str, Op] = {
    "ATAN2": ops.Atan2(),
    "BITWISE_XOR": ops.BitXor(),
    "LOGICAL_AND": ops.And(),
    "LOGICAL_OR": ops.Or(),
    "POW": ops.Pow(),
    "SQUARED_DIFFERENCE": ops.SquaredDifference(),
    "STABLEHLO_ADD": ops.Add(),
    "STABLEHLO_MULTIPLY": ops.Mul(),
}
_EXTREMES: dict[str, Op] = {
    "MAXIMUM": ops.Maximum(),
    "MINIMUM": ops.Minimum(),
    "STABLEHLO_MAXIMUM": ops.Maximum(),
    "STABLEHLO_MINIMUM": ops.Minimum(),
}
_ON_STORED_VALUES: dict[str, Op] = {"FLOOR_DIV": ops.FloorDiv(), "FLOOR_MOD": ops.Mod()}
_COMPARISONS: dict[str, Op] = {
    "EQUAL": ops.Equal(),
    "GREATER": ops.Greater(),
    "GREATER_EQUAL": ops.GreaterEqual(),
    "LESS": ops.Less(),
    "LESS_EQUAL": ops.LessEqual(),
    "NOT_EQUAL": ops.NotEqual(),
}


def every_value(dtype: DType) -> Array:
    """Of an 8-bit type, in the order of a `Lookup`'s table."""
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


@converts(*_FUNCTIONS)
def function(op: Operation, x: Tensor) -> Tensor:
    return op.compute(_FUNCTIONS[op.kind], x)


@converts("FlexErf", options=None)  # they are TensorFlow's node, which holds only the type
def erf(op: Operation, x: Tensor) -> Tensor:
    return op.compute(ops.Erf(), x)


@converts("LEAKY_RELU")
def leaky_relu(op: Operation, x: Tensor) -> Tensor:
    return op.compute(ops.LeakyRelu(op.options("LeakyReluOptions").alpha), x)


@converts("GELU")
def gelu(op: Operation, x: Tensor) -> Tensor:
    return op.compute(ops.Gelu(op.options("GeluOptions").approximate), x)


@converts(*_ARITHMETIC)
def arithmetic(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    kind, table = _ARITHMETIC[op.kind]
    options = op.options(table)
    _expect_pair(a, b)
    if op.kind in ("ADD", "SUB") and _only_shifts(op, options, a, b):
        shift = partial(op.compute, ops.Quantize(a.dtype, rounding="single"))
        a, b = shift(a), shift(b)
    return op.compute(kind(clamp=clamp_of(options.fused_activation_function)), a, b)


def _only_shifts(op: Operation, options: Table, a: Tensor, b: Tensor) -> bool:
    """Whether these are int16 with scales that are powers of two: each is then rounded first."""
    if not (op.stored.builtin_options and options.pot_scale_int16):  # with no options, it is off
        return False
    scales = [t.quantization.scale for t in (a, b, op.output) if t.quantization]
    are_powers = all(abs(math.remainder(math.log2(scale), 1)) < 1e-3 for scale in scales)
    return a.dtype == np.int16 and bool(scales) and are_powers


@converts(*_PAIRS)
def pair(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    _expect_pair(a, b)
    return op.compute(_PAIRS[op.kind], a, b)


@converts("PRELU")
def prelu(op: Operation, x: Tensor, slopes: Tensor) -> Tensor:
    """The slopes of int16 activations are int8, like any weights."""
    expect_alike(x, slopes)
    if not x.quantization:
        expect_same_type(x, slopes)
    return op.compute(ops.PRelu(), x, slopes)


@converts("RIGHT_SHIFT")
def right_shift(op: Operation, x: Tensor, bits: Tensor) -> Tensor:
    expect_integers(x)
    _expect_pair(x, bits)
    return op.apply(ops.ShiftRight(), x, op.apply(ops.Clip(0, 8 * x.dtype.itemsize - 1), bits))


@converts(*_EXTREMES)
def extreme(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    return op.compute(_EXTREMES[op.kind], op.raw(a), op.raw(b))


@converts(*_ON_STORED_VALUES)
def on_stored_values(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    expect_same_type(a, b)
    return op.apply(_ON_STORED_VALUES[op.kind], *(op.builder.relabel(x, None) for x in (a, b)))


@converts("ADD_N")
def add_n(op: Operation, first: Tensor, *others: Tensor) -> Tensor:
    return reduce(partial(op.compute, ops.Add()), others, first)


@converts(*_COMPARISONS)
def comparison(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    _expect_pair(a, b)
    return op.apply(_COMPARISONS[op.kind], _comparable(op, a), _comparable(op, b))


def _comparable(op: Operation, x: Tensor) -> Tensor:
    """TFLite compares 8-bit numbers after rounding their real values to 256ths."""
    if not x.quantization or x.dtype.itemsize > 1:
        return x
    table = rescale(x.quantized.centre(every_value(x.dtype)) << 8, x.quantized.scale, "double")
    return op.apply(ops.Lookup(np.dtype(np.int32), tuple(table.tolist())), x)


@converts("SELECT", "SELECT_V2")
def select(op: Operation, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if op.kind == "SELECT" and condition.rank == 1 and a.rank > 1:
        condition = op.builder.along(condition, 0, a.rank)
    condition, quantization = op.builder.cast(condition, bool), op.output.quantization
    return op.builder.apply(
        ops.Select(), condition, op.raw(a), op.raw(b), quantization=quantization
    )


@converts("CAST")
def cast(op: Operation, x: Tensor) -> Tensor:
    return op.builder.cast(x, op.output.dtype)


@converts("BITCAST")
def bitcast(op: Operation, x: Tensor) -> Tensor:
    if x.dtype.itemsize != op.output.dtype.itemsize:
        raise UnsupportedUse("its two types must be equally wide")
    return op.apply(ops.BitCast(op.output.dtype), x)


@converts("QUANTIZE")
def quantize(op: Operation, x: Tensor) -> Tensor:
    if not (quantization := op.output.parameters):
        raise UnsupportedUse("its output is not quantised")
    return op.builder.apply(ops.Quantize(op.output.dtype), _real(op, x), quantization=quantization)


@converts("DEQUANTIZE")
def dequantize(op: Operation, x: Tensor) -> Tensor:
    if x.dtype == op.output.dtype == np.float32:  # weights in blocks count as floats already
        return x
    x = _real(op, x)
    if x.value is not None and x.quantization and op.output.dtype == np.float32:
        blocks = Blocks.of_rows(x.value, x.quantization)
        if blocks and blocks.can_pack:
            return blocks.add_to(op.builder)
    return op.apply(ops.Dequantize(op.output.dtype), x)


def _real(op: Operation, x: Tensor) -> Tensor:
    """Only here do 32-bit integers stand for real numbers."""
    (stored,) = op.stored.inputs
    return op.builder.relabel(x, stored.parameters if stored else None)


@converts("DENSIFY")
def densify(op: Operation, x: Tensor) -> Tensor:
    """Sparse tensors are expanded as they are read."""
    return x


@converts("FAKE_QUANT")
def fake_quant(op: Operation, x: Tensor) -> Tensor:
    """Rounds to a grid that spans the range, and is shifted so that zero lies on it."""
    expect_floats(x)
    options = op.options("FakeQuantOptions")
    if options.narrow_range or options.num_bits > 16:
        raise UnsupportedUse("it has a narrow range, or over 16 bits")
    steps = 2**options.num_bits - 1
    scale = (np.float32(options.max) - np.float32(options.min)) / np.float32(steps)
    zero = int(np.clip(round_ties_away(np.array(-options.min / scale)), 0, steps))
    low, high = float(-zero * scale), float((steps - zero) * scale)
    shifted = op.builder.compute(ops.Sub(), op.apply(ops.Clip(low, high), x), low)
    grid = Quantization.per_tensor(float(scale))
    stored = op.builder.apply(ops.Quantize(np.dtype(np.int32)), shifted, quantization=grid)
    return op.builder.compute(ops.Add(), op.apply(ops.Dequantize(), stored), low)


@converts("BUCKETIZE")
def bucketize(op: Operation, x: Tensor) -> Tensor:
    boundaries = op.options("BucketizeOptions").boundaries
    column = op.apply(ops.Unsqueeze((x.rank,)), x)
    passed = op.apply(ops.GreaterEqual(), column, op.builder.constant(boundaries.copy()))
    return op.apply(ops.Sum((x.rank,)), op.builder.cast(passed, np.int32))


def _expect_pair(a: Tensor, b: Tensor) -> None:
    expect_same_type(a, b)
    expect_alike(a, b)
