"""Functions of single elements, and casts."""

import math
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, choice, converts, fixed
from shoal.graph.importers.onnx.tensors import element_type
from shoal.graph.ir import DType, Op, Tensor

_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1
    Floor Greater HardSwish Less Log Log1p Mul Neg Not Or PRelu Reciprocal Round Sigmoid Sign Sin
    Sinh Softplus Sqrt Sub Tan Tanh Xor"""

PLAIN: dict[str, Op] = {kind: Op.registry[kind]() for kind in _SAME_NAME.split()} | {
    "BitwiseAnd": ops.BitAnd(),
    "BitwiseOr": ops.BitOr(),
    "BitwiseXor": ops.BitXor(),
    "GreaterOrEqual": ops.GreaterEqual(),
    "LessOrEqual": ops.LessEqual(),
    "Relu": ops.Clip(0.0),
    "Where": ops.Select(),
}

_ROUND_MODES = ("up", "down", "nearest")  # they apply only to float8_e8m0fnu
_PARAMETRIC = {"Elu": ops.Elu, "HardSigmoid": ops.HardSigmoid, "LeakyRelu": ops.LeakyRelu}


def activation(kind: str, *parameters: float) -> ops.Unary:
    """An activation that another operator names in an attribute."""
    if kind in _PARAMETRIC or kind == "Clip":
        return _PARAMETRIC.get(kind, ops.Clip)(*parameters)  # type: ignore[no-any-return]
    if not isinstance(op := PLAIN.get(kind), ops.Unary):
        raise UnsupportedUse(f"the activation {kind} is not supported")
    return op


@converts(*PLAIN)
def plain(o: Operation, *inputs: Tensor) -> Tensor:
    return o.apply(PLAIN[o.call.kind], *inputs)


@converts("Equal")
def equal(o: Operation, a: Tensor, b: Tensor) -> Tensor:
    """Settled at once where it can be, since a branch on it may decide a tensor's rank."""
    return o.full(True, bool, *a.dims) if o.are_same_sizes(a, b) else o.apply(ops.Equal(), a, b)


@converts(*_PARAMETRIC)
def parametric(
    o: Operation, x: Tensor, alpha: float | None = None, beta: float | None = None
) -> Tensor:
    given = {name: v for name, v in {"alpha": alpha, "beta": beta}.items() if v is not None}
    return o.apply(_PARAMETRIC[o.call.kind](**given), x)


@converts("Sum", "Max", "Min", "Mean")
def variadic(o: Operation, *inputs: Tensor) -> Tensor:
    op = {"Max": ops.Maximum(), "Min": ops.Minimum()}.get(o.call.kind, ops.Add())
    result = reduce(lambda a, b: o.apply(op, a, b), inputs)
    return o.compute(ops.Div(), result, len(inputs)) if o.call.kind == "Mean" else result


@converts("Pow")
def power(o: Operation, x: Tensor, exponent: Tensor) -> Tensor:
    return o.apply(ops.Pow(), x, o.cast(exponent, x.dtype) if x.dtype.kind == "f" else exponent)


@converts("Mod")
def mod(o: Operation, a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return o.apply(ops.Mod(bool(fmod)), a, b)


@converts("BitShift")
def bit_shift(o: Operation, x: Tensor, count: Tensor, direction: str) -> Tensor:
    is_left = choice(direction, "LEFT", "RIGHT") == "LEFT"
    return o.apply(ops.ShiftLeft() if is_left else ops.ShiftRight(), x, count)


@converts("BitwiseNot")
def bitwise_not(o: Operation, x: Tensor) -> Tensor:
    return o.apply(ops.BitXor(), x, o.constant(~np.zeros((), x.dtype)))


@converts("Clip")
def clip(o: Operation, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    bounds = (-math.inf if min is None else min, math.inf if max is None else max)
    if x.dtype.kind == "f" and not any(isinstance(b, Tensor) and b.value is None for b in bounds):
        low, high = (float(fixed(bound).item()) for bound in bounds)
        return o.apply(ops.Clip(low, high), x)
    for op, bound in (ops.Maximum(), min), (ops.Minimum(), max):
        if bound is not None:
            x = o.apply(op, x, o.scalar(o.tensor(bound, x.dtype)))
    return x


@converts("Gelu")
@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(o: Operation, x: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    is_approximate = choice(approximate, "none", "tanh") == "tanh" or o.call.kind == "FastGelu"
    return o.apply(ops.Gelu(is_approximate), o.apply(ops.Add(), x, bias) if bias else x)


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(o: Operation, x: Tensor, alpha: float = 1.702) -> Tensor:
    return o.apply(ops.Mul(), x, o.apply(ops.Sigmoid(), o.compute(ops.Mul(), x, alpha)))


@converts("IsNaN")
def is_nan(o: Operation, x: Tensor) -> Tensor:
    return o.apply(ops.NotEqual(), x, x)


@converts("IsInf")
def is_inf(o: Operation, x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = x if x.dtype.itemsize >= 4 else o.cast(x, np.float32)
    if detect_negative and detect_positive:
        x = o.apply(ops.Abs(), x)
    wanted = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return o.compute(ops.Equal(), x, wanted)


@converts("Cast")
def cast(o: Operation, x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    choice(round_mode, *_ROUND_MODES)
    return converted(o, x, element_type(to), saturate)


@converts("CastLike")
def cast_like(
    o: Operation, x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    choice(round_mode, *_ROUND_MODES)
    return converted(o, x, o.file_type(like), saturate)


def converted(o: Operation, x: Tensor, dtype: DType, saturate: int) -> Tensor:
    if dtype == ml_dtypes.float8_e8m0fnu:
        raise UnsupportedUse(f"rounding to {dtype} is not supported")
    if dtype == o.file_type(x) == np.float16:
        return x
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)
        x = o.apply(ops.Clip(-largest, largest), o.cast(x, np.float32))
    if x.dtype == dtype != o.file_type(x):  # it was widened already, but must not pass for float16
        return o.apply(ops.Identity(), x)
    return o.cast(x, dtype)


@converts("BitCast")
def bit_cast(o: Operation, x: Tensor, to: int) -> Tensor:
    return o.apply(ops.BitCast(element_type(to)), o.cast(x, o.file_type(x)))


@converts("Identity")
def identity(o: Operation, x: Any) -> Any:
    return x


@converts("Dropout")
def dropout(
    o: Operation, x: Tensor, ratio: Any = None, training: Tensor | None = None, seed: int = 0
) -> list[Tensor]:
    if training and fixed(training).any() and (ratio is None or fixed(ratio).any()):
        raise UnsupportedUse("training is not supported")
    return [x, o.full(1, bool if o.call.opset >= 10 else x.dtype, o.shape(x))]
