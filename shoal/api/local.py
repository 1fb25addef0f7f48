"""A network that runs in this process."""

import socket
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from numpy import ndarray

from shoal.api.chunks import take_copy
from shoal.api.items import ItemChecker, Outputs, check_map_arguments, delivered
from shoal.api.layout import Layout
from shoal.api.local_calls import LocalCalls
from shoal.api.local_deployment import LocalBackends, LocalDeployment
from shoal.api.local_map import LocalMap
from shoal.api.local_stream import LocalStream
from shoal.api.network import Errors, Network, Postprocess, Preprocess, Stream
from shoal.backends.host.advert import Advert, advertise
from shoal.backends.host.batch import StageTask
from shoal.backends.host.batch_runner import BatchRunner
from shoal.backends.host.device import Artifact, Device, Executable
from shoal.backends.host.failures import Failure
from shoal.backends.host.hook_pool import HOOK_TIMEOUT, HookPool
from shoal.backends.host.hooks import Hooks
from shoal.graph.model import Model
from shoal.scheduler.plan import Plan, Route, Stage
from shoal.scheduler.planning.offers import Constraints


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
        self._batch_size = batch_size
        self._check = ItemChecker(model.inputs)
        self._names = [tensor.name for tensor in model.outputs]
        self._backends = _local_backends(model, devices, artifacts, absent)
        self._stats = self._backends.stats
        constraints.check(model.graph)
        self._deployment = LocalDeployment(self._backends, constraints, is_named)
        self._reconciler = self._deployment.reconciler
        self._calls = LocalCalls(self._backends, self._deployment, threads)
        self._stream = self.stream() if model.is_stateful else None
        if error := self._reconciler.error:
            self.close()
            raise error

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

    def stream(
        self,
        feedback: Mapping[str, str] | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        outputs: str | Sequence[str] | None = None,
    ) -> Stream:
        self._calls.check_open()
        return LocalStream(self._calls, Layout.of_stream(self.model, feedback, state, outputs))

    def run(self, item: Any) -> Outputs:
        if self._stream:
            return self._stream.run(item)
        calls, names, check = self._calls, self._names, self._check
        values = (item,) if type(item) is ndarray else check.values(item)
        outputs: Any = calls.repeat(values) or calls.call(check(item))
        if type(outputs) is Failure:
            raise calls.error(outputs)
        if len(names) == 1:
            return {names[0]: outputs[0]}
        return dict(zip(names, outputs))  # noqa: B905 - a keyword costs 0.1 us

    def submit(self, item: Any) -> Future[Outputs]:
        if self._stream:
            return self._stream.submit(item)
        return self._calls.request_pool().submit(self.run, self._check.take(item)[0])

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
        if self._stream:
            return self._stream.map(
                items,
                errors,
                preprocess=preprocess,
                postprocess=postprocess,
                hook_timeout=hook_timeout,
                with_routes=with_routes,
            )
        check_map_arguments(items, errors, hook_timeout)
        hooks = Hooks(self._check, preprocess, postprocess)
        task = self._calls.task._replace(
            preprocess=preprocess and hooks.before,
            postprocess=postprocess and hooks.after,
            fans_out=hooks.fans_out,
        )
        return delivered(self._results(iter(items), task, hook_timeout), errors, with_routes)

    def call_with_device(self, stage: Stage, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._backends.devices[stage.backend], *arguments)

    def close(self) -> None:
        self._calls.close()
        with self.resources:
            for executable in self._backends.executables.values():
                self.resources.callback(executable.close)
            self._backends.executables.clear()

    def _results(
        self, items: Iterator[Any], task: StageTask, hook_timeout: float
    ) -> Iterator[tuple[Any, Route]]:
        threads = self._calls.threads
        take = take_copy if task.preprocess else self._check.take
        pool = HookPool(threads if task.preprocess or task.postprocess else 0, hook_timeout)
        # The pool closes first, so that no batch is left waiting for a hook.
        with ThreadPoolExecutor(min(2, threads)) as batches, closing(pool):
            start = partial(self._calls.start, task, pool)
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
