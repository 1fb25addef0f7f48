"""What a runtime says of itself and of a model, and how it prepares one."""

import hashlib
import importlib.metadata
import subprocess
import sys
from importlib.resources import files

import msgpack
import numpy as np
import pytest

import shoal
from shoal.api.model_cache import CacheEntry
from shoal.graph.serialization import detached, loads
from shoal.graph.weights import Store

from support.cluster import assert_same, chain, numbered, plugin

DIGITS = files("shoal.demo") / "digits.tflite"


@pytest.fixture(scope="module")
def shared(embedded_ray, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    compiling = "if len(graph.nodes) == 3: time.sleep(2)\nassert len(graph.nodes) != 2, 'no room'"
    plugin(folder, "Denser", supports="node.op.kind in ('Dense', 'Reshape')", compiling=compiling)
    with shoal.Runtime(plugin_dirs=[folder]) as runtime:
        yield runtime


def test_a_runtime_describes_itself(shared):
    assert (shared.name, shared.version) == ("shoal", importlib.metadata.version("shoal"))
    assert (shared.feature_level, shared.number_of_cache_files) == (1, 1)
    assert shared.extensions == ["Denser"]
    assert shared.device_spec.dynamic_backends == {"Denser"}
    assert shared.device_spec.supported_backends >= {"CpuAcc", "CpuRef", "Denser"}


def test_capabilities_hold_operators_types_and_measured_speeds(shared):
    found = {capability.advert.backend: capability for capability in shared.capabilities()}
    assert list(found["Denser"].operators) == ["BlockDense", "Dense", "Reshape"]  # in parts
    assert {"float32", "int8", "uint8"} <= set(found["CpuAcc"].operators["Conv"])
    advert = found["CpuAcc"].advert
    assert advert.device_type == "cpu" and advert.speed > 0 and advert.board_memory > 0


def test_each_operator_of_the_file_gets_an_answer(shared):
    operators = shoal.load(DIGITS).operators
    answers = shared.supported_operations(DIGITS, ["Denser"])
    assert [(answer.index, answer.operator) for answer in answers] == list(enumerate(operators))
    by_operator = {answer.operator: answer for answer in answers}
    assert by_operator["FULLY_CONNECTED"] and not by_operator["CONV_2D"]
    assert by_operator["CONV_2D"].reasons == {"Denser": "not its kind of node"}
    assert all(shared.supported_operations(DIGITS))
    forced = shared.supported_operations(DIGITS, ["CpuAcc"], unsupported=[0])
    assert [answer.index for answer in forced if not answer] == [0]


def test_by_default_the_fastest_cpu_backend_runs(shared):
    net = shared.prepare(DIGITS)
    items = np.random.default_rng(0).integers(-128, 128, (200, *net.inputs[0].shape[1:]), np.int8)
    assert_same(list(net.map(items)), list(shoal.compile(DIGITS, ["CpuRef"]).map(items)))
    assert net.stats().items_by_backend["CpuAcc"] == 200
    assert "CpuRef" not in net.stats().items_by_backend


def test_a_node_that_no_named_backend_takes_is_an_error(shared):
    with pytest.raises(shoal.PlacementError, match=r"Conv .*Denser: not its kind of node"):
        shared.prepare(DIGITS, ["Denser"])


def test_a_part_that_does_not_compile_goes_elsewhere(shared):
    net = shared.prepare(chain(2), ["denser", "CpuRef"])
    assert {backend for _, backend in net.placement} == {"CpuRef"}
    assert "no room" in net.fallbacks[0].reason
    with pytest.raises(shoal.PlacementError, match="no room"):
        shared.prepare(chain(2), ["Denser"])


def test_nodes_can_be_pinned_or_forced_out(shared):
    order = ["Denser", "CpuRef"]
    net = shared.prepare(chain(4), order, pin={"n0": "CpuRef", 1: "cpuref"}, unsupported=["n3"])
    assert [backend for _, backend in net.placement] == ["CpuRef", "CpuRef", "Denser", "CpuRef"]


def test_prepare_gives_up_at_its_timeout(shared):
    with pytest.raises(shoal.DeadlineExceeded, match=r"not ready in 0\.2 s"):
        shared.prepare(chain(3), ["Denser"], timeout=0.2)
    assert len(shared.prepare(chain(1), ["Denser"]).placement) == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"backends": ["CpuAc"]}, shoal.BackendError, "did you mean CpuAcc"),
        ({"backends": []}, shoal.InputError, "at least one"),
        ({"preference": "speed"}, shoal.InputError, "throughput, latency, low_power"),
        ({"pin": {"n9": "CpuRef"}}, shoal.InputError, "no node 'n9'"),
        ({"boards": ["nowhere"]}, shoal.InputError, "the boards are"),
        ({"batch_size": 0}, shoal.InputError, "at least 1"),
        ({"cache_token": 7}, shoal.InputError, "text or bytes"),
    ],
)
def test_bad_options_are_refused(shared, options, error, words):
    with pytest.raises(error, match=words):
        shared.prepare(chain(), **options)


def test_odd_arguments_neither_crash_nor_unplug(shared):
    shared.wait(float("inf"))
    with pytest.raises(shoal.InputError, match="a timeout must be a number"):
        shared.wait("1")
    with pytest.raises(shoal.BackendError, match="unknown backend 'None'"):
        shared.unplug(None)
    assert shared.extensions == ["Denser"]


def test_a_fixed_batch_size_is_kept(shared):
    net, sizes = shared.prepare(chain(), ["CpuRef"], batch_size=7), []
    net.observe(lambda trip: sizes.append(trip.items))
    list(net.map(numbered(100)))
    assert max(sizes) == 7 and sum(sizes) == 100


def test_a_cached_model_needs_no_file(shared, tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(DIGITS.read_bytes())
    first = shared.prepare(path, ["CpuRef"], cache_token=b"\xff token")
    path.unlink()
    second = shared.prepare_from_cache(b"\xff token", ["CpuRef"])
    x = np.ones([dim or 1 for dim in first.inputs[0].shape], np.int8)
    assert_same([second.run(x)], [first.run(x)])
    for field in ("name", "sha256", "operators", "metadata", "signatures", "signature"):
        assert getattr(second.model, field) == getattr(first.model, field)


def restamped(entry, **changes):
    payload = msgpack.packb(msgpack.unpackb(entry[32:]) | changes)
    return hashlib.sha256(payload).digest() + payload


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda entry: entry[:-1], "is damaged"),
        (lambda entry: b"", "is damaged"),
        (lambda entry: restamped(entry, layout=3), "its layout is 3, not 2"),
        (lambda entry: restamped(entry, token=b"other"), "its token is b'other'"),
    ],
)
def test_a_bad_cache_entry_is_an_error_until_prepare_rebuilds_it(shared, spoil, words):
    shared.prepare(chain(), ["CpuRef"], cache_token="spoilt")
    path = CacheEntry("spoilt").path
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(shoal.ModelError, match=words):
        shared.prepare_from_cache("spoilt")
    shared.prepare(chain(), ["CpuRef"], cache_token="spoilt")
    assert len(shared.prepare_from_cache("spoilt", ["CpuRef"]).placement) == 4


def test_an_unknown_token_is_an_error(shared):
    with pytest.raises(shoal.ModelError, match=r"'never used'.*cannot be read"):
        shared.prepare_from_cache("never used")


def test_an_outline_has_the_shapes_of_the_weights_but_not_their_bytes():
    graph = chain(width=256).graph
    outline = detached(graph, Store()).data
    assert len(outline) < graph.weight_bytes / 50
    shown = loads(outline, None)
    assert [tensor.name for tensor in shown.inputs] == ["x"]
    assert all(node.inputs[1].value.shape == (256, 256) for node in shown.nodes)


def test_ray_starts_after_pyav_has_converted_a_frame():
    """PyAV keeps a thread pool in a thread's locals, which a forked child would wait for."""
    script = """
import av, shoal
av.VideoFrame(640, 480, "yuv420p").reformat(format="rgb24", threads=2)
shoal.Runtime().close()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


GROUP = """
import os, shoal
from shoal.cluster.ray_runtime.node import psutil

with shoal.Runtime():
    children = psutil.Process().children(recursive=True)
    print(len(children) > 2, [it.name() for it in children if os.getpgid(it.pid) == os.getpid()])
"""


def test_a_signal_to_a_program_s_group_does_not_reach_its_ray():
    options = {"capture_output": True, "text": True, "start_new_session": True, "timeout": 200}
    assert subprocess.run([sys.executable, "-c", GROUP], **options).stdout == "True []\n"
