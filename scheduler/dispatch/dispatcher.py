"""The dispatcher: events go in through its methods, and `step` returns the instructions.

Work runs at least once, and every item ends exactly once: delivered, failed or cancelled.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shoal.backends.host.failures import Failure, FailureKind
from shoal.scheduler.dispatch.policy import (
    Capacity,
    Forecast,
    can_avoid,
    needs_check_now,
    next_batch_size,
    ranked_queues,
)
from shoal.scheduler.dispatch.state import (
    ActorState,
    Batch,
    ItemQueue,
    LaneState,
    NetworkState,
    Returned,
    WorkItem,
)
from shoal.scheduler.plan import Lane, Stage
from shoal.scheduler.planning.cost_model import BATCH_BYTES

MAX_ITEM_FAILURES = 2
TICK = 0.05  # how often late batches are looked for


class Send(NamedTuple):
    batch: Batch


class Deliver(NamedTuple):
    batch: Batch
    positions: list[int]


class FailItem(NamedTuple):
    queue: ItemQueue
    item: WorkItem
    failure: Failure


class Reroute(NamedTuple):
    """The stage refuses the item's shape. The item is held until it is submitted again or fails."""

    queue: ItemQueue
    item: WorkItem
    stage: Stage
    failure: Failure


Instruction = Send | Deliver | FailItem | Reroute


class Dispatcher:
    """Serves any number of networks on shared actors. Times are seconds on any one clock."""

    def __init__(self, lane_timeout: float = 60.0, call_seconds: float = 1e-3) -> None:
        self.lane_timeout = lane_timeout
        self.call_seconds = call_seconds
        self._clear()

    def _clear(self) -> None:
        self.in_flight: dict[Batch, None] = {}
        self._actors: dict[str, ActorState] = {}
        self._with_room: dict[ActorState, None] = {}  # those that may have a free slot
        self._capacities: dict[NetworkState, Capacity] = {}
        self._waiting: dict[NetworkState, None] = {}  # those with queued items
        self._confirming: dict[LaneState, None] = {}  # those that may have unconfirmed results
        self._held: dict[WorkItem, ItemQueue] = {}
        self._deadlines: list[tuple[float, int, ItemQueue, WorkItem]] = []
        self._serial = itertools.count()
        self._instructions: list[Instruction] = []
        self._served = 0.0  # by the network that was served last, before that batch
        self._next_tick = -math.inf

    def set_lanes(
        self, network: NetworkState, lanes: Iterable[Lane], reason: str | None = None
    ) -> None:
        """Batches on removed lanes still count. `reason` says why there is no plan, if so."""
        old = {(lane.planned, lane.planned.home): lane for lane in network.lanes}
        for lane in network.lanes:
            lane.actor.lanes.remove(lane)
        network.lanes, network.no_lane_reason = [], reason
        for planned in lanes:
            actor = self._actors.setdefault(planned.home, ActorState())
            fresh = LaneState(planned, network, actor, seconds=planned.seconds)
            lane = old.pop((planned, planned.home), fresh)
            lane.planned, lane.turn = planned, 0.0
            network.lanes.append(lane)
            actor.lanes.append(lane)
            self._with_room[actor] = None
        for lane in old.values():
            self._redo(lane.unconfirmed)
            if len(lane.planned.stages) > 1:
                self._with_room[lane.actor] = None
                lane.vacate()
        self._capacities.pop(network, None)

    def submit(self, queue: ItemQueue, items: Sequence[WorkItem]) -> None:
        for item in items:
            item.queued = True
            if self._held:
                self._held.pop(item, None)
            if item.deadline != math.inf:
                self._watch_deadline(queue, item)
        queue.add(items)
        self._wake(queue)

    def hold(self, queue: ItemQueue, item: WorkItem) -> None:
        """Keeps an item that cannot be queued yet. It still expires, and fails with its network."""
        self._held[item] = queue
        if queue.stream:
            queue.stream.append(item)
        if item.deadline != math.inf:
            self._watch_deadline(queue, item)

    def fail(self, queue: ItemQueue, item: WorkItem, failure: Failure) -> None:
        """Does nothing if the item has ended."""
        if not item.ended:
            self.discard([item])
            self._instructions.append(FailItem(queue, item, failure))

    def discard(self, items: Iterable[WorkItem]) -> None:
        """Ends items that nobody waits for, with no instruction."""
        for item in items:
            item.ended, item.payload = True, None
            self._held.pop(item, None)

    def fail_network(self, network: NetworkState, failure: Failure) -> None:
        """Fails all of a network's items."""
        for queue in network.queues:
            while queue.items:
                self.fail(queue, queue.items.popleft(), failure)
        unconfirmed = [r for lane in network.lanes for r in lane.unconfirmed]
        unconfirmed += (r for batch in self.in_flight for r in batch.confirms)
        batches = [*self.in_flight, *(returned.batch for returned in unconfirmed)]
        sent = ((item, batch.queue) for batch in batches for item in batch.items)
        for item, queue in [*sent, *self._held.items()]:
            if queue.network is network:
                self.fail(queue, item, failure)

    def reset(self) -> list[Instruction]:
        """Forgets all networks, and returns the instructions that were pending."""
        instructions = self._instructions
        self._clear()
        return instructions

    def returned(
        self,
        batch: Batch,
        failures: Mapping[int, Failure],
        now: float,
        transfer: float = 0.0,
        check_seconds: float | None = None,
    ) -> None:
        """The batch is back after `transfer` seconds of travel, with results but for `failures`.

        `check_seconds` is given if it passed a check. One that fails its check is `lost`.
        """
        lane, actor = batch.lane, batch.lane.actor
        if not lane.is_measured:
            self._capacities.pop(lane.network, None)
        # A lane that only refuses shapes must get full batches too, or the fallback would starve.
        if sum(f.kind is not FailureKind.SHAPE for f in failures.values()) < len(batch.items):
            lane.measure(now - max(batch.sent, actor.last_return), len(batch.items), transfer)
        self._remove_batch(batch, now)
        self._expire(now)
        outcomes = {at: failures.get(at) for at in range(len(batch.items))}
        if check_seconds is not None:
            lane.checks.passed(check_seconds)
            for returned in (Returned(batch, outcomes), *batch.confirms):
                self._deliver(returned)
        elif (first := lane.first_checked) is None:
            self._deliver(Returned(batch, outcomes))
        else:
            # A failure after the plug-in's stage may come from a wrong output.
            later = {at: f for at, f in outcomes.items() if f is None or f.stage > first}
            if later and batch.queue.waits_for_checks and not batch.queue.stream:
                self._settle(batch, {at: f for at, f in outcomes.items() if at not in later})
                self._await_check(lane, [*batch.confirms, Returned(batch, later)])
            else:
                self._deliver(Returned(batch, outcomes))
                self._await_check(lane, batch.confirms)
        batch.confirms = []

    def lost(self, batch: Batch, now: float, crash: str | None = None) -> None:
        """The batch will not be back. `crash` says how an actor died, if an item may be why."""
        self._remove_batch(batch, now)
        if crash is not None:
            for item in batch.items:
                item.suspect = True
            if batch.is_alone:
                self._count_failure(batch, batch.items[0], Failure(FailureKind.ITEM, crash))
        self._requeue(batch, batch.items)
        self._redo(batch.confirms)

    def step(self, now: float) -> list[Instruction]:
        self._expire(now)
        if now >= self._next_tick:
            self._next_tick = now + TICK
            self._reissue_late(now)
        self._confirm_idle_lanes(now)
        self._drop_idle_queues(now)
        if self._waiting:
            forecasts: dict[NetworkState, Forecast] = {}
            self._with_room = dict.fromkeys(filter(_has_room, self._with_room))
            # Every lane gets its first batch before any gets its second, and new lanes go first.
            pulling = sorted(self._with_room, key=_is_measured)
            while pulling:
                pulling = [actor for actor in pulling if self._pull(actor, now, forecasts)]
        instructions, self._instructions = self._instructions, []
        return instructions

    @property
    def next_step(self) -> float:
        """When `step` must be called even if nothing happens."""
        if self._instructions:
            return -math.inf
        is_busy = self.in_flight or self._waiting or self._confirming
        tick = self._next_tick if is_busy else math.inf
        return min(tick, self._deadlines[0][0]) if self._deadlines else tick

    def window(self, network: NetworkState, now: float) -> int:
        """How many items a `map` should have in flight."""
        return self._capacity(network, now).window

    def _capacity(self, network: NetworkState, now: float) -> Capacity:
        capacity = self._capacities.get(network)
        if capacity is None or now > capacity.expires:
            capacity = Capacity(network, now, self.call_seconds)
            if network.lanes:
                self._capacities[network] = capacity
        return capacity

    def _pull(self, actor: ActorState, now: float, forecasts: dict[NetworkState, Forecast]) -> bool:
        if not _has_room(actor):
            return False
        ranked = ranked_queues(actor)
        for queue, lane in ranked:
            network = queue.network
            forecast = forecasts.setdefault(network, Forecast(self._capacity(network, now), now))
            if not (count := next_batch_size(queue, lane, forecast)):
                continue
            # The first queue keeps its turn, or a lane with more slots would always go first.
            if len(actor.batches) >= (1 if queue.items[0].suspect else lane.planned.depth):
                return False
            self._send(queue, lane, _take(queue, count), now)
            network.queues[queue] = network.queues.pop(queue)
            for other in {other for other, _ in ranked}:
                if other.priority <= queue.priority:
                    other.passed_over = (
                        other.passed_over + 1 if other.priority < queue.priority else 0
                    )
            forecasts.clear()
            return True
        return False

    def _send(
        self,
        queue: ItemQueue,
        lane: LaneState,
        items: list[WorkItem],
        now: float,
        is_check: bool = False,
    ) -> None:
        actor, network = lane.actor, queue.network
        seconds = len(items) * lane.seconds
        allowance = actor.wait(now) + seconds * (lane.planned.depth - 1)
        is_alone = len(items) == 1 and not actor.batches
        batch = Batch(lane, queue, items, now, seconds, allowance, is_alone)
        if queue.stream:
            queue.stream.batch = batch
        if lane.first_checked is not None:
            # A wrong output would spoil all that follows in a stream.
            is_forced = is_check or bool(queue.stream) or needs_check_now(lane)
            batch.samples = lane.checks.take(now, is_forced)
            batch.allowance += batch.samples * lane.checks.seconds
            if batch.samples:
                batch.confirms, lane.unconfirmed = lane.unconfirmed, []
        for other in actor.batches:
            other.is_alone = False
        actor.batches.append(batch)
        actor.predict()
        self._served = network.served
        network.served += seconds
        lane.turn += len(items) / (lane.planned.rate or 1.0)
        self.in_flight[batch] = None
        self._instructions.append(Send(batch))

    def _settle(self, batch: Batch, outcomes: Mapping[int, Failure | None]) -> list[int]:
        """Returns the positions of the items that it ends with a result."""
        delivered, failed = [], []
        for position, failure in outcomes.items():
            item = batch.items[position]
            if failure:
                self._item_failed(batch, item, failure)
                failed.append(item)
            elif not item.ended:
                item.ended, item.payload, item.lane = True, None, batch.lane.planned
                delivered.append(position)
        self._requeue(batch, [item for item in failed if not (item.copies or item in self._held)])
        return delivered

    def _deliver(self, returned: Returned) -> None:
        self._instructions.append(Deliver(returned.batch, self._settle(*returned)))

    def _await_check(self, lane: LaneState, results: list[Returned]) -> None:
        if lane in lane.network.lanes:
            lane.unconfirmed += results
            self._confirming[lane] = None
        else:
            self._redo(results)

    def _redo(self, unconfirmed: list[Returned]) -> None:
        """Drops results that no check will confirm, and queues their items again."""
        while unconfirmed:
            returned = unconfirmed.pop()
            self._requeue(returned.batch, returned.items)
            self._instructions.append(Deliver(returned.batch, []))

    def _confirm_idle_lanes(self, now: float) -> None:
        """A lane with no more work runs one of its unconfirmed items again, to be checked."""
        self._confirming = {lane: None for lane in self._confirming if lane.unconfirmed}
        for lane in self._confirming:
            is_busy = any(batch.lane is lane for batch in lane.actor.batches)
            if is_busy or now - lane.last_return < TICK or not _has_room(lane.actor):
                continue
            waiting = [(r.batch.queue, t) for r in lane.unconfirmed for t in r.items if not t.ended]
            if free := [(queue, t) for queue, t in waiting if not (t.copies or t.queued)]:
                queue, item = free[-1]
                item.copies += 1
                self._send(queue, lane, [item], now, is_check=True)
            else:
                self._redo(lane.unconfirmed)

    def _remove_batch(self, batch: Batch, now: float) -> None:
        del self.in_flight[batch]
        if batch.queue.stream:
            batch.queue.stream.batch = None
        actor = batch.lane.actor
        actor.batches.remove(batch)
        self._with_room[actor] = None
        if batch.is_late:
            self._capacities.clear()
        actor.last_return = batch.lane.last_return = now
        actor.predict()
        for item in batch.items:
            item.copies -= 1

    def _requeue(self, batch: Batch, items: Sequence[WorkItem]) -> None:
        if again := [item for item in items if not item.ended and not item.queued]:
            for item in again:
                item.queued = item.reissued = True
            batch.queue.network.reissued += len(again)
            batch.queue.items.extendleft(reversed(again))
            self._wake(batch.queue)

    def _wake(self, queue: ItemQueue) -> None:
        network = queue.network
        if network not in self._waiting:  # time spent idle earns no credit
            network.served = max(network.served, self._served)
        self._waiting[network] = network.queues[queue] = None

    def _item_failed(self, batch: Batch, item: WorkItem, failure: Failure) -> None:
        lane = batch.lane
        if failure.kind in (FailureKind.SKIPPED, FailureKind.STATE):
            return
        if failure.kind is FailureKind.SHAPE:
            if not (item.ended or item.queued or item.copies):  # or another copy will decide
                self.hold(batch.queue, item)
                stage = lane.planned.stages[failure.stage]
                self._instructions.append(Reroute(batch.queue, item, stage, failure))
        elif failure.kind is FailureKind.ITEM and can_avoid(lane.network, lane.actor):
            self._count_failure(batch, item, failure)
        elif not item.ended:
            item.lane = lane.planned
            self.fail(batch.queue, item, failure)

    def _count_failure(self, batch: Batch, item: WorkItem, failure: Failure) -> None:
        item.failures += 1
        item.suspect, item.avoid = True, batch.lane.actor
        if item.failures >= MAX_ITEM_FAILURES:
            self.fail(batch.queue, item, failure)

    def _watch_deadline(self, queue: ItemQueue, item: WorkItem) -> None:
        heapq.heappush(self._deadlines, (item.deadline, next(self._serial), queue, item))

    def _expire(self, now: float) -> None:
        while self._deadlines and (self._deadlines[0][0] <= now or self._deadlines[0][3].ended):
            _, _, queue, item = heapq.heappop(self._deadlines)
            self.fail(queue, item, Failure(FailureKind.DEADLINE, "the deadline passed"))

    def _reissue_late(self, now: float) -> None:
        """A late batch's items are sent again, once only: one of them may be what hangs."""
        for batch in self.in_flight:
            age, network = now - batch.sent, batch.queue.network
            if batch.is_late or age <= 1.5 * batch.allowance + TICK:
                continue
            is_overdue = age > 3 * batch.allowance + 1.0
            if is_overdue or any(not lane.actor.batches for lane in network.lanes):
                batch.is_late = can_avoid(network, batch.lane.actor)
                if batch.is_late:
                    self._capacities.clear()
                    if not batch.queue.stream:
                        self._requeue(batch, [t for t in batch.items if not t.reissued])
                    self._redo(batch.confirms)
                    for lane in batch.lane.actor.lanes:
                        self._redo(lane.unconfirmed)

    def _drop_idle_queues(self, now: float) -> None:
        """Forgets empty queues, and gives up on those that have had no lane for too long."""
        for network in list(self._waiting):
            if network.lanes or network.no_lane_reason is None:
                network.no_lane_since = None
            elif network.no_lane_since is None:
                network.no_lane_since = now
            elif now - network.no_lane_since >= self.lane_timeout:
                message = f"no lane for {self.lane_timeout:g} s: {network.no_lane_reason}"
                self.fail_network(network, Failure(FailureKind.CLUSTER, message))
            for queue in [queue for queue in network.queues if not queue.head()]:
                queue.passed_over = 0
                del network.queues[queue]
            if not network.queues:
                network.no_lane_since = None
                del self._waiting[network]


def _has_room(actor: ActorState) -> bool:
    batches = actor.batches
    if batches and (batches[0].is_alone and batches[0].items[0].suspect):
        return False
    depth = max((lane.planned.depth for lane in actor.lanes), default=0)
    return len(batches) < depth and not actor.is_stalled


def _is_measured(actor: ActorState) -> bool:
    return all(lane.is_measured for lane in actor.lanes)


def _take(queue: ItemQueue, count: int) -> list[WorkItem]:
    """The next batch. A suspect or unbatched item is a batch of its own."""
    room = BATCH_BYTES
    items: list[WorkItem] = []
    while queue.items and len(items) < count:
        item = queue.items[0]
        alone = item.suspect or item.unbatched
        if items and (alone or item.nbytes > room):
            break
        queue.items.popleft()
        if not item.ended:
            item.queued = False
            item.copies += 1
            room -= item.nbytes
            items.append(item)
            if alone:
                break
    return items
