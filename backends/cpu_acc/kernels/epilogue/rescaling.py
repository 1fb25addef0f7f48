"""From sums to a quantised output's units, bit for bit as `graph.quantization` rounds."""

import numpy as np
from numpy.typing import ArrayLike

from shoal.backends.cpu_acc.codegen.functions import ROUNDER
from shoal.backends.cpu_acc.codegen.instructions import (
    doubling_high_product,
    floor_to_int,
    fma_down,
    neon,
    rounding_shift,
    saturate,
)
from shoal.backends.cpu_acc.codegen.values import F32, F64, I16, I32, I64, Value
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue, Register, Stage
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, Node, Tensor
from shoal.graph.ops.numeric import NO_CLAMP, Clamped
from shoal.graph.quantization import Rounding, fixed_points, multiply_fixed, short_multipliers

ANY_SUM = (-(2**31), 2**31 - 1)
_SHORT = 32_000  # fits 16 bits with any zero point of a byte
_SATURATED = 2**20  # beyond every quantised type, and exact in float32


def clamp(node: Node) -> Stage:
    """The node's fused clamp, on its real or its stored values. Storing saturates by itself."""
    op, output = node.op, node.output
    bounds, limits = op.clamp if isinstance(op, Clamped) else NO_CLAMP, NO_CLAMP
    if output.dtype.kind in "iu":
        limits = np.iinfo(output.dtype).min, np.iinfo(output.dtype).max
    if output.quantization and isinstance(op, Clamped):
        bounds = op.stored_bounds(output)

    def stage(_: Register, value: Value) -> Value:
        value = value.at_least(bounds[0]) if bounds[0] > limits[0] else value
        return value.at_most(bounds[1]) if bounds[1] < limits[1] else value

    return stage


def requantize(
    target: Target,
    epilogue: Epilogue,
    node: Node,
    scales: ArrayLike,
    rounding: Rounding,
    sums: tuple[ArrayLike, ArrayLike] = ANY_SUM,
    is_first: bool = False,
) -> Stage:
    """Rescales sums in this range, adds the zero point and clamps. Sums may come as floats.

    With `is_first`, the epilogue's present stages follow it directly. If those make bytes of its
    results, on Arm it gives 16 bits, so that two registers go on as one.
    """
    zero = node.output.quantized.zero_point
    reach = np.max(np.abs(np.array(sums)).max(0) * np.asarray(scales))
    if rounding == "double":
        op = node.op
        drops_negatives = isinstance(op, Clamped) and op.stored_bounds(node.output)[0] >= zero
        known = sums if node.output.dtype.itemsize == 1 else None
        rescale = fixed_multiplier(target, epilogue, *fixed_points(scales), known, drops_negatives)
    elif rounding == "wide":
        rescale = _in_int64(epilogue, scales)
    elif rounding == "single":
        rescale = _in_float64(epilogue, scales, is_bounded=reach < _SATURATED)
    else:
        rescale = _in_float32(epilogue, scales, is_bounded=reach < _SATURATED)
    clamped = clamp(node)
    if is_first and target.is_arm and epilogue.begins_by_saturating:

        def in_16_bits(register: Register, value: Value) -> Value:
            result = rescale(register, value)
            if reach < _SHORT:
                return clamped(register, result.to(I16) + zero)
            return clamped(register, saturate(result, I16).to(I16).intrinsic("sadd.sat", zero))

        return in_16_bits
    # Layers that go on to a sum or an activation differ in little else, and can share their code.
    offset = epilogue.constant(zero, I32) if epilogue.stages else lambda _: zero
    return lambda register, value: clamped(register, rescale(register, value) + offset(register))


def fixed_multiplier(
    target: Target,
    epilogue: Epilogue,
    multipliers: ArrayLike,
    exponents: ArrayLike,
    sums: tuple[ArrayLike, ArrayLike] | None = None,
    drops_negatives: bool = False,
) -> Stage:
    """`multiply_fixed`. With `sums`, results past 8 bits need only stay past them."""
    multipliers, exponents = np.asarray(multipliers), np.asarray(exponents)
    # Whatever is multiplied by zero may be shifted by anything.
    exponents = np.where(multipliers == 0, -1, exponents)
    if target.is_avx512 and sums is not None:
        terms = _float_terms(multipliers, -exponents, *map(np.asarray, sums))
        if terms is not None:
            return _by_two_fmas(epilogue, terms, drops_negatives)
    multiplier = epilogue.constant(multipliers, I32)
    left = epilogue.constant(np.maximum(exponents, 0), I32)
    shift = _shift(target, epilogue, np.maximum(-exponents, 0), drops_negatives)

    def stage(register: Register, value: Value) -> Value:
        value = value.to(I32) << left(register) if (exponents > 0).any() else value.to(I32)
        return shift(register, doubling_high_product(value, multiplier(register)))

    return stage


def _shift(target: Target, epilogue: Epilogue, shifts: Array, drops_negatives: bool) -> Stage:
    """Divides a product by `2**shifts`, with ties away from zero."""
    if not (shifts.all() or (target.is_arm and drops_negatives)):
        right = epilogue.constant(shifts, I32)
        return lambda register, product: rounding_shift(product, right(register))
    amount = epilogue.constant(-shifts if target.is_arm else shifts - 1, I32)

    def stage(register: Register, product: Value) -> Value:
        nudged = product if drops_negatives else product + (product >> 31)
        if target.is_arm:
            return neon("srshl", nudged, amount(register))
        return ((nudged >> amount(register)) + 1) >> 1

    return stage


def quantize(real: Value, output: Tensor, rounding: Rounding) -> Value:
    """`Quantization.quantize`, short of saturating."""
    steps = real / output.quantized.scale
    rounded = round_ties_even(steps) if rounding == "float" else round_ties_away(steps)
    return rounded + output.quantized.zero_point


def round_ties_even(x: Value, is_bounded: bool = False) -> Value:
    x = x if is_bounded else _bounded(x)
    return (x + ROUNDER).bits_as(I32) - int(np.float32(ROUNDER).view(np.int32))


def round_ties_away(x: Value, is_bounded: bool = False) -> Value:
    if x.code.target.is_arm:
        x = x if is_bounded else x.intrinsic("maxnum", -_SATURATED).at_most(_SATURATED)
        if x.dtype != F32:
            return x.intrinsic("round").to(I32)
        like = x.code.number(0, I32, x.lanes)
        return x.code.call(f"llvm.aarch64.neon.fcvtas.{like.suffix}.{x.suffix}", like, x)
    below_half = x.like(float(np.nextafter(x.dtype.type(0.5), 0)))
    return ((x if is_bounded else _bounded(x)) + below_half.intrinsic("copysign", x)).to(I32)


def _bounded(x: Value) -> Value:
    """NaN becomes the lowest value."""
    return (x > -_SATURATED).select(x, -_SATURATED).at_most(_SATURATED)


def _in_float32(epilogue: Epilogue, scales: ArrayLike, is_bounded: bool) -> Stage:
    scale = epilogue.constant(scales, F32)
    return lambda register, value: round_ties_even(value.to(F32) * scale(register), is_bounded)


def _in_float64(epilogue: Epilogue, scales: ArrayLike, is_bounded: bool) -> Stage:
    scale = epilogue.constant(scales, F64)
    return lambda register, value: round_ties_away(value.to(F64) * scale(register), is_bounded)


def _in_int64(epilogue: Epilogue, scales: ArrayLike) -> Stage:
    multipliers, exponents = fixed_points(scales)
    multiplier = epilogue.constant(short_multipliers(multipliers), I64)
    shift = epilogue.constant(np.maximum(14 - exponents, 0), I64)

    def stage(register: Register, value: Value) -> Value:
        rounded = ((value.to(I64) * multiplier(register) >> shift(register)) + 1) >> 1
        return rounded.at_least(-_SATURATED).at_most(_SATURATED).to(I32)

    return stage


def _float_terms(multipliers: Array, shifts: Array, low: Array, high: Array) -> Array | None:
    """The numbers for `_by_two_fmas`, or None if it would not be exact for every channel.

    Rounding twice is `floor(sum * scale + 1/2 + sign(sum) * 2**-(shift + 1))`. The scale splits
    into a multiple of 2**-24 and a rest. While the rest's term stays below 1, rounding it down
    loses only bits that the other term lacks, so the floor is unchanged.
    """
    scales = np.ldexp(multipliers.astype(np.float64), -31 - shifts)
    coarse = np.rint(scales * 2**24) / 2**24
    nudge = np.ldexp(0.5, -shifts)
    is_small = np.maximum(-low, high) < 2**23
    is_exact = (shifts >= 1) & ((shifts <= 14) | (shifts <= 18) & is_small)
    # A dead channel has a tiny scale, a huge bias, and always the same result.
    first, last = (multiply_fixed(end, multipliers, -shifts).clip(-256, 256) for end in (low, high))
    is_flat = (first == last) & (shifts >= 1)
    if not (is_exact | is_flat).all():
        return None
    slopes = coarse * is_exact, (scales - coarse) * is_exact
    return np.array([*slopes, *(np.where(is_exact, 0.5 + n, first) for n in (nudge, -nudge))])


def _by_two_fmas(epilogue: Epilogue, terms: Array, drops_negatives: bool) -> Stage:
    coarse, fine, above = (epilogue.constant(term, F32) for term in terms[:3])
    below = None if drops_negatives else epilogue.constant(terms[3], F32)

    def stage(register: Register, value: Value) -> Value:
        sums, offset = value.to(F32), above(register)
        if below:
            offset = (sums < 0).select(below(register), offset)
        rest = fma_down(sums, fine(register), offset)
        return floor_to_int(fma_down(sums, coarse(register), rest))

    return stage
