"""Elementwise operators on registers of plain floats and integers."""

import math
from collections.abc import Callable
from typing import Any

from shoal.backends.cpu_acc.codegen import functions
from shoal.backends.cpu_acc.codegen.blocks import computed_as
from shoal.backends.cpu_acc.codegen.values import BOOL, I32, I64, Value
from shoal.backends.cpu_acc.kernels.epilogue import activations
from shoal.graph import ops
from shoal.graph.ir import Op

Formulas = dict[type[Op], Callable[..., Value]]  # each takes the operator, then its inputs


def _clip(op: ops.Clip, x: Value) -> Value:
    x = x.at_least(op.low) if op.low > -math.inf else x
    return x.at_most(op.high) if op.high < math.inf else x


def _gelu(op: ops.Gelu, x: Value) -> Value:
    if op.approximate:
        slope = 2 * math.sqrt(2 / math.pi)
        return activations.sigmoid(x * (x * x).fma(0.044715 * slope, slope), times=x)
    return activations.gelu(x)


def _softplus(_: Op, x: Value) -> Value:
    return x.at_least(0) + functions.log1p(functions.bounded_exp(-abs(x)))


def _extreme(name: str, integers: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda _, a, b: a.intrinsic(name, b) if a.dtype.kind == "f" else integers(a, b)


def _cast(op: ops.Cast, x: Value) -> Value:
    if op.dtype == BOOL:
        return x.equals(0) ^ 1
    if x.dtype.kind == "f" and op.dtype.kind != "f":
        x = x.to(I64 if op.dtype.itemsize == 8 else I32).frozen()
    return x.to(op.dtype).to(computed_as(op.dtype))


def _truncated_division(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient and remainder of integers. As in NumPy, dividing by zero gives zeros."""
    is_trivial = b.equals(0) | b.equals(-1)  # either can trap
    quotient = is_trivial.select(a * b, a / is_trivial.select(b.like(1), b))
    return quotient, b.equals(0).select(b, a - quotient * b)


def _floored_division(a: Value, b: Value) -> tuple[Value, Value]:
    quotient, rest = _truncated_division(a, b)
    overshot = (rest.equals(0) ^ 1) & ((rest ^ b) < 0)
    return overshot.select(quotient - 1, quotient), overshot.select(rest + b, rest)


def _mod(op: ops.Mod, a: Value, b: Value) -> Value:
    return (_truncated_division if op.truncated else _floored_division)(a, b)[1]


def _by(function: Callable[..., Any]) -> Callable[..., Value]:
    return lambda _, *inputs: function(*inputs)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda _, x, *others: x.intrinsic(name, *others)


_ANY_NUMBER: Formulas = {
    ops.Abs: _by(abs),
    ops.Neg: lambda _, x: -x,
    ops.Square: lambda _, x: x * x,
    ops.Add: lambda _, a, b: a + b,
    ops.Sub: lambda _, a, b: a - b,
    ops.Mul: lambda _, a, b: a * b,
    ops.SquaredDifference: lambda _, a, b: (a - b) * (a - b),
    ops.Maximum: _extreme("maximum", Value.at_least),
    ops.Minimum: _extreme("minimum", Value.at_most),
    ops.Equal: _by(Value.equals),
    ops.NotEqual: lambda _, a, b: a.equals(b) ^ 1,
    ops.Less: lambda _, a, b: a < b,
    ops.LessEqual: lambda _, a, b: a <= b,
    ops.Greater: lambda _, a, b: a > b,
    ops.GreaterEqual: lambda _, a, b: a >= b,
    ops.Cast: _cast,
}

ON_FLOATS: Formulas = _ANY_NUMBER | {
    ops.Clip: _clip,
    ops.LeakyRelu: lambda op, x: (x > 0).select(x, x * op.alpha),
    ops.PRelu: lambda _, a, b: (a >= 0).select(a, a * b),
    ops.Elu: lambda op, x: (x > 0).select(x, functions.expm1(x) * op.alpha),
    ops.Sigmoid: _by(activations.sigmoid),
    ops.Silu: lambda _, x: activations.sigmoid(x, times=x),
    ops.Tanh: _by(functions.tanh),
    ops.Softplus: _softplus,
    ops.HardSigmoid: lambda op, x: x.fma(op.alpha, op.beta).at_least(0).at_most(1),
    ops.HardSwish: lambda _, x: x * x.fma(1 / 6, 0.5).at_least(0).at_most(1),
    ops.Gelu: _gelu,
    ops.Sign: lambda _, x: (abs(x) > 0).select(x.like(1).intrinsic("copysign", x), x),
    ops.Sqrt: _intrinsic("sqrt"),
    ops.Rsqrt: lambda _, x: 1 / x.intrinsic("sqrt"),
    ops.Reciprocal: lambda _, x: 1 / x,
    ops.Exp: _by(functions.exp),
    ops.Log: _by(functions.log),
    ops.Erf: _by(functions.erf),
    ops.Log1p: _by(functions.log1p),
    ops.Sin: _by(functions.sine),
    ops.Cos: lambda _, x: functions.sine(x, is_cosine=True),
    ops.Atan: lambda _, x: functions.atan2(x, x.like(1)),
    ops.Atan2: _by(functions.atan2),
    ops.Floor: _intrinsic("floor"),
    ops.Ceil: _intrinsic("ceil"),
    ops.Round: _intrinsic("rint"),
    ops.Div: lambda _, a, b: a / b,
    ops.FloorDiv: lambda _, a, b: (a / b).intrinsic("floor"),
    ops.Pow: _intrinsic("pow"),
    ops.Quantize: lambda _, x: x,
    ops.Dequantize: lambda _, x: x,
}

# The formulas of `ON_FLOATS` that also take halves.
ON_HALVES = {
    *(ops.Abs, ops.Neg, ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum, ops.Clip),
    *(ops.LeakyRelu, ops.PRelu, ops.Sigmoid, ops.Silu, ops.HardSigmoid, ops.HardSwish),
}

ON_INTEGERS: Formulas = _ANY_NUMBER | {
    ops.Div: lambda _, a, b: _truncated_division(a, b)[0],
    ops.FloorDiv: lambda _, a, b: _floored_division(a, b)[0],
    ops.Mod: _mod,
}

ON_BOOLEANS: Formulas = {
    ops.Not: lambda _, x: x ^ 1,
    ops.And: lambda _, a, b: a & b,
    ops.Or: lambda _, a, b: a | b,
    ops.Xor: lambda _, a, b: a ^ b,
    ops.Equal: _by(Value.equals),
    ops.Cast: _cast,
}
