"""Exports the models of models.py, and records what their makers' own code says of them.

    python benchmarks/models_peers.py export FOLDER [CASE...]
    python benchmarks/models_peers.py predict MODEL PHOTOS RESULTS.jsonl

It runs in an environment of its own, with no Shoal:

    pip install ultralytics litert-torch onnxruntime onnxslim
    pip install transformers sentence-transformers timm

A case is a folder with a model, and with `answers.json`, whose rows are shaped like Shoal's. The
YOLOs have seeded weights, apart from the corpus's two.
"""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}

import numpy as np
import torch
from PIL import Image

HERE = Path(__file__).resolve().parent
CORPUS = Path(os.environ.get("SHOAL_CORPUS", HERE.parents[1] / "shared" / "corpus"))
SAMPLES = ("cat.bmp", "cats_and_dogs.jpg", "squat.bmp", "grace_hopper.bmp", "bird_segmentation.bmp")
IMAGENET = sorted((CORPUS / "inputs" / "imagenet200").glob("*.jpg"))
PHOTOS = [CORPUS / "inputs" / "samples" / name for name in SAMPLES] + IMAGENET[100::10]
LINES = [
    "A cat sleeps on the sofa.",
    "Interest rates rose again, and nobody was pleased.",
    "Ça m'a énormément plu: 東京 is wonderful!",
    "",
    "What a dull, overlong film. " * 120,
]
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


def predict(model: str, photos: str, results: str) -> None:
    with Path(results).open("w") as file:
        for result in predictor(Path(model)).predict(photos, stream=True, verbose=False):
            print(json.dumps({"id": Path(result.path).name, **rows(result)}), file=file)


def yolo_answers(model: Path) -> dict:
    network = predictor(model)
    return {str(photo): rows(network.predict(photo, verbose=False)[0]) for photo in PHOTOS}


def trained(file: str, folder: Path) -> dict:
    return yolo_answers(Path(shutil.copy(CORPUS / "recent" / file, folder)))


def seeded(name: str, folder: Path, imgsz=(160, 192), **options) -> dict:
    torch.manual_seed(0)
    model = predictor(Path(f"{name}.yaml"))
    size = (imgsz, imgsz) if isinstance(imgsz, int) else imgsz
    enliven(model.model, size)
    model.save(folder / f"{name}.pt")
    file = predictor(folder / f"{name}.pt").export(imgsz=imgsz, **{"format": "onnx", **options})
    return yolo_answers(Path(file))


@torch.no_grad()
def enliven(network, size: tuple[int, int]) -> None:
    """Fresh weights find nothing. This scales each layer to real photos, and sets the class
    biases so that a few cells pass the threshold."""
    pixels = np.stack([Image.open(photo).convert("RGB").resize(size[::-1]) for photo in PHOTOS[:6]])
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

    hooks = [
        layer.register_forward_pre_hook(normalise)
        for layer in network.modules()
        if isinstance(layer, torch.nn.BatchNorm2d)
    ]
    for name, branches in network.model[-1].named_children():
        if name.endswith(("cv3", "cv4")):
            hook = partial(spread, is_score=name.endswith("cv3"))
            hooks += [branch[-1].register_forward_hook(hook) for branch in branches]
        elif name.endswith("cv2"):  # boxes a few cells wide
            for last in (branch[-1] for branch in branches):
                bins = len(last.bias) // 4
                last.bias[:] = -0.4 * torch.arange(bins).repeat(4) if bins > 1 else 2.0
        elif name == "dec_score_head":
            for layer in branches:
                layer.bias[:] = -2.7
    network.eval()(batch)
    for hook in hooks:
        hook.remove()


def save_onnx(model, inputs: dict, outputs: list[str], file: Path, axes: dict) -> None:
    class ByName(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *values):
            found = self.model(**dict(zip(inputs, values, strict=True)))
            return found if torch.is_tensor(found) else tuple(found[name] for name in outputs)

    file.parent.mkdir(exist_ok=True)
    torch.onnx.export(
        ByName().eval(), tuple(inputs.values()), file, input_names=list(inputs),
        output_names=outputs, dynamic_axes=dict.fromkeys(inputs, axes), dynamo=False,
    )  # fmt: skip


def fetch(name: str, folder: Path) -> None:
    """The folder as its publisher wrote it, less the weights."""
    from huggingface_hub import snapshot_download

    source = snapshot_download(name, allow_patterns=["*.json", "*.txt"])
    skipped = shutil.ignore_patterns("*.safetensors", "*.onnx")
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=skipped)


def top(logits) -> dict:
    score, index = logits.softmax(-1).flatten().max(0)
    return {"top": [{"index": int(index), "score": float(score)}]}


def timm_classifier(name: str, folder: Path) -> dict:
    import timm

    fetch(name, folder)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    photos = {str(p): transform(Image.open(p).convert("RGB"))[None] for p in IMAGENET}
    save_onnx(model, {"x": photos[str(IMAGENET[0])]}, ["logits"], folder / "model.onnx", {0: "n"})
    return {path: top(model(pixels)) for path, pixels in photos.items()}


def vision(name: str, task: str, folder: Path, photos: list[Path]) -> dict:
    import transformers

    if task == "SemanticSegmentation":  # no trained one is at hand
        torch.manual_seed(0)
        config = transformers.SegformerConfig(num_labels=6, initializer_range=0.1)
        model = transformers.SegformerForSemanticSegmentation(config)
        processor = transformers.SegformerImageProcessor(size={"height": 256, "width": 256})
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    else:
        fetch(name, folder)
        model = getattr(transformers, f"AutoModel{task and 'For'}{task}").from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    model.eval()
    answers = {}
    for path in photos:
        photo = Image.open(path).convert("RGB")
        inputs, sizes = processor(photo, return_tensors="pt"), [photo.size[::-1]]
        outputs = model(**inputs)
        if task == "ImageClassification":
            answers[str(path)] = top(outputs.logits)
        elif task == "ObjectDetection":
            (found,) = processor.post_process_object_detection(outputs, target_sizes=sizes)
            columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
            boxes = [{"index": i, "score": s, "box": b} for i, s, b in zip(*columns, strict=True)]
            answers[str(path)] = {"boxes": boxes}
        elif task == "SemanticSegmentation":
            (mask,) = processor.post_process_semantic_segmentation(outputs, sizes)
            answers[str(path)] = {"mask": mask.byte().numpy().tobytes().hex()}
        else:
            answers[str(path)] = {"embedding": outputs.pooler_output[0].tolist()}
    names = {"ObjectDetection": ["logits", "pred_boxes"], "": ["last_hidden_state"]}
    axes = {0: "n", 2: "height", 3: "width"} if task == "ObjectDetection" else {0: "n"}
    pixels = {"pixel_values": inputs["pixel_values"]}
    save_onnx(model, pixels, names.get(task, ["logits"]), folder / "onnx" / "model.onnx", axes)
    return answers


def text_classifier(name: str, folder: Path) -> dict:
    import transformers

    fetch(name, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokens = partial(tokenizer, return_tensors="pt", truncation=True, return_token_type_ids=False)
    answers = {line: top(model(**tokens(line)).logits) for line in LINES}
    save_onnx(model, dict(tokens(LINES[0])), ["logits"], folder / "model.onnx", {0: "n", 1: "t"})
    return answers


def sentences(name: str, export: str, folder: Path) -> dict:
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer

    fetch(name, folder)
    (folder / "onnx").mkdir(exist_ok=True)
    shutil.copy(hf_hub_download(export, "onnx/model.onnx"), folder / "onnx")
    model = SentenceTransformer(name)
    return {line: {"embedding": model.encode(line).tolist()} for line in LINES}


CASES = {
    "yolov8n-trained-tflite": partial(trained, "ultralytics_yolov8n_dynrange.tflite"),
    "yolo26n-trained-tflite": partial(trained, "ultralytics_yolo26n_dynrange.tflite"),
    "yolo11n-640": partial(seeded, "yolo11n", imgsz=640),
    "yolo11n-dynamic": partial(seeded, "yolo11n", imgsz=160, dynamic=True),
    "yolov8n-nms": partial(seeded, "yolov8n", nms=True),
    "yolov5nu": partial(seeded, "yolov5n"),
    "yolo11n-seg": partial(seeded, "yolo11n-seg"),
    "yolo11n-pose": partial(seeded, "yolo11n-pose"),
    "yolo11n-obb": partial(seeded, "yolo11n-obb"),
    "yolo11n-cls": partial(seeded, "yolo11n-cls", imgsz=96),
    "yolo26n": partial(seeded, "yolo26n"),
    "yolo26n-end2end": partial(seeded, "yolo26n", nms=False),
    "yolo26n-seg-end2end": partial(seeded, "yolo26n-seg", nms=False),
    "yolo26n-pose-end2end": partial(seeded, "yolo26n-pose", nms=False),
    "yolo26n-obb-end2end": partial(seeded, "yolo26n-obb", nms=False),
    "rtdetr": partial(seeded, "rtdetr-l", imgsz=160),
    "yolo11n-seg-tflite": partial(seeded, "yolo11n-seg", format="litert"),
    "yolo11n-pose-tflite": partial(seeded, "yolo11n-pose", format="litert"),
    "yolo26n-obb-tflite": partial(seeded, "yolo26n-obb", format="litert"),
    "yolo26n-end2end-tflite": partial(seeded, "yolo26n", format="litert", nms=False),
    "timm-resnet18": partial(timm_classifier, "timm/resnet18.a1_in1k"),
    "resnet-50": partial(vision, "microsoft/resnet-50", "ImageClassification", photos=IMAGENET),
    "vit": partial(vision, "google/vit-base-patch16-224", "ImageClassification", photos=IMAGENET),
    "detr": partial(vision, "facebook/detr-resnet-50", "ObjectDetection", photos=PHOTOS[:3]),
    "dinov2": partial(vision, "facebook/dinov2-small", "", photos=PHOTOS[:5]),
    "segformer": partial(vision, "", "SemanticSegmentation", photos=PHOTOS[:3]),
    "distilbert": partial(
        text_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
    "minilm": partial(
        sentences, "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
    ),
}


def export(root: str, *names: str) -> None:
    for name in names or CASES:
        folder = Path(root, name)
        if not (folder / "answers.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            with torch.no_grad():
                answers = CASES[name](folder=folder)
            (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    {"export": export, "predict": predict}[sys.argv[1]](*sys.argv[2:])
