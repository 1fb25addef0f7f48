"""Transcendental functions of float32 vectors, good to a few units in the last place.

The sigmoid also takes halves.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from shoal.backends.cpu_acc.codegen.code import Code, Variable
from shoal.backends.cpu_acc.codegen.values import F16, F32, F64, I16, I32, I64, Value

ROUNDER = 1.5 * 2**23  # adding it rounds a small float, and leaves the integer in the low bits
_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact


@cache
def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients, constant first, of a polynomial that is near the function on a range."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return [float(c) for c in series.convert(kind=Polynomial).coef]


def horner(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _expm1_over_x(x: float) -> float:
    return math.expm1(x) / x if x else 1


def _exp2m1_over_x(x: float) -> float:
    return math.log(2) * _expm1_over_x(math.log(2) * x)


def _exp_parts(x: Value) -> tuple[Value, Value, Value]:
    """For `x <= 89`: `exp(x) = scale * (1 + rest * slope)`. The scale ends at 0 and inf."""
    exponent, rest, slope = _reduced(x.at_least(-88))
    return (exponent << 23).bits_as(F32), rest, slope


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """As `_exp_parts`, with the scale as a biased exponent in the low bits of an integer."""
    biased = x.fma(math.log2(math.e), ROUNDER + 127)
    power = biased - (ROUNDER + 127)
    rest = power.fma(_LN2_HIGH - math.log(2), power.fma(-_LN2_HIGH, x))
    slope = horner(rest, fit(_expm1_over_x, -0.35, 0.35, 4))
    return biased.bits_as(I32), rest, slope


def exp(x: Value) -> Value:
    """The scale is two factors, as one float cannot hold it at either end of the range."""
    exponent, rest, slope = _reduced(x.at_least(-104).at_most(89))
    both = exponent + 127
    first, second = ((part << 23).bits_as(F32) for part in (both >> 1, both - (both >> 1)))
    return rest.fma(slope, 1) * first * second


def bounded_exp(x: Value) -> Value:
    """For `x <= 0`."""
    scale, rest, slope = _exp_parts(x)
    return scale * rest.fma(slope, 1)


def expm1(x: Value) -> Value:
    """For `x <= 0`."""
    scale, rest, slope = _exp_parts(x)
    return scale.fma(rest * slope, scale - 1)


def sigmoid(x: Value, times: Value | float = 1) -> Value:
    if x.dtype == F16:
        return x.like(times) / _one_plus_exp_of_halves(-x)
    # `exp(-x)` as a power of two: exact for an argument that is off by a rounding.
    bounded, rounder = x.at_least(-89).at_most(88), ROUNDER + 127
    biased = bounded.fma(-math.log2(math.e), rounder)
    fraction = bounded.fma(-math.log2(math.e), rounder - biased)
    power = horner(fraction, [1, *fit(_exp2m1_over_x, -0.5, 0.5, 4)])
    return x.like(times) / (biased.bits_as(I32) << 23).bits_as(F32).fma(power, 1)


def _one_plus_exp_of_halves(x: Value) -> Value:
    """As in `_exp_parts`, the scale ends at 0 and inf, and no arithmetic overflows."""
    x, rounder = x.at_least(-10.5).at_most(11), 1.5 * 2**10 + 15
    biased = x.fma(math.log2(math.e), rounder)
    rest = (biased - rounder).fma(-math.log(2), x)
    scale = (biased.bits_as(I16) << 10).bits_as(F16)
    return scale.fma(rest.fma(horner(rest, fit(_expm1_over_x, -0.35, 0.35, 2)), 1), 1)


def tanh(x: Value) -> Value:
    fall = expm1(abs(x) * -2)
    return (fall / (fall + 2)).intrinsic("copysign", x)


def _log_erfc_over_x(x: float) -> float:
    return math.log(math.erfc(x)) / x


def erf(x: Value) -> Value:
    size = abs(x).at_most(4)
    return expm1(size * horner(size, fit(_log_erfc_over_x, 0, 4, 10))).intrinsic("copysign", x)


def log(x: Value) -> Value:
    is_tiny = x < 2.0**-126
    bits = is_tiny.select(x * 2.0**23, x).bits_as(I32)
    power = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    fraction = (bits - (power << 23)).bits_as(F32)  # between sqrt(1/2) and sqrt(2)
    ratio = (fraction - 1) / (fraction + 1)
    series = ratio * horner(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    result = is_tiny.select(power - 23, power).to(F32).fma(math.log(2), series)
    at_edge = (x > 0).select(x, x.equals(0).select(x.like(-math.inf), math.nan))
    return ((x > 0) & (x < math.inf)).select(result, at_edge)


def log1p(x: Value) -> Value:
    """The logarithm of the rounded sum, corrected for what that lost."""
    rounded = x + 1
    is_plain = (rounded > 0) & (rounded < math.inf)
    return log(rounded) + is_plain.select((x - (rounded - 1)) / rounded, 0)


def _atan_over_root(x: float) -> float:
    return math.atan(math.sqrt(x)) / math.sqrt(x)


def atan2(up: Value, across: Value) -> Value:
    a, b = abs(up), abs(across)
    ratio = a.equals(b).select((a > 0).select(a.like(1), 0), (a > b).select(b / a, a / b))
    angle = ratio * horner(ratio * ratio, fit(_atan_over_root, 0, 1, 8))
    angle = (a > b).select(math.pi / 2 - angle, angle)
    return (across.bits_as(I32) < 0).select(math.pi - angle, angle).intrinsic("copysign", up)


def _sin_over_root(x: float) -> float:
    return math.sin(math.sqrt(x)) / math.sqrt(x)


def sine(x: Value, is_cosine: bool = False) -> Value:
    """Multiples of pi are taken off in float64. The C library gets what is too large for that."""
    code, wide, shift = x.code, x.to(F64), 0.5 * is_cosine
    assert isinstance(code, Code)
    biased = wide.fma(1 / math.pi, shift) + 1.5 * 2**52
    rest = (biased - 1.5 * 2**52 - shift).fma(-math.pi, wide).to(F32)
    value = rest * horner(rest * rest, fit(_sin_over_root, 0, (math.pi / 2) ** 2, 5))
    result = Variable((value.bits_as(I32) ^ biased.bits_as(I64).to(I32) << 31).bits_as(F32))
    is_large = (abs(x).frozen() > 2.0**20).to(I32)
    largest = code.call(f"llvm.vector.reduce.or.{is_large.suffix}", is_large.lane(0), is_large)
    with code.when(largest > 0):
        exact = x.intrinsic("cos" if is_cosine else "sin")
        result.value = (is_large > 0).select(exact, result.value)
    return result.value
