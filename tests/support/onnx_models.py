"""Small ONNX models from text, and ONNX Runtime as the oracle."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

from shoal.backends.host.device import fits
from shoal.graph.importers import load
from shoal.graph.interpreter import Interpreter
from shoal.graph.validation import validate

from support.needs import require


def parse(body, inputs, outputs="y", opset=21, dynamic=(), functions="", **constants):
    """A model of these lines, for inputs like these arrays. `dynamic` axes are left open."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g () => () {{ {body} }} {functions}"
    )
    for name, array in inputs.items():
        shape = [f"n{axis}" if axis in dynamic else size for axis, size in enumerate(array.shape)]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs.split()))
    for name, value in constants.items():
        array = np.asarray(value)
        is_plain_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        stored = array.astype(np.float32) if is_plain_float else array
        model.graph.initializer.append(numpy_helper.from_array(stored, name))
    return model


def call(kind, inputs, outputs="y", **attributes):
    """One line of a model."""
    listed = ", ".join(f"{name} = {_literal(value)}" for name, value in attributes.items())
    return f"{outputs} = {kind} {f'<{listed}>' if listed else ''} ({inputs})"


def _literal(value):
    return f'"{value}"' if isinstance(value, str) else np.asarray(value).tolist()


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(dtype, *shape, seed=0, reach=255):
    limits = np.iinfo(dtype)
    bounds = max(limits.min, -reach), min(limits.max, reach) + 1
    return np.random.default_rng([seed, *shape]).integers(*bounds, shape).astype(dtype)


def session(model):
    """It runs the graph as written, with none of ONNX Runtime's own rewrites."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    is_proto = isinstance(model, onnx.ModelProto)
    return onnxruntime.InferenceSession(model.SerializeToString() if is_proto else model, options)


def graph_of(model):
    graph = load(model.SerializeToString()).graph
    validate(graph)
    return graph


def kinds(graph):
    return Counter(node.op.kind for node in graph.nodes)


def assert_near(results, expected, tolerance=1e-5, steps=0):
    """Floats within a share of the largest value; integers within some steps."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        finite = np.abs(wanted[np.isfinite(wanted)].astype(np.float64))
        allowed = tolerance * finite.max(initial=0) if wanted.dtype.kind == "f" else steps
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), 0, allowed)


def check(body, inputs, outputs="y", tolerance=1e-5, steps=0, **options):
    """Asserts that Shoal agrees with ONNX Runtime, and returns the graph that it ran."""
    model = parse(body, inputs, outputs, **options)
    graph = graph_of(model)
    results = Interpreter(graph)(*inputs.values())
    assert_near(results, session(model).run(None, inputs), tolerance, steps)
    for tensor, result in zip(graph.outputs, results, strict=True):
        assert fits(result.shape, tensor)
    return graph


def minilm(file):
    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    except OSError as error:
        return require(False, f"cannot download MiniLM: {error}")
