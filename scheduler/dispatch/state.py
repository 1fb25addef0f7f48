"""The state that dispatch works on: items, their queues, and the lanes that pull from them."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.cost_model import BATCH_SECONDS, LARGEST_BATCH, Average

PRIORITIES = {"low": 0, "medium": 1, "high": 2}
BATCH_BYTES = 16 << 20
PROBES = 2  # single items that a new lane runs before its pace is believed
COVER = 2.0  # a batch outlasts a round trip by this factor, so that the next is there in time


@dataclass(eq=False, slots=True)
class Ticket:
    """One item, from submission until it ends."""

    payload: Any = None
    nbytes: int = 0
    deadline: float = math.inf
    unbatched: bool = False
    ended: bool = False
    queued: bool = False
    copies: int = 0  # in flight
    reissued: bool = False
    # It was there when something went wrong, so it runs with its station to itself.
    suspect: bool = False
    strikes: int = 0
    avoid: "Station | None" = None


@dataclass(eq=False)
class Network:
    batch_seconds: float = BATCH_SECONDS
    batch_size: int | None = None  # fixed by the user
    tracks: list["Track"] = field(default_factory=list)
    flows: dict["Flow", None] = field(default_factory=dict)  # those with a queue, next first
    served: float = 0.0  # seconds of its devices' time, by which networks take turns
    reissued: int = 0  # items
    stranded_since: float | None = None
    why_stranded: str | None = None  # None while lanes are on their way


@dataclass(eq=False)
class Flow:
    """Items that may share a batch: those of one network, priority and pair of hooks."""

    network: Network
    priority: int = PRIORITIES["medium"]
    queue: deque[Ticket] = field(default_factory=deque)
    passed_over: int = 0  # batches in a row that went to higher priorities

    def head(self) -> Ticket | None:
        while self.queue and self.queue[0].ended:
            self.queue.popleft()
        return self.queue[0] if self.queue else None


@dataclass(eq=False)
class Station:
    """An actor, for the lanes that it limits. They share its few slots, whatever their network."""

    tracks: list["Track"] = field(default_factory=list)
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
class Track:
    """A lane in use."""

    lane: Lane
    network: Network
    station: Station
    pace: Average = field(default_factory=Average)
    seconds: float = 0.0  # between items
    latency: float = 0.0  # of a round trip with next to nothing in it
    turn: float = 0.0  # by which lanes of one network share a station as planned

    @property
    def is_measured(self) -> bool:
        return self.pace.batches >= PROBES

    def measure(self, seconds: float, items: int, transfer: float) -> None:
        self.latency = min(transfer, self.latency) if items > 1 else transfer
        self.pace.add(seconds, items)
        self.seconds = self.pace.each

    def vacate(self) -> None:
        """Frees its station's slots: what it has out may be stuck at some other stage."""
        station, self.station = self.station, Station(last_return=self.station.last_return)
        self.station.batches = [batch for batch in station.batches if batch.track is self]
        station.batches = [batch for batch in station.batches if batch.track is not self]
        station.predict()

    def batch_size(self, target_seconds: float) -> int:
        if self.network.batch_size:
            return self.network.batch_size
        width = self.lane.width
        seconds = max(target_seconds, COVER * self.latency)
        return min(max(round(seconds / self.seconds / width), 1) * width, LARGEST_BATCH)


@dataclass(eq=False)
class Batch:
    track: Track
    flow: Flow
    tickets: list[Ticket]
    sent: float
    seconds: float  # that it should keep its station busy
    allowance: float  # the seconds in which it should be back
    is_solitary: bool  # one item, with nothing else on its station
    is_late: bool = False
