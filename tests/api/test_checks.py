"""A plug-in that the user did not name is checked against a built-in backend."""

import numpy as np
import pytest

import shoal
from shoal import demo
from shoal.backends.host.checking import difference
from shoal.backends.host.plugins import Plugin
from shoal.graph.ir import Tensor
from shoal.graph.quantization import Quantization
from shoal.scheduler.dispatch import checks

from support.cluster import assert_same, chain, numbered, plugin
from support.fake_ray import FakeCluster
from support.needs import ROOT

MODEL, ITEMS = chain(), numbered(300)
EXPECTED = list(shoal.compile(MODEL, ["CpuRef"]).map(ITEMS))
ZEROS = "return [arrays[0] * 0]"
COUNTED = "self.calls = getattr(self, 'calls', 0) + 1\n"


@pytest.fixture
def rare_checks(monkeypatch):
    """As for a large model: after the first batches, only those checks that are forced."""
    monkeypatch.setattr(checks, "CHECK_SHARE", 1e-9)
    monkeypatch.setattr(checks, "MAX_INTERVAL", 1e3)


@pytest.fixture(params=["in process", "on actors"])
def prepare(request, tmp_path):
    def prepare(**lines):
        path = plugin(tmp_path, "Npu", **lines)
        if request.param == "in process":
            return shoal.compile(MODEL, plugins=[path], batch_size=8)
        runtime = request.getfixturevalue("runtime")
        runtime.plug(path)
        return runtime.prepare(MODEL, batch_size=8, preference="low_power")

    return prepare


@pytest.mark.parametrize("good_calls", [0, 100])
def test_a_wrong_plugin_spoils_nothing_and_is_named(prepare, rare_checks, caplog, good_calls):
    net = prepare(running=f"{COUNTED}if self.calls > {good_calls}: {ZEROS}")
    results, routes = zip(*net.map(ITEMS, with_routes=True), strict=True)
    assert_same(results, EXPECTED)
    assert "failed a check against CpuAcc: 'y' differs in" in net.rejected["Npu"]
    assert {f.reason for f in net.fallbacks if f.refused_by == "Npu"} == {net.rejected["Npu"]}
    assert "Npu is taken off this network" in caplog.text
    made = sum(backend == "Npu" for ((_, backend),) in routes)
    assert made == net.stats().items_by_backend.get("Npu", 0) <= good_calls
    assert bool(made) == bool(good_calls) and net.stats().items == len(ITEMS)
    assert_same([net.run(ITEMS[1])], EXPECTED[1:2])


def test_a_hook_that_trips_over_a_wrong_output_fails_no_item(prepare, rare_checks):
    net = prepare(running=f"{COUNTED}if self.calls > 100: return [arrays[0] * float('nan')]")
    results = net.map(ITEMS, postprocess=lambda outputs, _: int(outputs["y"].sum()))
    assert list(results) == [int(outputs["y"].sum()) for outputs in EXPECTED]


def test_a_right_plugin_makes_every_result_even_if_it_writes_to_its_inputs(prepare, rare_checks):
    net = prepare(running="made = reference(*arrays)\narrays[0][:] = -1\nreturn made")
    assert_same(list(net.map(ITEMS[:8], preprocess=np.array)), EXPECTED[:8])
    assert net.stats().items_by_backend == {"Npu": 8} and not net.rejected


def test_the_last_results_of_a_right_plugin_are_confirmed(prepare, rare_checks):
    net = prepare()
    assert_same(list(net.map(ITEMS)), EXPECTED)
    assert net.stats().items_by_backend == {"Npu": len(ITEMS)}


@pytest.mark.parametrize(
    ("named", "stated", "is_used"),
    [({}, None, False), ({}, 0.02, True), ({"backends": ["Npu"]}, None, True)],
)
def test_a_small_error_needs_a_stated_tolerance_or_a_name(tmp_path, named, stated, is_used):
    lines = {
        "running": "return [reference(*arrays)[0] * 1.01]",
        "attributes": f"tolerance={stated}",
    }
    net = shoal.compile(MODEL, plugins=[plugin(tmp_path, "Npu", **lines)], **named)
    net.run(ITEMS[5])
    assert list(net.stats().items_by_backend) == ["Npu" if is_used else "CpuAcc"]


def test_a_pin_names_a_plugin(tmp_path):
    path = plugin(tmp_path, "Npu", running=ZEROS)
    assert not shoal.compile(MODEL, plugins=[path], pin={"n0": "Npu"}).run(ITEMS[5])["y"].any()


@pytest.mark.parametrize("tolerance", [None, 1.0])
def test_an_artifact_states_its_own_tolerance(runtime, tmp_path, tolerance):
    source = (ROOT / "examples/whole_model_plugin.py").read_text()
    (path := tmp_path / "npu.py").write_text(
        source.replace("tensor(index) for", "tensor(index) ^ 1 for")
    )
    runtime.plug(path)
    artifacts = {"VendorNpu": shoal.Artifact.read(demo.MODEL, tolerance)}
    net = runtime.prepare(demo.MODEL, artifacts=artifacts, preference="low_power")
    net.run(np.zeros((8, 8, 1), np.int8))
    assert list(net.stats().items_by_backend) == ["VendorNpu" if tolerance else "CpuAcc"]


def test_a_plugin_that_is_wrong_on_one_board_leaves_them_all(tmp_path):
    wrong = Plugin.read(plugin(tmp_path, "Npu", running=ZEROS))
    with FakeCluster(["a", "b"], [wrong, "CpuRef"], lane_timeout=1e9) as cluster:
        net = cluster.prepare(MODEL, None)
        requests = [net.submit(item) for item in ITEMS[:20]]
        cluster.run_until_idle()
    assert_same([request.result(0) for request in requests], EXPECTED[:20])
    assert {"a/Npu", "b/Npu"} <= net.plan.unused.keys()


QUANTISED = Quantization.per_tensor(0.1)


@pytest.mark.parametrize(
    ("got", "wanted", "dtype", "quantization", "tolerance", "agrees"),
    [
        ([1.0001, 0, np.nan, np.inf], [1, 1e-7, np.nan, np.inf], "f4", None, None, True),
        ([1.01], [1], "f4", None, None, False),
        ([np.nan], [1], "f4", None, 1e9, False),
        ([640, 0.5, *[0] * 99], [640, 0.9, *[0] * 99], "f4", None, None, False),
        ([1.002], [1], "f2", None, None, True),
        ([1, 2], [1], "f4", None, 1.0, False),
        ([], [], "f4", None, None, True),
        (1, 2, "i4", None, None, False),
        ([5], [6], "i1", QUANTISED, None, False),
        ([5], [7], "u1", QUANTISED, 0.01, True),
        ([-128], [127], "i1", QUANTISED, 0.01, False),
        ([9, 1, 1, 1], [1, 1, 1, 1], "i8", None, 0.25, True),
        ([0, 0, 1, 1], [1, 1, 1, 1], "?", None, 0.25, False),
    ],
)
def test_the_tolerance(got, wanted, dtype, quantization, tolerance, agrees):
    got, wanted = np.array(got, dtype), np.array(wanted, dtype)
    tensor = Tensor("y", wanted.shape, wanted.dtype, quantization)
    assert (difference(got, wanted, tensor, tolerance) is None) == agrees
