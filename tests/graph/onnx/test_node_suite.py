"""ONNX's own cases, through `shoal.onnx_backend`."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from shoal import InputError, ModelError, PlacementError, onnx_backend

from support.onnx_models import floats, parse

LEAST_PASSES = 2114


def as_array(value):
    is_stored = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_stored else np.asarray(value)


def test_each_case_passes_or_is_refused():
    """Only loading and placement may refuse. A case that fails as it runs is wrong."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    passed, wrong = 0, []
    for case in cases:
        graph = case.model.graph
        if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            continue
        try:
            prepared = onnx_backend.prepare(case.model, backends=["CpuRef"])
            for inputs, outputs in case.data_sets:
                results = prepared.run(list(map(as_array, inputs)))
                Runner.assert_similar_outputs(
                    list(map(as_array, outputs)), results, case.rtol, case.atol
                )
        except (ModelError, PlacementError) as error:
            # A backend that crashes as it compiles leaves the node with no backend too.
            if re.search(r"failed|raised", str(error)):
                wrong.append(f"{case.name}: {error}")
        except Exception as error:
            wrong.append(f"{case.name}: {error}")
        else:
            passed += 1
    assert wrong == []
    assert passed >= LEAST_PASSES


def test_log_softmax_keeps_tiny_probabilities_on_the_default_backends():
    x = np.array([[0, -18, -18], [3, 3, -1]], np.float32)
    (y,) = onnx_backend.run_node(onnx.helper.make_node("LogSoftmax", ["x"], ["y"]), [x])
    np.testing.assert_allclose(y, x - np.log(np.exp(x, dtype=float).sum(1, keepdims=True)), 1e-5)


def test_a_setting_may_change_between_runs():
    x = floats(2, 3)
    model = parse("y = ReduceSum <keepdims = 0> (x, axes)", {"x": x, "axes": np.array([0])})
    prepared = onnx_backend.prepare(model, backends=["CpuRef"])
    for axis in 0, 1, 0:
        np.testing.assert_allclose(prepared.run([x, np.array([axis])])["y"], x.sum(axis), 1e-6)


def test_a_single_node_runs_and_keeps_its_type():
    x = floats(2, 3).astype(np.float16)
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x], backends="CpuRef")
    np.testing.assert_array_equal(y, -x, strict=True)


def test_it_says_what_it_takes():
    inputs = {"x": floats(2)}
    assert onnx_backend.is_compatible(parse("y = Relu (x)", inputs))
    assert not onnx_backend.is_compatible(parse("y = local.Strange (x)", inputs))
    assert onnx_backend.supports_device("CPU")
    with pytest.raises(InputError, match="CUDA"):
        onnx_backend.prepare(parse("y = Relu (x)", inputs), "CUDA")
