"""A subgraph on a chip with two kinds of core, each of which has its own program."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from shoal.backends.backend import Program
from shoal.backends.cpu_acc.cores import ThreadGroup, stay_on
from shoal.backends.host.resources import machine_memory
from shoal.graph.ir import Array, Graph

SLOWNESS = 4  # a little core's time for an item over a big one's, until it has been measured
_SECOND_COPY = 1 / 32  # of the machine's memory, at most

Items = Sequence[Sequence[Array]]


class BigLittleProgram:
    """Little cores take whole items of a batch, since sharing a layer would hold up the big."""

    def __init__(self, programs: Sequence[Program], groups: Sequence[ThreadGroup]) -> None:
        (self._big, self._little), (self._big_group, self._little_group) = programs, groups
        self._slowness: float = SLOWNESS

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self._big(*arrays)

    def __getattr__(self, name: str) -> Any:
        """Whatever else the big cores' program does with one item."""
        return getattr(self._big, name)

    def batch(self, items: Items) -> list[Sequence[Array]]:
        big, little = self._big_group, self._little_group
        count = little_share(len(items), big.threads, little.threads, self._slowness)
        if not count:  # so that one slow measurement does not leave them idle for ever
            self._slowness = min(self._slowness, (self._slowness + SLOWNESS) / 2)
            return _timed(self._big, items)[0]
        with ThreadPoolExecutor(1, "CpuAcc", stay_on, (little.cpus,)) as thread:
            pending = thread.submit(_timed, self._little, items[:count])
            rest, big_seconds = _timed(self._big, items[count:])
            first, little_seconds = pending.result()
        big_turn = big_seconds * big.threads / len(rest)
        little_turn = little_seconds / math.ceil(count / little.threads)
        self._slowness = (self._slowness + little_turn / big_turn) / 2
        return first + rest


def has_room_for_two(graph: Graph) -> bool:
    """Code for another kind of core may pack all the weights again, in its own order."""
    weights = {t.name: t.nbytes for node in graph.nodes for t in node.inputs if t.value is not None}
    return sum(weights.values()) <= _SECOND_COPY * machine_memory()


def little_share(items: int, big: int, little: int, slowness: float) -> int:
    """How many items the little cores should take for the batch to end soonest. Never all."""

    def turns(count: int) -> float:
        return max(math.ceil(count / little) * slowness, (items - count) / big)

    return min(range(0, items, little), key=turns, default=0)


def _timed(program: Any, items: Items) -> tuple[list[Sequence[Array]], float]:
    start = perf_counter()
    return program.batch(items), perf_counter() - start
