"""The models that CpuAcc is timed on, their inputs, and the other runtimes that can load them."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shoal.backends import CpuRef
from shoal.backends.cache import cache_folder
from shoal.backends.cpu_acc import CpuAcc
from shoal.graph.ir import Array, Graph
from shoal.graph.model import Model
from shoal.graph.ops import DynamicDense, RoundToInt8, TopK

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before ONNX Runtime is imported

ROOT = Path(__file__).resolve().parents[1]
CORPUS = Path(os.environ.get("SHOAL_CORPUS", ROOT.parent / "shared" / "corpus"))

SUITE = {
    "ResNet-8 float": "tiny_resnet8_cifar10_f32.tflite",
    "ResNet-8 int8": "tiny_resnet8_cifar10_int8.tflite",
    "Wake words float": "tiny_vww96_f32.tflite",
    "Wake words int8": "tiny_vww96_int8.tflite",
    "Keyword spotting int8": "tiny_kws_dscnn_int8.tflite",
    "MobileNet v1 0.25 float": "tfs_mobilenet_v1_0.25_224_f32.tflite",
    "MobileNet v2 uint8": "coral_mobilenet_v2_1.0_224_quant.tflite",
    "MobileNet v2 int8": "coral_tf2_mobilenet_v2_1.0_224_ptq.tflite",
    "SSD uint8": "tfs_ssd_mobilenet_v1_coco_uint8.tflite",
    "DeepLab float": "tfs_deeplabv3_257_f32.tflite",
    "MoveNet int8": "coral_movenet_single_pose_lightning_ptq.tflite",
    "Selfie segmentation": "mp_selfie_segmentation_fp16.tflite",
    "Anomaly detector int8": "tiny_ad01_int8.tflite",
    "YOLOv8n dynamic range": "../recent/ultralytics_yolov8n_dynrange.tflite",
    "YOLO26n dynamic range": "../recent/ultralytics_yolo26n_dynrange.tflite",
    "UltraFace": "ultraface_rfb320.onnx",
    "YOLOX-nano": "opencv_yolox_nano.onnx",
    "ShuffleNet QLinear": "onnxzoo_shufflenet_v2_qlinear.onnx",
    "ResNet-50": "resnet50.onnx",
    "MiniLM float": "onnx/model.onnx",
    "MiniLM quantised": "onnx/model_quantized.onnx",
}

Runner = Callable[[Sequence[Array]], Sequence[Array]]


def model_path(name: str) -> Path:
    file = SUITE[name]
    if name.startswith("MiniLM"):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))
    if name != "ResNet-50":
        return CORPUS / "models" / file
    if not (path := cache_folder() / file).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, ROOT / "examples" / "resnet50_onnx.py", path], check=True)
    return path


def random_inputs(model: Model, tokens: int = 128, seed: int = 0) -> list[Array]:
    """A batch of one. Any other dynamic axis is a sentence's length."""
    random, arrays = np.random.default_rng(seed), []
    for tensor in model.inputs:
        shape = [dim or (tokens if axis else 1) for axis, dim in enumerate(tensor.shape)]
        if tensor.dtype.kind == "f":
            values = random.uniform(-1, 1, shape)
        elif tensor.dtype.itemsize == 1:
            values = random.integers(0, 256, shape)
        else:
            is_text = tensor.name == "input_ids"
            values = random.integers(1000, 20000, shape) if is_text else np.ones(shape)
        arrays.append(values.astype(tensor.dtype))
    return arrays


def before_ranking(graph: Graph) -> Graph:
    """The part before a TopK, which may rank near ties apart."""
    for at, node in enumerate(graph.nodes):
        if isinstance(node.op, TopK):
            used = {tensor.name for later in graph.nodes[at:] for tensor in later.inputs}
            ranked = [t for early in graph.nodes[:at] for t in early.outputs if t.name in used]
            return replace(graph, nodes=graph.nodes[:at], outputs=tuple(ranked))
    return graph


def check(graph: Graph, arrays: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Against CpuRef, which tests hold to the peers. Dynamic quantisers spread any rounding."""
    part = before_ranking(graph)
    expected = CpuRef().compile(part)(*arrays)
    if part is not graph:  # boxes and scores, as one tensor
        results = CpuAcc().compile(part)(*arrays), expected
        outputs, expected = ([np.concatenate(parts, axis=None)] for parts in results)
    is_dynamic = any(isinstance(node.op, DynamicDense | RoundToInt8) for node in graph.nodes)
    for ours, exact in zip(outputs, expected, strict=True):
        tolerance = (0.1 if is_dynamic else 1e-3) * np.abs(exact).max() * (exact.dtype.kind == "f")
        np.testing.assert_allclose(ours, exact, rtol=0, atol=tolerance)


def litert(path: Path, arrays: Sequence[Array], reference: bool = False) -> Runner:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    inputs = [detail["index"] for detail in interpreter.get_input_details()]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(arrays: Sequence[Array]) -> list[Array]:
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def onnx_runtime(path: Path, arrays: Sequence[Array]) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def openvino(path: Path, arrays: Sequence[Array]) -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({at: list(array.shape) for at, array in enumerate(arrays)})
    options = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda arrays: request.infer(list(arrays), share_inputs=True).to_tuple()


def peers(path: Path, arrays: Sequence[Array]) -> dict[str, Runner]:
    """Each runtime that loads the file, on one thread."""
    native = {"LiteRT": litert} if path.suffix == ".tflite" else {"ONNX Runtime": onnx_runtime}
    runners = {name: load(path, arrays) for name, load in native.items()}
    try:
        runners["OpenVINO"] = openvino(path, arrays)
    except RuntimeError as error:
        print(f"OpenVINO does not load {path.name}: {str(error).split()[-8:]}", file=sys.stderr)
    return runners
