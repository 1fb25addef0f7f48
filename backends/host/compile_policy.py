"""Runs a dynamic graph on GpuAcc, which compiles for fixed shapes, without a compile for each.

A new shape runs on the board's CPU until that has cost about as much as compiling it would.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, repeat

from shoal.backends.backend import Program
from shoal.backends.cache import DiskCache
from shoal.backends.host.specialization import KEPT_SHAPES, Bound, has_empty_tensor, run_batch
from shoal.backends.lru import LruCache
from shoal.graph.ir import Array, Graph
from shoal.graph.serialization import fingerprint
from shoal.graph.shapes.binding import bind, binding_key
from shoal.graph.work import work

log = logging.getLogger(__name__)

WATCHED_SHAPES = 4096
# For each node, in the units of `work`, of which a core does about twenty billion a second.
COMPILING_WORK = 500_000_000


class CompileOnDemand:
    """Compiles the first shape at once, and those that an earlier process compiled.

    `on_cpu` gives a program for all shapes. `name` stands for the backend in the disk cache.
    """

    def __init__(
        self,
        graph: Graph,
        compile_fixed: Callable[[Graph], Program],
        on_cpu: Callable[[], Program],
        name: str,
    ) -> None:
        self._graph, self._compile_fixed, self._on_cpu = graph, compile_fixed, cache(on_cpu)
        self._name = f"{name} {fingerprint(graph)}"
        self._compiled = LruCache[Bound](KEPT_SHAPES)
        self._waits = LruCache[Iterator[bool]](WATCHED_SHAPES)
        self._earned = DiskCache("shapes")
        self._lock = threading.Lock()

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self._program(arrays)(*arrays)

    def batch(self, items: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
        groups = groupby(items, self._program)
        return [result for program, group in groups for result in run_batch(program, list(group))]

    def close(self) -> None:
        self._compiled.clear()

    def _program(self, arrays: Sequence[Array]) -> Program:
        key, bound = binding_key(self._graph, arrays), partial(bind, self._graph, arrays)
        with self._lock:
            if key not in self._compiled and (
                len(self._compiled) == KEPT_SHAPES  # or the shapes would displace each other
                or next(self._waits.get(key, lambda: self._wait(key, bound())), False)
            ):
                return self._on_cpu()
            return self._compiled.get(key, lambda: self._compile(key, bound()))

    def _wait(self, key: Hashable, graph: Graph) -> Iterator[bool]:
        """One turn for each call that is to run on the CPU."""
        if has_empty_tensor(graph):  # which its kernels do not take
            return repeat(True)
        if not self._compiled or self._earned.get(f"{self._name} {key}") is not None:
            return iter(())
        calls = COMPILING_WORK * len(graph.nodes) // sum(map(work, graph.nodes), 1)
        log.info("%d call(s) of shape %s will run on the CPU before it is compiled", calls, key)
        return repeat(True, calls)

    def _compile(self, key: Hashable, graph: Graph) -> Bound:
        program = Bound(graph, self._compile_fixed)
        self._earned.put(f"{self._name} {key}", b"")
        return program
