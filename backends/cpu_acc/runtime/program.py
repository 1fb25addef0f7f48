"""A compiled subgraph of fixed shapes, ready to be called."""

from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter

import numpy as np

from shoal.backends.backend import RepeatedCall
from shoal.backends.cpu_acc.runtime.linker import LinkedSchedule
from shoal.backends.cpu_acc.runtime.thread_pool import ThreadPool
from shoal.backends.cpu_acc.scheduling.row_tiling import Piece
from shoal.backends.cpu_acc.scheduling.tasks import MOST_TASKS, make_task_list
from shoal.backends.cpu_acc.targets import AMPLE_CACHE
from shoal.graph.ir import Array

_WORTH_SHARING = 1_000_000  # cycles: below this, waking a worker costs more than it saves
_MOST_LOST = 1.15  # how much longer threads may compute, to have one working set between them


class NativeProgram:
    """`direct` gives the same subgraph without Winograd's method, for the items that need it."""

    def __init__(
        self, linked: LinkedSchedule, pool: ThreadPool, direct: Callable[[], "NativeProgram"]
    ) -> None:
        schedule = linked.schedule
        if schedule.may_overflow:  # it keeps the graph alive
            self._direct = cache(direct)
        cycles = sum(call.cycles for calls, *_ in schedule.chains for call in calls)
        self._shares = pool.group.shares_items and pool.threads > 1 and cycles > _WORTH_SHARING
        self._items = 0 if self._shares else 1
        self._task_list = make_task_list(schedule, 1)
        shared = make_task_list(schedule, pool.threads) if self._shares else self._task_list
        # For each thread that has an item of its own.
        self.working_bytes = schedule.arena_bytes + max(
            self._task_list.scratch_bytes, shared.scratch_bytes
        )
        self._shares_batches = (
            self._shares
            and pool.group.core.cache_bytes < min(self.working_bytes, AMPLE_CACHE)
            and shared.cycles(pool.threads) * pool.threads < _MOST_LOST * cycles
        )
        pool.reserve(self.working_bytes)
        self._linked, self._pool = linked, pool
        self._outputs = [(tuple(shape), np.dtype(dtype)) for shape, dtype in schedule.outputs]
        self._alone = linked.tables(self._task_list.phases)
        self._one = linked.tables(shared.phases) if self._shares else self._alone
        self._repeated: RepeatedCall | None = None

    def __call__(self, *arrays: Array) -> list[Array]:
        outputs = []  # here, each call and comprehension would cost a small model 2%
        for shape, dtype in self._outputs:
            outputs.append(np.empty(shape, dtype))
        if self._pool.run(self._one.address, (*arrays, *outputs), self._items):
            return outputs
        return self._direct()(*arrays)

    def repeated(self, arrays: Sequence[Array]) -> RepeatedCall:
        """For inputs like these, which it has just run."""
        if self._repeated is None:
            inputs, kept = (
                [(a.shape, a.dtype) for a in arrays],
                (self._linked, self._one, self._pool),
            )
            self._repeated = self._pool.repeated(
                self._one.address, self._items, inputs, self._outputs, kept
            )
        return self._repeated

    def into(self, outputs: Sequence[Array], arrays: Sequence[Array]) -> None:
        """Writes into the caller's arrays, which must be dense and of the right sizes."""
        if not self._pool.run(self._one.address, (*arrays, *outputs), self._items):
            self._direct().into(outputs, arrays)

    def batch(self, items: Sequence[Sequence[Array]]) -> list[list[Array]]:
        """Each thread takes whole items, if its cache can hold one. Any left over are shared."""
        if self._shares_batches:
            return [self(*arrays) for arrays in items]
        spread = len(items) - len(items) % self._pool.threads * self._shares
        results = [self._new_outputs() for _ in range(spread)]
        for first in range(0, spread, MOST_TASKS):
            chunk = range(first, min(first + MOST_TASKS, spread))
            arrays = tuple(a for at in chunk for a in (*items[at], *results[at]))
            if not self._pool.run(self._alone.address, arrays, len(chunk)):
                for at in chunk:  # one by one, so that no result depends on its batch
                    self.into(results[at], items[at])
        return results + [self(*arrays) for arrays in items[spread:]]

    def profile(self, *arrays: Array) -> list[tuple[Sequence[str], float]]:
        """The seconds that each kernel takes on one thread, with the nodes that it computes."""
        outputs = self._new_outputs()
        arguments, (task,) = (*arrays, *outputs), self._task_list.phases[0]
        times: dict[int, tuple[Sequence[str], float]] = {}
        for piece, tables in [(piece, self._linked.tables([[[piece]]])) for piece in task]:
            start = perf_counter()
            self._pool.run(tables.address, arguments, 1)
            seconds = perf_counter() - start
            if isinstance(piece, Piece):  # a chain comes back to each of its calls
                nodes, before = times.get(id(piece.call), (piece.call.nodes, 0))
                times[id(piece.call)] = nodes, before + seconds
        return list(times.values())

    def _new_outputs(self) -> list[Array]:
        return [np.empty(shape, dtype) for shape, dtype in self._outputs]
