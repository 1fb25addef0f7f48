"""One network on this process's devices: it compiles the plan's stages, and runs batches on them.

The plan and the batch runner are those of a cluster. Only the calls between stages are direct.
"""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.api.arguments import model_file
from shoal.backends.backend import DeviceLost
from shoal.backends.host.advert import Advert
from shoal.backends.host.batch import BatchData, StageTask
from shoal.backends.host.batch_runner import BatchRunner, HookPool
from shoal.backends.host.device import Artifact, Device, Executable, Refusals
from shoal.backends.host.failures import Failure, FailureKind
from shoal.graph.errors import BackendError
from shoal.graph.model import Model
from shoal.scheduler.plan import Stage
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
        self.executables[stage] = executable


class LocalDeployment:
    """`stages` is its one lane. It is empty if `reconciler.error` says why there is none."""

    def __init__(self, backends: LocalBackends, constraints: Constraints) -> None:
        self._backends = backends
        order = [advert.backend for advert, _ in backends.offers]
        self.reconciler = Reconciler(
            CostModel(backends.model.graph), order, constraints=constraints
        )
        for advert, refusals in backends.offers:
            self.reconciler.joined(f"{advert.board}/{advert.backend}", advert, refusals)
        self.stages: Sequence[Stage] = ()
        self._fallbacks: dict[Stage, LocalDeployment] = {}
        self._lock = threading.Lock()
        self._reconcile()

    def run(self, batch: BatchData, task: StageTask, pool: HookPool) -> list[Any]:
        """Each item's result or `Failure`. `task` has both hooks, and the model's tensor names."""
        stages = self.stages
        self._run_stages(stages, batch, task, pool)
        results = [batch.failures.get(at) or _result(batch, task, at) for at in range(batch.count)]
        for deployment, positions in self._retries(stages, batch.failures).items():
            again = BatchData(len(positions))
            again.columns = {n: [batch.columns[n][at] for at in positions] for n in task.inputs}
            again.contexts = dict(enumerate(map(batch.contexts.get, positions)))
            retried = deployment.run(again, task._replace(preprocess=None), pool)
            for at, result in zip(positions, retried, strict=True):
                results[at] = result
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
        spans = tuple(batch.spans.values())
        trip = Trip(batch.count, spans[0].arrived, spans[-1].left, spans)
        backends.stats.add(trip, stages, batch.count - len(batch.failures))

    def _retries(
        self, stages: Sequence[Stage], failures: Mapping[int, Failure]
    ) -> Mapping["LocalDeployment", Sequence[int]]:
        """The positions of the failed items that another plan may serve, by its deployment."""
        retries = defaultdict(list)
        if not failures:
            return {}
        with self._lock:
            should_retry = self.reconciler.should_retry(stages, failures)
            self._reconcile()
            for at, failure in failures.items():
                if failure.blame is FailureKind.BACKEND and should_retry:
                    retries[self].append(at)
                elif failure.blame is FailureKind.SHAPE:
                    retries[self._without(stages[failure.stage], failure.message)].append(at)
        return {deployment: at for deployment, at in retries.items() if deployment.stages}

    def _without(self, stage: Stage, reason: str) -> "LocalDeployment":
        if stage not in self._fallbacks:
            constraints = self.reconciler.refused_shape(stage, reason)
            self._fallbacks[stage] = LocalDeployment(self._backends, constraints)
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
        self.stages = next((lane.stages for lane in reconciler.plan.lanes), ())


def _result(batch: BatchData, task: StageTask, at: int) -> Any:
    if task.postprocess:
        return batch.objects[at]
    return {name: batch.columns[name][at] for name in task.outputs}
