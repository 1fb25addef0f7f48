"""What becomes of items when a backend fails on them."""

import pytest

import shoal

from support.cluster import assert_same, chain, eventually, numbered, plugin

MODEL, ITEMS = chain(), numbered(60)
EXPECTED = list(shoal.compile(MODEL, ["CpuRef"]).map(ITEMS))


@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise ValueError('unlucky')", "ValueError: unlucky"), ("os._exit(1)", "Faulty crashed")],
)
def test_an_item_that_its_backend_cannot_bear_fails_alone(runtime, tmp_path, fault, words):
    runtime.plug(plugin(tmp_path, "Faulty", running=f"if number == 13: {fault}"))
    net = runtime.prepare(MODEL, ["Faulty"])
    results = list(net.map(ITEMS, errors="return"))
    error = results.pop(13)
    assert isinstance(error, shoal.ItemError) and error.index == 13 and words in str(error)
    assert_same(results, EXPECTED[:13] + EXPECTED[14:])
    assert (net.stats().items, net.stats().failed) == (59, 1)


@pytest.mark.parametrize(
    "fault", ["raise OSError('no bus')", "return [arrays[0][0]]", "os._exit(1)"]
)
def test_a_backend_that_fails_on_everything_costs_no_item(runtime, tmp_path, fault):
    runtime.plug(plugin(tmp_path, "Broken", running=fault))
    net = runtime.prepare(MODEL, ["Broken", "CpuRef"])
    assert_same(list(net.map(ITEMS)), EXPECTED)
    assert net.stats().items_by_backend == {"CpuRef": 60}


def test_with_nowhere_else_to_go_the_items_carry_its_error(runtime, tmp_path):
    runtime.plug(plugin(tmp_path, "Broken", running="raise OSError('no bus')"))
    results = list(runtime.prepare(MODEL, ["Broken"]).map(ITEMS, errors="return"))
    assert {str(error) for error in results} == {"Broken failed: OSError: no bus"}


def test_work_with_no_lane_waits_for_one_and_then_fails(embedded_ray, tmp_path):
    path = plugin(tmp_path, "Only")
    with shoal.Runtime(lane_timeout=0.3) as runtime:
        runtime.plug(path)
        net = runtime.prepare(MODEL, ["Only"])
        runtime.unplug("Only")
        with pytest.raises(shoal.ClusterError, match=r"no lane for 0\.3 s: no board has Only"):
            net.run(ITEMS[0])
        runtime.plug(path)
        eventually(lambda: net.plan.lanes)
        assert_same(list(net.map(ITEMS)), EXPECTED)


def test_a_model_too_large_for_either_device_runs_over_both(runtime, tmp_path):
    model, items = chain(width=64), numbered(20, width=64)
    for name in ("First", "Second"):
        runtime.plug(plugin(tmp_path, name, attributes="memory = 40_000"))
    net = runtime.prepare(model, ["First", "Second"])
    assert_same(list(net.map(items)), list(shoal.compile(model, ["CpuRef"]).map(items)))
    assert sorted(backend for _, backend in net.placement) == ["First"] * 2 + ["Second"] * 2


def test_a_closed_runtime_refuses_work(embedded_ray):
    with shoal.Runtime() as runtime:
        net = runtime.prepare(MODEL, ["CpuRef"])
    for use in (lambda: net.run(ITEMS[0]), lambda: net.map(ITEMS), lambda: runtime.prepare(MODEL)):
        with pytest.raises(shoal.ClusterError, match="the runtime is closed"):
            use()
