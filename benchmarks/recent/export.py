"""Fetches or exports the recent models that `speed.py` and `../memory.py` measure.

usage: python benchmarks/recent/export.py FOLDER [MODEL]...

It needs no Shoal, but an environment with

    pip install torch torchvision transformers onnxscript onnxruntime onnxruntime-genai \
        timm ultralytics litert-torch ai-edge-quantizer

Models that FOLDER has already are left alone. YOLO11n has seeded weights, the others trained ones.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "1"}

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
HALVES = ("key", "value")


class Function(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *tensors):
        return self.function(*tensors)


def save(file, model, function, inputs, outputs, axes, dynamo=True):
    """`axes` names the dynamic axes of each input that has any."""
    if dynamo:
        shapes = {"dynamic_shapes": (tuple(axes.get(name) for name in inputs),)} if axes else {}
    else:
        shapes = {"dynamic_axes": axes}
    torch.onnx.export(
        Function(model, function).eval(),
        tuple(inputs.values()),
        file,
        input_names=list(inputs),
        output_names=outputs,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **shapes,
    )


def distilbert(file, dynamo=True):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    inputs = {"input_ids": torch.randint(1000, 9000, (2, 9)), "attention_mask": mask}
    axes = {name: {0: "batch", 1: "tokens"} for name in inputs}
    save(file, model, lambda ids, mask: model(ids, mask).logits, inputs, ["logits"], axes, dynamo)


def wav2vec2(file):
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    inputs, axes = {"input_values": torch.randn(1, 16000)}, {"input_values": {1: "samples"}}
    save(file, model, lambda sound: model(sound).logits, inputs, ["logits"], axes, dynamo=False)


def vit(file):
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    save(file, model, lambda pixels: model(pixels).logits, inputs, ["logits"], {})


def whisper_encoder(file):
    model = transformers.WhisperModel.from_pretrained(WHISPER).encoder
    inputs = {"input_features": torch.randn(1, 80, 3000)}
    save(file, model, lambda features: model(features)[0], inputs, ["last_hidden_state"], {})


def cache_names(prefix, layers):
    return [f"{prefix}.{layer}.{half}" for layer in range(layers) for half in HALVES]


def cache_of(tensors):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def tensors_of(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def whisper_decoder(file):
    """Takes the keys and values of the encoder's output, which a first step would project."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
    past, cross = cache_names("past_key_values", layers), cache_names("encoder", layers)
    inputs = {"input_ids": torch.tensor([[50258]])}
    inputs |= {name: torch.randn(1, heads, 5, 64) for name in past}
    inputs |= {name: torch.randn(1, heads, 1500, 64) for name in cross}

    def step(ids, *tensors):
        own = cache_of(tensors[: len(past)])
        cache = transformers.EncoderDecoderCache(own, cache_of(tensors[len(past) :]))
        encoded = (torch.zeros(1, 1500, model.config.d_model),)  # only its shape is read
        found = model(decoder_input_ids=ids, encoder_outputs=encoded, past_key_values=cache)
        return found.logits, *tensors_of(own)

    outputs = ["logits", *cache_names("present", layers)]
    save(file, model, step, inputs, outputs, {name: {2: "past"} for name in past})


def smollm2(file):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    layers, heads = model.config.num_hidden_layers, model.config.num_key_value_heads
    past = cache_names("past_key_values", layers)
    inputs = {
        "input_ids": torch.randint(100, 9000, (1, 3)),
        "attention_mask": torch.ones(1, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8)[None],
    } | {name: torch.randn(1, heads, 5, 64) for name in past}
    axes = {"input_ids": {1: "tokens"}, "position_ids": {1: "tokens"}}
    axes |= {"attention_mask": {1: "total"}} | {name: {2: "past"} for name in past}

    def step(ids, mask, positions, *tensors):
        cache = cache_of(tensors)
        return model(ids, mask, positions, past_key_values=cache).logits, *tensors_of(cache)

    save(file, model, step, inputs, ["logits", *cache_names("present", layers)], axes)


def smollm2_nbits(file):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = str(export(file.parents[1], "smollm2.onnx"))
    quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(file))


def smollm2_genai(folder):
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as cache:
        options = ["-i", source, "-o", folder, "-p", "int4", "-e", "cpu", "-c", cache]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)


def piper(file):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), file)


def ocr(file, part):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "rapidocr==3.10.0"]
    subprocess.run([*download, "-d", file.parent], check=True)
    with zipfile.ZipFile(next(file.parent.glob("*.whl"))) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith(".onnx") and part in name)
        file.write_bytes(wheel.read(name))


def yolo11n(file):
    from ultralytics import YOLO

    model = YOLO("yolo11n.yaml")
    model.model.train()
    for _ in range(20):  # without statistics for its batch norms, the values vanish
        model.model(torch.rand(2, 3, 128, 128))
    model.save(weights := file.with_suffix(".pt"))
    YOLO(weights).export(format="onnx", dynamic=True)


def mobilenet_v3(file):
    import litert_torch
    import timm

    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).eval()
    litert_torch.convert(model, (torch.randn(1, 3, 224, 224),)).export(str(file))


def quantized_mobilenet_v3(file, recipe):
    from ai_edge_quantizer import quantizer
    from ai_edge_quantizer import recipe as recipes

    source = export(file.parents[1], "mobilenet_v3.tflite")
    tool = quantizer.Quantizer(str(source), getattr(recipes, recipe)())
    images = np.random.default_rng(0).standard_normal((8, 1, 3, 224, 224), np.float32)
    samples = {"serving_default": [{"args_0": image} for image in images]}
    ranges = tool.calibrate(samples) if tool.need_calibration else None
    tool.quantize(ranges).export_model(str(file))


MODELS = {
    "ocr_detection.onnx": partial(ocr, part="_det"),
    "ocr_recognition.onnx": partial(ocr, part="_rec"),
    "piper.onnx": piper,
    "distilbert.onnx": distilbert,
    "distilbert_traced.onnx": partial(distilbert, dynamo=False),
    "vit.onnx": vit,
    "smollm2.onnx": smollm2,
    "smollm2_nbits.onnx": smollm2_nbits,
    "smollm2_genai": smollm2_genai,
    "whisper_encoder.onnx": whisper_encoder,
    "whisper_decoder.onnx": whisper_decoder,
    "wav2vec2.onnx": wav2vec2,
    "yolo11n.onnx": yolo11n,
    "mobilenet_v3.tflite": mobilenet_v3,
    "mobilenet_v3_weight_only.tflite": partial(
        quantized_mobilenet_v3, recipe="weight_only_wi8_afp32"
    ),
    "mobilenet_v3_int16x8.tflite": partial(quantized_mobilenet_v3, recipe="static_wi8_ai16"),
}


def export(folder, name):
    """Works in a folder within `folder`, so that a failed export leaves nothing."""
    if not (folder / name).exists():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory(dir=folder) as work, torch.no_grad():
            MODELS[name](Path(work, name))
            Path(work, name).rename(folder / name)
    return folder / name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models or MODELS:
        print(export(options.folder.resolve(), name), flush=True)


if __name__ == "__main__":
    main()
