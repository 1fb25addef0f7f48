"""Runs one item on a network's stages in this process, with as little around it as can be."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from shoal.api.items import error_for
from shoal.api.local_deployment import Attempt, LocalBackends, LocalDeployment
from shoal.backends.backend import Program, RepeatedCall
from shoal.backends.host.batch import BatchData, StageTask
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.hook_pool import NO_HOOKS, HookPool
from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.scheduler.plan import Route
from shoal.scheduler.stats import BackendStats


class LocalCalls:
    """What a network and its streams share. Arrays are all the graph's inputs, or outputs."""

    def __init__(self, backends: LocalBackends, deployment: LocalDeployment, threads: int) -> None:
        self.deployment, self.stats, self.threads = deployment, backends.stats, threads
        graph = backends.model.graph
        inputs, outputs = ([t.name for t in ends] for ends in (graph.inputs, graph.outputs))
        self.task = StageTask(0, tuple(inputs), tuple(outputs))
        self.route: Route = ()  # of the lane in force
        self._backends = backends
        self._request_pools: dict[int, ThreadPoolExecutor] = {}  # by process, in case of a fork
        self._is_closed = False
        self._stages: object = None  # for which `_program` was found
        self._program: Program | None = None
        self._find_repeated: Callable[[Sequence[Array]], RepeatedCall | None] = _never
        self._repeated: RepeatedCall = _never
        self._run_lock: Any = threading.Lock()
        self._backend_stats = BackendStats("", "")

    def repeat(self, values: Sequence[Any]) -> Sequence[Array] | None:
        """The outputs if these unchecked values are arrays like the last call's, or else None."""
        if self._stages is not self.deployment.stages or self.stats.observers:
            return None
        stats, lock = self._backend_stats, self._run_lock
        lock.acquire()  # `with` would be a tenth of the whole call
        try:
            start = perf_counter()
            if outputs := self._repeated(*values):
                stats.compute += perf_counter() - start
                stats.batches += 1
                stats.items += 1
        finally:
            lock.release()
        return outputs

    def call(self, arrays: Sequence[Array], must_check: bool = False) -> Sequence[Array] | Failure:
        """A lone built-in stage is called directly, since a batch costs more than a small model."""
        if self._stages is not self.deployment.stages:
            self._find_program()
        if (program := self._program) and not self.stats.observers:
            stats = self._backend_stats
            try:
                with self._run_lock:
                    start = perf_counter()
                    outputs = program(*arrays)
                    stats.compute += perf_counter() - start
                    stats.batches += 1
                    stats.items += 1
                    self._repeated = self._find_repeated(arrays) or _never
                return outputs
            except InputError as error:
                return Failure(FailureKind.INPUT, describe(error))
            except Exception:
                pass  # the batch runner meets it again, and finds the cause
        attempt = self.start(self.task, NO_HOOKS, [arrays], must_check)
        ((result, _),) = self.deployment.finish(attempt)
        if isinstance(result, Failure):
            return result
        return [array.copy() if n in self.task.inputs else array for n, array in result.items()]

    def error(self, failure: Failure) -> Exception:
        self.stats.failed += 1
        return error_for(failure)

    def start(
        self, task: StageTask, pool: HookPool, items: Sequence[Any], must_check: bool = False
    ) -> Attempt:
        """Each item is its inputs, the user's object if there is `preprocess`, or a `Failure`."""
        self.check_open()
        batch = BatchData(len(items))
        batch.failures = {at: item for at, item in enumerate(items) if type(item) is Failure}
        if task.preprocess:
            batch.objects = items
        else:
            for index, name in enumerate(task.inputs):
                batch.columns[name] = [None if type(i) is Failure else i[index] for i in items]
        return self.deployment.start(batch, task, pool, must_check)

    def request_pool(self) -> ThreadPoolExecutor:
        self.check_open()
        if (pool := self._request_pools.get(os.getpid())) is None:
            # No more threads than can compute, so that requests run in the order that they came.
            slots = sum(device.backend.concurrency for device in self._backends.devices.values())
            pool = self._request_pools.setdefault(os.getpid(), ThreadPoolExecutor(slots))
        return pool

    def check_open(self) -> None:
        if self._is_closed:
            raise InputError("the network is closed")

    def close(self) -> None:
        self._is_closed, self._stages, self._program = True, None, None
        self._repeated = self._find_repeated = _never
        self._request_pools.clear()  # their threads end when the queued requests have failed

    def _find_program(self) -> None:
        self.check_open()
        stages, self._program, self._repeated = self.deployment.stages, None, _never
        self.route = tuple((stage.board, stage.backend) for stage in stages)
        executable = self._backends.executables[stages[0]] if len(stages) == 1 else None
        if executable and executable.device.is_built_in:
            self.stats.nodes[self.route[0]].update(stages[0].nodes)
            self._backend_stats = self.stats.of(*self.route[0])
            self._run_lock = executable.device.run_lock
            # A method is quicker to call than its object.
            self._program = executable.program.__call__  # type: ignore[operator]
            self._find_repeated = getattr(executable.program, "repeated", _never)
        self._stages = stages


def _never(*_: object) -> None:
    return None
