"""A network that runs in this process."""

import os
import socket
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from shoal.api.chunks import take_copy, take_inputs
from shoal.api.items import ItemChecker, Outputs, check_map_arguments, delivered, error_for
from shoal.api.local_deployment import Attempt, LocalBackends, LocalDeployment
from shoal.api.local_map import LocalMap
from shoal.api.network import Errors, Network, Postprocess, Preprocess
from shoal.backends.backend import Program
from shoal.backends.host.advert import Advert, advertise
from shoal.backends.host.batch import BatchData, StageTask
from shoal.backends.host.batch_runner import BatchRunner
from shoal.backends.host.compile_policy import CompileOnDemand
from shoal.backends.host.device import Artifact, Device, Executable
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.hook_pool import HOOK_TIMEOUT, NO_HOOKS, HookPool
from shoal.backends.host.hooks import Hooks
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, DType
from shoal.graph.model import Model
from shoal.scheduler.plan import Plan, Route, Stage
from shoal.scheduler.planning.offers import Constraints
from shoal.scheduler.stats import BackendStats


@dataclass(slots=True)
class _Direct:
    """Lets `run` call the program itself: a batch's bookkeeping outlasts a small model."""

    program: Program
    run_lock: AbstractContextManager[object]
    stats: BackendStats
    route: Route
    # The type and the shape of an array that was a whole item as it came, and what runs its like.
    last: tuple[DType | None, tuple[int, ...], Program | None] = None, (), None

    def remember(self, array: Array) -> None:
        program = self.program
        if isinstance(program, CompileOnDemand):
            program = program.for_shapes_of([array])
        # A method is quicker to call than its object.
        self.last = array.dtype, array.shape, program.__call__  # type: ignore[operator]


class CompiledNetwork(Network):
    """What `shoal.compile` returns. `absent` says why each backend that did not start did not."""

    def __init__(
        self,
        model: Model,
        devices: Sequence[Device],
        constraints: Constraints,
        artifacts: Mapping[str, Artifact],
        threads: int,
        absent: Mapping[str, str],
        batch_size: int | None = None,
        is_named: bool = True,
    ) -> None:
        self.model = model
        self.inputs, self.outputs = model.inputs, model.outputs
        self.resources = ExitStack()
        self._threads, self._batch_size = threads, batch_size
        self._check = ItemChecker(model.inputs)
        inputs, outputs = ([tensor.name for tensor in ends] for ends in (self.inputs, self.outputs))
        self._task = StageTask(0, tuple(inputs), tuple(outputs))
        self._backends = _local_backends(model, devices, artifacts, absent)
        self._stats = self._backends.stats
        self._request_pools: dict[int, ThreadPoolExecutor] = {}  # by process, in case of a fork
        self._is_closed = False
        self._direct: _Direct | None = None
        constraints.check(model.graph)
        self._deployment = LocalDeployment(self._backends, constraints, is_named)
        self._reconciler = self._deployment.reconciler
        if error := self._reconciler.error:
            self.close()
            raise error
        self._find_direct()

    @property
    def plan(self) -> Plan:
        """One lane, with no predictions: nothing is timed for planning in this process."""
        plan = self._reconciler.plan
        stages = tuple(replace(stage, seconds=0.0) for stage in self._deployment.stages)
        lanes = (replace(lane, stages=stages, rate=0.0, latency=0.0) for lane in plan.lanes)
        return replace(plan, lanes=tuple(lanes))

    @property
    def executables(self) -> list[Executable]:
        """The compiled stages, in running order."""
        return [self._backends.executables[stage] for stage in self._deployment.stages]

    def run(self, item: Any) -> Outputs:
        if self._direct_stages is not self._deployment.stages:
            self._find_direct()
        only = item[0] if type(item) is list and len(item) == 1 else item
        dtype, shape, again = direct.last if (direct := self._direct) else (None, (), None)
        arrays: Sequence[Array] = (only,)
        if type(only) is not np.ndarray or only.dtype is not dtype or only.shape != shape:
            arrays, again = self._check(item), None
        if direct and not self._stats.observers:
            stats, names = direct.stats, self._task.outputs
            try:
                with direct.run_lock:
                    start = perf_counter()
                    outputs = again(only) if again else direct.program(*arrays)
                    stats.compute += perf_counter() - start
                    stats.batches += 1
                    self._stats.items[direct.route] += 1
                if not again and arrays and arrays[0] is only:
                    direct.remember(only)
                if len(names) == 1:
                    return {names[0]: outputs[0]}
                return dict(zip(names, outputs, strict=False))
            except InputError as error:
                self._stats.failed += 1
                raise error_for(Failure(FailureKind.INPUT, describe(error))) from None
            except Exception:
                pass  # the batch runner meets it again, and finds the cause
        ((result, _),) = self._deployment.finish(self._start(self._task, NO_HOOKS, [arrays]))
        if isinstance(result, Failure):
            self._stats.failed += 1
            raise error_for(result)
        return {n: array.copy() if n in self._task.inputs else array for n, array in result.items()}

    def submit(self, item: Any) -> Future[Outputs]:
        self._check_open()
        if (pool := self._request_pools.get(os.getpid())) is None:
            # No more threads than can compute, so that requests run in the order that they came.
            slots = sum(device.backend.concurrency for device in self._backends.devices.values())
            pool = self._request_pools.setdefault(os.getpid(), ThreadPoolExecutor(slots))
        return pool.submit(self.run, take_inputs(self._check, item)[0])

    def map(
        self,
        items: Iterable[Any],
        errors: Errors = "raise",
        *,
        preprocess: Preprocess | None = None,
        postprocess: Postprocess | None = None,
        hook_timeout: float = HOOK_TIMEOUT,
        with_routes: bool = False,
    ) -> Generator[Any]:
        check_map_arguments(items, errors, hook_timeout)
        hooks = Hooks(self._check, preprocess, postprocess)
        task = self._task._replace(
            preprocess=preprocess and hooks.before,
            postprocess=postprocess and hooks.after,
            fans_out=hooks.fans_out,
        )
        return delivered(self._results(iter(items), task, hook_timeout), errors, with_routes)

    def call_with_device(self, stage: Stage, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._backends.devices[stage.backend], *arguments)

    def close(self) -> None:
        self._is_closed, self._direct = True, None
        self._request_pools.clear()  # their threads end when the queued requests have failed
        with self.resources:
            for executable in self._backends.executables.values():
                self.resources.callback(executable.close)
            self._backends.executables.clear()

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("the network is closed")

    def _find_direct(self) -> None:
        self._check_open()
        self._direct_stages, self._direct = self._deployment.stages, None
        stage, *others = self._direct_stages
        executable, place = self._backends.executables[stage], (stage.board, stage.backend)
        if executable.device.is_built_in and not others:
            self._stats.nodes[place].update(stage.nodes)
            stats = self._stats.of(*place)
            self._direct = _Direct(executable.program, executable.device.run_lock, stats, (place,))

    def _start(self, task: StageTask, pool: HookPool, items: Sequence[Any]) -> Attempt:
        """Each item is its inputs, the user's object if there is `preprocess`, or a `Failure`."""
        self._check_open()
        batch = BatchData(len(items))
        batch.failures = {at: item for at, item in enumerate(items) if type(item) is Failure}
        if task.preprocess:
            batch.objects = items
        else:
            for index, name in enumerate(task.inputs):
                batch.columns[name] = [None if type(i) is Failure else i[index] for i in items]
        return self._deployment.start(batch, task, pool)

    def _results(
        self, items: Iterator[Any], task: StageTask, hook_timeout: float
    ) -> Iterator[tuple[Any, Route]]:
        threads = self._threads
        take = take_copy if task.preprocess else partial(take_inputs, self._check)
        pool = HookPool(threads if task.preprocess or task.postprocess else 0, hook_timeout)
        # The pool closes first, so that no batch is left waiting for a hook.
        with ThreadPoolExecutor(min(2, threads)) as batches, closing(pool):
            start = partial(self._start, task, pool)
            used = (self._backends.devices[stage.backend] for stage in self._deployment.stages)
            width = max([threads, *(device.backend.batch_width for device in used)])
            mapping = LocalMap(self._deployment, start, width, self._batch_size)
            for result in mapping.results(items, take, batches):
                if type(result[0]) is Failure:
                    self._stats.failed += 1
                yield result


def _local_backends(
    model: Model,
    devices: Sequence[Device],
    artifacts: Mapping[str, Artifact],
    absent: Mapping[str, str],
) -> LocalBackends:
    board, graph = socket.gethostname(), model.graph
    # There is no other board to move to, so no limit on memory applies.
    adverts = [replace(advertise(d, board, None), memory=None, board_memory=None) for d in devices]
    offers = [(a, device.refusals(graph)) for a, device in zip(adverts, devices, strict=True)]
    offers += [(Advert(name, board), [why] * len(graph.nodes)) for name, why in absent.items()]
    runners = {advert.backend: BatchRunner(advert) for advert in adverts}
    return LocalBackends(model, {d.id: d for d in devices}, runners, artifacts, offers)
