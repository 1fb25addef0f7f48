"""Functions in fixed point, rounded step by step as TFLite rounds them.

Values are int64 arrays that hold numbers of 32 or 16 `bits`. "Qn" has n integer bits.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from shoal.graph.ir import Array
from shoal.graph.quantization import rounding_shift


def constant(real: float, integer_bits: int = 0, bits: int = 32) -> int:
    """Saturating, so that 1 is the largest number in Q0."""
    return min(round(real * 2.0 ** (bits - 1 - integer_bits)), 2 ** (bits - 1) - 1)


def shift_left(x: Array, shift: ArrayLike, bits: int = 32) -> Array:
    """Saturating."""
    limit = 2 ** (bits - 1)
    return np.asarray(np.minimum(np.maximum(np.left_shift(x, shift), -limit), limit - 1))


def times(a: ArrayLike, b: ArrayLike, bits: int = 32) -> Array:
    """Qm times Qn gives Q(m + n)."""
    product = np.multiply(a, b, dtype=np.int64)
    return shift_left((product + 2 ** (bits - 2)) >> (bits - 1), 0, bits)


def bit_length(x: Array) -> Array:
    return np.asarray(np.frexp(x)[1], np.int64)


def exp_of_negative(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """`exp(x)` in Q0, for `x <= 0`."""
    fraction_bits = bits - 1 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    rest = (x & (quarter - 1)) - quarter
    quarters = rest - x
    result = _exp_within_a_quarter(rest << integer_bits, bits)
    for power in range(-2, min(integer_bits, 5)):
        shrunk = times(result, constant(math.exp(-(2.0**power)), 0, bits), bits)
        result = np.where(quarters >> (fraction_bits + power) & 1, shrunk, result)
    result = np.where(x < constant(-32, integer_bits, bits), 0, result)
    return np.where(x == 0, constant(1, 0, bits), result)


def _exp_within_a_quarter(x: Array, bits: int) -> Array:
    """For `-1/4 <= x < 0` in Q0: four terms of the series around -1/8."""
    t = x + constant(1 / 8, 0, bits)
    square = times(t, t, bits)
    higher = rounding_shift(times(square, square, bits), 2) + times(square, t, bits)
    series = t + rounding_shift(times(higher, constant(1 / 3, 0, bits), bits) + square, 1)
    centre = constant(math.exp(-1 / 8), 0, bits)
    return shift_left(centre + times(centre, series, bits), 0, bits)


def two_over_one_plus(x: Array, bits: int = 32) -> Array:
    """`2 / (1 + x)` in Q2, for `x` in Q0, by three Newton steps."""
    half = (x + 2 ** (bits - 1)) >> 1
    estimate = constant(48 / 17, 2, bits) + times(half, constant(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = constant(1, 2, bits) - times(half, estimate, bits)
        estimate = estimate + shift_left(times(estimate, error, bits), 2, bits)
    return np.asarray(estimate)


def reciprocal(x: Array) -> tuple[Array, Array]:
    """For positive integers, `r` in Q0 and `n` with `1 / x = r / 2**n`."""
    length = bit_length(x)
    return shift_left(two_over_one_plus((x << (32 - length)) - 2**31), 1), length - 1


def inverse_sqrt(x: Array) -> tuple[Array, Array]:
    """For integers, the multipliers and exponents of `1 / sqrt(max(x, 1))`."""
    pairs = (29 - bit_length(x)) // 2  # of bits, which bring x to between 2**27 and 2**29
    half = rounding_shift(np.where(pairs < 0, x >> -2 * pairs, x << 2 * pairs) >> 1, 1)
    estimate = np.full_like(x, constant(1, 3))
    for _ in range(5):
        cube = shift_left(times(times(estimate, estimate), estimate), 6)
        estimate = shift_left(times(estimate, constant(1.5, 3)) - times(half, cube), 3)
    multipliers = times(estimate, constant(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return np.where(x > 1, multipliers, constant(1)), np.where(x > 1, np.minimum(pairs - 11, 0), 0)


def logarithm(x: Array) -> Array:
    """`log(x)` in Q5, for `x >= 1` in Q12.

    It splits `x` into a power of `sqrt(2)` and a rest, and fits a rational function to the rest.
    """
    root, centre = constant(0.5**0.5), constant(0.5**0.25)
    zeros, other_zeros = 31 - bit_length(x), 31 - bit_length(times(x, root))
    rest = np.minimum(shift_left(times(x << zeros, root), 1), shift_left(x, other_zeros))
    quarters = np.maximum(4 * (11 - zeros) + 1, 4 * (12 - other_zeros) - 1)  # of a bit
    mean, t = (rest + centre + 1) >> 1, 2 * (rest - centre)
    square, k = times(t, t), 2**0.25
    numerator = times(t, rest) + times(times(t, square), constant(11 / 240 * k))
    series = constant(2 / k - k) + t + times(constant(k / 20), square)
    inverse = shift_left(two_over_one_plus(times(mean, series) + times(constant(k / 4), t)), 1)
    whole = times(quarters << 23, constant(math.log(2)))  # in Q6
    return shift_left(whole + times(rounding_shift(numerator, 6), inverse), 1)


def sigmoid16(x: Array) -> Array:
    """From Q3 to Q0, in 16 bits."""
    return np.asarray(_sigmoids()[x + 2**15])


def tanh16(x: Array, integer_bits: int) -> Array:
    """To Q0, in 16 bits."""
    return np.asarray(_tanhs(integer_bits)[x + 2**15])


# A recurrent layer asks for a few values at a time, so it pays to work out all of them once.
@cache
def _sigmoids() -> Array:
    x = np.arange(-(2**15), 2**15)
    upper = shift_left(two_over_one_plus(exp_of_negative(-abs(x), 3, 16), 16), 1, 16)
    return np.select([x > 0, x < 0], [upper, 2**15 - 1 - upper], 2**14)


@cache
def _tanhs(integer_bits: int) -> Array:
    x = np.arange(-(2**15), 2**15)
    quotient = two_over_one_plus(exp_of_negative(-abs(x), integer_bits + 1, 16), 16)
    return np.asarray(np.sign(x) * shift_left(quotient - constant(1, 2, 16), 2, 16))
