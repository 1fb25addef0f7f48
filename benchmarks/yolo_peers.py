"""Ultralytics' side of yolo.py. It runs in an environment of its own, with no Shoal.

    python benchmarks/yolo_peers.py export NETWORK PHOTOS MODEL OPTIONS
    python benchmarks/yolo_peers.py predict MODEL PHOTOS RESULTS.jsonl [SIZE]

OPTIONS and SIZE are JSON. The results' rows are shaped like Shoal's.
"""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}

import numpy as np
import torch
from PIL import Image

CANDIDATES = 12  # for each photo and scale of a seeded detector


def rows(result) -> dict:
    if result.probs is not None:
        return {"top": [{"index": result.probs.top1, "score": float(result.probs.top1conf)}]}
    found = result.boxes if result.obb is None else result.obb
    boxes = [
        {"index": int(index), "score": score, "box": box}
        for index, score, box in zip(
            found.cls.tolist(), found.conf.tolist(), found.xyxy.tolist(), strict=True
        )
    ]
    for number, box in enumerate(boxes):
        if result.obb is not None:
            box["angle"] = float(found.xywhr[number, 4])
            box["polygon"] = found.xyxyxyxy[number].tolist()
        if result.keypoints is not None:
            box["keypoints"] = result.keypoints.data[number].tolist()
        if result.masks is not None:  # at the size of the model's input, with its padding
            mask = result.masks.data[number].numpy()
            box["mask"] = [mask.shape, np.packbits(mask).tobytes().hex()]
    return {"boxes": boxes}


def predictor(model: Path):
    from ultralytics import RTDETR, YOLO

    return (RTDETR if "rtdetr" in model.name else YOLO)(model)


def predict(model: str, photos: str, results: str, size: str | None = None) -> None:
    options = {"stream": True, "verbose": False} | ({"imgsz": json.loads(size)} if size else {})
    with Path(results).open("w") as file:
        for result in predictor(Path(model)).predict(photos, **options):
            print(json.dumps({"id": Path(result.path).name, **rows(result)}), file=file)


def export(name: str, photos: str, destination: str, options: str) -> None:
    """With seeded weights, in the format that the destination's suffix names."""
    torch.manual_seed(0)
    file, settings = Path(destination), json.loads(options)
    model = predictor(Path(f"{name}.yaml"))
    enliven(model.model, settings["imgsz"], sorted(Path(photos).iterdir()))
    with TemporaryDirectory() as scratch:
        model.save(weights := Path(scratch, f"{file.stem}.pt"))
        if settings.get("quantize") == 8:
            settings["data"] = calibration_set(Path(photos), Path(scratch), model.names)
        kind = "litert" if file.suffix == ".tflite" else "onnx"
        shutil.move(predictor(weights).export(format=kind, **settings), file)


def calibration_set(photos: Path, folder: Path, names: dict) -> str:
    shutil.copytree(photos, folder / "images")
    settings = {"path": str(folder), "train": "images", "val": "images", "names": [*names.values()]}
    (folder / "data.yaml").write_text(json.dumps(settings))
    return str(folder / "data.yaml")


@torch.no_grad()
def enliven(network, size: list[int], photos: list[Path]) -> None:
    """Fresh weights find nothing. This scales each layer to real photos, and sets the class
    biases so that a few cells pass the threshold."""
    pixels = np.stack(
        [Image.open(photo).convert("RGB").resize(size[::-1]) for photo in photos[::3]]
    )
    batch = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255

    def normalise(layer, inputs):
        layer.running_mean[:] = inputs[0].mean((0, 2, 3))
        layer.running_var[:] = inputs[0].var((0, 2, 3)) + 1e-3
        layer.weight[:], layer.bias[:] = 0.5, 0.5  # nearly linear, so that rounding does not grow

    def spread(layer, inputs, output, is_score):
        gain = 1.5 / (output - layer.bias[:, None, None]).std()
        layer.weight *= gain
        logits = (output - layer.bias[:, None, None]) * gain
        layer.bias[:] = -logits.mean((0, 2, 3))
        if is_score:
            best = (logits + layer.bias[:, None, None]).amax(1).flatten()
            layer.bias -= best.topk(min(CANDIDATES * len(batch), len(best) // 4))[0][-1] + 1.1

    def spread_classes(layer, inputs, output):
        gain = 3 / output.std(0).mean()
        layer.weight *= gain
        layer.bias[:] = (layer.bias - output.mean(0)) * gain

    hooks = [
        layer.register_forward_pre_hook(normalise)
        for layer in network.modules()
        if isinstance(layer, torch.nn.BatchNorm2d)
    ]
    for name, branches in network.model[-1].named_children():
        if name.endswith(("cv3", "cv4", "kpts")):
            hook = partial(spread, is_score=name.endswith("cv3"))
            lasts = (branch if name.endswith("kpts") else branch[-1] for branch in branches)
            hooks += [last.register_forward_hook(hook) for last in lasts if hasattr(last, "bias")]
        elif name.endswith("cv2"):  # boxes a few cells wide
            for last in (branch[-1] for branch in branches):
                bins = len(last.bias) // 4
                last.bias[:] = -0.4 * torch.arange(bins).repeat(4) if bins > 1 else 2.0
        elif name == "linear":  # a classifier's
            hooks.append(branches.register_forward_hook(spread_classes))
        elif name == "proto":  # trained masks are smooth; random kernels would speckle them
            for layer in branches.modules():
                if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                    layer.weight[:] = layer.weight.mean((2, 3), keepdim=True)
        elif name == "dec_score_head":
            for layer in branches:
                layer.bias[:] = -2.4
    network.eval()(batch)
    for hook in hooks:
        hook.remove()


if __name__ == "__main__":
    {"export": export, "predict": predict}[sys.argv[1]](*sys.argv[2:])
