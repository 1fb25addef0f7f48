"""Work across the lanes of registers."""

from collections.abc import Callable, Sequence

from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import I32, Value


def lanes_below(count: Value, lanes: int) -> Value:
    """True in the first lanes, whose number is known only at run time."""
    return count.code.numbers(range(lanes), I32) < count.at_most(lanes).to(I32)


def load_first(start: Pointer, count: Value, lanes: int) -> Value:
    """Up to `count` elements, and then zeros."""
    zeros = start.code.number(0, start.dtype, lanes)
    arguments = f"ptr align 1 {start.name}", lanes_below(count, lanes), zeros
    return start.code.call(f"llvm.masked.load.{zeros.suffix}.p0", zeros, *arguments, pure=False)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Of as many registers as each has lanes."""
    lanes, rows = len(rows), list(rows)
    half = lanes // 2
    zips = [[start + n // 2 + n % 2 * lanes for n in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [rows[at].pick(order, rows[at + half]) for at in range(half) for order in zips]
    return rows


def lane_sums(rows: Sequence[Value]) -> Value:
    """Of as many registers as each has lanes: lane `n` is the sum of register `n`."""
    evens, odds = (range(first, 2 * len(rows), 2) for first in (0, 1))
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [a.pick(evens, b) + a.pick(odds, b) for a, b in pairs]
    return rows[0]


def across_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All the lanes combined, in every lane."""
    for distance in (1 << bit for bit in range(value.lanes.bit_length() - 1)):
        value = combine(value, value.pick([lane ^ distance for lane in range(value.lanes)]))
    return value
