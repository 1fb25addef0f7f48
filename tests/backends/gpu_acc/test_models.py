"""Real models. A GPU runs them all. A CPU, which compiles slowly, runs the smallest."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import shoal
from shoal import ops
from shoal.backends.conformance.check import assert_same
from shoal.backends.host.device import Device

from support.needs import corpus, require
from support.opencl import gpu_acc, is_real, unoptimised

SMALL = ["tiny_resnet8_cifar10_int8.tflite"]
# It takes 0 to 255. On a nearly black image, even ONNX Runtime and CpuRef drift apart.
RAW_PIXELS = ["opencv_yolox_nano.onnx"]
IMAGE_MODELS = [
    *SMALL,
    "amd_retinaface_qdq.onnx",
    "coral_mobilenet_v1_0.25_128_quant.tflite",
    "coral_mobilenet_v2_1.0_224_quant.tflite",
    "coral_movenet_single_pose_lightning_ptq.tflite",
    "coral_tf2_mobilenet_v2_1.0_224_ptq.tflite",
    "mp_face_detection_full_sparse.tflite",
    "mp_face_detection_short_fp16.tflite",
    "mp_selfie_segmentation_fp16.tflite",
    "ms_mnist.onnx",
    "ms_squeezenet_fp16.onnx",
    "onnxzoo_shufflenet_v2_qlinear.onnx",
    "opencv_yolox_nano.onnx",
    "st_mobilenet_v2_0.35_128_f32.onnx",
    "tflm_person_detect_int8.tflite",
    "tfs_deeplabv3_257_f32.tflite",
    "tfs_mobilenet_v1_0.25_224_f32.tflite",
    "tfs_ssd_mobilenet_v1_coco_uint8.tflite",
    "tiny_resnet8_cifar10_f32.tflite",
    "tiny_vww96_f32.tflite",
    "tiny_vww96_int8.tflite",
    "ultraface_rfb320.onnx",
    "yunet_n_dynamic.onnx",
]


def assert_takes_every_product(backend, model):
    refusals = zip(model.graph.nodes, Device(backend).refusals(model.graph), strict=True)
    answers = [reason for node, reason in refusals if isinstance(node.op, ops.Product)]
    assert set(answers) == {None}


def assert_like_reference(backend, model, items):
    with unoptimised(backend):
        network = shoal.compile(model, [backend, "CpuRef"])
        results = list(network.map(items))
    reference = shoal.compile(model, ["CpuRef"])
    for item, outputs in zip(items, results, strict=True):
        assert_same(list(outputs.values()), list(reference.run(item).values()), tolerance=1e-3)
    products = {node.name for node in model.graph.nodes if isinstance(node.op, ops.Product)}
    assert {owner for name, owner in network.placement if name in products} == {"GpuAcc"}


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_an_image_model(name):
    backend, model = gpu_acc(), shoal.load(corpus("models", name))
    assert_takes_every_product(backend, model)
    if name in SMALL or is_real(backend):
        random, (image,) = np.random.default_rng(0), model.inputs
        shape = [dim or (64 if axis else 1) for axis, dim in enumerate(image.shape)]
        pixels = random.integers(0, 256, (3, *shape))
        is_scaled = image.dtype.kind == "f" and name not in RAW_PIXELS
        items = list((pixels / 128 - 1 if is_scaled else pixels).astype(image.dtype))
        assert_like_reference(backend, model, items)


def test_minilm():
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        require(False, f"cannot download MiniLM: {error}")
    backend, model = gpu_acc(), shoal.load(path)
    assert_takes_every_product(backend, model)
    sentence = {
        "input_ids": np.array([101, 7592, 102, 0]),
        "attention_mask": np.array([1, 1, 1, 0]),
        "token_type_ids": np.zeros(4, np.int64),
    }
    assert_like_reference(backend, model, [sentence])
