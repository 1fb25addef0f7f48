"""Rates and waits on the simulator's clock."""

import math

import pytest

from shoal.backends.host.failures import FailureKind
from shoal.scheduler.dispatch.state import ActorState, LaneState, NetworkState
from shoal.scheduler.plan import Lane

from support.cluster import chain
from support.simulator import Device, Driver, Simulation, mixed_boards

GRAPH = chain(8).graph
ITEM_SECONDS = pytest.mark.parametrize("item", [2e-4, 0.01, 0.1])


def steady_rate(devices, item, order=None):
    simulation = Simulation(GRAPH, devices)
    simulation.map(simulation.prepare(order))
    simulation.run(max(1, 30 * item))
    return simulation.rate(max(2, 200 * item))


def first_half(node):
    return node.origins[0] < 4


@ITEM_SECONDS
def test_unequal_lanes_reach_their_sum(item):
    devices = [Device("a", name, item * k) for name, k in zip("ABC", (1, 2, 10), strict=True)]
    assert steady_rate(devices, item) >= 0.9 * 1.6 / item


@ITEM_SECONDS
@pytest.mark.parametrize("slowness", [15, 300])
def test_a_slower_lane_never_lowers_throughput(item, slowness):
    alone = steady_rate([Device("a", "A", item)], item)
    both = steady_rate([Device("a", "A", item), Device("b", "B", slowness * item)], item)
    assert both >= 0.99 * alone


@pytest.mark.parametrize("count", [1, 5, 20, 100, 1000])
def test_a_slower_lane_never_lengthens_a_job(count):
    def seconds(*devices):
        simulation = Simulation(GRAPH, devices)
        network = simulation.prepare()
        simulation.map(network, 100)
        simulation.run()
        start = simulation.now
        simulation.map(network, count)
        return simulation.run()[-1].ended_at - start

    fast, slow = Device("a", "A", 0.01), Device("a", "B", 0.15)
    assert seconds(fast, slow) <= 1.001 * seconds(Device("a", "A", 0.01))


def job_seconds(devices, count):
    simulation = Simulation(GRAPH, devices)
    network = simulation.prepare()
    while not simulation.is_ready(network):
        simulation.run(0.01)
    simulation.map(network, count)
    return simulation.run()[-1].ended_at


@pytest.mark.parametrize("cpu_load_seconds", [0.1, 2.0])
def test_a_gpu_that_calibration_underrates_loses_nothing_to_its_own_cpu(cpu_load_seconds):
    def gpu():
        times = {"decoding": 1.3e-3, "load_seconds": 0.5, "calibrated": 0.1}
        return Device("a", "GpuAcc", 5e-4, device_type="gpu", **times)

    times = {"decoding": 1.3e-3, "load_seconds": cpu_load_seconds}
    cpu = Device("a", "CpuAcc", 4e-3, device_type="cpu", **times)
    assert job_seconds([gpu(), cpu], 3000) <= 1.01 * job_seconds([gpu()], 3000)


@pytest.mark.parametrize("count", [100, 3000, 20_000])
def test_a_gpu_that_compiles_slowly_never_lengthens_a_job(count):
    def gpu():
        return Device("a", "GpuAcc", 1e-3, device_type="gpu", load_seconds=25, calibrated=0.1)

    def cpu():
        return Device("a", "CpuAcc", 2e-3, device_type="cpu", load_seconds=3)

    better = min(job_seconds([gpu()], count), job_seconds([cpu()], count))
    assert job_seconds([gpu(), cpu()], count) <= 1.01 * better


@pytest.mark.parametrize(("decoding", "gain"), [(2e-4, 1.2), (8e-4, 0.99), (2e-3, 0.99)])
def test_the_cores_run_a_lane_only_if_decoding_for_an_npu_can_spare_them(decoding, gain):
    def rate(*others):
        simulation = Simulation(GRAPH, [Device("a", "Npu", 1e-3, decoding=decoding), *others])
        simulation.map(simulation.prepare())
        simulation.run(2)
        return simulation.rate(4)

    assert rate(Device("a", "CpuAcc", 3e-3, device_type="cpu", decoding=decoding)) >= gain * rate()


@pytest.mark.parametrize(("driving", "gain"), [(0.0, 1.03), (0.001, 1.01), (0.04, 0.99)])
def test_a_device_that_takes_the_cores_for_itself_never_lowers_the_rate(driving, gain):
    def rate(*others):
        simulation = Simulation(GRAPH, [Device("a", "CpuAcc", 4e-3, device_type="cpu"), *others])
        simulation.map(simulation.prepare())
        simulation.run(2)
        return simulation.rate(4)

    assert rate(Device("a", "Npu", 0.09, driving=driving)) >= gain * rate()


def test_one_lane_s_slow_hooks_do_not_make_the_cores_seem_idle():
    """A plug-in that computes in Python makes its own hooks wait for the lock."""
    cpu = Device("a", "CpuAcc", 1e-3, device_type="cpu", in_hooks=1e-3)
    simulation = Simulation(GRAPH, [cpu, Device("a", "Npu", 0.09, driving=0.04, in_hooks=0.02)])
    simulation.map(network := simulation.prepare())
    simulation.run(3)
    assert [lane.home for lane in simulation.plan(network).lanes] == ["a/CpuAcc"]


def test_a_lane_that_slows_down_loses_share_within_two_seconds():
    devices = [Device("a", "A", 0.01), Device("b", "A", 0.01)]
    simulation = Simulation(GRAPH, devices)
    network = simulation.prepare()
    simulation.map(network)
    simulation.run(5)
    devices[1].seconds *= 2
    simulation.run(1)
    homes = [item.home for item in simulation.run(1)]
    assert homes.count("b/A") / len(homes) == pytest.approx(1 / 3, abs=0.05)
    assert len(homes) >= 0.9 * 150
    assert [round(lane.rate, -1) for lane in simulation.plan(network).lanes] == [100, 50]


@ITEM_SECONDS
@pytest.mark.parametrize("order", [None, ["A", "B"]])
def test_stages_overlap(item, order):
    halves = [
        Device("a", "A", 2 * item, first_half),
        Device("a", "B", 1.6 * item, lambda node: not first_half(node)),
    ]
    assert steady_rate(halves, item, order) >= 0.9 / item


def test_the_plan_changes_when_speeds_do():
    npu = Device("a", "Npu", 0.002, first_half)
    simulation = Simulation(GRAPH, [npu, Device("a", "CpuAcc", 0.02, device_type="cpu")])
    network = simulation.prepare()
    simulation.map(network)
    simulation.run(3)
    assert simulation.rate(2) >= 0.9 * 100
    npu.seconds = 1.0
    simulation.run(10)
    assert [stage.backend for stage in simulation.plan(network).lanes[0].stages] == ["CpuAcc"]
    assert simulation.rate(5) >= 0.9 * 50


def test_a_slow_spell_does_not_hand_the_cores_to_the_reference():
    fast, slow = (
        Device("a", b, s, device_type="cpu") for b, s in (("CpuAcc", 0.01), ("CpuRef", 0.1))
    )
    simulation = Simulation(GRAPH, [fast, slow])
    simulation.map(simulation.prepare())
    simulation.run(2)
    fast.seconds = 0.5
    simulation.run(20)
    fast.seconds = 0.01
    simulation.run(3)
    assert simulation.rate(2) >= 0.95 * 100
    assert not slow.computed


def test_boards_that_come_are_used_and_boards_that_go_lose_nothing():
    first, second = Device("a", "A", 0.01), Device("b", "A", 0.01)
    simulation = Simulation(GRAPH, [first])
    items = simulation.map(simulation.prepare(), 1000)
    simulation.run(1)
    simulation.join(second)
    simulation.run(0.5)
    assert simulation.rate(2) >= 0.9 * 200
    simulation.leave(first)
    simulation.run()
    assert len(items) == 1000
    assert all(item.ended_at and not item.failure for item in items)


def test_a_frozen_lane_gives_up_its_batches():
    devices = [Device("a", "A", 0.01), Device("b", "A", 0.01)]
    simulation = Simulation(GRAPH, devices)
    items = simulation.map(simulation.prepare(), 500)
    simulation.run(1)
    devices[1].is_frozen = True
    simulation.run(4)
    assert [item.failure for item in items if item.ended_at] == [None] * 500


def test_with_no_lane_work_waits_and_then_fails():
    device = Device("a", "A", 0.01)
    simulation = Simulation(GRAPH, [device], lane_timeout=60)
    network = simulation.prepare()
    simulation.leave(device)
    (item,) = simulation.submit(network)
    simulation.run()
    assert item.failure.kind is FailureKind.CLUSTER
    assert item.ended_at == pytest.approx(60, abs=0.1)


@pytest.mark.parametrize("shares_network", [True, False])
def test_a_high_priority_item_waits_only_for_what_is_in_flight(shares_network):
    simulation = Simulation(GRAPH, [Device("a", "A", 0.01)])
    bulk = simulation.prepare()
    network = bulk if shares_network else simulation.prepare()
    simulation.submit(bulk, 10_000, "low")
    for _ in range(20):
        simulation.run(0.33)
        in_flight = {item for batch in simulation.dispatcher.in_flight for item in batch.items}
        (urgent,) = simulation.submit(network, priority="high")
        ended = simulation.run(0.2)
        assert set(ended[: ended.index(urgent)]) == in_flight


def test_low_priority_is_never_starved():
    simulation = Simulation(GRAPH, [Device("a", "A", 0.01)])
    network = simulation.prepare()
    simulation.map(network, priority="high")
    lows = [simulation.submit(network, 1000, "low") for _ in range(12)]
    ended = simulation.run(20)
    served = [sum(item.ended_at is not None for item in low) for low in lows]
    assert min(served) > 0
    assert sum(served) < 0.15 * len(ended)


def test_networks_share_a_device_evenly_however_they_feed_it():
    simulation = Simulation(GRAPH, [Device("a", "A", 0.01)])
    greedy, modest = simulation.prepare(), simulation.prepare()
    for _ in range(5):
        simulation.submit(greedy, 1000)
    simulation.run(5)
    streamed = simulation.map(modest)
    ended = simulation.run(10)
    assert len(set(ended) & set(streamed)) / len(ended) == pytest.approx(0.5, abs=0.05)


def test_an_expired_item_is_not_computed():
    device = Device("a", "A", 0.01)
    simulation = Simulation(GRAPH, [device])
    network = simulation.prepare()
    simulation.submit(network, 500, "high")
    simulation.run(0.1)
    (hurried,) = simulation.submit(network, deadline=0.05)
    simulation.run()
    assert (hurried.failure.kind, hurried.ended_at) == (FailureKind.DEADLINE, pytest.approx(0.15))
    assert hurried not in device.computed


def test_256_mixed_boards_reach_their_sum():
    boards = mixed_boards(256, 0.1)
    simulation = Simulation(GRAPH, boards, Driver(item_bytes=30_000))
    simulation.map(simulation.prepare())
    simulation.run(6)
    assert simulation.rate(10) >= 0.95 * sum(1 / board.seconds for board in boards)


@pytest.mark.parametrize("latency", [0.02, 0.1, 0.5])
def test_batches_grow_to_hide_a_distant_board(latency):
    simulation = Simulation(GRAPH, [Device("a", "A", 0.01)], Driver(latency=latency))
    simulation.map(simulation.prepare())
    simulation.run(10)
    assert simulation.rate(30) >= 0.95 * 100


def test_the_link_of_the_head_is_a_limit():
    simulation = Simulation(GRAPH, mixed_boards(32, 0.01), Driver(item_bytes=150_528))
    simulation.map(simulation.prepare())
    simulation.run(3)
    assert simulation.rate(5) == pytest.approx(117e6 / 150_528, rel=0.05)


@pytest.mark.parametrize(("device_seconds", "size"), [(math.inf, 1), (1e-3, 8), (0.025, 3), (1, 1)])
def test_slow_hooks_get_an_item_for_each_core_if_the_device_keeps_up(device_seconds, size):
    planned = Lane((), "a/Npu", 1e-3, cores=8)
    lane = LaneState(planned, NetworkState(), ActorState(), seconds=0.3)
    lane.device_seconds = device_seconds
    assert lane.batch_size(0.08) == size
