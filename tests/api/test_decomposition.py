"""A plug-in that takes only the parts of a fused operator keeps them."""

import numpy as np
import pytest

import shoal

from support.onnx_models import floats, parse, session

PLUGIN = """
from shoal.backends import Backend
from shoal.backends.cpu_ref import CpuRef

class Picky(Backend):
    id = "Picky"

    def supports(self, node):
        return node.op.kind in KINDS

    def compile(self, graph):
        assert {node.op.kind for node in graph.nodes} <= KINDS
        return CpuRef().compile(graph)
"""
INPUTS = {name: floats(2, 5, 8, seed=ord(name)) for name in "qkv"}
MODEL = parse(
    "t = Transpose <perm = [0, 2, 1]> (k) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, v)",
    INPUTS,
    dynamic=(1,),
)
OWNERS = [
    ({"Attention"}, {("Attention", "Picky")}),
    ({"Transpose", "MatMul", "Softmax"}, {("Attention", "Picky")}),
    ({"MatMul"}, {("Transpose", "CpuAcc"), ("MatMul", "Picky"), ("Softmax", "CpuAcc")}),
    ({"Transpose", "Conv"}, {("Attention", "CpuAcc")}),
]


def plugin(folder, kinds):
    (folder / "picky.py").write_text(f"KINDS = {kinds}\n{PLUGIN}")
    return folder / "picky.py"


def owners(net):
    np.testing.assert_allclose(net.run(INPUTS)["y"], session(MODEL).run(None, INPUTS)[0], atol=1e-5)
    pairs = zip(net.model.graph.nodes, net.placement, strict=True)
    assert not [fallback for fallback in net.fallbacks if "failed" in fallback.reason]
    return {(node.op.kind, backend) for node, (_, backend) in pairs}


@pytest.mark.parametrize(("kinds", "expected"), OWNERS)
def test_in_process(tmp_path, kinds, expected):
    with shoal.compile(MODEL.SerializeToString(), plugins=[plugin(tmp_path, kinds)]) as net:
        assert owners(net) == expected


@pytest.mark.parametrize(("kinds", "expected"), OWNERS[1:3])
def test_on_actors(runtime, tmp_path, kinds, expected):
    runtime.plug(plugin(tmp_path, kinds), replace=True)
    with runtime.prepare(MODEL.SerializeToString(), ["Picky", "CpuAcc"]) as net:
        assert owners(net) == expected
