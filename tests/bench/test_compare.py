import json
from pathlib import Path

import pytest
from pytest import approx

import shoal
from shoal import demo
from shoal.api.opening import NetworkOptions
from shoal.bench.options import InputOptions
from shoal.bench.workload import make_workload
from shoal.diagnosis.comparison import compare

from support.cluster import chain, plugin
from support.jobs import command

FAULTY = """
import numpy as np
from shoal.backends import Backend

class Faulty(Backend):
    id = "Faulty"

    def supports(self, node):
        return True

    def compile(self, graph):
        def run(*arrays):
            values = dict(zip((tensor.name for tensor in graph.inputs), arrays))
            for node in graph.nodes:
                (y,) = node.evaluate(*(values.get(t.name, t.value) for t in node.inputs))
                values[node.output.name] = ({wrong}) if {when} else y
            return [values[tensor.name] for tensor in graph.outputs]

        return run
"""


def plant(when, wrong):
    Path("faulty.py").write_text(FAULTY.format(when=when, wrong=wrong))


def compared(model, tolerance=None, in_process=True):
    site = NetworkOptions(["Faulty"], in_process=in_process, plugin_dirs=["."])
    (found,) = compare(make_workload(model, InputOptions()), site, tolerance)
    return found


def test_a_planted_layer_is_found_in_a_real_model(capsys):
    node = [node for node in shoal.load(demo.MODEL).graph.nodes if node.op.kind == "Conv"][1]
    plant(f"node.name == {node.name!r}", "y ^ 1")
    arguments = demo.MODEL, "--plugin-dir", ".", "--json", "found.json"
    status, out, _ = command(capsys, "compare", *arguments)
    right, wrong = json.loads(Path("found.json").read_text())["backends"]
    assert status == 1
    assert f"the first layer that diverges is {node.name!r} (Conv)" in out
    assert (right["backend"], right["passed"], right["layers"]) == ("CpuAcc", True, [])
    assert right["nodes"] == wrong["nodes"] > 0
    (layer,) = wrong["layers"]  # the layers after it are not blamed
    assert layer["difference"]["max_error"] == approx(node.output.quantization.scale, rel=1e-4)


def test_it_is_found_on_actors_too(embedded_ray):
    plant("node.name in ('n1', 'n3')", "y + 0.5")
    found = compared(chain(), in_process=False)
    assert [layer.node for layer in found.layers] == ["n1", "n3"]
    assert (found.outputs[0].max_error, found.outputs[0].mean_error) == approx((1, 1), rel=1e-4)


@pytest.mark.parametrize(
    ("wrong", "tolerance", "passes"),
    [
        ("y", 0, True),
        ("y * np.float32(1.00001)", None, True),
        ("y * np.float32(1.00001)", 0, False),
        ("y * np.float32(1.01)", None, False),
        ("y * np.float32(1.01)", 0.02, True),
        ("y * np.nan", 1e9, False),
    ],
)
def test_the_tolerance_decides(wrong, tolerance, passes):
    plant("node.name == 'n2'", wrong)
    found = compared(chain(), tolerance)
    assert found.passed == passes
    assert [layer.node for layer in found.layers] == ([] if passes else ["n2"])


def test_errors_that_cancel_are_still_found():
    plant("node.name in ('n0', 'n1')", "y + (1 if node.name == 'n0' else -1)")
    found = compared(chain())
    assert found.outputs[0].passed and not found.passed


def test_a_fault_that_hides_when_layers_are_shown_still_fails():
    plant("len(graph.outputs) == 1", "y + 1")
    found = compared(chain())
    assert found.layers == () and not found.passed


@pytest.mark.parametrize("when", ["compiling", "running"])
def test_a_fallback_does_not_hide_a_backend_that_breaks(capsys, tmp_path, when):
    plugin(tmp_path, "Broken", **{when: "raise OSError('no firmware')"})
    status, out, _ = command(
        capsys, "compare", demo.MODEL, "--backends", "Broken", "--plugin-dir", "."
    )
    assert status == 1 and "no firmware" in out


def test_a_backend_that_takes_nothing_is_not_said_to_agree(capsys, tmp_path):
    plugin(tmp_path, "Idle", supports="False")
    status, out, err = command(
        capsys, "compare", demo.MODEL, "--backends", "Idle", "--plugin-dir", "."
    )
    assert status == 2 and "agrees" not in out and "nothing was compared" in err


def test_another_runtime_is_compared_on_its_outputs(capsys):
    arguments = demo.MODEL, "--backends", "litert", "--tolerance", 0.5, "--json"
    status, out, _ = command(capsys, "compare", *arguments)
    (found,) = json.loads(out)["backends"]
    assert (status, found["backend"], found["layers"]) == (0, "LiteRt", None)
