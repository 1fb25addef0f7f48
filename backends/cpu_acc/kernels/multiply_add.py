"""The innermost step of a matrix product, for each type of number on each target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shoal.backends.cpu_acc.codegen.instructions import dot4, x86
from shoal.backends.cpu_acc.codegen.values import I8, I16, I32, I64, U8, Value
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, DType

_FEW_ROWS = 64

Step = Callable[[Value, Value, Value], Value]


@dataclass(frozen=True)
class MultiplyAdd:
    """`step(sums, data, weights)` adds `depth` products to each lane of the sums.

    A register of sums is for `rows` rows of the result. It takes `instructions` to do.
    With `products`, each multiplies an equal piece of the registers and adds that to the result of
    the one before, and the step gets the last result as its weights.
    """

    data: DType
    weights: DType
    sums: DType
    depth: int
    step: Step
    instructions: int = 1
    rows: int = 1
    products: tuple[Step, ...] = ()

    @property
    def pieces(self) -> int:
        return max(len(self.products), 1)

    def add(self, sums: Value, data: Value, weights: Value) -> Value:
        carried = weights
        for product in self.products:
            carried = product(carried, data, weights)
        return self.step(sums, data, carried)

    def lanes(self, target: Target) -> int:
        return target.vector_bytes // self.sums.itemsize

    @property
    def splits(self) -> bool:
        """Whether a lane's share of the data is a whole lane wide, so that lanes can differ."""
        return self.depth * self.data.itemsize == self.sums.itemsize

    def spread(self, loaded: Sequence[Value], unit: int, split: int, lanes: int) -> Value:
        """The data for a step, from what was loaded of its rows: one unit, repeated."""
        if self.rows == 2:
            first, second = (row.bits_as(I64) for row in loaded)
            return first.pick([unit, first.lanes + unit], second).bits_as(self.data)
        if self.products:
            pairs = [(2 * unit + half) * split + n % split for half in (0, 1) for n in range(lanes)]
            return loaded[0].bits_as(I16).pick(pairs).bits_as(self.data)
        words = loaded[0].bits_as(I32) if self.depth > 1 else loaded[0]
        return words.pick([unit * split + lane % split for lane in range(lanes)]).bits_as(self.data)


def _fused(sums: Value, data: Value, weights: Value) -> Value:
    return weights.fma(data, sums)


def _in_pairs(sums: Value, data: Value, weights: Value) -> Value:
    return sums + x86("pmadd.wd", sums, data, weights.to(I16))


def _in_pairs_of_pairs(sums: Value, data: Value, weights: Value) -> Value:
    ones = sums.code.number(1, I16, 2 * sums.lanes)
    return _in_pairs(sums, x86("pmaddubs.w", ones, data, weights), ones)


def _widening(sums: Value, data: Value, weights: Value) -> Value:
    return sums + sums.code.call("llvm.aarch64.neon.smull.v4i32", sums, weights.to(I16), data)


def byte_products(data: Value, weights: Value, first: int) -> Value:
    # Given two plain halves, LLVM numbers all of the block's instructions, for each multiply.
    halves = weights.part(first, 8), data.bits_as(I64).part(first // 8, 1).bits_as(I8)
    return data.code.call("llvm.aarch64.neon.smull.v8i16", data.code.number(0, I16, 8), *halves)


def _low_products(_: Value, data: Value, weights: Value) -> Value:
    return byte_products(data, weights, 0)


def _high_products(low: Value, data: Value, weights: Value) -> Value:
    return low + byte_products(data, weights, 8)


def _add_pairs(sums: Value, _: Value, products: Value) -> Value:
    return sums + sums.code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", sums, products)


def _dot(sums: Value, data: Value, weights: Value) -> Value:
    # Arm can take a lane of only its last operand, and x86 wants the unsigned one first.
    return dot4(sums, weights, data) if sums.code.target.is_arm else dot4(sums, data, weights)


def _two_by_two(sums: Value, data: Value, weights: Value) -> Value:
    return sums.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", sums, sums, data, weights)


def for_floats(target: Target, dtype: DType) -> MultiplyAdd:
    return MultiplyAdd(dtype, dtype, dtype, 1, _fused, 2 if target.name == "sse2" else 1)


def for_words(target: Target) -> MultiplyAdd:
    """For 8-bit integers less their zero points, which take 16 bits."""
    if target.is_arm:
        return MultiplyAdd(I16, I16, I32, 1, _widening)
    return MultiplyAdd(I16, I16, I32, 2, _in_pairs, instructions=2)


def for_bytes(target: Target, rows: int) -> MultiplyAdd:
    if target.dot == "i8mm" and rows > 1:
        return MultiplyAdd(I8, I8, I32, 8, _two_by_two, rows=2)
    if target.has_dot_products:
        return MultiplyAdd(I8 if target.is_arm else U8, I8, I32, 4, _dot)
    return for_words(target)


def for_weights(target: Target, rows: int, weights: Array) -> MultiplyAdd:
    """The best for integer `weights [O, ...]`, which so many rows use."""
    low, high = int(weights.min()), int(weights.max())
    if target.dot == "widen" and high - low < 256 and _pairs_fit(weights):
        return MultiplyAdd(I8, I8, I32, 4, _add_pairs, 3, products=(_low_products, _high_products))
    madd = for_bytes(target, rows) if high - low < 256 else for_words(target)
    if madd.data != I16 or low < -128 or high > 127:
        return madd
    if "avx2" in target.features and max(-low, high) <= 64:
        # x86 multiplies bytes without VNNI too, but saturates pairs. Weights of 7 bits never do.
        return MultiplyAdd(U8, I8, I32, 4, _in_pairs_of_pairs, instructions=3)
    # For few rows, widening the weights costs less than fetching them wide.
    return replace(madd, weights=I8) if rows <= _FEW_ROWS else madd


def byte_offset(weights: Array) -> int:
    """What to subtract from weights so that they fit a byte."""
    return max(int(weights.max()) - 127, 0) + min(int(weights.min()) + 128, 0)


def _pairs_fit(weights: Array) -> bool:
    """Two products overflow 16 bits only if all four factors are -128. They are 2 to 8 apart."""
    is_lowest = weights.reshape(len(weights), -1) == byte_offset(weights) - 128
    is_lowest = is_lowest[is_lowest.any(1)]  # most models have none
    return not any((is_lowest[:, gap:] & is_lowest[:, :-gap]).any() for gap in (2, 4, 8))
