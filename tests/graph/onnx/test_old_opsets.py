"""Opsets before 7, for most of which ONNX Runtime has no kernels. NumPy gives the meaning."""

import numpy as np
import pytest
from onnx import helper

from shoal import ModelError
from shoal.graph.interpreter import Interpreter

from support.onnx_models import assert_near, floats, graph_of, parse

X, B = floats(3, 3, 3, 3), floats(3)  # all axes are alike, so that the wrong one would fit too
CHANNELS = B[:, None, None]


def old_graph(line, opset, rank=4):
    model = parse(line, {"x": X}, opset=opset, dynamic=(0,), b=B)
    del model.opset_import[1:]
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [None] * rank))
    return graph_of(model)


@pytest.mark.parametrize("opset", [1, 6])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y = Add <broadcast = 1> (x, b)", X + B),
        ("y = Sub <broadcast = 1, axis = 1> (x, b)", X - CHANNELS),
        ("y = Mul <broadcast = 1, axis = 0> (x, b)", X * CHANNELS[..., None]),
        ("y = PRelu (x, b)", np.where(X > 0, X, X * CHANNELS)),
        ("y = Dropout <is_test = 1> (x)", X),
        ("y = Upsample <height_scale = 2.0, width_scale = 1.0> (x)", X.repeat(2, 2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_old_forms(opset, line, expected):
    assert_near(Interpreter(old_graph(line, opset))(X), [expected])


def test_a_shape_that_was_an_attribute():
    graph = old_graph("y = Reshape <shape = [9, 9]> (x)", 4, rank=2)
    assert_near(Interpreter(graph)(X), [X.reshape(9, 9)])


def test_what_cannot_be_raised_is_refused():
    with pytest.raises(ModelError, match=r"opset 5 cannot be raised.*Cast"):
        old_graph('y = Cast <to = "FLOAT"> (x)', 5)
