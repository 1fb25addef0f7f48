"""Multiplies packed codes by bytes. Each block's integer sums are scaled, and added as floats."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.instructions import dot4, neon, x86
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import F32, I8, I16, I32, U8, Index, Value
from shoal.backends.cpu_acc.kernels.blockwise.rounding import BASE, RoundedInput
from shoal.backends.cpu_acc.kernels.blockwise.weights import VECTORS, PackedWeights
from shoal.backends.cpu_acc.kernels.multiply_add import byte_products
from shoal.backends.cpu_acc.targets import Target

_RUN = 32  # elements: so many products of a byte and four bits fit sums of 16 bits
_AHEAD, _LINE = 2048, 64  # bytes


def tile_heights(target: Target, digits: int) -> tuple[int, ...]:
    """Each digit of each row has integer sums of its own."""
    if target.has_dot_products and target.registers == 32:
        return (6, 3, 1) if digits == 1 else (2, 1)
    return (3, 1) if digits == 1 else (1,)


def multiply(
    kernel: Kernel, weights: PackedWeights, x: RoundedInput, panel: Index, rows: Sequence[Index]
) -> list[Value]:
    """The panel's registers for each row."""
    op, lanes = weights.op, kernel.target.lanes
    results = [Variable(kernel.number(0, F32, lanes)) for _ in range(len(rows) * VECTORS)]
    run = min(op.block, _RUN)
    for block in kernel.range(0, weights.blocks):
        digits = [x.digits_at(kernel, row, block, n) for row in rows for n in range(x.length)]
        sums = [Variable(kernel.number(0, I32, lanes)) for _ in range(len(digits) * VECTORS)]
        for first in kernel.range(0, op.block, run):
            codes = weights.codes_at(kernel, panel, block, first // (32 // op.bits))
            _add_run(sums, codes, [start + first for start in digits], run, op.bits)
        for (at, row), vector in product(enumerate(rows), range(VECTORS)):
            scales, zeros = weights.parameters(kernel, panel, block, vector)
            scale, total = ((x.totals_at(kernel, row, block) + n).load() for n in range(2))
            own = sums[vector::VECTORS][at * x.length : (at + 1) * x.length]
            parts = (part.value.to(F32) for part in reversed(own))
            joined = reduce(lambda low, high: low.fma(1 / BASE, high), parts)
            centred = (_code_offset(kernel.target, op.bits) - zeros).fma(total, joined)
            result = results[at * VECTORS + vector]
            result.value = centred.fma(scales * scale, result.value)
    return [result.value for result in results]


def _code_offset(target: Target, bits: int) -> int:
    """Arm's dot product takes signed bytes."""
    return 128 if bits == 8 and target.is_arm and target.has_dot_products else 0


def _add_run(
    sums: Sequence[Variable], codes: Pointer, digits: Sequence[Pointer], run: int, bits: int
) -> None:
    target = codes.code.target
    words = run * bits // 32
    for line in range(0, words * VECTORS * target.vector_bytes, _LINE):
        (codes.to(U8) + (_AHEAD + line)).prefetch()
    kind = _Dots if target.has_dot_products else _ArmPairs if target.is_arm else _Pairs
    # Without dot products, a code of 8 bits is two of 4.
    halves = (0, 4) if bits == 8 and not target.has_dot_products else (0,)
    for half in halves:
        adders = [kind(total.value) for total in sums]
        for step, (word, shift) in enumerate(product(range(words), range(0, 8, bits))):
            starts = (codes + (word * VECTORS + at) * target.lanes for at in range(VECTORS))
            loaded = (start.load(target.lanes).bits_as(U8) for start in starts)
            fields = [_field(each, shift + half, bits // len(halves)) for each in loaded]
            for row, start in enumerate(digits):
                data = _repeated(start.to(I32), step)
                for adder, field in zip(adders[row * VECTORS :], fields, strict=False):
                    adder.add(field, data)
        for total, adder in zip(sums, adders, strict=True):
            total.value = adder.total(1 << half)


def _field(codes: Value, shift: int, bits: int) -> Value:
    if bits == 8:
        return codes ^ _code_offset(codes.code.target, bits)
    return (codes >> shift) & ((1 << bits) - 1)


def _repeated(words: Pointer, index: int) -> Value:
    """Four bytes in every lane. Arm's dot product takes them from a lane of a wider load."""
    target = words.code.target
    if target.is_arm and target.has_dot_products:
        return (words + index // 4 * 4).to(I32).load(4).pick([index % 4] * 4).bits_as(I8)
    return (words + index).load().splat(target.lanes).bits_as(I8)


class _Dots:
    """Adds four products of a code and a signed byte to each lane of the sums."""

    def __init__(self, sums: Value) -> None:
        self._sums = sums

    def add(self, codes: Value, data: Value) -> None:
        self._sums = dot4(self._sums, codes, data)

    def total(self, factor: int) -> Value:
        return self._sums


class _Pairs(_Dots):
    """Through sums of 16 bits, each of two neighbouring products."""

    def __init__(self, sums: Value) -> None:
        self._sums, self._pairs = sums, sums.code.number(0, I16, 2 * sums.lanes)

    def add(self, codes: Value, data: Value) -> None:
        if "avx2" in codes.code.target.features:
            products = x86("pmaddubs.w", self._pairs, codes, data)
        else:
            a, b = codes.bits_as(I16), data.bits_as(I16)
            products = (a & 255) * (b << 8 >> 8) + (a >> 8) * (b >> 8)
        self._pairs = (self._pairs + products).opaque()

    def total(self, factor: int) -> Value:
        return self._sums + x86("pmadd.wd", self._sums, self._pairs, self._pairs.like(factor))


class _ArmPairs(_Dots):
    """Through sums of 16 bits, in one register for each half of the lanes."""

    def __init__(self, sums: Value) -> None:
        self._sums, self._halves = sums, [sums.code.number(0, I16, 8)] * 2

    def add(self, codes: Value, data: Value) -> None:
        self._halves = [
            (half + byte_products(data, codes, first)).opaque()
            for half, first in zip(self._halves, (0, 8), strict=True)
        ]

    def total(self, factor: int) -> Value:
        pairs = neon("addp", *self._halves)
        name = "llvm.aarch64.neon.saddlp.v4i32.v8i16"
        return self._sums + pairs.code.call(name, self._sums, pairs) * factor
