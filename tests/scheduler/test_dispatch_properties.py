"""The dispatch core under any order of joins, deaths, freezes, errors, checks and deadlines."""

import itertools
import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shoal.backends.host.failures import Failure, FailureKind
from shoal.scheduler.dispatch.dispatcher import (
    MAX_ITEM_FAILURES,
    Deliver,
    Dispatcher,
    FailItem,
    Send,
)
from shoal.scheduler.dispatch.state import ItemQueue, NetworkState, WorkItem
from shoal.scheduler.plan import Lane, Stage
from shoal.scheduler.planning.cost_model import BATCH_BYTES, LARGEST_BATCH

ACTORS, PLUGINS = "abcd", "cd"
DEPTH = 3
LANE_TIMEOUT = 30
actors, networks = st.sampled_from(ACTORS), st.integers(0, 1)
FAILURES = [
    Failure(FailureKind.ITEM, "from a backend"),
    Failure(FailureKind.HOOK, "from preprocessing"),
    Failure(FailureKind.HOOK, "from postprocessing", stage=2),
]
indices = st.integers(0, 1000)


def lane(home, partner):
    names = enumerate(dict.fromkeys([home, partner]))
    stages = tuple(Stage(actor, (at,), is_checked=actor in PLUGINS) for at, actor in names)
    return Lane(stages, home, 0.01, rate=100, depth=len(stages) + 1)


class Dispatching(RuleBasedStateMachine):
    """A frozen lane needs no rule: it is one whose batches no rule happens to return."""

    def __init__(self):
        super().__init__()
        self.dispatcher = Dispatcher(LANE_TIMEOUT)
        self.now = 0.0
        self.networks = [NetworkState(), NetworkState()]
        self.queues = [
            [ItemQueue(network, level, waits_for_checks=level < 2) for level in range(3)]
            for network in self.networks
        ]
        self.lanes = [{}, {}]
        self.out, self.items = [], []
        self.endings, self.lone_crashes = Counter(), Counter()
        self.has_result, self.has_suffered = set(), set()
        self.sent_at, self.back_at, self.confirmed = {}, {}, set()
        self.clock, self.delivered = itertools.count(), set()
        for network, actor in enumerate("ac"):
            self.join(network, actor, actor)

    def step(self):
        for instruction in self.dispatcher.step(self.now):
            match instruction:
                case Send(batch):
                    self.check_sendable(batch)
                    self.out.append(batch)
                    self.sent_at[batch] = next(self.clock)
                case Deliver(batch, positions):
                    assert batch not in self.delivered
                    self.delivered.add(batch)
                    if positions and batch.queue.waits_for_checks:
                        assert batch.lane.first_checked is None or batch in self.confirmed
                    for item in (batch.items[at] for at in positions):
                        assert item in self.has_result and item.deadline > self.now
                        self.endings[item] += 1
                case FailItem(_, item, failure):
                    assert {
                        FailureKind.DEADLINE: item.deadline <= self.now,
                        FailureKind.CLUSTER: self.now >= LANE_TIMEOUT,
                    }.get(failure.kind, item in self.has_suffered)
                    self.endings[item] += 1

    def check_sendable(self, batch):
        assert 1 <= len(batch.items) <= LARGEST_BATCH
        assert len(batch.items) == 1 or sum(t.nbytes for t in batch.items) <= BATCH_BYTES
        assert batch.lane.planned in self.lanes[self.networks.index(batch.queue.network)]
        for item in batch.items:
            assert not self.endings[item] and item.deadline > self.now
            assert self.lone_crashes[item] < MAX_ITEM_FAILURES

    def publish(self, network):
        lanes = self.lanes[network]
        self.dispatcher.set_lanes(self.networks[network], lanes, None if lanes else "all gone")

    @rule(network=networks, home=actors, partner=actors)
    def join(self, network, home, partner):
        self.lanes[network][lane(home, partner)] = None
        self.publish(network)
        self.step()

    @rule(actor=actors, how=st.sampled_from(["drains", "is lost", "crashes"]))
    def leave(self, actor, how):
        for network, lanes in enumerate(self.lanes):
            self.lanes[network] = {one: None for one in lanes if actor not in one.actors}
            self.publish(network)
        for batch in [b for b in self.out if actor in b.lane.planned.actors and how != "drains"]:
            self.out.remove(batch)
            if how == "crashes" and batch.is_alone:
                self.lone_crashes.update(batch.items)
                self.has_suffered.update(batch.items)
            self.dispatcher.lost(batch, self.now, "it crashed" if how == "crashes" else None)
        self.step()

    @rule(
        network=networks,
        level=st.integers(0, 2),
        count=st.sampled_from([1, 3, 40]),
        nbytes=st.sampled_from([0, BATCH_BYTES // 3]),
        patience=st.sampled_from([math.inf, math.inf, 0.0, 0.05, 2.0]),
    )
    def submit(self, network, level, count, nbytes, patience):
        items = [WorkItem("item", nbytes, self.now + patience) for _ in range(count)]
        self.items += items
        self.dispatcher.submit(self.queues[network][level], items)
        self.step()

    @precondition(lambda self: self.out)
    @rule(
        index=indices,
        blames=st.dictionaries(indices, st.sampled_from(FAILURES)),
    )
    def come_back(self, index, blames):
        batch = self.out.pop(index % len(self.out))
        failures = {at % len(batch.items): failure for at, failure in blames.items()}
        for at, item in enumerate(batch.items):
            (self.has_suffered if at in failures else self.has_result).add(item)
        self.now += 0.001
        self.back_at[batch] = next(self.clock)
        is_computed = sum(not f.stage for f in failures.values()) < len(batch.items)
        seconds = 0.05 if batch.samples and is_computed else None
        if seconds:
            earlier = (b for b, back in self.back_at.items() if back < self.sent_at[batch])
            self.confirmed.update([batch, *(b for b in earlier if b.lane is batch.lane)])
        self.dispatcher.returned(batch, failures, self.now, check_seconds=seconds)
        self.step()

    @precondition(lambda self: any(batch.samples for batch in self.out))
    @rule()
    def fail_a_check(self):
        batch = next(batch for batch in self.out if batch.samples)
        self.out.remove(batch)
        self.dispatcher.lost(batch, self.now)
        self.leave(batch.lane.planned.stages[batch.lane.first_checked].actor, "is lost")

    @precondition(lambda self: self.out)
    @rule(count=st.integers(1, 8))
    def go_well(self, count):
        while self.out and (count := count - 1) >= 0:
            self.come_back(0, {})

    @precondition(lambda self: self.items)
    @rule(index=indices)
    def cancel(self, index):
        item = self.items[index % len(self.items)]
        self.endings[item] += not self.endings[item]
        self.dispatcher.discard([item])
        self.step()

    @rule(seconds=st.sampled_from([0.01, 0.1, 3.0, 40.0]))
    def wait(self, seconds):
        self.now += seconds
        self.step()

    @invariant()
    def no_item_ends_twice(self):
        assert max(self.endings.values(), default=0) <= 1

    @invariant()
    def work_in_flight_is_bounded(self):
        assert set(self.out) == set(self.dispatcher.in_flight)
        assert max(Counter(b.lane.actor for b in self.out).values(), default=0) <= DEPTH
        assert max(Counter(t for b in self.out for t in b.items).values(), default=0) <= 2

    @invariant()
    def expired_items_have_ended(self):
        assert all(self.endings[item] for item in self.items if item.deadline <= self.now)

    def teardown(self):
        """Given one sound lane, every item ends, and the core holds on to nothing."""
        for network in range(2):
            self.join(network, "a", "a")
        while self.out or self.dispatcher.next_step < math.inf:
            self.come_back(0, {}) if self.out else self.wait(0.1)
        assert self.delivered == set(self.back_at)
        assert all(self.endings[item] == 1 and item.payload is None for item in self.items)


TestDispatching = Dispatching.TestCase
TestDispatching.settings = settings(max_examples=150, stateful_step_count=40)
