"""The exponentials that follow most layers, in as few instructions as a target allows.

They are exact for an argument that is off by a rounding. `Exp` itself is held to more than that.
"""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Polynomial

from shoal.backends.cpu_acc.codegen import functions
from shoal.backends.cpu_acc.codegen.values import F32, Value
from shoal.graph.ir import Array

_LOG2_E = math.log2(math.e)
_EVERY_LANE, _CURRENT_ROUNDING, _DOWNWARD = "i16 -1", "i32 4", "i32 9"


def sigmoid(x: Value, times: Value | float = 1) -> Value:
    if not _scales_by_powers(x):
        return functions.sigmoid(x, times)
    return x.like(times) / (_power_of_two(x * -_LOG2_E) + 1)


def decay(x: Value) -> Value:
    """`exp(x)` for `x <= 0`."""
    return _power_of_two(x * _LOG2_E) if _scales_by_powers(x) else functions.bounded_exp(x)


def gelu(x: Value) -> Value:
    """`x` times the normal distribution's area below it, from the area of the nearer tail."""
    if _scales_by_powers(x):
        tail = _power_of_two(functions.horner(abs(x), (_log_of_tail() * _LOG2_E).tolist()))
    else:
        tail = functions.bounded_exp(functions.horner(abs(x), _log_of_tail().tolist()))
    return x * (x < 0).select(tail, 1 - tail)


def _scales_by_powers(x: Value) -> bool:
    return x.code.target.is_avx512 and (x.dtype, x.lanes) == (F32, 16)


def _power_of_two(x: Value) -> Value:
    """These two instructions take infinities and NaNs rightly, so `x` needs no bounds."""
    prefix, rest = "llvm.x86.avx512.mask", (x, _EVERY_LANE, _CURRENT_ROUNDING)
    fraction = x.code.call(f"{prefix}.reduce.ps.512", x, x, _DOWNWARD, *rest)
    power = functions.horner(fraction, _power_of_fraction())
    return x.code.call(f"{prefix}.scalef.ps.512", x, power, x, *rest)


@cache
def _power_of_fraction() -> list[float]:
    """It is exact at 0, so that the sigmoid of 0 is a half."""
    return [1, *functions.fit(lambda x: (2**x - 1) / x, 0, 1, 4)]


@cache
def _log_of_tail() -> Array:
    """Closest where the tail is largest. At this degree it goes on falling past the fitted part."""
    x = np.linspace(0, 6, 601)
    tail = np.vectorize(math.erfc)(x * math.sqrt(0.5)) / 2
    return Polynomial.fit(x, np.log(tail), 8, w=np.sqrt(tail)).convert().coef
