"""Fixes the order of multiplies and their loads, for Arm cores that run in order.

These cannot start a 128-bit load beside a multiply. So each is split into a load of the low half,
a load of the high half into a general register, and a move, and each part follows a multiply.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import I64, Value
from shoal.backends.cpu_acc.targets import Core

_LATENCY = 2  # multiplies between a load or a move and the use of its result


@dataclass(eq=False)
class Load:
    """`count` elements, followed by zeros up to `lanes`. It has a `value` once it is placed."""

    pointer: Pointer
    count: int
    lanes: int
    may_split: bool = True
    value: Value = field(init=False)
    _high: Value = field(init=False)

    @property
    def splits(self) -> bool:
        return self.may_split and self.count * self.pointer.dtype.itemsize == 16

    def whole(self) -> None:
        self.value = self.pointer.load(self.count, self.lanes, in_place=True)

    def low_half(self) -> None:
        self.value = self.pointer.to(I64).load(1, in_place=True).pinned()

    def high_half(self) -> None:
        self._high = (self.pointer.to(I64) + 1).load(in_place=True).pinned()

    def join(self) -> None:
        both = self.value.pinned().pick([0, None]).with_lane(1, self._high)
        self.value = both.pinned().bits_as(self.pointer.dtype)


def place_loads(core: Core, uses: Sequence[Sequence[Load]]) -> list[list[Callable[[], None]]]:
    """For each multiply, given the loads that it uses, the parts of loads to put before it."""
    firsts: dict[Load, int] = {}
    for slot, loads in enumerate(uses):
        for load in loads:
            firsts.setdefault(load, slot)
    slots: defaultdict[int, list[Callable[[], None]]] = defaultdict(list)

    def free(slot: int) -> int:
        while slot > 0 and slots[slot]:
            slot -= 1
        return slot

    # From the last, so that each load is as late as it can be, and holds its register briefly.
    waiting: Load | None = None  # for a move that its low half can start beside
    waiting_for = 0
    for load, first in reversed(firsts.items()):
        move = free(first - _LATENCY)
        high = free(move - _LATENCY)
        if not (core.in_order and load.splits) or high <= 1:
            slots[max(free(first - _LATENCY - 1), 0)].insert(0, load.whole)
            continue
        slots[move].append(load.join)
        slots[high].append(load.high_half)
        if not core.loads_stall:
            slots[free(high - 1)].append(load.low_half)
            continue
        if waiting:
            slots[min(move, waiting_for - 1)].append(waiting.low_half)
        waiting, waiting_for = load, move
    if waiting:
        slots[0].append(waiting.low_half)
    return [slots[slot] for slot in range(len(uses))]
