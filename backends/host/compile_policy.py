"""Runs a dynamic graph on a built-in backend without compiling for every new shape.

Inputs are padded to one of a few capacities where that is sound. Otherwise, a shape is interpreted
until that has cost about as much as compiling it would.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

from shoal.backends.backend import Program
from shoal.backends.cache import DiskCache
from shoal.backends.cpu_ref import CpuRef
from shoal.backends.host.specialization import KEPT_SHAPES, Bound, run_batch
from shoal.backends.lru import LruCache
from shoal.graph.errors import BackendError, ModelError
from shoal.graph.ir import Array, Graph, Known
from shoal.graph.serialization import fingerprint
from shoal.graph.shapes.binding import bind, binding_key
from shoal.graph.shapes.lengths import Pattern, capacity, pattern_of
from shoal.graph.shapes.padding import Padding
from shoal.graph.work import work

log = logging.getLogger(__name__)

KEPT_CAPACITIES = 64
WATCHED_SHAPES = 4096
# For each node, in the units of `work`, of which the interpreter does a billion or two a second.
COMPILING_WORK = 50_000_000
INTERPRETING_WORK = 200_000


class _Request(NamedTuple):
    program: Program
    arrays: Sequence[Array]
    finish: Callable[[Sequence[Array]], Sequence[Array]] = list


class CompileOnDemand:
    """The program. `name` tells this backend from others in the disk cache."""

    def __init__(self, graph: Graph, compile_fixed: Callable[[Graph], Program], name: str) -> None:
        self._graph = graph
        name = f"{name} {fingerprint(graph)}"
        self._exact = _Programs(compile_fixed, f"{name} exact", KEPT_SHAPES, free=1)
        self._padded = _Programs(compile_fixed, f"{name} padded", KEPT_CAPACITIES, KEPT_CAPACITIES)
        self._paddings = LruCache[Padding | None](KEPT_CAPACITIES)
        self._refused: set[Hashable] = set()  # capacities that could not be compiled
        self._interpreted = CpuRef().compile(graph)
        self._lock = threading.Lock()
        # Most jobs have one shape. For a small model, looking it up would be a fifth of the time.
        self._first: tuple[list[tuple[int, ...]], Bound] | None = None
        self._takes_sizes = any(tensor.known is Known.VALUE for tensor in graph.inputs)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        if first := self._first_for(arrays):
            return first(*arrays)
        program, inputs, finish = self._call(arrays)
        return finish(program(*inputs))

    def batch(self, items: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
        if self._first and all(map(self._first_for, items)):
            return self._first[1].batch(items)
        calls = list(map(self._call, items))
        groups = defaultdict(list)
        for call in calls:
            groups[call.program].append(call.arrays)
        results = {program: iter(run_batch(program, group)) for program, group in groups.items()}
        return [call.finish(next(results[call.program])) for call in calls]

    def for_shapes_of(self, arrays: Sequence[Array]) -> Program:
        """The quickest way to run items like this one, until this is closed."""
        first = self._first_for(arrays)
        return first.innermost(len(arrays)) if first else self

    def close(self) -> None:
        self._first = None
        self._exact.kept.clear()
        self._padded.kept.clear()

    def _first_for(self, arrays: Sequence[Array]) -> Bound | None:
        first = self._first
        return first[1] if first and first[0] == [array.shape for array in arrays] else None

    def _call(self, arrays: Sequence[Array]) -> _Request:
        key = binding_key(self._graph, arrays)
        with self._lock:
            if key not in self._exact.kept and (call := self._padded_call(arrays)):
                return call
            try:
                program = self._exact.get(key, partial(bind, self._graph, arrays))
            except BackendError:
                if all(array.size for array in arrays):
                    raise
                program = None  # kernels take no empty tensors, and there is nothing to compute
            if program and not (self._first or self._takes_sizes):
                self._first = [array.shape for array in arrays], program
            return _Request(program or self._interpreted, arrays)

    def _padded_call(self, arrays: Sequence[Array]) -> _Request | None:
        pattern, lengths = pattern_of(self._graph, arrays)
        key = pattern, tuple(map(capacity, lengths))
        if not lengths or key in self._refused:
            return None
        padding = self._paddings.get(pattern, partial(self._padding, pattern))
        if padding is None or (padded := padding.pad(arrays, lengths)) is None:
            return None
        try:
            program = self._padded.get(key, partial(padding.at, lengths))
        except (BackendError, ModelError) as error:
            log.info("lengths of %s are not padded: %s", lengths, error)
            self._refused.add(key)
            return None
        if program is None:
            return _Request(self._interpreted, arrays)
        return _Request(program, padded, partial(padding.crop, lengths=lengths))

    def _padding(self, pattern: Pattern) -> Padding | None:
        try:
            return Padding(self._graph, pattern)
        except ModelError as error:
            log.info("inputs are not padded: %s", error)
            return None


class _Programs:
    """Compiles the first `free` shapes at once, and those that an earlier process compiled."""

    def __init__(
        self, compile_fixed: Callable[[Graph], Program], name: str, limit: int, free: int
    ) -> None:
        self.kept = LruCache[Bound](limit)
        self._compile_fixed, self._name, self._free = compile_fixed, name, free
        self._waits = LruCache[Iterator[bool]](WATCHED_SHAPES)
        self._earned = DiskCache("shapes")

    def get(self, key: Hashable, fixed: Callable[[], Graph]) -> Bound | None:
        """None while the shape is not worth compiling."""
        if key not in self.kept and next(
            self._waits.get(key, lambda: self._wait(key, fixed)), False
        ):
            return None
        return self.kept.get(key, lambda: self._compile(key, fixed()))

    def _wait(self, key: Hashable, fixed: Callable[[], Graph]) -> Iterator[bool]:
        """One turn for each call that is to be interpreted."""
        if self._free or self._earned.get(f"{self._name} {key}") is not None:
            return iter(())
        nodes = fixed().nodes
        calls = COMPILING_WORK * len(nodes) // sum((work(n) + INTERPRETING_WORK for n in nodes), 1)
        log.info("%d call(s) of shape %s will be interpreted before it is compiled", calls, key)
        return repeat(True, calls)

    def _compile(self, key: Hashable, graph: Graph) -> Bound:
        program = Bound(graph, self._compile_fixed)
        self._free = max(self._free - 1, 0)
        self._earned.put(f"{self._name} {key}", b"")
        return program
