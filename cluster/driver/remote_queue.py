"""A queue of items on one deployment, with its hooks and the receiver of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from shoal.backends.host.batch import StageTask
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.driver.stream_state import StreamState
from shoal.scheduler.dispatch.state import ItemQueue
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.stage_io import StageIO, stage_io
from shoal.scheduler.stats import Trip

Receiver = Callable[[Sequence[Any], Sequence[Any], Trip | None], None]
"""Takes work items, and the result or `Failure` of each. It runs on the dispatch thread."""


class Role(Enum):
    """Besides the user's items, a stream has some that must take their turn among them."""

    ITEMS = auto()
    REPLAY = auto()  # of logged items, whose results nobody wants
    READ = auto()  # its result is the state
    CLOSE = auto()


@dataclass(frozen=True)
class QueueOptions:
    inputs: tuple[str, ...]  # those that an item gives
    outputs: tuple[str, ...]
    priority: int
    receiver: Receiver = field(repr=False)
    preprocess: Any = None  # as in `StageTask`
    postprocess: Any = None
    buffered: tuple[str, ...] = ()
    waits_for_checks: bool = False
    stream: StreamState | None = None
    role: Role = Role.ITEMS


class RemoteQueue(ItemQueue):
    """An item's payload is its inputs in order, or with `preprocess` a pickle."""

    def __init__(self, deployment: Deployment, options: QueueOptions) -> None:
        super().__init__(
            deployment.network,
            options.priority,
            waits_for_checks=options.waits_for_checks,
            stream=options.stream,
        )
        self.deployment, self.options = deployment, options
        self._tasks: dict[Lane, list[tuple[StageIO, StageTask]]] = {}
        self._siblings: dict[Deployment, RemoteQueue] = {}

    def on(self, deployment: Deployment) -> "RemoteQueue":
        """The queue with the same options on another deployment of the network."""
        if deployment not in self._siblings:
            self._siblings[deployment] = RemoteQueue(deployment, self.options)
        return self._siblings[deployment]

    def for_replay(self, stream: StreamState) -> "RemoteQueue":
        inputs, priority = self.options.inputs, self.options.priority
        options = QueueOptions(
            inputs, (), priority, stream.replayed, stream=stream, role=Role.REPLAY
        )
        return RemoteQueue(self.deployment, options)

    def tasks(self, lane: Lane) -> list[tuple[StageIO, StageTask]]:
        if lane not in self._tasks:
            loader, options = self.deployment.loader, self.options
            decoded = options.inputs if options.preprocess else ()
            ios = stage_io(loader.graph, lane, decoded, options.outputs)
            tasks = [
                StageTask(at, outputs=io.exports, program=loader.key(stage), priority=self.priority)
                for at, (stage, io) in enumerate(zip(lane.stages, ios, strict=True))
            ]
            tasks[0] = tasks[0]._replace(inputs=decoded, preprocess=options.preprocess)
            tasks[-1] = tasks[-1]._replace(
                postprocess=options.postprocess, buffered=options.buffered
            )
            self._tasks[lane] = list(zip(ios, tasks, strict=True))
        return self._tasks[lane]
