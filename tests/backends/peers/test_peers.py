"""LiteRT and ONNX Runtime as backends."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import shoal
from shoal import demo
from shoal.backends import CpuRef

from support.awkward_models import (
    onnx_with_unknown,
    tflite_running_total,
    tflite_two_signatures,
    tflite_with_unknown,
)
from support.litert import assert_matches, xnnpack
from support.needs import corpus, tool


def onnx_runtime(model, x):
    return onnxruntime.InferenceSession(model).run(None, {"x": x})


each_peer = pytest.mark.parametrize(
    ("peer", "make", "oracle"),
    [("LiteRt", tflite_with_unknown, xnnpack), ("OnnxRuntime", onnx_with_unknown, onnx_runtime)],
)


def outputs(network, item):
    return list(network.run(item).values())


def owners(network):
    return [backend for _, backend in network.placement]


@each_peer
def test_a_model_is_split_between_a_cpu_acc_actor_and_a_peers(runtime, peer, make, oracle):
    model, x = make()
    with runtime.prepare(model, ["CpuAcc", peer]) as network:
        assert owners(network)[:3] == ["CpuAcc", peer, "CpuAcc"]
        for result, item in zip(network.map([x, x + 1]), [x, x + 1], strict=True):
            assert_matches(list(result.values()), oracle(model, item))
        assert network.stats().items_by_backend == {"CpuAcc": 2, peer: 2}
    with runtime.prepare(model, [peer, "CpuAcc"]) as network:
        assert set(owners(network)) == {peer}
        assert_matches(outputs(network, x), oracle(model, x))


@each_peer
@pytest.mark.parametrize("whole", [False, True])
def test_shapes_may_change_from_item_to_item(peer, make, oracle, whole):
    model, x = make(dynamic=True)
    with shoal.compile(model, [peer] if whole else ["CpuRef", peer]) as network:
        assert owners(network).count(peer) == (len(network.placement) if whole else 1)
        for item in (x, x[:2] + 1, np.asfortranarray(x)):
            assert_matches(outputs(network, item), oracle(model, item.copy()))


@each_peer
def test_a_peer_takes_the_whole_model_when_nothing_else_will_do(peer, make, oracle):
    class NoMul(CpuRef):
        id = "NoMul"

        def supports(self, node):
            return node.op.kind != "Mul" and super().supports(node)

    model, x = make()
    with shoal.compile(model, [NoMul, peer]) as network:
        assert set(owners(network)) == {peer}
        assert_matches(outputs(network, x), oracle(model, x))


@each_peer
def test_a_placement_error_suggests_the_peer_that_would_help(peer, make, oracle):
    (other,) = {"LiteRt", "OnnxRuntime"} - {peer}
    for backends in (None, ["CpuRef", other]):
        with pytest.raises(shoal.PlacementError, match=f"naming {peer} among the backends"):
            shoal.compile(make()[0], backends)


@each_peer
def test_without_its_extra_a_peer_names_it(peer, make, oracle, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for backends in ([peer], ["CpuRef", peer]):
        with pytest.raises(shoal.ShoalError, match=rf"pip install 'shoal\[{peer.lower()}\]'"):
            shoal.compile(make()[0], backends)


def test_an_operator_that_litert_lacks_too_is_named():
    model = corpus("models", "coral_keras_lstm_mnist_ptq_edgetpu.tflite")
    with pytest.raises(shoal.PlacementError, match="unresolved custom op: edgetpu-custom-op"):
        shoal.compile(model, ["CpuRef", "LiteRt"])


def test_litert_forgets_each_item_before_the_next():
    lstm = corpus("models", "tflm_mnist_lstm_f32.tflite")
    x = np.random.default_rng(0).random((1, 28, 28), np.float32)
    for model, item in ((lstm, x), (tflite_running_total(), np.float32([1, 2]))):
        with shoal.compile(model, "LiteRt", stateful=False) as network:
            for _ in range(2):
                assert_matches(outputs(network, item), xnnpack(model, item))


def test_litert_runs_the_signature_that_was_loaded():
    for key, expected in (("square", [4, 9]), ("negate", [-2, -3])):
        model = shoal.load(tflite_two_signatures(), signature=key)
        assert outputs(shoal.compile(model, "LiteRt"), np.float32([2, 3]))[0].tolist() == expected


# It claims nothing, and writes a line to the file that its one option names when it is applied.
LIBRARY = r"""
#include <stdio.h>
static FILE *log_file;
static int prepare(void *context, void *self) { fputs("applied\n", log_file); return fflush(0); }
static void *delegate[8] = {0, prepare};
void *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void *report) {
    return count == 1 && (log_file = fopen(values[0], "w")) ? delegate : 0;
}
void tflite_plugin_destroy_delegate(void *self) {}
"""


def test_litert_takes_an_external_delegate(tmp_path):
    library, log = tmp_path / "libvendor.so", tmp_path / "log"
    build = [tool("cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(build, input=LIBRARY, text=True, check=True)
    options = {"delegate": str(library), "delegate_options": {"log": log}}
    x = np.ones((1, 8, 8, 1), np.int8)
    with shoal.compile(demo.MODEL, "LiteRt", backend_options={"LiteRt": options}) as network:
        assert_matches(outputs(network, x), xnnpack(demo.MODEL, x))
    assert log.read_text() == "applied\n"
    for wrong in (library, tmp_path / "absent.so"):
        with pytest.raises(shoal.BackendError, match="cannot load the delegate"):
            shoal.compile(
                demo.MODEL, "LiteRt", backend_options={"LiteRt": {"delegate": str(wrong)}}
            )


def test_onnx_runtime_takes_a_choice_of_providers():
    model, x = onnx_with_unknown()

    def compiled(*providers):
        options = {"OnnxRuntime": {"providers": providers}}
        return shoal.compile(model, "OnnxRuntime", backend_options=options)

    assert_matches(outputs(compiled(("CPUExecutionProvider", {})), x), onnx_runtime(model, x))
    with pytest.raises(shoal.BackendError, match="no RknpuExecutionProvider here"):
        compiled("RknpuExecutionProvider", "CPUExecutionProvider")
