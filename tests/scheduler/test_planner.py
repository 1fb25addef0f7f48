import itertools

import numpy as np
import pytest
from scipy.optimize import linprog

from shoal import PlacementError
from shoal.backends.host.advert import POWER_CLASSES, Advert
from shoal.graph.work import work
from shoal.scheduler.plan import Stage
from shoal.scheduler.planning.cost_model import CostModel, Link
from shoal.scheduler.planning.offers import Candidate, Constraints, Offer
from shoal.scheduler.planning.planner import Planner

from support.cluster import chain
from support.random_graphs import random_graph

GRAPH = chain(6, width=64, rows=64).graph
WEIGHTS = 6 * 65 * 64 * 4


def device(name, seconds, takes=range(10**6), kind="accelerator", graph=GRAPH, **advert):
    """`name` is "board/backend", and `seconds` is for the whole graph."""
    board, backend = name.split("/")
    speed = sum(map(work, graph.nodes)) / seconds
    advert |= {"last_resort": backend == "CpuRef", "host_driven": backend == "GpuAcc"}
    advert = Advert(backend, board, kind, speed=speed, power_class=POWER_CLASSES[kind], **advert)
    refusals = [None if at in takes else "not taken" for at in range(len(graph.nodes))]
    return Candidate(name, advert, Offer.of(advert, refusals))


def plan(*devices, order=None, preference="throughput", links=None):
    return Planner(CostModel(GRAPH, links), order, preference).plan(devices)


def routes(plan):
    return [[(stage.actor, stage.nodes) for stage in lane.stages] for lane in plan.lanes]


WHOLE = tuple(range(6))


def test_a_model_that_fits_is_replicated():
    made = plan(device("a/Npu", 0.01), device("b/Npu", 0.02), device("b/Gpu", 0.04, kind="gpu"))
    assert routes(made) == [[("a/Npu", WHOLE)], [("b/Npu", WHOLE)], [("b/Gpu", WHOLE)]]
    assert made.rate == pytest.approx(175, rel=0.02)


def test_cpu_backends_share_their_cores():
    made = plan(device("a/CpuAcc", 0.01, kind="cpu"), device("a/CpuRef", 0.15, kind="cpu"))
    assert routes(made) == [[("a/CpuAcc", WHOLE)]]
    assert "a/CpuRef" in made.unused


def test_cores_that_would_add_little_are_left_to_feed_their_own_gpu():
    def beside_gpu(*others):
        costs = CostModel(GRAPH)
        costs.meter(Stage("a/GpuAcc", WHOLE)).add(0.01, 1)
        return Planner(costs).plan([device("a/GpuAcc", 0.01, kind="gpu"), *others])

    slow, far = (device(f"{board}/CpuAcc", 0.1, kind="cpu") for board in "ab")
    assert routes(beside_gpu(slow, far)) == [[("a/GpuAcc", WHOLE)], [("b/CpuAcc", WHOLE)]]
    assert len(beside_gpu(device("a/CpuAcc", 0.03, kind="cpu")).lanes) == 2


def test_named_backends_are_taken_in_order_whatever_they_cost():
    devices = device("a/Npu", 1.0, takes={1, 2}), device("a/CpuAcc", 0.01, kind="cpu")
    made = plan(*devices, device("b/CpuAcc", 0.01, kind="cpu"), order=["Npu", "CpuAcc"])
    assert routes(made) == [
        [("b/CpuAcc", WHOLE)],
        [("a/CpuAcc", (0,)), ("a/Npu", (1, 2)), ("a/CpuAcc", (3, 4, 5))],
    ]
    assert [(f.node, f.refused_by) for f in made.fallbacks] == [
        (f"n{at}", "Npu") for at in (0, 3, 4, 5)
    ]


def test_a_sliver_that_costs_more_to_hand_over_than_it_saves_stays():
    cpu, npu = device("a/CpuAcc", 1e-4, kind="cpu"), device("a/Npu", 1e-5, takes={3})
    assert routes(plan(cpu, npu)) == [[("a/CpuAcc", WHOLE)]]
    cpu, npu = device("a/CpuAcc", 0.1, kind="cpu"), device("a/Npu", 0.01, takes={3})
    assert ("a/Npu", (3,)) in routes(plan(cpu, npu))[0]


@pytest.mark.parametrize("order", [None, ["A", "B"]])
def test_boards_that_each_take_half_form_a_pipeline(order):
    halves = device("a/A", 0.02, takes={0, 1, 2}), device("b/B", 0.02, takes={3, 4, 5})
    assert routes(plan(*halves, order=order)) == [[("a/A", (0, 1, 2)), ("b/B", (3, 4, 5))]]


def test_a_slow_link_keeps_work_on_one_board():
    devices = device("a/CpuAcc", 0.01, kind="cpu"), device("b/Npu", 0.001, takes={0, 1, 2})
    assert len(plan(*devices).lanes[0].stages) == 2
    assert routes(plan(*devices, links={"b": Link(bandwidth=1e6)})) == [[("a/CpuAcc", WHOLE)]]


@pytest.mark.parametrize("order", [None, ["CpuAcc"]])
@pytest.mark.parametrize("boards", [2, 3, 4, 8, 9])
def test_a_model_that_fits_no_board_runs_over_all_of_them(order, boards):
    limit = int(0.7 * WEIGHTS)
    devices = [device(f"{b}/CpuAcc", 0.1, kind="cpu", board_memory=limit) for b in range(boards)]
    made = plan(*devices, order=order)
    stages = {stage for lane in made.lanes for stage in lane.stages}
    for candidate in devices:
        assert sum(s.weights for s in stages if s.actor == candidate.actor) <= limit
    assert made.rate >= 0.95 * 10 * (boards - boards % 2)


def test_a_model_that_fits_nowhere_says_so():
    with pytest.raises(PlacementError, match="weights do not fit"):
        plan(device("a/Npu", 0.1, memory=WEIGHTS // 3), device("b/Npu", 0.1, memory=WEIGHTS // 3))


def test_a_node_that_none_takes_is_named_with_each_reason():
    with pytest.raises(PlacementError, match=r"'n5'.*A: not taken; B: not taken"):
        plan(device("a/A", 0.1, takes={0, 1, 2}), device("a/B", 0.1, takes={3, 4}))


def test_the_preference_changes_the_plan():
    devices = (
        device("a/GpuAcc", 0.01, kind="gpu"),
        device("a/CpuAcc", 0.03, kind="cpu"),
        device("a/Npu", 0.05),
    )
    assert len(plan(*devices).lanes) == 3
    assert routes(plan(*devices, preference="latency")) == [[("a/GpuAcc", WHOLE)]]
    assert routes(plan(*devices, preference="low_power")) == [[("a/Npu", WHOLE)]]


def test_pins_and_forced_refusals_hold():
    constraints = Constraints({"n0": "CpuAcc"}, unsupported=[5])
    devices = [
        c._replace(offer=constraints.applied(GRAPH, c.offer))
        for c in (
            device("a/Npu", 0.001),
            device("a/CpuAcc", 0.1, kind="cpu"),
            device("a/CpuRef", 1.0, kind="cpu"),
        )
    ]
    assert routes(plan(*devices)) == [
        [("a/CpuAcc", (0,)), ("a/Npu", (1, 2, 3, 4)), ("a/CpuRef", (5,))]
    ]


def random_case(seed):
    random = np.random.default_rng(seed)
    nodes = int(random.integers(3, 6))
    graph = random_graph(random, nodes, rows=int(random.choice([1, 64])), widths=(256, 16, 64))
    takes = random.random((3, nodes)) < random.choice([0.5, 0.8])
    takes[random.integers(3, size=nodes), range(nodes)] = True
    devices = [
        device(
            f"{random.choice(['a', 'b'])}/{backend}",
            10 ** random.uniform(-3.5, -1.5),
            set(np.flatnonzero(taken)),
            random.choice(["cpu", "accelerator", "gpu"]),
            graph,
        )
        for backend, taken in zip("ABC", takes, strict=True)
    ]
    costs = CostModel(graph, {"b": Link(2e-3, 10 ** random.uniform(7, 8))})
    return costs, devices, [np.flatnonzero(column).tolist() for column in takes.T]


def every_lane(costs, devices, takers):
    return [costs.price(devices, tuple(zip(owners))) for owners in itertools.product(*takers)]


SEEDS = range(100)


def test_throughput_is_within_five_percent_of_exhaustive_search():
    shares = {}
    for seed in SEEDS:
        costs, devices, takers = random_case(seed)
        made = Planner(costs).plan(devices)
        lanes = every_lane(costs, devices, takers)
        usage = [[lane.loads.get(c.resource, 0.0) for lane in lanes] for c in devices]
        best = -linprog([-1.0] * len(lanes), usage, [1.0] * len(devices)).fun
        shares[seed] = made.rate / best
    assert {seed: share for seed, share in shares.items() if not 0.95 <= share < 1.001} == {}


def test_latency_is_within_five_percent_of_exhaustive_search():
    excesses = {}
    for seed in SEEDS:
        costs, devices, takers = random_case(seed)
        made = Planner(costs, preference="latency").plan(devices)
        best = min(priced.lane.latency for priced in every_lane(costs, devices, takers))
        excesses[seed] = min(lane.latency for lane in made.lanes) / best
    assert {seed: excess for seed, excess in excesses.items() if not 0.999 < excess <= 1.05} == {}


def test_ten_thousand_nodes_are_planned():
    random = np.random.default_rng(0)
    graph = random_graph(random, 10_000)
    taken = set(np.flatnonzero(random.random(10_000) < 0.9).tolist())
    devices = [device("a/Npu", 0.1, taken, graph=graph), device("a/CpuAcc", 1.0, graph=graph)]
    made = Planner(CostModel(graph)).plan(devices)
    for lane in made.lanes:
        assert sorted(at for stage in lane.stages for at in stage.nodes) == list(range(10_000))
    assert made.rate > 1.0
