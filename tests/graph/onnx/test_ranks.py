"""Ranks that depend on the item, against ONNX Runtime."""

import numpy as np
import pytest

import shoal
from shoal import InputError
from shoal.graph.interpreter import Interpreter
from shoal.graph.serialization import dumps, loads

from support.onnx_models import assert_near, check, floats, graph_of, parse, session

SQUEEZED = "s = Squeeze (x) y = Softmax <axis = 0> (s)"
IN_A_LOOP = """y = Loop (two, , zero) <body = b (int64 i, bool go, float old) => (on, float new) {
    on = Identity (go)
    s = Squeeze (x)
    p = Softmax <axis = 0> (s)
    most = ReduceMax <keepdims = 0> (p)
    new = Add (old, most) }>"""
FUNCTION = """<domain: "local", opset_import: ["": 21]>
    Own <axis> (a) => (b) { s = Squeeze (a) b = Softmax <axis: int = @axis> (s) }"""


def unranked(model):
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


def assert_agrees(model, *shapes):
    """Returns where the nodes ran."""
    with shoal.compile(model.SerializeToString(), threads=1) as network:
        for x in (np.asarray(floats(*shape)) for shape in shapes):
            assert_near(network.run(x).values(), session(model).run(None, {"x": x}))
        return dict(network.placement)


@pytest.mark.parametrize(
    "body",
    [
        SQUEEZED,
        IN_A_LOOP,
        "y = local.Own <axis = 0> (x)",
        "s = Squeeze (x) y = Shape (s)",
        "s = Squeeze (x) y = MatMul (s, w)",
        "s = Squeeze (x) t = Transpose (s) y = Flatten (t)",
        "s = Squeeze (x) y = Gemm (s, w)",
    ],
)
def test_squeeze_drops_a_dynamic_axis_where_it_is_one(body):
    constants = {"w": floats(3, 2), "two": 2, "zero": 0.0}
    model = parse(body, {"x": floats(1, 3, 1)}, dynamic=(0,), functions=FUNCTION, **constants)
    assert_agrees(model, (1, 3, 1), (3, 3, 1))


def test_squeeze_after_a_size_that_depends_on_the_data():
    for x in np.float32([0, 1, 0]), np.float32([1, 1, 0]):
        check("at = NonZero (x) y = Squeeze (at)", {"x": x})


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu (x)",
        "y = ReduceSum <keepdims = 0> (x, last)",
        "r = Reshape (x, rest) y = Transpose <perm = [0, 2, 1]> (r)",
        "s = Shape (x) y = ConstantOfShape (s)",
    ],
)
def test_an_input_without_a_rank_takes_any(body):
    model = unranked(parse(body, {"x": floats(1)}, last=[-1], rest=[0, 0, -1]))
    assert_agrees(model, (2, 3), (2, 3, 4), (1, 2, 3, 2))


def test_other_backends_serve_again_once_the_rank_is_fixed():
    body = "[first] c = Conv (x, w) [second] y = Conv (c, w)"
    model = unranked(parse(body, {"x": floats(1)}, w=floats(2, 2, 3, 3)))
    placement = assert_agrees(model, (1, 2, 6, 7))
    assert (placement["first"], placement["second"]) == ("CpuRef", "CpuAcc")
    with pytest.raises(InputError, match="first"):
        shoal.compile(model.SerializeToString(), ["CpuRef"]).run(floats(2, 2))


def test_deferred_nodes_are_serialised():
    model = unranked(parse(SQUEEZED, {"x": floats(1)}))
    x = floats(1, 3, 2)
    assert_near(Interpreter(loads(dumps(graph_of(model))))(x), session(model).run(None, {"x": x}))


def test_on_a_cluster(runtime):
    model = unranked(parse(SQUEEZED, {"x": floats(1)}))
    items = [floats(1, 3), floats(2, 1, 3), floats(4), floats(1, 3, seed=1)]
    with runtime.prepare(model.SerializeToString()) as network:
        for x, result in zip(items, network.map(items), strict=True):
            assert_near(result.values(), session(model).run(None, {"x": x}))


@pytest.mark.parametrize("size", [[2, 1, 3, 4], [2, 1, 2, 3, 4]])
@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_affine_grid(size, aligned, dynamic):
    inputs = {"theta": floats(2, len(size) - 2, len(size) - 1), "size": np.array(size)}
    check(f"y = AffineGrid <align_corners = {aligned}> (theta, size)", inputs, dynamic=dynamic)
