"""A compiled subgraph of symbolic sizes. For a new shape it only rewrites its tables' numbers."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import NoReturn

import numpy as np

from shoal.backends.cpu_acc.kernels import tables
from shoal.backends.cpu_acc.runtime.linker import LinkedSchedule, Tables
from shoal.backends.cpu_acc.runtime.program import NativeProgram
from shoal.backends.cpu_acc.runtime.task_runner import CALL_WORDS, TaskListField
from shoal.backends.cpu_acc.runtime.thread_pool import ThreadPool
from shoal.backends.cpu_acc.scheduling.formulas import Formulas
from shoal.backends.cpu_acc.scheduling.row_tiling import Piece
from shoal.backends.cpu_acc.scheduling.schedule import Schedule
from shoal.graph.ir import Array, Graph
from shoal.graph.shapes.guards import Guards
from shoal.graph.shapes.symbolic import Trace

log = logging.getLogger(__name__)

Items = Sequence[Sequence[Array]]


def overflowed() -> NoReturn:
    raise OverflowError("a value is beyond the range of half precision")


class SymbolicProgram:
    """After the inputs, it takes the values of the symbols, as one more array.

    `link` compiles for the active trace, and is called for sizes that break the guards of all
    schedules so far. `direct` is as in `NativeProgram`.
    """

    def __init__(
        self,
        graph: Graph,
        linked: LinkedSchedule,
        link: Callable[[], LinkedSchedule],
        pool: ThreadPool,
        direct: Callable[[], "SymbolicProgram"],
    ) -> None:
        self._graph, self._link, self._pool, self._direct = graph, link, pool, cache(direct)
        self._variants = [_Variant(graph, linked, pool)]
        self._sizes: bytes | None = None
        self._lock = threading.Lock()
        self.working_bytes = 0

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.batch([arrays])[0]

    def batch(self, items: Items) -> list[list[Array]]:
        """The items are all of one shape."""
        try:
            with self._lock:
                self._resize(items[0][-1])
                if len(items) == 1:
                    return [self._program(*items[0][:-1], *self._tables)]
                return self._program.batch([(*arrays[:-1], *self._tables) for arrays in items])
        except OverflowError:
            if len(items) > 1:  # one by one, so that no result depends on its batch
                return [self(*arrays) for arrays in items]
        with Trace(items[0][-1].tolist()).active():
            return self._direct().batch(items)

    def _resize(self, sizes: Array) -> None:
        if sizes.tobytes() == self._sizes:
            return
        self._sizes, values = None, sizes.tolist()
        variant = next((each for each in self._variants if each.guards.hold(values)), None)
        if variant is None:
            log.info("it is scheduled again, as %s fails", self._variants[0].guards.broken(values))
            with Trace(values).active():
                self._variants.append(variant := _Variant(self._graph, self._link(), self._pool))
        self._program, self._tables = variant.at(values)
        self._sizes, self.working_bytes = sizes.tobytes(), self._program.working_bytes


class _Variant:
    """One schedule. Shapes that are about as much work share one division of it among threads."""

    def __init__(self, graph: Graph, linked: LinkedSchedule, pool: ThreadPool) -> None:
        self._linked, self._pool = linked, pool
        self._formulas = formulas = Formulas(linked.schedule)
        self.guards = Guards(formulas.sizing.symbols, formulas.sizing.guards)
        nodes = list(graph.walk())
        self._tables = [
            (getattr(tables, function), nodes[position], formulas.places(sizes))
            for function, position, sizes in formulas.sizing.tables
        ]
        self._programs: dict[int, _Resizable] = {}

    def at(self, values: Sequence[int]) -> tuple[NativeProgram, list[Array]]:
        numbers = self._formulas.evaluate(values)
        work = int(numbers[self._formulas.cycles]).bit_length() * (self._pool.threads > 1)
        if work not in self._programs:
            linked = self._linked.with_numbers(self._formulas.at(values))
            self._programs[work] = _Resizable(linked, self._pool, self._formulas)
        self._programs[work].resize(numbers)
        computed = [make(node, *numbers[sizes].tolist()) for make, node, sizes in self._tables]
        return self._programs[work], computed


class _Resizable(NativeProgram):
    """The tables that were made for one shape, with the place of each of their formulas."""

    def __init__(self, linked: LinkedSchedule, pool: ThreadPool, formulas: Formulas) -> None:
        super().__init__(linked, pool, overflowed)
        schedule, places = formulas.schedule, formulas.places
        addresses = (address for call in schedule.calls for address in call.arguments)
        self._offsets = places(offset for *_, offset in addresses)
        self._bases = linked.pairs[:, 1] - [
            offset for call in linked.schedule.calls for *_, offset in call.arguments
        ]
        self._memory = places([schedule.arena_bytes, schedule.scratch_bytes])
        self._array_bytes = places(formulas.array_bytes)
        self._shapes = [
            (places(shape).tolist(), np.dtype(name)) for shape, name in schedule.outputs
        ]
        lists = [self._alone] if self._one is self._alone else [self._alone, self._one]
        self._ranges = [_Ranges(each, linked.schedule, formulas) for each in lists]

    def resize(self, numbers: Array) -> None:
        arena_bytes, scratch_bytes = numbers[self._memory].tolist()
        self.working_bytes = arena_bytes + scratch_bytes
        self._pool.reserve(self.working_bytes)
        self._linked.pairs[:, 1] = self._bases + numbers[self._offsets]
        for ranges in self._ranges:
            ranges.stretch(numbers)
            ranges.tables.fields[TaskListField.ARENA_BYTES] = arena_bytes
            ranges.tables.array_bytes[:] = numbers[self._array_bytes]
        sizes = numbers.tolist()
        self._outputs = [(tuple(sizes[at] for at in shape), dtype) for shape, dtype in self._shapes]


class _Ranges:
    """The rows and parts of each piece of work keep their share of the whole."""

    def __init__(self, tables: Tables, fixed: Schedule, formulas: Formulas) -> None:
        self.tables = tables
        symbolic = dict(zip(map(id, fixed.calls), formulas.schedule.calls, strict=True))
        calls = [piece.call for piece in tables.pieces if isinstance(piece, Piece)]
        wholes = (
            (own.rows, own.rows, own.parts, own.parts) for own in (symbolic[id(c)] for c in calls)
        )
        self._places = formulas.places(size for sizes in wholes for size in sizes).reshape(-1, 4)
        self._wholes = np.array([(c.rows, c.rows, c.parts, c.parts) for c in calls]).reshape(-1, 4)
        self._words = tables.calls.reshape(-1, CALL_WORDS)[:, 1:5]
        self._ends = self._words.copy()
        self._grains = np.array([(c.grain, c.grain, 1, 1) for c in calls]).reshape(-1, 4)
        self._grains[self._ends == self._wholes] = 1

    def stretch(self, numbers: Array) -> None:
        ends = self._ends * numbers[self._places] // self._wholes
        self._words[:] = ends - ends % self._grains
