"""Integer operations on one register of 32-bit lanes, by each target's own instructions."""

from collections.abc import Sequence
from itertools import starmap

import numpy as np

from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import I8, I16, I32, I64, Value, join
from shoal.graph.ir import DType

_DOWNWARD = "i32 9"  # x86's rounding mode 1, with exceptions suppressed


def x86(name: str, like: Value, *arguments: Value) -> Value:
    """An SSE2 instruction, in the form for the target's registers."""
    forms = {16: f"sse2.{name}.128", 32: f"avx2.{name}", 64: f"avx512.{name}.512"}
    if name == "pmadd.wd":
        forms |= {16: "sse2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
    elif name == "pmaddubs.w":
        forms[32] = "avx2.pmadd.ub.sw"
    return like.code.call("llvm.x86." + forms[like.code.target.vector_bytes], like, *arguments)


def neon(name: str, first: Value, *others: Value) -> Value:
    return first.intrinsic(f"aarch64.neon.{name}", *others)


def doubling_high_product(a: Value, b: Value) -> Value:
    """The rounded product of two Q31 numbers, which are not both -1."""
    if a.code.target.is_arm:
        return neon("sqrdmulh", a, b)
    wide_a, wide_b = a.bits_as(I64), b.bits_as(I64)
    halves = (wide_a << 32 >> 32) * (wide_b << 32 >> 32), (wide_a >> 32) * (wide_b >> 32)
    even, odd = (
        ((halves[0] + 2**30).to("u8") >> 31).bits_as(I32),
        (halves[1] + 2**30 << 1).bits_as(I32),
    )
    return even.pick([lane + lane % 2 * a.lanes for lane in range(a.lanes)], odd)


def rounding_shift(x: Value, shift: Value) -> Value:
    """Divides by `2**shift`, with ties away from zero."""
    if x.code.target.is_arm:
        return neon("srshl", x.intrinsic("sadd.sat", (x & -shift) >> 31), -shift)
    mask = (x.like(1) << shift) - 1
    return (x >> shift) + ((x & mask) > (mask >> 1) - (x >> 31)).to(I32)


def saturate(x: Value, dtype: DType) -> Value:
    limits = np.iinfo(dtype)
    return x.at_least(limits.min).at_most(limits.max)


def narrow(vectors: Sequence[Value], dtype: DType) -> Value:
    """Up to four registers as one vector of 8-bit integers, saturated."""
    code, lanes = vectors[0].code, vectors[0].lanes
    if code.target.is_arm:
        return saturate(saturate(join(vectors), I16).to(I16), dtype).to(dtype)
    a, b, c, d = (*vectors, *[vectors[-1]] * 3)[:4]
    words = code.number(0, I16, 2 * lanes)
    low, high = x86("packssdw", words, a, b), x86("packssdw", words, c, d)
    packed = x86(
        "packsswb" if dtype == I8 else "packuswb", code.number(0, dtype, 4 * lanes), low, high
    )
    # Each 16 bytes of the result hold four lanes of each input.
    order = [4 * quad + vector for vector in range(4) for quad in range(lanes // 4)]
    return packed.bits_as(I32).pick(order).bits_as(dtype)


def lookup_byte(table: Pointer, indices: Value) -> Value:
    """Entries of a table of 256 bytes, by the low byte of each index, on x86."""
    code = indices.code
    if code.target.is_avx512:
        quarters = [(table.to(I32) + start).load(16) for start in range(0, 64, 16)]
        permute, words = "llvm.x86.avx512.vpermi2var.d.512", indices >> 2
        low, high = (code.call(permute, words, quarters[n], words, quarters[n + 1]) for n in (0, 2))
        entries = (indices & 128).equals(0).select(low, high) >> (indices << 3 & 24)
    else:
        return table.lookup(indices.frozen() & 255).to(I32)
    return entries << 24 >> 24 if table.dtype == I8 else entries & 255


def lookup_bytes(table: Pointer, keys: Value) -> Value:
    """Entries of a table of 256 bytes for a register of bytes, on Arm."""
    entries = keys.code.number(0, table.dtype, 16)
    for start in range(0, 256, 64):
        registers = [(table + (start + n)).load(16) for n in range(0, 64, 16)]
        name, kept = ("tbx4", [entries]) if start else ("tbl4", [])
        arguments = *kept, *registers, keys - start
        entries = keys.code.call(f"llvm.aarch64.neon.{name}.v16i8", entries, *arguments)
    return entries


def dot4(sums: Value, data: Value, weights: Value) -> Value:
    """Adds to each lane four products of bytes. Weights are signed, and on Arm so is the data."""
    if sums.lanes > (lanes := sums.code.target.lanes):
        parts = (
            (sums.part(at, lanes), data.part(4 * at, 4 * lanes), weights.part(4 * at, 4 * lanes))
            for at in range(0, sums.lanes, lanes)
        )
        return join(list(starmap(dot4, parts)))
    if sums.code.target.is_arm:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    else:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}"
    return sums.code.call(name, sums, sums, data, weights)


def interleave(rows: Sequence[Value]) -> Value:
    """32-bit lanes that each have one byte from each of four vectors. On Arm, 4 or 8 of them."""
    lanes, dtype = rows[0].lanes, rows[0].dtype
    if rows[0].code.target.is_arm:
        a, b, c, d = (row.bits_as(I32).part(0, 4).opaque().bits_as(dtype) for row in rows)
        return _zip(_zip(a, b, 8).bits_as(I16), _zip(c, d, 8).bits_as(I16), lanes).bits_as(dtype)
    # Only whole lanes cross between the 16-byte parts of a register cheaply.
    parts, joined = range(lanes // 4), join(rows).bits_as(I32).opaque()
    words = joined.pick([row * len(parts) + p for p in parts for row in range(4)])
    order = [16 * p + 4 * row + byte for p in parts for byte in range(4) for row in range(4)]
    return words.bits_as(dtype).pick(order)


def _zip(a: Value, b: Value, count: int) -> Value:
    """The first `count` lanes of each, in turn."""
    return a.pick([lane // 2 + lane % 2 * a.lanes for lane in range(2 * count)], b)


def fma_down(a: Value, b: Value, addend: Value) -> Value:
    """Rounds toward minus infinity, as does `floor_to_int`. Both need AVX-512."""
    return a.code.call("llvm.x86.avx512.vfmadd.ps.512", a, a, b, addend, _DOWNWARD)


def floor_to_int(x: Value) -> Value:
    zeros = x.code.number(0, I32, x.lanes)
    return x.code.call("llvm.x86.avx512.mask.cvtps2dq.512", zeros, x, zeros, "i16 -1", _DOWNWARD)
