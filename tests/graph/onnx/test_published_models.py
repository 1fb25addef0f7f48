"""The corpus and MiniLM against ONNX Runtime."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import shoal
from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import Known
from shoal.graph.shapes.binding import bind

from support.labelled import labelled, manifest
from support.needs import corpus
from support.onnx_models import assert_near, floats, graph_of, kinds, minilm, session

RETINAFACE, SHUFFLENET = "amd_retinaface_qdq.onnx", "onnxzoo_shufflenet_v2_qlinear.onnx"


@cache
def loaded(name):
    return shoal.load(path_of(name))


def path_of(name):
    return minilm(name) if name.startswith("model") else corpus("models", name)


def photo(height, width, mean=0, std=1):
    path = min(corpus("inputs").rglob("*.[jJ][pP]*[gG]"))
    pixels = np.asarray(Image.open(path).convert("RGB").resize((width, height)), np.float32)
    return np.ascontiguousarray((pixels.transpose(2, 0, 1)[None] - mean) / std)


def sentences(batch, length):
    words = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    mask = np.broadcast_to(np.arange(length) < length - 2, words.shape).astype(np.int64)
    return [words, mask, np.zeros_like(words)]


def speech(samples, rate):
    return [floats(2, samples) / 10, floats(2, 2, 128) / 10, np.array(rate)]


FLOAT_MODELS = {
    "ms_mnist.onnx": lambda: [[floats(1, 1, 28, 28)]],
    "ms_squeezenet_fp16.onnx": lambda: [[photo(224, 224, 117).astype(np.float16)]],
    "opencv_yolox_nano.onnx": lambda: [[photo(416, 416)]],
    "silero_vad.onnx": lambda: [speech(576, 16000), speech(288, 8000)],
    "st_mobilenet_v2_0.35_128_f32.onnx": lambda: [
        [photo(128, 128, 128, 128)],
        [floats(3, 3, 128, 128)],
    ],
    "ultraface_rfb320.onnx": lambda: [[photo(240, 320, 127, 128)]],
    "yunet_n_dynamic.onnx": lambda: [[photo(96, 160)], [photo(128, 64).repeat(2, 0)]],
    "model.onnx": lambda: [sentences(1, 9), sentences(2, 5)],
}


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_models_match_with_every_shape_in_one_map(name):
    model, items, peer = loaded(name), FLOAT_MODELS[name](), session(path_of(name))
    names = [tensor.name for tensor in model.inputs]
    with shoal.compile(model, ["CpuRef"]) as network:
        for item, outputs in zip(items, network.map(items), strict=True):
            expected = peer.run(list(outputs), dict(zip(names, item, strict=True)))
            assert_near(outputs.values(), expected, 1e-2 if "fp16" in name else 1e-3)


def with_unsigned_weights(model):
    """The same numbers. Without VNNI, ONNX Runtime saturates sums of uint8 by int8 products."""
    products = [node for node in model.graph.node if node.op_type.endswith(("Conv", "MatMul"))]
    names = {name for node in products for name in node.input[3:6]}
    shifted = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in shifted.graph.initializer:
        if tensor.name in names and tensor.data_type == onnx.TensorProto.INT8:
            unsigned = numpy_helper.to_array(tensor).view(np.uint8) ^ 128
            tensor.CopyFrom(numpy_helper.from_array(unsigned, tensor.name))
    return shifted


@pytest.mark.parametrize(
    ("name", "item"),
    [
        (RETINAFACE, lambda: [photo(320, 320, 117)]),
        (SHUFFLENET, lambda: [photo(224, 224, 115, 58)]),
        ("model_quantized.onnx", lambda: sentences(2, 7)),
    ],
)
def test_quantised_operators_are_within_a_step_on_the_peers_inputs(name, item):
    """The model is cut after every quantiser, where its readers get the peer's values."""
    model = onnx.load(path_of(name))
    graph, finals = model.graph, len(model.graph.output)
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    feeds = dict(zip((v.name for v in graph.input if v.name not in constants), item(), strict=True))
    quantisers = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear")
    cuts = [
        node.output[0]
        for node in graph.node
        if node.op_type.startswith(quantisers) and node.input[0] not in constants
    ]
    graph.output.extend(map(helper.make_empty_tensor_value_info, cuts))
    expected = session(with_unsigned_weights(model)).run(None, feeds)
    for cut, array in zip(cuts, expected[finals:], strict=True):
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(f"peer {cut}", element, array.shape))
        feeds[f"peer {cut}"] = array
    for node in graph.node:
        node.input[:] = [f"peer {x}" if f"peer {x}" in feeds else x for x in node.input]
    results = Interpreter(graph_of(model))(*feeds.values())
    assert_near(results, expected, 1e-3, steps=1)
    flips = sum((a != b).sum() for a, b in zip(results[finals:], expected[finals:], strict=True))
    assert flips < sum(array.size for array in expected[finals:]) / 1000


def test_the_quantised_classifier_keeps_its_answer():
    x = photo(224, 224, 115, 58)
    (wanted,) = session(with_unsigned_weights(onnx.load(path_of(SHUFFLENET)))).run(
        None, {"input": x}
    )
    (scores,) = Interpreter(loaded(SHUFFLENET).graph)(x)
    assert scores.argmax() == wanted.argmax()


CLASSIFIED = {
    "ms_mnist.onnx": lambda pixels: pixels[..., None] / 255,
    "ms_squeezenet_fp16.onnx": lambda pixels: pixels[..., ::-1] - [104.0, 117, 123],
    SHUFFLENET: lambda pixels: (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
}


@pytest.mark.parametrize("name", CLASSIFIED)
def test_accuracy_on_the_default_backends_is_within_a_point_of_the_manifests(name):
    (peer,) = manifest()[name]["peer_top1"]
    labels, pixels = labelled(peer["inputs"], 224)
    with shoal.compile(loaded(name), threads=1) as network:
        assert "CpuRef" not in {backend for _, backend in network.placement}
        results = network.map(np.moveaxis(CLASSIFIED[name](each), -1, 0) for each in pixels)
        guesses = [scores.argmax() for result in results for scores in result.values()]
    assert abs(np.sum(labels == guesses) - round(peer["top1"] * len(labels))) <= len(labels) / 100


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("ms_mnist.onnx", {"Transpose": 0, "Add": 0, "Dense": 1}),
        ("ms_squeezenet_fp16.onnx", {"Transpose": 1, "Cast": 2, "Clip": 0}),
        ("opencv_yolox_nano.onnx", {"Transpose": 1, "Silu": 104, "Mul": 0}),
        ("st_mobilenet_v2_0.35_128_f32.onnx", {"Transpose": 1, "Pad": 0, "Mul": 0, "Clip": 0}),
        ("ultraface_rfb320.onnx", {"Transpose": 1, "Clip": 0, "Add": 3}),
        ("yunet_n_dynamic.onnx", {"Transpose": 1, "Clip": 0}),
        (RETINAFACE, {"Transpose": 1, "Clip": 0, "Identity": 0}),
        (SHUFFLENET, {"Transpose": 1, "Dequantize": 1, "Gather": 16, "Identity": 0}),
        ("model.onnx", {"Dense": 36, "LayerNorm": 13, "Gelu": 6, "ShapeOf": 1}),
        ("model_quantized.onnx", {"DynamicDense": 36, "DynamicQuantize": 24, "Attention": 6}),
    ],
)
def test_models_end_in_their_fast_forms(name, counts):
    found = kinds(loaded(name).graph)
    assert {kind: found[kind] for kind in counts} == counts


@pytest.mark.parametrize("name", [RETINAFACE, SHUFFLENET])
def test_every_quantised_convolution_multiplies_integers(name):
    convolutions = [node for node in loaded(name).graph.nodes if node.op.kind == "Conv"]
    assert [node.inputs[0].dtype.itemsize for node in convolutions] == [1] * 56


@pytest.mark.parametrize("name", ["yunet_n_dynamic.onnx", "model.onnx"])
def test_binding_leaves_no_shape_arithmetic(name):
    graph, item = loaded(name).graph, FLOAT_MODELS[name]()[1]
    bound = bind(graph, item)
    assert bound.is_static
    assert all(t.known is Known.SHAPE for node in bound.nodes for t in node.outputs)
    assert_near(Interpreter(bound)(*item), Interpreter(graph)(*item), 0)
