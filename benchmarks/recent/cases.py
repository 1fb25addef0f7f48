"""The recent models, and how to make each one's inputs at a size."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))

from cpu_suite import CORPUS, model_path

from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model

Fill = Callable[[Tensor, int, np.random.Generator], Array]


def noise(tensor: Tensor, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if tensor.dtype.kind == "f":
        return random.uniform(-1, 1, shape)
    return random.integers(-100, 100, shape) * 100 ** (tensor.dtype.itemsize - 1)


def sized(*axes: Callable[[int], int]) -> Fill:
    """Noise. `axes` give the last of the dynamic axes; the others are 1."""

    def fill(tensor, size, random):
        given = [axis(size) for axis in axes]
        shape = [dim or (given.pop() if given else 1) for dim in reversed(fixed_dims(tensor))]
        return noise(tensor, tuple(reversed(shape)), random)

    return fill


def fixed_dims(tensor: Tensor) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in tensor.shape]


def sentence(tensor, tokens, random):
    if tensor.name == "input_ids":
        return random.integers(1000, 20000, (1, tokens))
    return np.full((1, tokens), tensor.name == "attention_mask")


def next_token(tensor, past, random):
    if tensor.name == "input_ids":
        return random.integers(1000, 20000, (1, 1))
    if tensor.name == "attention_mask":
        return np.ones((1, past + 1))
    if tensor.name == "position_ids":
        return np.array([[past]])
    _, heads, length, _ = fixed_dims(tensor)
    return noise(tensor, (1, heads, length or past, 64), random)


def phonemes(tensor, count, random):
    """Scales of 0 turn the noise off, which differs between runtimes."""
    given = {"input_lengths": [count], "scales": [0, 1, 0]}
    return np.array(given.get(tensor.name, random.integers(14, 60, (1, count))))


def speech_frame(tensor, _, random):
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    return np.array(16000) if tensor.name == "sr" else noise(tensor, shapes[tensor.name], random)


class Case(NamedTuple):
    file: str | Callable[[], Path]
    fill: Fill = sized()
    sizes: range = range(0)  # 31 of them, for a dynamic model
    tolerance: float = 1e-3  # of an output's Euclidean length

    def path(self, folder: Path) -> Path:
        return self.file() if callable(self.file) else folder / self.file

    @property
    def usual_size(self) -> int:
        return self.sizes[len(self.sizes) // 2] if self.sizes else 0

    def inputs(self, model: Model, size: int) -> list[Array]:
        random = np.random.default_rng(size)
        return [self.fill(tensor, size, random).astype(tensor.dtype) for tensor in model.inputs]


ROUNDED = 0.1  # where activations are rounded to integers, one tie that differs spreads far
TOKENS, PAST, SIDES = range(7, 250, 8), range(15, 260, 8), range(64, 1025, 32)
PICTURE = sized(lambda side: max(side * 3 // 128, 1) * 32, lambda side: side)
LENGTH = sized(lambda length: length)

CASES: Mapping[str, Case] = {
    "YOLO11n": Case("yolo11n.onnx", PICTURE, SIDES),
    "PP-OCR detection": Case("ocr_detection.onnx", PICTURE, SIDES),
    "PP-OCR recognition": Case("ocr_recognition.onnx", LENGTH, range(64, 800, 24)),
    "MiniLM": Case(lambda: model_path("MiniLM float"), sentence, TOKENS),
    "DistilBERT": Case("distilbert.onnx", sentence, TOKENS),
    "DistilBERT, traced": Case("distilbert_traced.onnx", sentence, TOKENS),
    "wav2vec2": Case("wav2vec2.onnx", LENGTH, range(16000, 77000, 2000)),
    "ViT-base": Case("vit.onnx"),
    "Whisper encoder": Case("whisper_encoder.onnx"),
    "Whisper, a token": Case("whisper_decoder.onnx", next_token, PAST),
    "SmolLM2, a token": Case("smollm2.onnx", next_token, PAST),
    "SmolLM2 4-bit, a token": Case("smollm2_nbits.onnx", next_token, PAST, ROUNDED),
    "SmolLM2 genai, a token": Case("smollm2_genai/model.onnx", next_token, PAST, ROUNDED),
    "Piper": Case("piper.onnx", phonemes, range(15, 106, 3)),
    "Silero VAD": Case(str(CORPUS / "models/silero_vad.onnx"), speech_frame),
    "DTLN": Case(str(CORPUS / "recent/dtln2_dynrange.tflite"), tolerance=ROUNDED),
    "microWakeWord": Case(str(CORPUS / "recent/microwakeword_okay_nabu.tflite")),
    "YOLOv8n dynamic range": Case(lambda: model_path("YOLOv8n dynamic range"), tolerance=ROUNDED),
    "YOLO26n dynamic range": Case(lambda: model_path("YOLO26n dynamic range"), tolerance=ROUNDED),
    "MobileNet v3": Case("mobilenet_v3.tflite"),
    "MobileNet v3 weight-only": Case("mobilenet_v3_weight_only.tflite"),
    "MobileNet v3 int16x8": Case("mobilenet_v3_int16x8.tflite"),
}
