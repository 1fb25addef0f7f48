"""Decides which queue an actor with a free slot takes from next, and how many items."""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from shoal.scheduler.dispatch.checks import MAX_UNCONFIRMED_BYTES, MAX_UNCONFIRMED_ITEMS
from shoal.scheduler.dispatch.state import (
    ActorState,
    ItemQueue,
    LaneState,
    NetworkState,
    StreamOrder,
)
from shoal.scheduler.planning.cost_model import LARGEST_BATCH

MAX_PASSED_OVER = 10  # a lower priority gets one batch after this many have passed it
CAPACITY_SECONDS = 2e-4  # for each lane
DRIVER_SHARE = 0.3  # of its time, at most, goes to making calls
STREAM_SLACK = 1.2  # a stream may go to a lane that is this much slower than the quickest


class Capacity:
    """What a network's lanes can do together. With many lanes it is computed less often."""

    def __init__(self, network: NetworkState, now: float, call_seconds: float) -> None:
        count = len(network.lanes)
        self.network = network
        self.expires = now + count * CAPACITY_SECONDS
        tried = [t for t in network.lanes if t.pace.batches and not t.actor.is_stalled]
        self.lanes = [lane for lane in tried if lane.is_measured]  # it counts on these
        self.first_lanes = list({lane.actor: lane for lane in reversed(self.lanes)}.values())
        self.rate = sum(1 / lane.seconds for lane in self.first_lanes)
        # With many lanes, batches grow so that the driver can keep up with their calls.
        calls = sum(len(lane.planned.stages) for lane in network.lanes)
        self.batch_seconds = max(network.batch_seconds, calls * call_seconds / DRIVER_SHARE)
        # A `map` must have this many items in flight, so that no lane waits for another.
        cycles = (t.planned.depth * t.batch_size(self.batch_seconds) * t.seconds for t in tried)
        checking = max((t.checks.interval + t.checks.seconds for t in tried), default=0.0)
        ahead = round(self.rate * ((3 if checking else 2) * max(cycles, default=0.0) + checking))
        self.window = max(min(ahead, 8 * LARGEST_BATCH * count), 4 * count, 4)


@dataclass
class Forecast:
    """How busy a network's lanes are at one moment."""

    capacity: Capacity
    now: float

    @cached_property
    def soonest(self) -> list[tuple[float, LaneState]]:
        """The two lanes that would first be done with one more item, and when."""
        finishes = ((t.actor.wait(self.now) + t.seconds, t) for t in self.capacity.lanes)
        return heapq.nsmallest(2, finishes, key=itemgetter(0))

    @cached_property
    def committed(self) -> float:
        """The items in flight that are not done yet."""
        return sum(t.actor.wait(self.now) / t.seconds for t in self.capacity.first_lanes)

    @cached_property
    def slowest_step(self) -> float:
        """The most `_step_seconds` at which a lane should take a stream that is free to move."""
        network = self.capacity.network
        lanes = [lane for lane in network.lanes if not lane.actor.is_stalled]
        # With many streams waiting, even a slow lane serves one sooner than the others would.
        crowded = len(network.queues) / sum(1 / lane.planned.seconds for lane in lanes)
        return max(STREAM_SLACK * min(map(_step_seconds, lanes)), crowded)

    def share(self, lane: LaneState, waiting: int) -> int:
        """How many of the waiting items the lane can take without making the last one later."""
        wait, rate = lane.actor.wait(self.now), self.capacity.rate
        full = lane.batch_size(self.capacity.batch_seconds)
        if wait + full * lane.seconds <= waiting / rate:
            return full
        together = (waiting + self.committed) / rate
        elsewhere = next((when for when, other in self.soonest if other is not lane), math.inf)
        return int(min(max((max(together, elsewhere) - wait) / lane.seconds + 1e-6, 0), full))


def ranked_queues(actor: ActorState) -> list[tuple[ItemQueue, LaneState]]:
    """The queues that the actor could take from, in the order in which they get its slot."""
    pairs = [(queue, lane) for lane in actor.lanes for queue in lane.network.queues]
    return sorted(pairs, key=_priority_key) if len(pairs) > 1 else pairs


def _priority_key(pair: tuple[ItemQueue, LaneState]) -> tuple[int, int, float, float]:
    queue, lane = pair
    starved = queue.passed_over if queue.passed_over >= MAX_PASSED_OVER else 0
    return -starved, -queue.priority, queue.network.served, lane.turn


def next_batch_size(queue: ItemQueue, lane: LaneState, forecast: Forecast) -> int:
    """How many of the queue's items should go down this lane, if there is a slot."""
    head = queue.head()
    if head is None:
        return 0
    if head.avoid is lane.actor and can_avoid(queue.network, lane.actor):
        return 0
    if queue.stream:
        return _stream_batch_size(queue, queue.stream, lane, forecast)
    if not lane.is_measured:
        return int(not any(batch.lane is lane for batch in lane.actor.batches))
    return 1 if head.avoid else forecast.share(lane, len(queue.items))


def _stream_batch_size(
    queue: ItemQueue, stream: StreamOrder, lane: LaneState, forecast: Forecast
) -> int:
    """A stream stays where its state is. One that can move goes where it is served soonest."""
    head, network = queue.items[0], queue.network
    if stream.batch or stream.head() is not head:
        return 0
    if head.avoid:
        return 1
    if stream.lane and stream.lane in network.lanes:
        if stream.lane is not lane:
            return 0
    elif _step_seconds(lane) > forecast.slowest_step:
        return 0
    # In a pipeline, an item may need what a later stage makes of the one before.
    if not lane.is_measured or len(lane.planned.stages) > 1:
        return 1
    return stream.leading(queue, lane.batch_size(forecast.capacity.batch_seconds))


def _step_seconds(lane: LaneState) -> float:
    """For each item of one more stream, which takes turns with what the lane has."""
    return lane.planned.seconds * (1 + max(len(lane.actor.batches), lane.pinned))


def needs_check_now(lane: LaneState) -> bool:
    """Whether too much waits for the lane's next check."""
    batches = [returned.batch for returned in lane.unconfirmed]
    count = sum(len(batch.items) for batch in batches)
    nbytes = sum(b.result_bytes + sum(item.nbytes for item in b.items) for b in batches)
    lanes = sum(bool(other.checks.passes) for other in lane.network.lanes)
    return count >= MAX_UNCONFIRMED_ITEMS or nbytes * lanes >= MAX_UNCONFIRMED_BYTES


def can_avoid(network: NetworkState, actor: ActorState) -> bool:
    return any(t.actor is not actor and not t.actor.is_stalled for t in network.lanes)
