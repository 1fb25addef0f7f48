"""`graph.ops.fixed_math` on registers of 32-bit lanes, bit for bit."""

import math

from shoal.backends.cpu_acc.codegen.instructions import doubling_high_product, rounding_shift
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.values import I32, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.graph.ops.fixed_math import constant
from shoal.graph.quantization import fixed_point


def multiply(x: Value, multiplier: Value, exponent: Value) -> Value:
    """`multiply_fixed`."""
    product = doubling_high_product(x << exponent.at_least(0), multiplier)
    return rounding_shift(product, (-exponent).at_least(0))


def rescale(x: Value, scale: float, shift: int = 0) -> Value:
    """By `scale * 2**shift`."""
    multiplier, exponent = fixed_point(scale)
    return multiply(x, x.like(multiplier), x.like(exponent + shift))


def leading_zeros(x: Value) -> Value:
    return x.code.call(f"llvm.ctlz.{x.suffix}", x, x, "i1 false")


def inverse_sqrt(x: Value) -> tuple[Value, Value]:
    times, pairs = doubling_high_product, (leading_zeros(x) - 3) >> 1
    scaled = (pairs < 0).select(x >> 2, x << (pairs * 2).at_least(0))
    half, estimate = ((scaled >> 1) + 1) >> 1, x.like(constant(1, 3))
    for _ in range(5):
        cube = times(times(estimate, estimate), estimate).intrinsic("sshl.sat", 6)
        better = times(estimate, x.like(constant(1.5, 3))) - times(half, cube)
        estimate = better.intrinsic("sshl.sat", 3)
    multiplier = times(estimate, x.like(constant(math.sqrt(0.5)))) << (pairs - 11).at_least(0)
    return (x > 1).select(multiplier, constant(1)), (x > 1).select((pairs - 11).at_most(0), 0)


def lookup(table: TensorView, x: Value) -> Value:
    """Entries of an int16 table that has one for every int16 value, from the lowest up."""
    assert isinstance(x.code, Kernel)
    index = (x.frozen() + 2**15) & 0xFFFF
    pairs = x.code.pointer(table).to(I32).lookup(index >> 1)  # x86 gathers nothing narrower
    return pairs << (((index & 1) ^ 1) << 4) >> 16
