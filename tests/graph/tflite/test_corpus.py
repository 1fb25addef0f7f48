"""The corpus's published models, against LiteRT and against their labelled inputs."""

from functools import cache

import numpy as np
import pytest
from PIL import Image

import shoal

from support.labelled import labelled, manifest
from support.litert import assert_matches, random_inputs, reference, reference_tensors, xnnpack
from support.needs import corpus

CLASSIFIED = {
    "coral_keras_lstm_mnist_ptq": lambda pixels: pixels,
    "coral_mobilenet_v1_0.25_128_quant": lambda pixels: pixels,
    "coral_mobilenet_v2_1.0_224_quant": lambda pixels: pixels,
    "coral_tf2_mobilenet_v2_1.0_224_ptq": lambda pixels: pixels,
    "tflm_mnist_lstm_f32": lambda pixels: pixels / np.float32(255),
    "tfs_mobilenet_v1_0.25_224_f32": lambda pixels: pixels / np.float32(127.5) - 1,
    "tiny_kws_dscnn_dynrange": lambda features: (features - np.float32(83)) * 0.5847029089927673,
    "tiny_kws_dscnn_int8": lambda features: features,
    "tiny_resnet8_cifar10_f32": lambda pixels: pixels.astype(np.float32),
    "tiny_resnet8_cifar10_int8": lambda pixels: (pixels ^ 128).view(np.int8),
}
HYBRID = "tiny_kws_dscnn_dynrange"
COMPARED = [
    *(name for name in CLASSIFIED if name != HYBRID),
    "arm_dscnn_small_int16x8",
    "coral_movenet_single_pose_lightning_ptq",
    "mp_face_detection_full_sparse",
    "mp_face_detection_short_fp16",
    "mp_selfie_segmentation_fp16",
    "tfs_deeplabv3_257_f32",
    "tfs_ssd_mobilenet_v1_coco_uint8",
    "tfs_yamnet",
    "tiny_ad01_f32",
    "tiny_ad01_int8",
    "tiny_vww96_f32",
    "tiny_vww96_int8",
]
OTHERS = [HYBRID, "coral_keras_lstm_mnist_ptq_edgetpu", "tflm_person_detect_int8"]


def path(name):
    return corpus("models", f"{name}.tflite")


def entry(name):
    return manifest()[f"{name}.tflite"]


@cache
def model(name):
    return shoal.load(path(name))


@cache
def network(name, backend=None):
    return shoal.compile(model(name), backends=backend and [backend], threads=1)


def outputs(net, item):
    return list(net.run(item).values())


def photo(tensor):
    """A real picture in the input's size and type, so that detectors have something to find."""
    image = Image.open(corpus("inputs", "samples", "grace_hopper.bmp"))
    pixels = np.asarray(image.resize(tensor.shape[2:0:-1]))[None]
    if tensor.dtype == np.float32:
        return pixels / np.float32(255)
    return pixels if tensor.dtype == np.uint8 else (pixels ^ 128).view(np.int8)


def test_every_file_is_tested_here():
    assert {file.stem for file in corpus("models").glob("*.tflite")} == {*COMPARED, *OTHERS}


@pytest.mark.parametrize("name", COMPARED)
def test_results_match_litert(name):
    """On CpuRef and on the default backends, whose convolutions must not be CpuRef's."""
    (tensor,) = model(name).inputs
    item = photo(tensor) if tensor.shape[3:] == (3,) else random_inputs([tensor])[0]
    oracle = xnnpack if "CUSTOM:Convolution2DTransposeBias" in entry(name)["ops"] else reference
    expected = oracle(path(name), item)
    assert_matches(outputs(network(name, "CpuRef"), item), expected)
    assert_matches(outputs(network(name), item), expected)
    if tensor.dtype != np.int16:
        placement = dict(network(name).placement)
        layers = [n for n in model(name).graph.nodes if n.op.kind in ("Conv", "Dense")]
        assert "CpuRef" not in {placement[node.name] for node in layers}


def test_a_hybrid_model_matches_litert_on_each_operators_own_inputs():
    """End to end, one input that rounds the other way would spread."""
    graph, (_, features) = model(HYBRID).graph, labelled("kws01", None)
    item = CLASSIFIED[HYBRID](features[:1])
    values, compared = reference_tensors(path(HYBRID), item), 0
    for node in graph.nodes:
        (result,) = node.evaluate(
            *(values[t.name] if t.value is None else t.value for t in node.inputs)
        )
        compared += node.output.name in values
        assert_matches([result], [values.setdefault(node.output.name, result)])
    assert compared == len(model(HYBRID).operators)


def test_a_dynamic_batch():
    name, random = "tiny_resnet8_cifar10_int8", np.random.default_rng(0)
    items = [random.integers(-128, 128, (size, 32, 32, 3), np.int8) for size in (3, 1, 3)]
    for item, results in zip(items, network(name).map(items), strict=True):
        assert_matches(list(results.values()), reference(path(name), item))


def test_a_microcontroller_model_that_litert_rejects_tells_its_classes_apart():
    for expected, file in enumerate(["no_person.bmp", "person.bmp"]):
        item = np.asarray(Image.open(corpus("inputs", "samples", file)))[..., None].view(np.int8)
        (scores,) = outputs(network("tflm_person_detect_int8", "CpuRef"), item)
        assert scores.argmax() == expected
        assert_matches(outputs(network("tflm_person_detect_int8"), item), [scores])


def test_the_edge_tpu_model_is_refused_by_its_operators_name():
    with pytest.raises(shoal.PlacementError, match="edgetpu-custom-op"):
        network("coral_keras_lstm_mnist_ptq_edgetpu")


@pytest.mark.parametrize("name", CLASSIFIED)
def test_accuracy_is_within_a_point_of_the_manifests(name):
    for peer in entry(name)["peer_top1"]:
        labels, items = labelled(peer["inputs"], model(name).inputs[0].shape[1])
        labels = labels + (peer["inputs"] == "imagenet200")  # class 0 is the background
        results = network(name).map(map(CLASSIFIED[name], items))
        guesses = [scores.argmax() for result in results for scores in result.values()]
        correct, expected = np.sum(labels == guesses), round(peer["top1"] * len(labels))
        if (name, peer["inputs"]) == ("tiny_resnet8_cifar10_int8", "cifar10_lossless100"):
            # The manifest's 86 is XNNPACK's. The reference kernels, which Shoal equals, get 88.
            scores = (reference(path(name), CLASSIFIED[name](item[None]))[0] for item in items)
            expected = np.sum(labels == [each.argmax() for each in scores])
        assert abs(correct - expected) <= len(labels) / 100, (peer["inputs"], correct, expected)
