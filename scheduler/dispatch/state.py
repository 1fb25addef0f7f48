"""The state that dispatch works on: items, their queues, and the lanes that pull from them."""

import math
from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from operator import is_
from typing import Any, NamedTuple

from shoal.backends.host.failures import Failure
from shoal.scheduler.dispatch.checks import CheckSchedule
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.cost_model import BATCH_SECONDS, MovingAverage, batch_size

PRIORITIES = {"low": 0, "medium": 1, "high": 2}
PROBES = 2  # single items that a new lane runs before its measured pace is used
ROUND_TRIP_FACTOR = (
    2.0  # a batch outlasts a round trip by this factor, so that the next is there in time
)


@dataclass(eq=False, slots=True)
class WorkItem:
    """One item, from submission until it ends."""

    payload: Any = None
    nbytes: int = 0
    deadline: float = math.inf
    unbatched: bool = False
    ended: bool = False
    queued: bool = False
    copies: int = 0  # in flight
    reissued: bool = False
    # It was in a batch that failed, so it runs alone on its actor.
    suspect: bool = False
    failures: int = 0
    avoid: "ActorState | None" = None
    lane: Lane | None = None  # that gave its result or its failure
    position: int | None = None  # in its stream


@dataclass(eq=False)
class NetworkState:
    batch_seconds: float = BATCH_SECONDS
    batch_size: int | None = None  # fixed by the user
    lanes: list["LaneState"] = field(default_factory=list)
    queues: dict["ItemQueue", None] = field(default_factory=dict)  # those with a queue, next first
    served: float = 0.0  # seconds of its devices' time, by which networks take turns
    reissued: int = 0  # items
    no_lane_since: float | None = None
    no_lane_reason: str | None = None  # None while lanes are on their way


@dataclass(eq=False)
class StreamOrder:
    """A stream's items run in order, one batch at a time, whichever queues they are in."""

    items: deque[WorkItem] = field(default_factory=deque)
    batch: "Batch | None" = None
    lane: "LaneState | None" = None  # that holds its state, if that is too large to move freely
    count: int = 0  # of its items so far

    def head(self) -> WorkItem | None:
        return _first_unended(self.items)

    def append(self, item: WorkItem) -> None:
        if item.position is None:
            item.position = self.count = self.count + 1
            self.items.append(item)

    def prepend(self, items: Sequence[WorkItem]) -> None:
        for item in reversed(items):
            item.position = min(_position(self.items[0]), 0) - 1 if self.items else 0
            self.items.appendleft(item)

    def leading(self, queue: "ItemQueue", most: int) -> int:
        """How many of its next items are the next in this queue too."""
        ours, theirs = ((i for i in items if not i.ended) for items in (self.items, queue.items))
        same = takewhile(bool, map(is_, islice(ours, most), theirs))
        return sum(same)

    def pin(self, lane: "LaneState | None") -> None:
        if self.lane:
            self.lane.pinned -= 1
        if lane:
            lane.pinned += 1
        self.lane = lane


@dataclass(eq=False)
class ItemQueue:
    """Items that may share a batch: those of one network, stream, priority and pair of hooks."""

    network: NetworkState
    priority: int = PRIORITIES["medium"]
    items: deque[WorkItem] = field(default_factory=deque)
    passed_over: int = 0  # batches in a row that went to higher priorities
    waits_for_checks: bool = False  # a plug-in's results count only once a later check has passed
    stream: StreamOrder | None = None

    def head(self) -> WorkItem | None:
        return _first_unended(self.items)

    def add(self, items: Sequence[WorkItem]) -> None:
        if not self.stream:
            return self.items.extend(items)
        for item in items:
            if item.position is None:
                self.stream.append(item)
                self.items.append(item)
            else:  # later items of its stream may be here already
                insort(self.items, item, key=_position)
        return None


def _first_unended(items: deque[WorkItem]) -> WorkItem | None:
    while items and items[0].ended:
        items.popleft()
    return items[0] if items else None


def _position(item: WorkItem) -> int:
    return item.position or 0


@dataclass(eq=False)
class ActorState:
    """An actor, for the lanes that it limits. They share its few slots, whatever their network."""

    lanes: list["LaneState"] = field(default_factory=list)
    batches: list["Batch"] = field(default_factory=list)
    last_return: float = -math.inf
    busy_until: float = -math.inf  # predicted

    @property
    def is_stalled(self) -> bool:
        return any(batch.is_late for batch in self.batches)

    def wait(self, now: float) -> float:
        return max(self.busy_until - now, 0.0)

    def predict(self) -> None:
        self.busy_until = self.last_return if self.batches else -math.inf
        for batch in self.batches:
            self.busy_until = max(self.busy_until, batch.sent) + batch.seconds


@dataclass(eq=False)
class LaneState:
    """A lane in use."""

    planned: Lane
    network: NetworkState
    actor: ActorState
    pace: MovingAverage = field(default_factory=MovingAverage)
    seconds: float = 0.0  # between items
    latency: float = 0.0  # of a round trip with next to nothing in it
    turn: float = 0.0  # by which lanes of one network share an actor as planned
    checks: CheckSchedule = field(default_factory=CheckSchedule)
    unconfirmed: list["Returned"] = field(default_factory=list)  # they wait for its next check
    last_return: float = -math.inf
    pinned: int = 0  # streams whose state it holds
    device_seconds: float = math.inf  # for each item of its last batch, if that was preprocessed

    @property
    def first_checked(self) -> int | None:
        return next((at for at, s in enumerate(self.planned.stages) if s.is_checked), None)

    @property
    def is_measured(self) -> bool:
        return self.pace.batches >= PROBES

    def measure(self, seconds: float, count: int, transfer: float) -> None:
        self.latency = min(transfer, self.latency) if count > 1 else transfer
        self.pace.add(seconds, count)
        self.seconds = self.pace.each

    def vacate(self) -> None:
        """Frees its actor's slots: its batches may be stuck at some other stage."""
        actor, self.actor = self.actor, ActorState(last_return=self.actor.last_return)
        self.actor.batches = [batch for batch in actor.batches if batch.lane is self]
        actor.batches = [batch for batch in actor.batches if batch.lane is not self]
        actor.predict()

    def batch_size(self, target_seconds: float) -> int:
        if self.network.batch_size:
            return self.network.batch_size
        seconds = max(target_seconds, ROUND_TRIP_FACTOR * self.latency)
        # Items are preprocessed side by side, so a batch of a few takes as long as one item.
        side_by_side = min(self.planned.cores, int(seconds / max(self.device_seconds, 1e-9)))
        return max(batch_size(seconds, self.seconds, self.planned.width), side_by_side)


@dataclass(eq=False)
class Batch:
    lane: LaneState
    queue: ItemQueue
    items: list[WorkItem]
    sent: float
    seconds: float  # that it should keep its actor busy
    allowance: float  # the seconds in which it should be back
    is_alone: bool  # one item, with nothing else on its actor
    is_late: bool = False
    samples: int = 0  # how many of its items are checked
    confirms: list["Returned"] = field(default_factory=list)  # if they pass
    result_bytes: int = 0


class Returned(NamedTuple):
    """A batch that is back, and the failure or None of each item that it is to end, by position."""

    batch: Batch
    outcomes: dict[int, Failure | None]

    @property
    def items(self) -> list[WorkItem]:
        return [self.batch.items[at] for at in self.outcomes]
