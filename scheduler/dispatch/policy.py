"""Decides what a station with a free slot takes next, and how much of it."""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from shoal.scheduler.dispatch.state import Flow, Network, Station, Track
from shoal.scheduler.planning.cost_model import LARGEST_BATCH

PATIENCE = 10  # a lower priority gets one batch after this many have passed it
RECKONING_SECONDS = 2e-4  # for each lane
DRIVER_SHARE = 0.3  # of its time, at most, goes to making calls


class Capacity:
    """What a network's lanes can do together. With many lanes it is reckoned less often."""

    def __init__(self, network: Network, now: float, call_seconds: float) -> None:
        lanes = len(network.tracks)
        self.expires = now + lanes * RECKONING_SECONDS
        tried = [t for t in network.tracks if t.pace.batches and not t.station.is_stalled]
        self.tracks = [track for track in tried if track.is_measured]  # it counts on these
        self.leaders = list({track.station: track for track in reversed(self.tracks)}.values())
        self.rate = sum(1 / track.seconds for track in self.leaders)
        # With many lanes, batches grow so that the driver can keep up with their calls.
        calls = sum(len(track.lane.stages) for track in network.tracks)
        self.batch_seconds = max(network.batch_seconds, calls * call_seconds / DRIVER_SHARE)
        # An ordered stream must have this many items out, so that no lane waits for another.
        cycles = (t.lane.depth * t.batch_size(self.batch_seconds) * t.seconds for t in tried)
        ahead = round(2 * self.rate * max(cycles, default=0.0))
        self.window = max(min(ahead, 8 * LARGEST_BATCH * lanes), 4 * lanes, 4)


@dataclass
class Outlook:
    """How busy a network's lanes are at one moment."""

    capacity: Capacity
    now: float

    @cached_property
    def soonest(self) -> list[tuple[float, Track]]:
        """The two lanes that would first be done with one more item, and when."""
        finishes = ((t.station.wait(self.now) + t.seconds, t) for t in self.capacity.tracks)
        return heapq.nsmallest(2, finishes, key=itemgetter(0))

    @cached_property
    def committed(self) -> float:
        """The items in flight that are not done yet."""
        return sum(t.station.wait(self.now) / t.seconds for t in self.capacity.leaders)

    def share(self, track: Track, waiting: int) -> int:
        """How many of the waiting items the lane can take without making the last one later."""
        wait, rate = track.station.wait(self.now), self.capacity.rate
        full = track.batch_size(self.capacity.batch_seconds)
        if wait + full * track.seconds <= waiting / rate:
            return full
        together = (waiting + self.committed) / rate
        elsewhere = next((when for when, other in self.soonest if other is not track), math.inf)
        return int(min(max((max(together, elsewhere) - wait) / track.seconds + 1e-6, 0), full))


def contenders(station: Station) -> list[tuple[Flow, Track]]:
    """What the station could take, most deserving first."""
    pairs = [(flow, track) for track in station.tracks for flow in track.network.flows]
    return sorted(pairs, key=_desert) if len(pairs) > 1 else pairs


def _desert(pair: tuple[Flow, Track]) -> tuple[int, int, float, float]:
    flow, track = pair
    starved = flow.passed_over if flow.passed_over >= PATIENCE else 0
    return -starved, -flow.priority, flow.network.served, track.turn


def appetite(flow: Flow, track: Track, outlook: Outlook) -> int:
    """How many of the flow's items should go down this lane, if there is a slot."""
    head = flow.head()
    if head is None:
        return 0
    if head.avoid is track.station and can_avoid(flow.network, track.station):
        return 0
    if not track.is_measured:
        return int(not any(batch.track is track for batch in track.station.batches))
    return 1 if head.avoid else outlook.share(track, len(flow.queue))


def can_avoid(network: Network, station: Station) -> bool:
    return any(t.station is not station and not t.station.is_stalled for t in network.tracks)
