"""The dispatch core: events go in through its methods, and `step` says what to do about them.

Work runs at least once, and every item ends exactly once: delivered, failed or cancelled.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shoal.backends.failures import Blame, Failure
from shoal.scheduler.dispatch.policy import Capacity, Outlook, appetite, can_avoid, contenders
from shoal.scheduler.dispatch.state import BATCH_BYTES, Batch, Flow, Network, Station, Ticket, Track
from shoal.scheduler.plan import Lane

STRIKES = 2
TICK = 0.05  # how often late batches are looked for


class Send(NamedTuple):
    batch: Batch


class Deliver(NamedTuple):
    batch: Batch
    positions: list[int]


class Fail(NamedTuple):
    flow: Flow
    ticket: Ticket
    failure: Failure


Instruction = Send | Deliver | Fail


class Dispatcher:
    """Serves any number of networks on shared actors. Times are seconds on any one clock."""

    def __init__(self, lane_timeout: float = 60.0, call_seconds: float = 1e-3) -> None:
        self.lane_timeout = lane_timeout
        self.call_seconds = call_seconds
        self.in_flight: dict[Batch, None] = {}
        self._stations: dict[str, Station] = {}
        self._roomy: dict[Station, None] = {}  # those that may have a free slot
        self._capacities: dict[Network, Capacity] = {}
        self._waiting: dict[Network, None] = {}  # those with queued items
        self._deadlines: list[tuple[float, int, Flow, Ticket]] = []
        self._serial = itertools.count()
        self._outbox: list[Instruction] = []
        self._served = 0.0  # by the network that was served last, before that batch
        self._next_tick = -math.inf

    def set_lanes(
        self, network: Network, lanes: Iterable[Lane], why_not: str | None = None
    ) -> None:
        """Batches on lanes that go still count. `why_not` is given if no lane is on its way."""
        old = {(track.lane, track.lane.home): track for track in network.tracks}
        for track in network.tracks:
            track.station.tracks.remove(track)
        network.tracks, network.why_stranded = [], why_not
        for lane in lanes:
            station = self._stations.setdefault(lane.home, Station())
            fresh = Track(lane, network, station, seconds=lane.seconds)
            track = old.pop((lane, lane.home), fresh)
            track.lane, track.turn = lane, 0.0
            network.tracks.append(track)
            station.tracks.append(track)
            self._roomy[station] = None
        for track in old.values():
            if len(track.lane.stages) > 1:
                self._roomy[track.station] = None
                track.vacate()
        self._capacities.pop(network, None)

    def submit(self, flow: Flow, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            ticket.queued = True
            if ticket.deadline != math.inf:
                self.expect(flow, ticket)
        flow.queue.extend(tickets)
        self._wake(flow)

    def expect(self, flow: Flow, ticket: Ticket) -> None:
        """Holds a ticket to its deadline, even before it is submitted."""
        heapq.heappush(self._deadlines, (ticket.deadline, next(self._serial), flow, ticket))

    def cancel(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            ticket.ended, ticket.payload = True, None

    def abandon(self, network: Network, failure: Failure) -> None:
        """Fails all of a network's items."""
        for flow in network.flows:
            while flow.queue:
                self._fail(flow, flow.queue.popleft(), failure)
        for batch in self.in_flight:
            if batch.flow.network is network:
                for ticket in batch.tickets:
                    self._fail(batch.flow, ticket, failure)

    def returned(
        self, batch: Batch, failures: Mapping[int, Failure], now: float, transfer: float = 0.0
    ) -> None:
        """The batch is back after `transfer` seconds of travel, with results but for `failures`."""
        track, station = batch.track, batch.track.station
        if not track.is_measured:
            self._capacities.pop(track.network, None)
        if len(failures) < len(batch.tickets):
            track.measure(now - max(batch.sent, station.last_return), len(batch.tickets), transfer)
        self._land(batch, now)
        self._expire(now)
        delivered = []
        for position, ticket in enumerate(batch.tickets):
            if ticket.ended:
                continue
            if position not in failures:
                ticket.ended, ticket.payload = True, None
                delivered.append(position)
            elif failures[position].blame is Blame.ITEM and can_avoid(track.network, station):
                self._strike(batch, ticket, failures[position])
            else:
                self._fail(batch.flow, ticket, failures[position])
        self._outbox.append(Deliver(batch, delivered))
        self._requeue(batch, [ticket for ticket in batch.tickets if not ticket.copies])

    def lost(self, batch: Batch, now: float, crash: str | None = None) -> None:
        """The batch will not be back. `crash` says how an actor died, if an item may be why."""
        self._land(batch, now)
        if crash is not None:
            for ticket in batch.tickets:
                ticket.suspect = True
            if batch.is_solitary:
                self._strike(batch, batch.tickets[0], Failure(Blame.ITEM, crash))
        self._requeue(batch, batch.tickets)

    def step(self, now: float) -> list[Instruction]:
        self._expire(now)
        if now >= self._next_tick:
            self._next_tick = now + TICK
            self._reissue_late(now)
        self._tidy(now)
        if self._waiting:
            outlooks: dict[Network, Outlook] = {}
            self._roomy = dict.fromkeys(filter(_has_room, self._roomy))
            # Every lane gets its first batch before any gets its second, and new lanes go first.
            hungry = sorted(self._roomy, key=_is_proven)
            while hungry:
                hungry = [station for station in hungry if self._pull(station, now, outlooks)]
        instructions, self._outbox = self._outbox, []
        return instructions

    @property
    def next_step(self) -> float:
        """When `step` must be called even if nothing happens."""
        tick = self._next_tick if self.in_flight or self._waiting else math.inf
        return min(tick, self._deadlines[0][0]) if self._deadlines else tick

    def window(self, network: Network, now: float) -> int:
        """How many items an ordered stream should have out."""
        return self._capacity(network, now).window

    def _capacity(self, network: Network, now: float) -> Capacity:
        capacity = self._capacities.get(network)
        if capacity is None or now > capacity.expires:
            capacity = Capacity(network, now, self.call_seconds)
            if network.tracks:
                self._capacities[network] = capacity
        return capacity

    def _pull(self, station: Station, now: float, outlooks: dict[Network, Outlook]) -> bool:
        if not _has_room(station):
            return False
        rivals = contenders(station)
        for flow, track in rivals:
            network = flow.network
            outlook = outlooks.setdefault(network, Outlook(self._capacity(network, now), now))
            if not (count := appetite(flow, track, outlook)):
                continue
            # The most deserving keeps its claim, or a lane with more slots would always go first.
            if len(station.batches) >= (1 if flow.queue[0].suspect else track.lane.depth):
                return False
            self._send(flow, track, _take(flow, count), now)
            for rival in {rival for rival, _ in rivals}:
                if rival.priority <= flow.priority:
                    rival.passed_over = (
                        rival.passed_over + 1 if rival.priority < flow.priority else 0
                    )
            outlooks.clear()
            return True
        return False

    def _send(self, flow: Flow, track: Track, tickets: list[Ticket], now: float) -> None:
        station, network = track.station, flow.network
        seconds = len(tickets) * track.seconds
        allowance = station.wait(now) + seconds * (track.lane.depth - 1)
        solitary = len(tickets) == 1 and not station.batches
        batch = Batch(track, flow, tickets, now, seconds, allowance, solitary)
        for other in station.batches:
            other.is_solitary = False
        station.batches.append(batch)
        station.predict()
        self._served = network.served
        network.served += seconds
        track.turn += len(tickets) / (track.lane.rate or 1.0)
        network.flows[flow] = network.flows.pop(flow)
        self.in_flight[batch] = None
        self._outbox.append(Send(batch))

    def _land(self, batch: Batch, now: float) -> None:
        del self.in_flight[batch]
        station = batch.track.station
        station.batches.remove(batch)
        self._roomy[station] = None
        if batch.is_late:
            self._capacities.clear()
        station.last_return = now
        station.predict()
        for ticket in batch.tickets:
            ticket.copies -= 1

    def _requeue(self, batch: Batch, tickets: Sequence[Ticket]) -> None:
        if again := [ticket for ticket in tickets if not ticket.ended and not ticket.queued]:
            for ticket in again:
                ticket.queued = ticket.reissued = True
            batch.flow.network.reissued += len(again)
            batch.flow.queue.extendleft(reversed(again))
            self._wake(batch.flow)

    def _wake(self, flow: Flow) -> None:
        network = flow.network
        if network not in self._waiting:  # time spent idle earns no credit
            network.served = max(network.served, self._served)
        self._waiting[network] = network.flows[flow] = None

    def _strike(self, batch: Batch, ticket: Ticket, failure: Failure) -> None:
        ticket.strikes += 1
        ticket.suspect, ticket.avoid = True, batch.track.station
        if ticket.strikes >= STRIKES:
            self._fail(batch.flow, ticket, failure)

    def _fail(self, flow: Flow, ticket: Ticket, failure: Failure) -> None:
        if not ticket.ended:
            ticket.ended, ticket.payload = True, None
            self._outbox.append(Fail(flow, ticket, failure))

    def _expire(self, now: float) -> None:
        while self._deadlines and (self._deadlines[0][0] <= now or self._deadlines[0][3].ended):
            _, _, flow, ticket = heapq.heappop(self._deadlines)
            self._fail(flow, ticket, Failure(Blame.DEADLINE, "the deadline passed"))

    def _reissue_late(self, now: float) -> None:
        """A late batch's items go out again, once only: one of them may be what hangs."""
        for batch in self.in_flight:
            age, network = now - batch.sent, batch.flow.network
            if batch.is_late or age <= 1.5 * batch.allowance + TICK:
                continue
            is_pressing = age > 3 * batch.allowance + 1.0
            if is_pressing or any(not track.station.batches for track in network.tracks):
                batch.is_late = can_avoid(network, batch.track.station)
                if batch.is_late:
                    self._capacities.clear()
                    self._requeue(batch, [t for t in batch.tickets if not t.reissued])

    def _tidy(self, now: float) -> None:
        """Forgets empty queues, and gives up on those that have had no lane for too long."""
        for network in list(self._waiting):
            if network.tracks or network.why_stranded is None:
                network.stranded_since = None
            elif network.stranded_since is None:
                network.stranded_since = now
            elif now - network.stranded_since >= self.lane_timeout:
                message = f"no lane for {self.lane_timeout:g} s: {network.why_stranded}"
                self.abandon(network, Failure(Blame.CLUSTER, message))
            for flow in [flow for flow in network.flows if not flow.head()]:
                flow.passed_over = 0
                del network.flows[flow]
            if not network.flows:
                network.stranded_since = None
                del self._waiting[network]


def _has_room(station: Station) -> bool:
    batches = station.batches
    if batches and (batches[0].is_solitary and batches[0].tickets[0].suspect):
        return False
    depth = max((track.lane.depth for track in station.tracks), default=0)
    return len(batches) < depth and not station.is_stalled


def _is_proven(station: Station) -> bool:
    return all(track.is_measured for track in station.tracks)


def _take(flow: Flow, count: int) -> list[Ticket]:
    """The next batch. A ticket that must go alone does."""
    queue, room = flow.queue, BATCH_BYTES
    tickets: list[Ticket] = []
    while queue and len(tickets) < count:
        ticket = queue[0]
        alone = ticket.suspect or ticket.unbatched
        if tickets and (alone or ticket.nbytes > room):
            break
        queue.popleft()
        if not ticket.ended:
            ticket.queued = False
            ticket.copies += 1
            room -= ticket.nbytes
            tickets.append(ticket)
            if alone:
                break
    return tickets
