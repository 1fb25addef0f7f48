"""Attention is found in the forms that exporters write, and agrees with ONNX Runtime."""

import numpy as np
import pytest

from shoal.backends.conformance import cases
from shoal.graph.decomposition import decompose
from shoal.graph.interpreter import Interpreter
from shoal.graph.ops import Composite

from support.onnx_models import assert_near, check, floats, kinds

LOWEST = np.finfo(np.float32).min
SWAP = "<perm = [0, 1, 3, 2]>"
PRODUCT = f"t = Transpose {SWAP} (k) p = MatMul(q, t)"
REST = "w = Softmax(s) y = MatMul(w, v)"
CONSTANTS = {
    "half": 0.5,
    "two": 2.0,
    "zero": 0.0,
    "lowest": LOWEST,
    "hidden": -np.inf,
    "flat_q": [8, 5, 8],
    "flat_k": [8, 7, 8],
    "flat_s": [8, 5, 7],
    "full_s": [2, 4, 5, 7],
    "full_t": [2, 4, 8, 7],
}
FORMS = {
    "divided": f"{PRODUCT} s = Div(p, two) {REST}",
    "added mask": f"{PRODUCT} d = Mul(half, p) s = Add(bias, d) {REST}",
    "subtracted mask": f"{PRODUCT} s = Sub(p, bias) {REST}",
    "scaled after the mask": f"{PRODUCT} d = Add(p, bias) s = Mul(d, half) {REST}",
    "filled": f"{PRODUCT} s = Where(keep, lowest, p) {REST}",
    "selected, then added": f"{PRODUCT} d = Where(keep, p, lowest) s = Add(d, bias) {REST}",
    "capped": f"{PRODUCT} a = Div(p, two) b = Tanh(a) c = Mul(b, two) s = Add(c, bias) {REST}",
    "guarded against NaN": """
        a = Mul(q, half) f = Reshape(k, flat_k) g = Transpose <perm = [0, 2, 1]> (f)
        h = Reshape(g, full_t) b = Mul(h, half) p = MatMul(a, b) m = Where(keep, zero, hidden)
        s = Add(p, m) w = Softmax(s) bad = IsNaN(w) safe = Where(bad, zero, w) y = MatMul(safe, v)
    """,
    "heads among the batch": """
        a = Reshape(q, flat_q) f = Reshape(k, flat_k) g = Transpose <perm = [0, 2, 1]> (f)
        p = MatMul(a, g) r = Reshape(p, full_s) m = Add(r, bias) s = Reshape(m, flat_s)
        w = Softmax(s) u = Reshape(v, flat_k) y = MatMul(w, u)
    """,
    "keys first": f"t = Transpose {SWAP} (q) p = MatMul(k, t) s = Transpose {SWAP} (p) {REST}",
    "channels first": f"""
        {PRODUCT} w = Softmax(p) a = Transpose {SWAP} (w) b = Transpose {SWAP} (v) y = MatMul(b, a)
    """,
}


def inputs(heads=4):
    keep = floats(2, 1, 5, 7) > -0.5
    keep[0, 0, 2], keep[1, 0, 3] = False, True
    shared = {name: floats(2, heads, 7, 8, seed=ord(name)) for name in "kv"}
    return {"q": floats(2, 4, 5, 8), **shared, "bias": floats(2, 1, 1, 7), "keep": keep}


@pytest.mark.parametrize("dynamic", [(), (0,)])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, dynamic):
    dynamic = () if "Reshape" in FORMS[form] else dynamic  # those have fixed shapes
    found = kinds(check(FORMS[form], inputs(), dynamic=dynamic, **CONSTANTS))
    assert (found["Attention"], found["MatMul"], found["Softmax"]) == (1, 0, 0)


@pytest.mark.parametrize(
    "repeat",
    [
        "{0}a = Unsqueeze({0}, axis) {0}b = Expand({0}a, spread) {0}r = Reshape({0}b, merged)",
        "{0}a = Unsqueeze({0}, axis) {0}b = Tile({0}a, times) {0}r = Reshape({0}b, merged)",
        "{0}r = Gather <axis = 1> ({0}, picks)",
    ],
)
def test_repeated_heads_are_read_once(repeat):
    body = f"""{repeat.format("k")} {repeat.format("v")} t = Transpose {SWAP} (kr)
        s = MatMul(q, t) w = Softmax(s) y = MatMul(w, vr)"""
    shapes = {"spread": [2, 2, 2, 7, 8], "times": [1, 1, 2, 1, 1], "merged": [2, 4, 7, 8]}
    graph = check(body, inputs(heads=2), axis=[2], picks=[0, 0, 1, 1], **shapes)
    assert kinds(graph) == {"Attention": 1}


def test_heads_in_another_order_are_not_groups():
    body = f"""r = Gather <axis = 1> (k, picks) u = Gather <axis = 1> (v, picks)
        t = Transpose {SWAP} (r) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, u)"""
    assert kinds(check(body, inputs(heads=2), picks=[0, 1, 0, 1]))["Gather"] == 2


@pytest.mark.parametrize("mask", ["bias", "keep"])
@pytest.mark.parametrize("settings", ["", "<softcap = 2.0>", "<scale = 0.3>"])
def test_the_standard_operator(mask, settings):
    given = inputs(heads=2) | {"bias": floats(2, 1, 5, 7)}
    graph = check(f"y = Attention {settings} (q, k, v, {mask})", given, opset=23)
    (node,) = (node for node in graph.nodes if node.op.kind == "Attention")
    assert [x.shape[1] for x in node.inputs[:3]] == [4, 2, 2]


@pytest.mark.parametrize("outputs", ["y w", "y p"])
def test_scores_that_are_wanted_stay(outputs):
    assert "Attention" not in kinds(check(FORMS["divided"], inputs(), outputs, **CONSTANTS))


def test_softmax_over_the_queries_is_not_attention():
    body = f"{PRODUCT} w = Softmax <axis = 2> (p) y = MatMul(w, v)"
    assert "Attention" not in kinds(check(body, inputs()))


@pytest.mark.parametrize(
    "case", cases("attention/*", "block_dense/*", "update_cache/*"), ids=lambda case: case.name
)
def test_parts_give_the_same(case):
    graph, (item,) = case.graph, case.items(1)
    parts = decompose(graph, graph.nodes)
    assert not any(isinstance(node.op, Composite) for node in parts.nodes)
    assert_near(Interpreter(parts)(*item), Interpreter(graph)(*item))
