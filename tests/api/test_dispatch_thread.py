"""The real dispatch thread under any order of results, cancels, crashes and exceptions."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import shoal
from shoal.backends.host.plugins import Plugin

from support.cluster import PLUGIN, assert_same, chain
from support.fake_ray import FakeCluster

MODEL = chain(2, rows=None)
reference = shoal.compile(MODEL, ["CpuRef"])
# It takes the first node at up to two rows, so lanes have two stages, and three rows fall back.
NPU = Plugin(
    "npu.py",
    PLUGIN.format(
        id="Npu",
        supports="node.name == 'n0' and (node.inputs[0].shape[0] or 0) <= 2",
        attributes="",
        compiling="",
        running="",
    ).encode(),
)
BOARDS, SOURCES, BACKENDS = ("a", "b"), (NPU, "CpuRef"), ["Npu", "CpuRef"]
indices, networks = st.integers(0, 1000), st.integers(0, 1)


def cluster():
    return FakeCluster(BOARDS, SOURCES, lane_timeout=1e9)


@dataclass(eq=False)
class Submitted:
    request: object
    network: object
    x: np.ndarray
    deadline: float
    source: "Submitted | None"  # the request that fills the buffer that it reads
    into: object


class Requests(RuleBasedStateMachine):
    """Events pile up until `turn`, so that the thread meets them in bursts too."""

    def __init__(self):
        super().__init__()
        self.cluster = cluster()
        self.loop = self.cluster.loop
        self.networks = [self.cluster.prepare(MODEL, BACKENDS) for _ in range(2)]
        self.submitted, self.closed, self.unsendable = [], set(), set()
        self.crashes = 0
        self.cluster.run_until_idle()

    @rule(
        network=networks,
        count=st.sampled_from([1, 1, 8]),
        rows=st.sampled_from([1, 1, 3]),
        deadline=st.sampled_from([None, None, 0.0, 0.05]),
        reads=st.none() | indices,
        fills=st.booleans(),
    )
    def submit(self, network, count, rows, deadline, reads, fills):
        net, filling = self.networks[network], [s for s in self.submitted if s.into]
        for _ in range(count):
            x = np.full((rows, 8), 100 * len(self.submitted), np.float32)
            source = filling[reads % len(filling)] if filling and reads is not None else None
            into = shoal.Buffer((None, 8), np.float32) if fills else None
            request = net.submit(source.into if source else x, deadline=deadline, into=into)
            due = self.loop.time + (math.inf if deadline is None else deadline)
            x = reference.run(source.x)["y"] if source else x
            self.submitted.append(Submitted(request, net, x, due, source, into))

    @rule()
    def turn(self):
        self.loop.run_turn()

    @precondition(lambda self: self.cluster.calls)
    @rule(index=indices, count=st.integers(1, 6))
    def answer(self, index, count):
        while self.cluster.calls and (count := count - 1) >= 0:
            self.cluster.run_call(index)

    @precondition(lambda self: self.submitted)
    @rule(index=indices)
    def cancel(self, index):
        self.submitted[index % len(self.submitted)].request.cancel()

    @rule()
    def cancel_all_as_their_results_arrive(self):
        self.loop.run_turn()
        while self.cluster.calls:
            self.cluster.run_call()
        for submitted in self.submitted:
            submitted.request.cancel()

    @rule(seconds=st.sampled_from([0.01, 0.1, 3.0]))
    def wait(self, seconds):
        self.loop.time += seconds

    @rule(board=st.sampled_from(BOARDS), source=st.sampled_from(SOURCES), restart=st.booleans())
    def crash(self, board, source, restart):
        self.cluster.handles[board, source].is_dead = True
        self.crashes += 1
        if restart:
            self.cluster.start(board, source)

    @rule(network=networks)
    def replace_network(self, network):
        self.networks[network].close()
        self.closed.add(self.networks[network])
        self.networks[network] = self.cluster.prepare(MODEL, BACKENDS)

    @rule(network=networks)
    def add_observer_that_raises(self, network):
        self.networks[network].observe(lambda trip: 1 / 0)

    @rule()
    def fail_next_send(self):
        def on_send(data):
            self.cluster.on_send = lambda data: None
            (batch,) = [b for b in dispatch.dispatcher.in_flight if b not in dispatch._calls][:1]
            self.unsendable.update(item.request for item in batch.items)
            raise MemoryError("no room for the batch")

        dispatch, self.cluster.on_send = self.cluster.dispatch, on_send

    @invariant()
    def each_request_is_right_or_fails_for_its_own_reason(self):
        for one in self.submitted:
            if not one.request.done() or one.request.cancelled():
                continue
            if error := one.request.exception():
                assert self.explains(one, error), error
            else:
                y = one.into.read() if one.into else one.request.result()["y"]
                assert_same([{"y": y}], [reference.run(one.x)])

    def explains(self, one, error):
        if isinstance(error, shoal.DeadlineExceeded):
            return one.deadline <= self.loop.time or one.deadline - self.loop.time < 0.06
        if isinstance(error, shoal.ClusterError):
            return one.network in self.closed
        if "fills the buffer" in str(error):
            return one.source.request.cancelled() or one.source.request.exception()
        if "no room for the batch" in str(error):
            return one.request in self.unsendable
        return "crashed on it" in str(error) and self.crashes > 0

    def teardown(self):
        """With sound actors, every request ends, and the thread holds on to nothing."""
        with self.cluster:
            self.cluster.on_send = lambda data: None
            for (board, source), handle in list(self.cluster.handles.items()):
                if handle.is_dead:
                    self.cluster.start(board, source)
            self.networks[0].close()
            self.closed.add(self.networks[0])
            self.networks[0] = self.cluster.prepare(MODEL, BACKENDS)
            self.submit(0, 1, 3, None, None, False)
            for _ in range(3):
                self.cluster.run_until_idle()
                self.loop.time += 3
            assert all(one.request.done() for one in self.submitted)
            assert self.submitted[-1].request.exception() is None
            self.each_request_is_right_or_fails_for_its_own_reason()
            dispatcher = self.cluster.dispatch.dispatcher
            assert not (self.cluster.dispatch._calls or dispatcher.in_flight or dispatcher._held)


TestRequests = Requests.TestCase
TestRequests.settings = settings(max_examples=60, stateful_step_count=40)


@pytest.fixture
def fake():
    with cluster() as fake:
        yield fake


def test_an_error_in_planning_fails_only_its_network(fake, monkeypatch):
    broken, sound = (fake.prepare(MODEL, BACKENDS) for _ in range(2))
    monkeypatch.setattr(broken._reconciler, "step", lambda *_: 1 / 0)
    x = np.ones((1, 8), np.float32)
    requests = broken.submit(x), sound.submit(x)
    fake.run_until_idle()
    with pytest.raises(shoal.ClusterError, match="ZeroDivisionError"):
        requests[0].result(0)
    assert_same([requests[1].result(0)], [reference.run(x)])


def test_an_error_in_the_scheduler_ends_every_request_and_spares_the_runtime(fake):
    net, x = fake.prepare(MODEL, BACKENDS), np.ones((1, 8), np.float32)
    fake.run_until_idle()
    requests = [net.submit(x) for _ in range(20)]
    fake.loop.run_turn()
    fake.loop.on_error(KeyError("damaged"))
    assert all("dispatch failed" in str(request.exception(0)) for request in requests)
    later = fake.prepare(MODEL, BACKENDS)
    request = later.submit(x)
    fake.run_until_idle()
    assert_same([request.result(0)], [reference.run(x)])


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_long_chain_of_buffers_fails_whole_with_short_errors(fake, ending):
    net, buffer = fake.prepare(MODEL, BACKENDS), shoal.Buffer((1, 8), np.float32)
    first, *rest = (net.submit(buffer, into=buffer) for _ in range(2000))
    first.cancel() if ending == "cancel" else net.close()
    fake.run_until_idle()
    (message,) = {str(request.exception(0)) for request in rest}
    assert message in (
        "the request that fills the buffer failed: it was cancelled",
        "the network is closed",
    )
