"""Rates, percentiles and the split of time, on a clock that moves only when told to."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from pytest import approx

from shoal.api.opening import NetworkOptions
from shoal.bench.conditions import DRIVER
from shoal.bench.devices import DeviceFacts
from shoal.bench.figures import Latency, figures, highest_rate
from shoal.bench.split import bottleneck, device_use
from shoal.bench.traffic import Clock, Completion, Recorder, Traffic, poisson
from shoal.graph.errors import BackendError
from shoal.scheduler.stats import Span, StatsCollector, Trip


class Sleeper:
    """A device that takes each item's value in seconds, and holds its caller up meanwhile."""

    def __init__(self):
        self.time = 1000.0
        self.clock = Clock(lambda: self.time, self.run)

    def run(self, seconds):
        self.time += seconds

    def submit(self, seconds):
        self.run(seconds)
        (request := Future()).set_result(None)
        return request


def test_a_single_stream_has_the_known_rate_and_percentiles():
    device, naps = Sleeper(), [ms / 1000 for ms in range(100, 0, -1)]
    found = figures(Traffic(naps, count=200, clock=device.clock).one_by_one(device.run))
    assert (found.items, found.seconds) == (200, approx(10.1))
    assert found.items_per_second == approx(1000 / 50.5)
    expected = {"min": 1, "mean": 50.5, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    assert vars(found.latency_ms) == approx(expected)


@pytest.mark.parametrize(("seconds", "items"), [(1.0, 4), (1.1, 5), (1e-9, 1)])
def test_a_time_limit_lets_the_last_item_finish(seconds, items):
    device = Sleeper()
    found = figures(Traffic([0.25], seconds, clock=device.clock).one_by_one(device.run))
    assert (found.items, found.items_per_second) == (items, 4)


def test_offline_latency_is_a_batch_s_and_counts_once_for_each_item():
    device, recorder = Sleeper(), Recorder()

    def stream(items):
        for size in (1, 99):
            sent, batch = device.time, list(islice(items, size))
            device.run(sum(batch))
            recorder(Trip(size, sent, device.time, ()))
            recorder(Trip(0, 0.0, device.time, ()))  # a copy that lost the race
            yield from batch

    found = figures(Traffic([0.01], count=100, clock=device.clock).in_batches(stream, recorder))
    assert found.items_per_second == approx(100)
    assert (found.latency_ms.min, found.latency_ms.p50) == approx((10, 990))
    assert found.latency_ms.max == approx(990)


def test_the_size_of_batches_is_not_mistaken_for_spread():
    found = figures([Completion(0.37 * batch, 0.37, 74) for batch in range(1, 14)])
    assert [window.items_per_second for window in found.windows] == approx([200] * 10)


def test_windows_show_a_slowdown():
    device = Sleeper()
    naps = [1 / 128] * 640 + [1 / 64] * 320
    found = figures(Traffic(naps, count=len(naps), clock=device.clock).one_by_one(device.run))
    assert [w.items_per_second for w in found.windows] == approx([128] * 5 + [64] * 5)
    assert [w.latency_ms.max for w in found.windows] == approx([1000 / 128] * 5 + [1000 / 64] * 5)
    assert vars(found.spread) == approx({"min": 64, "max": 128, "stdev": 32 * (10 / 9) ** 0.5})


def test_a_stall_is_charged_to_every_arrival_that_it_holds_up():
    device = Sleeper()
    traffic = Traffic([1.0, 0.1, 0.1, 0.1], count=4, clock=device.clock)
    answers = traffic.arriving(device.submit, [0.0, 0.2, 0.4, 3.0, 4.0], most_out=8)
    assert [answer.latency for answer in answers] == approx([1.0, 0.9, 0.8, 0.1])


def test_a_server_has_the_mean_wait_of_queueing_theory():
    device, service, rate = Sleeper(), 0.01, 60
    traffic = Traffic([service], seconds=200, clock=device.clock)
    found = figures(traffic.arriving(device.submit, poisson(rate, seed=1), most_out=8))
    load = rate * service  # M/D/1, by Pollaczek and Khinchine
    assert found.latency_ms.mean == approx(1e3 * service * (1 + load / (2 * (1 - load))), rel=0.05)
    assert found.items_per_second == approx(rate, rel=0.03)


def test_an_overloaded_server_stops_on_time():
    device = Sleeper()
    traffic = Traffic([0.125], seconds=2, clock=device.clock)
    found = figures(traffic.arriving(device.submit, poisson(1e6, seed=0), most_out=8))
    assert (found.items, found.seconds) == (16, 2)


def test_a_server_s_idle_end_counts():
    found = figures([Completion(0.01, 0.01), Completion(1.01, 0.01)], least_seconds=10)
    assert found.items_per_second == approx(0.2)
    assert found.windows[-1].latency_ms is None


def test_arrivals_are_seeded():
    first, again, other = (list(islice(poisson(5, seed), 9)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("limit", [990, 500, 31])
def test_the_search_closes_in_on_the_highest_rate(limit):
    tried = []

    def attempt(rate):
        tried.append(rate)
        return Latency(1, 1, 1, 1, 10 * rate / limit, 99)

    highest_rate(attempt, capacity=1000, max_p99=10)
    assert 0.95 * limit <= max(rate for rate in tried if rate <= limit)


def test_the_search_gives_up_on_a_bound_that_no_item_meets():
    tried = []
    highest_rate(lambda rate: tried.append(rate) or Latency(*[11] * 6), 1000, max_p99=10)
    assert tried == [500]


def test_concurrency_keeps_just_so_many_in_flight():
    together, out, most = threading.Barrier(3), set(), []

    def work(token):
        together.wait(60)
        out.remove(token)

    with ThreadPoolExecutor(8) as pool:

        def submit(_):
            out.add(token := object())
            most.append(len(out))
            return pool.submit(work, token)

        answers = Traffic([0], count=12).in_flight(submit, 3)
    assert (len(answers), max(most)) == (12, 3)


def test_a_failed_request_ends_the_measurement():
    (failed := Future()).set_exception(BackendError("it broke"))
    with pytest.raises(BackendError, match="it broke"):
        Traffic([0]).in_flight(lambda _: failed, 4)


def uses(*boards, concurrency=1):
    """Each is a board's batches of ten, in one second: how many, and their seconds of each kind."""
    stats = StatsCollector()
    stats.add(Trip(7, 0, 9, (Span("pi0", "Npu", 7, 1, 2, 3, 4, 5),)), (), 7)  # the warm-up
    before, facts = stats.snapshot(), {}
    for at, (batches, transfer, *stay) in enumerate(boards):
        span = Span(f"pi{at}", "Npu", 10, *np.cumsum([500, *stay, 0]))
        facts[span.board, "Npu"] = DeviceFacts(None, 1, "", concurrency, True, False)
        for _ in range(batches):
            stats.add(Trip(10, 0, transfer + sum(stay), (span,)), (), 10)
    return device_use(before, stats.snapshot(), 1.0, facts)


def test_the_split_leaves_the_warm_up_out():
    fast, slow = uses((15, 0.004, 0.01, 0.03, 0.06), (5, 0, 0, 0, 0.2))
    assert (fast.items, fast.batch_size, fast.share, slow.share) == (150, 10, 0.75, 0.25)
    assert (fast.transfer_ms, fast.decode_ms) == approx((0.4, 1))
    assert (fast.queue_ms, fast.compute_ms, slow.compute_ms) == approx((3, 6, 20))
    assert (fast.busy, slow.busy) == approx((0.9, 1))


def test_a_device_that_does_two_at_once_is_half_busy_with_one():
    assert uses((10, 0, 0, 0, 0.1), concurrency=2)[0].busy == approx(0.5)


CLUSTER, EMBEDDED, HERE = (
    NetworkOptions(address="head:6379"),
    NetworkOptions(),
    NetworkOptions(in_process=True),
)


@pytest.mark.parametrize(
    ("boards", "cpu_seconds", "site", "kind", "where"),
    [
        ([(10, 0.01, 0.01, 0.08, 0.1)], 0.1, CLUSTER, "device", "pi0/Npu"),
        ([(10, 0.12, 0, 0, 0.095)], 0.1, CLUSTER, "device", "pi0/Npu"),
        ([(10, 0.01, 0.15, 0, 0.04)], 0.1, CLUSTER, "decoding", "pi0/Npu"),
        ([(10, 0.01, 0, 0, 0.05), (10, 0.18, 0, 0, 0.02)], 0.1, CLUSTER, "link", "pi1"),
        ([(10, 0.18, 0, 0, 0.02)], 0.1, EMBEDDED, "driver", "calls to pi0/Npu"),
        ([(10, 0.01, 0, 0, 0.02), (1, 0, 0, 0, 1)], 0.98, CLUSTER, "driver", "own work"),
        ([(10, 0, 0, 0, 0.02)], 1, HERE, "driver", "own work"),
        ([(10, 0, 0, 0, 0.08)], 2, HERE, "device", "pi0/Npu"),
    ],
)
def test_the_bottleneck_is_named(boards, cpu_seconds, site, kind, where):
    found = bottleneck(uses(*boards), 1.0, cpu_seconds, {}, site, is_paced=False)
    assert (found.kind, found.where) == (kind, where)
    assert where in str(found)


@pytest.mark.parametrize(
    ("waits", "kind", "where", "load"),
    [
        ({("pi0", "Npu"): 0.7, DRIVER: 0.1}, "cores", "pi0", 0.8),
        ({DRIVER: 5.0}, "cores", "the driver's machine", 0.9),
        ({("pi0", "Npu"): 0.1}, "link", "pi0", 0.8),
        ({("pi1", "Npu"): 5.0}, "link", "pi0", 0.9),
    ],
)
def test_a_wait_for_a_core_is_not_the_links(waits, kind, where, load):
    found = bottleneck(uses((10, 0.09, 0, 0, 0.02)), 1.0, 0.1, waits, CLUSTER, is_paced=False)
    assert (found.kind, found.where, found.load) == (kind, where, approx(load))
    assert where in str(found)


def test_a_server_with_time_to_spare_has_no_bottleneck():
    assert (
        bottleneck(uses((10, 0, 0, 0, 0.02)), 1.0, 0.1, {}, CLUSTER, is_paced=True).kind == "none"
    )
