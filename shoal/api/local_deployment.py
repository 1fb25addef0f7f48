"""One network on this process's devices: it compiles the plan's stages, and runs batches on them.

The plan and the batch runner are those of a cluster. Only the calls between stages are direct.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import monotonic
from typing import Any

from shoal.api.arguments import model_file
from shoal.api.chunks import size_of
from shoal.backends.backend import DeviceLost
from shoal.backends.host.advert import Advert
from shoal.backends.host.batch import BatchData, StageTask
from shoal.backends.host.batch_runner import BatchRunner
from shoal.backends.host.checking import add_reference
from shoal.backends.host.device import Artifact, Device, Executable, Refusals
from shoal.backends.host.failures import Failure, FailureKind
from shoal.backends.host.hook_pool import HookPool
from shoal.backends.host.parts import run_parts
from shoal.graph.errors import BackendError
from shoal.graph.model import Model
from shoal.scheduler.dispatch.checks import CheckSchedule
from shoal.scheduler.plan import Route, Stage
from shoal.scheduler.planning.cost_model import CostModel
from shoal.scheduler.planning.offers import Constraints
from shoal.scheduler.planning.partition import subgraph
from shoal.scheduler.planning.reconciler import Load, Reconciler
from shoal.scheduler.stats import StatsCollector, Trip


@dataclass
class LocalBackends:
    """What a network's deployments share."""

    model: Model
    devices: Mapping[str, Device]  # these three by backend
    runners: Mapping[str, BatchRunner]
    artifacts: Mapping[str, Artifact]
    offers: Sequence[tuple[Advert, Refusals]]  # in the user's order
    executables: dict[Stage, Executable] = field(default_factory=dict)
    stats: StatsCollector = field(default_factory=StatsCollector)

    def compile(self, stage: Stage) -> None:
        if stage in self.executables:
            return
        device, graph = self.devices[stage.backend], self.model.graph
        if device.takes_models and len(stage.nodes) == len(graph.nodes):
            executable = device.compile_model(model_file(self.model), self.artifacts.get(device.id))
        else:
            file = model_file(self.model) if device.reads_files else None
            executable = device.compile(subgraph(graph, stage.nodes), file)
        if stage.is_checked:
            add_reference(executable, subgraph(graph, stage.nodes))
        self.executables[stage] = executable


@dataclass
class Attempt:
    """One batch's run through a lane."""

    batch: BatchData
    task: StageTask  # with both hooks, and the names of the model's tensors
    pool: HookPool
    stages: Sequence[Stage]
    needs_check: bool  # a plug-in made its outputs, and none of them was checked
    ended: float
    items: Sequence[Any]  # those with parts, whose inputs are not kept
    results: list[tuple[Any, Route]] | None = None  # once it is finished

    @cached_property
    def nbytes(self) -> int:
        return self.batch.nbytes + size_of(self.items)


class LocalDeployment:
    """`stages` is its one lane. It is empty if `reconciler.error` says why there is none."""

    def __init__(
        self,
        backends: LocalBackends,
        constraints: Constraints,
        is_named: bool,
        is_fallback: bool = False,
    ) -> None:
        self._backends, self._is_named, self._is_fallback = backends, is_named, is_fallback
        self._checks = CheckSchedule()
        self.confirmed_until = -math.inf  # when the last batch started that passed a check
        order = [advert.backend for advert, _ in backends.offers]
        self.reconciler = Reconciler(
            CostModel(backends.model.graph), order, constraints=constraints, is_named=is_named
        )
        for advert, refusals in backends.offers:
            self.reconciler.joined(f"{advert.board}/{advert.backend}", advert, refusals)
        self.stages: Sequence[Stage] = ()
        self._fallbacks: dict[Stage, LocalDeployment] = {}
        self._lock = threading.Lock()
        self._reconcile()

    def start(
        self, batch: BatchData, task: StageTask, pool: HookPool, must_check: bool = False
    ) -> Attempt:
        """Runs the batch once. A fallback checks every batch, so that none of its results waits."""
        stages, checks, began = self.stages, self._checks, monotonic()
        is_checked = any(stage.is_checked for stage in stages)
        samples = checks.take(began, must_check or self._is_fallback) if is_checked else 0
        own, run = task._replace(samples=samples), partial(self._run_stages, stages, pool=pool)
        items = batch.objects if task.fans_out else ()
        if task.fans_out:
            run_parts(batch, own, pool, run)
        else:
            run(batch, own)
        is_wrong = any(f.kind is FailureKind.WRONG for f in batch.failures.values())
        if batch.check_seconds and not is_wrong:
            checks.passed(sum(batch.check_seconds.values()))
            if stages == self.stages:
                self.confirmed_until = max(self.confirmed_until, began)
        needs_check = is_checked and not (batch.check_seconds or is_wrong)
        return Attempt(batch, task, pool, stages, needs_check, monotonic(), items)

    def finish(self, attempt: Attempt, redo: bool = False) -> list[tuple[Any, Route]]:
        """Each item's result or `Failure`, after retries. `redo` drops the attempt's outputs."""
        batch, task, stages = attempt.batch, attempt.task, attempt.stages
        failures = {at: f for at, f in batch.failures.items() if not (redo and f.stage)}
        retries = self._retries(stages, failures)
        if redo:
            retries.setdefault(self, []).extend(set(range(batch.count)) - failures.keys())
        if len(spans := tuple(batch.spans.values())) == len(stages):
            trip = Trip(batch.count, spans[0].arrived, spans[-1].left, spans)
            self._backends.stats.add(trip, stages, 0 if redo else len(batch.live))
        route = tuple((stage.board, stage.backend) for stage in stages)
        results = [(_result(batch, task, at), route) for at in range(batch.count)]
        for deployment, positions in retries.items():
            again = BatchData(len(positions))
            if task.fans_out:
                again.objects = [attempt.items[at] for at in positions]
            else:
                again.columns = {n: [batch.columns[n][at] for at in positions] for n in task.inputs}
                again.contexts = dict(enumerate(map(batch.contexts.get, positions)))
                task = task._replace(preprocess=None)
            retry = deployment.start(again, task, attempt.pool, True)
            for at, result in zip(positions, deployment.finish(retry), strict=True):
                results[at] = result
        attempt.results = results
        return results

    def _run_stages(
        self, stages: Sequence[Stage], batch: BatchData, task: StageTask, pool: HookPool
    ) -> None:
        backends = self._backends
        for at, stage in enumerate(stages):
            own = task._replace(
                stage=at,
                preprocess=None if at else task.preprocess,
                postprocess=task.postprocess if at == len(stages) - 1 else None,
            )
            try:
                backends.runners[stage.backend].run(batch, own, backends.executables[stage], pool)
            except DeviceLost as error:  # there is no actor to restart
                batch.failures |= dict.fromkeys(
                    batch.live, Failure(FailureKind.BACKEND, str(error), at)
                )
                return

    def _retries(
        self, stages: Sequence[Stage], failures: Mapping[int, Failure]
    ) -> dict["LocalDeployment", list[int]]:
        """The positions of the failed items that another plan may serve, by its deployment."""
        retries = defaultdict(list)
        if not failures:
            return {}
        with self._lock:
            should_retry = self.reconciler.should_retry(stages, failures)
            self._reconcile()
            for at, failure in failures.items():
                if failure.kind in (FailureKind.BACKEND, FailureKind.WRONG) and should_retry:
                    retries[self].append(at)
                elif failure.kind is FailureKind.SHAPE:
                    retries[self._without(stages[failure.stage], failure.message)].append(at)
        return {deployment: at for deployment, at in retries.items() if deployment.stages}

    def _without(self, stage: Stage, reason: str) -> "LocalDeployment":
        if stage not in self._fallbacks:
            constraints = self.reconciler.refused_shape(stage, reason)
            self._fallbacks[stage] = LocalDeployment(
                self._backends, constraints, self._is_named, is_fallback=True
            )
        return self._fallbacks[stage]

    def _reconcile(self) -> None:
        """Stages that leave the plan stay compiled, since another thread may be running them."""
        reconciler = self.reconciler
        while reconciler.is_due(now=0.0):
            loads = (load for load in reconciler.step(now=0.0) if isinstance(load, Load))
            for (stage,) in loads:
                try:
                    self._backends.compile(stage)
                    reconciler.loaded(stage, None)
                except BackendError as error:
                    reconciler.refuse(stage, str(error))
        if (stages := next((lane.stages for lane in reconciler.plan.lanes), ())) != self.stages:
            self.stages, self._checks = stages, CheckSchedule()


def _result(batch: BatchData, task: StageTask, at: int) -> Any:
    if at in batch.failures:
        return batch.failures[at]
    if task.postprocess:
        return batch.objects[at]
    return {name: batch.columns[name][at] for name in task.outputs}
