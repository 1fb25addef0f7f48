"""A queue of items on one deployment, with its hooks and the receiver of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.backends.host.batch import StageTask
from shoal.cluster.driver.deployment import Deployment
from shoal.scheduler.dispatch.state import ItemQueue
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.stage_io import StageIO, stage_io
from shoal.scheduler.stats import Trip

Receiver = Callable[[Sequence[Any], Sequence[Any], Trip | None], None]
"""Takes work items, and the result or `Failure` of each. It runs on the dispatch thread."""


@dataclass(frozen=True)
class StreamOptions:
    priority: int
    receiver: Receiver = field(repr=False)
    preprocess: Any = None  # as in `StageTask`
    postprocess: Any = None
    buffered: tuple[str, ...] = ()
    waits_for_checks: bool = False


class ItemStream(ItemQueue):
    """An item's payload is the model's inputs in order, or with `preprocess` a pickle."""

    def __init__(self, deployment: Deployment, options: StreamOptions) -> None:
        super().__init__(
            deployment.network, options.priority, waits_for_checks=options.waits_for_checks
        )
        self.deployment, self.options = deployment, options
        self._tasks: dict[Lane, list[tuple[StageIO, StageTask]]] = {}
        self._siblings: dict[Deployment, ItemStream] = {}

    def on(self, deployment: Deployment) -> "ItemStream":
        """The stream with the same options on another deployment of the network."""
        if deployment not in self._siblings:
            self._siblings[deployment] = ItemStream(deployment, self.options)
        return self._siblings[deployment]

    def tasks(self, lane: Lane) -> list[tuple[StageIO, StageTask]]:
        if lane not in self._tasks:
            loader, options = self.deployment.loader, self.options
            ios = stage_io(loader.graph, lane, options.preprocess is not None)
            tasks = [
                StageTask(at, outputs=io.exports, program=loader.key(stage), priority=self.priority)
                for at, (stage, io) in enumerate(zip(lane.stages, ios, strict=True))
            ]
            if options.preprocess:
                inputs = tuple(tensor.name for tensor in loader.graph.inputs)
                tasks[0] = tasks[0]._replace(inputs=inputs, preprocess=options.preprocess)
            tasks[-1] = tasks[-1]._replace(
                postprocess=options.postprocess, buffered=options.buffered
            )
            self._tasks[lane] = list(zip(ios, tasks, strict=True))
        return self._tasks[lane]
