"""The recent models, and how to make each one's inputs at a size."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1]))

from cpu_suite import CORPUS, ROOT, Runner, model_path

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


def prefilled(model: Model, run: Runner) -> dict[str, Array]:
    """A cache that the model made itself. On one of noise, it amplifies any rounding."""
    tokens = PAST[-1]
    given = {
        "input_ids": np.random.default_rng(0).integers(1000, 20000, (1, tokens)),
        "attention_mask": np.ones((1, tokens), np.int64),
        "position_ids": np.arange(tokens)[None],
    }
    empty = np.zeros((1, model.inputs[-1].shape[1], 0, 64))
    outputs = run([given.get(tensor.name, empty).astype(tensor.dtype) for tensor in model.inputs])
    names = (tensor.name.replace("present", "past_key_values") for tensor in model.outputs)
    return dict(zip(names, outputs, strict=True))


def photo(tensor, *_):
    image = Image.open(ROOT / "docs/images/coffee.jpg").resize(tensor.shape[2:0:-1])
    return np.asarray(image)[None] / 255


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
    has_cache: bool = False
    compared: Any = ...  # the part of each output that is checked

    def path(self, folder: Path) -> Path:
        return self.file() if callable(self.file) else folder / self.file

    @property
    def usual_size(self) -> int:
        return self.sizes[len(self.sizes) // 2] if self.sizes else 0

    def inputs(
        self, model: Model, size: int, cache: Mapping[str, Array] | None = None
    ) -> list[Array]:
        random, cache = np.random.default_rng(size), cache or {}
        arrays = (
            cache[t.name][:, :, :size] if t.name in cache else self.fill(t, size, random)
            for t in model.inputs
        )
        return [a.astype(t.dtype, order="C") for a, t in zip(arrays, model.inputs, strict=True)]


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
    "SmolLM2, a token": Case("smollm2.onnx", next_token, PAST, has_cache=True),
    "SmolLM2 4-bit, a token": Case("smollm2_nbits.onnx", next_token, PAST, ROUNDED, True),
    "SmolLM2 genai, a token": Case("smollm2_genai/model.onnx", next_token, PAST, ROUNDED, True),
    "Piper": Case("piper.onnx", phonemes, range(15, 106, 3)),
    "Silero VAD": Case(str(CORPUS / "models/silero_vad.onnx"), speech_frame),
    "DTLN": Case(str(CORPUS / "recent/dtln2_dynrange.tflite"), tolerance=ROUNDED),
    "microWakeWord": Case(str(CORPUS / "recent/microwakeword_okay_nabu.tflite")),
    "YOLOv8n dynamic range": Case(lambda: model_path("YOLOv8n dynamic range"), tolerance=ROUNDED),
    # Its boxes come in the order of their scores, where near ties may be ranked apart.
    "YOLO26n dynamic range": Case(
        lambda: model_path("YOLO26n dynamic range"), photo, tolerance=ROUNDED, compared=(..., 4)
    ),
    "MobileNet v3": Case("mobilenet_v3.tflite"),
    "MobileNet v3 weight-only": Case("mobilenet_v3_weight_only.tflite"),
    "MobileNet v3 int16x8": Case("mobilenet_v3_int16x8.tflite"),
}
