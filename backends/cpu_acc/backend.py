"""CpuAcc: vector code that is generated for each layer's shapes and for this CPU."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import shoal.graph
from shoal.backends import compiler
from shoal.backends.backend import Backend, Program, Unavailable, Unsupported
from shoal.backends.cache import source_hash
from shoal.backends.cpu_acc.codegen.compiler import LLVM_VERSION, function_key
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.cores import ThreadGroup, choose_groups
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.backends.cpu_acc.lowering.halves import candidates
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.lowering.support import refusal
from shoal.backends.cpu_acc.runtime import task_runner
from shoal.backends.cpu_acc.runtime.big_little import SLOWNESS, BigLittleProgram, has_room_for_two
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.backends.cpu_acc.runtime.half_program import HalfProgram
from shoal.backends.cpu_acc.runtime.linker import LinkedSchedule
from shoal.backends.cpu_acc.runtime.program import NativeProgram
from shoal.backends.cpu_acc.runtime.symbolic_program import SymbolicProgram, overflowed
from shoal.backends.cpu_acc.runtime.thread_pool import ThreadPool
from shoal.backends.cpu_acc.scheduling.schedule import Schedule, make_schedule
from shoal.backends.host.resources import return_free_memory, usable_cores
from shoal.graph.ir import Graph, Node
from shoal.graph.limits import ITERATIONS
from shoal.graph.serialization import fingerprint
from shoal.graph.shapes.guards import Guards
from shoal.graph.shapes.symbolic import Trace, current_trace

_GRAPH_CODE = Path(shoal.graph.__file__).parent


class CpuAcc(Backend):
    """`target` forces a lower instruction set. `fp16` works in halves where that is safe."""

    id = "CpuAcc"
    device_type = "cpu"
    code_kind: str
    takes_symbols = True

    def __init__(
        self, threads: int | None = None, target: str | None = None, fp16: bool = False
    ) -> None:
        targets = {known.name: known for known in host_targets()}
        if not targets:
            raise Unavailable("it needs an x86-64 or AArch64 CPU")
        if target is not None and target not in targets:
            raise Unavailable(f"this CPU has no target {target!r}; it has {', '.join(targets)}")
        self.target = targets[target or list(targets)[-1]]
        self.threads = self.batch_width = threads or usable_cores()
        self.fp16 = fp16 and "fullfp16" in self.target.features
        self._cache = CodeCache(self.target)
        self._pool: ThreadPool | None = None
        self.disk_cache, self.weight_store = self._cache.disk, self._cache.weights
        # Copies of this backend for little cores: with their own code, and with the big cores'.
        self._littles: Sequence[CpuAcc] = ()
        big, *others = choose_groups(self.threads)
        self._work_as(big)
        for little in others:
            own, borrowing = copy(self), copy(self)
            own._work_as(little)
            self.code_kind = borrowing.code_kind = f"{self.code_kind} {own.code_kind}"
            borrowing._group = little
            self._littles = own, borrowing
            self.batch_width = SLOWNESS * big.threads + little.threads

    def supports(self, node: Node) -> bool | Unsupported:
        reason = refusal(node, self.target)
        return Unsupported(reason) if reason else True

    def compile(self, graph: Graph) -> Program:
        exact = self._compile(graph, winograd=True)
        program: Program = exact
        if halves := self._halves(graph):
            program = HalfProgram(graph, halves, exact, partial(self._compile, graph, True))
        if not self._littles:
            return program
        own, borrowing = self._littles
        little = own if has_room_for_two(graph) else borrowing
        return BigLittleProgram((program, little.compile(graph)), (self._group, little._group))

    def describe(self) -> str:
        return f"{self.target.name} kernels, {self.threads} thread{'s' * (self.threads > 1)}"

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None
        for little in self._littles:
            little.close()

    def build(self, graph: Graph, winograd: bool, halves: Sequence[Node] = ()) -> Schedule:
        """Compiles into the cache, and loads nothing, so the target may be another CPU's."""
        steps = Steps(self.target, winograd)
        with Trace(
            current_trace().values
        ).active():  # the schedule has all the guards that it needs
            lowered = lower(graph, steps, set(halves))
            schedule, constants = make_schedule(lowered, graph, steps.tables, self.target)
        self._cache.add_functions((step.source for step in lowered.steps), self.threads)
        self._cache.add_functions(task_runner.sources(self.target))  # apart: all models use them
        for constant in constants:
            self._cache.add_constant(constant)
        self._cache.disk.put(self._find(self._key(graph, winograd, halves))[0], schedule.pack())
        return schedule

    def cache_keys(self, graph: Graph) -> list[str]:
        keys: list[str] = []
        for backend, key, schedule in self._cached(graph):
            kernels = {call.function for chain, *_ in schedule.chains for call in chain}
            runner = (function_key(s, backend.target) for s in task_runner.sources(backend.target))
            keys += *self._cache.disk_keys([*kernels, *runner]), key
        return list(dict.fromkeys(keys))

    def packed_weights(self, graph: Graph) -> set[str]:
        return {digest for *_, schedule in self._cached(graph) for digest in schedule.constants}

    def _halves(self, graph: Graph) -> list[Node]:
        return candidates(graph) if self.fp16 else []

    def _cached(self, graph: Graph) -> Iterator[tuple["CpuAcc", str, Schedule]]:
        """The graph's schedules that are on disk, for each kind of core, with their keys."""
        for backend in self, *self._littles[:1]:
            for key in sorted({backend._key(graph, True, h) for h in ((), self._halves(graph))}):
                if (packed := self.disk_cache.get(key)) is not None:
                    yield backend, key, Schedule.unpack(packed)

    def _work_as(self, group: ThreadGroup) -> None:
        self._group, self.target = group, replace(self.target, core=group.core)
        self._cache = self._cache.for_target(self.target)
        code = source_hash(Path(__file__).parent, Path(compiler.__file__).parent, _GRAPH_CODE)
        self.code_kind = f"{code} {LLVM_VERSION} {self.target} {group.core.cache_bytes} {self.fp16}"

    def _compile(self, graph: Graph, winograd: bool, halves: Sequence[Node] = ()) -> Any:
        link = partial(self._link, graph, winograd, halves)
        linked = link()
        assert self._pool
        direct = overflowed if halves else partial(self._compile, graph, winograd=False)
        if sizing := linked.schedule.sizing:
            current_trace().guards |= dict.fromkeys(sizing.guards)
            return SymbolicProgram(graph, linked, link, self._pool, direct)
        return NativeProgram(linked, self._pool, direct)

    def _link(self, graph: Graph, winograd: bool, halves: Sequence[Node]) -> LinkedSchedule:
        try:
            linked = self._load(graph, winograd, halves)
            self._pool = self._pool or ThreadPool(self._group, self._cache)
            return linked
        finally:
            self._cache.release()

    def _load(self, graph: Graph, winograd: bool, halves: Sequence[Node]) -> LinkedSchedule:
        if schedule := self._find(self._key(graph, winograd, halves))[1]:
            with suppress(KeyError):  # a part has left the cache
                return LinkedSchedule(schedule, self._cache)
        schedule = self.build(graph, winograd, halves)
        return_free_memory()
        return LinkedSchedule(schedule, self._cache)

    def _find(self, key: str) -> tuple[str, Schedule | None]:
        """The entry for the current sizes, and what it holds. Each set of guards has its own."""
        while (packed := self._cache.disk.get(key)) is not None:
            schedule = Schedule.unpack(packed)
            sizing = schedule.sizing
            if not sizing or Guards(sizing.symbols, sizing.guards).hold(current_trace().values):
                return key, schedule
            key += "+"
        return key, None

    def _key(self, graph: Graph, winograd: bool, halves: Sequence[Node]) -> str:
        positions = {node: at for at, node in enumerate(graph.nodes)}
        mask = sum(1 << positions[node] for node in halves)
        return f"{self.code_kind} {winograd} {mask:x} {ITERATIONS.value} {fingerprint(graph)}"
