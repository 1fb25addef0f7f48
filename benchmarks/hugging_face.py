"""Compares Shoal's answers for Hugging Face and timm folders with those of their makers' code.

    python benchmarks/hugging_face.py record FOLDER [CASE...]
    python benchmarks/hugging_face.py compare FOLDER [CASE...]

`record` exports each model to ONNX and keeps PyTorch's answers beside it. It needs no Shoal, but

    pip install torch torchvision onnx transformers sentence-transformers timm

`compare` needs only Shoal. It runs each folder as a job with no flags. SegFormer is seeded.
The `pixels` cases have a network that returns its input, so they compare the processors alone.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1"}

import numpy as np
from PIL import Image

HERE = Path(__file__).resolve().parent
INPUTS = Path(os.environ.get("SHOAL_CORPUS", HERE.parents[1] / "shared" / "corpus"), "inputs")
IMAGENET = sorted((INPUTS / "imagenet200").glob("*.jpg"))
PHOTOS = [
    INPUTS / "samples" / name
    for name in ("cats_and_dogs.jpg", "grace_hopper.bmp", "bird_segmentation.bmp", "squat.bmp")
]
LINES = [
    "A cat sleeps on the sofa.",
    "Interest rates rose again, and nobody was pleased.",
    "Ça m'a énormément plu: 東京 is wonderful!",
    "  It cost $4.50, [MASK] or not\tand was worth it 🙂 ",
    "What a dull, overlong film. " * 120,
]
PROCESSORS = (
    "ViT Beit DeiT Bit CLIP Siglip ConvNext PoolFormer Levit MobileNetV1 MobileNetV2 MobileViT "
    "EfficientNet Segformer RTDetr Detr ConditionalDetr DeformableDetr Yolos"
)
ANSWERS = "answers.json"


def save_onnx(model, inputs: dict, outputs: list[str], file: Path, axes: dict) -> None:
    import torch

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
    skipped = shutil.ignore_patterns("*.safetensors", "onnx")
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=skipped)


def opened(path: Path) -> Image.Image:
    return Image.open(path).convert("RGB")


def top(logits) -> dict:
    score, index = logits.softmax(-1).flatten().max(0)
    return {"index": int(index), "score": float(score)}


def timm_classifier(name: str, folder: Path) -> dict:
    import timm

    fetch(name, folder)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    example = {"x": transform(opened(IMAGENET[0]))[None]}
    save_onnx(model, example, ["logits"], folder / "model.onnx", {0: "n"})
    return {str(path): top(model(transform(opened(path))[None])) for path in IMAGENET}


def vision(name: str, task: str, photos: list[Path], folder: Path) -> dict:
    import transformers

    fetch(name, folder)
    model = getattr(transformers, f"AutoModel{task and 'For'}{task}").from_pretrained(name)
    return look(model, transformers.AutoImageProcessor.from_pretrained(name), task, photos, folder)


def seeded_segformer(folder: Path) -> dict:
    import transformers

    transformers.set_seed(0)
    config = transformers.SegformerConfig(num_labels=6, initializer_range=0.1)
    model = transformers.SegformerForSemanticSegmentation(config)
    processor = transformers.SegformerImageProcessor(size={"height": 256, "width": 256})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return look(model, processor, "SemanticSegmentation", PHOTOS, folder)


def look(model, processor, task: str, photos: list[Path], folder: Path) -> dict:
    answers = {}
    for path in photos:
        photo = opened(path)
        inputs, sizes = processor(photo, return_tensors="pt"), [photo.size[::-1]]
        outputs = model.eval()(**inputs)
        if task == "ImageClassification":
            answer = top(outputs.logits)
        elif task == "ObjectDetection":
            (found,) = processor.post_process_object_detection(outputs, target_sizes=sizes)
            columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
            boxes = [{"index": i, "score": s, "box": b} for i, s, b in zip(*columns, strict=True)]
            answer = {"boxes": boxes}
        elif task == "SemanticSegmentation":
            (mask,) = processor.post_process_semantic_segmentation(outputs, sizes)
            answer = {"mask": mask.byte().numpy().tobytes().hex()}
        else:
            answer = {"embedding": outputs.pooler_output[0].tolist()}
        answers[str(path)] = answer
    names = {"ObjectDetection": ["logits", "pred_boxes"], "": ["last_hidden_state"]}
    axes = {0: "n", 2: "height", 3: "width"} if task == "ObjectDetection" else {0: "n"}
    pixels = {"pixel_values": inputs["pixel_values"]}
    save_onnx(model, pixels, names.get(task, ["logits"]), folder / "onnx" / "model.onnx", axes)
    return answers


def pixels(kind: str, folder: Path) -> dict:
    """The config names only the processor's class, so that Shoal's defaults are compared too."""
    import transformers

    name = f"{kind}ImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": name}))
    (folder / "config.json").write_text(json.dumps({"architectures": ["IdentityModel"]}))
    processor, answers = getattr(transformers, name)(), {}
    for path in PHOTOS[:2]:
        values = processor(opened(path), return_tensors="pt")["pixel_values"]
        np.save(folder / f"{path.stem}.npy", values.numpy().ravel())
        answers[str(path)] = {"pixels": f"{path.stem}.npy"}
    save_onnx(
        lambda pixel_values: pixel_values.flatten(1), {"pixel_values": values}, ["image_embeds"],
        folder / "model.onnx", {2: "height", 3: "width"},
    )  # fmt: skip
    return answers


def text_classifier(name: str, folder: Path) -> dict:
    import transformers

    fetch(name, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokens = partial(tokenizer, return_tensors="pt", truncation=True, return_token_type_ids=False)
    save_onnx(model, dict(tokens(LINES[0])), ["logits"], folder / "model.onnx", {0: "n", 1: "t"})
    return {line: top(model(**tokens(line)).logits) for line in LINES}


def sentences(name: str, export: str, folder: Path) -> dict:
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer

    fetch(name, folder)
    shutil.copy(hf_hub_download(export, "onnx/model.onnx"), folder)
    model = SentenceTransformer(name)
    return {line: {"embedding": model.encode(line).tolist()} for line in LINES}


CASES = {
    "timm-resnet18": partial(timm_classifier, "timm/resnet18.a1_in1k"),
    "resnet-50": partial(vision, "microsoft/resnet-50", "ImageClassification", IMAGENET),
    "vit": partial(vision, "google/vit-base-patch16-224", "ImageClassification", IMAGENET),
    "detr": partial(vision, "facebook/detr-resnet-50", "ObjectDetection", PHOTOS),
    "dinov2": partial(vision, "facebook/dinov2-small", "", PHOTOS),
    "segformer": seeded_segformer,
    "distilbert": partial(
        text_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
    "minilm": partial(
        sentences, "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
    ),
    **{f"pixels-{kind}": partial(pixels, kind) for kind in PROCESSORS.split()},
}


def record(name: str, folder: Path) -> None:
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        (folder / ANSWERS).write_text(json.dumps(CASES[name](folder)))


def compare(name: str, folder: Path) -> None:
    import shoal

    answers = json.loads((folder / ANSWERS).read_text())
    with tempfile.TemporaryDirectory() as scratch:
        inputs, results = list(answers), Path(scratch, "results.jsonl")
        if is_text := inputs == LINES:
            inputs = Path(scratch, "lines.txt")
            inputs.write_text("\n".join(LINES))
        shoal.run_job(folder, inputs, results, in_process=True)
        rows = [json.loads(line) for line in results.read_text().splitlines()]
        if not is_text:
            by_name = {Path(row["id"]).name: row for row in rows}
            rows = [by_name[Path(path).name] for path in answers]
        pairs = list(zip(rows, answers.values(), strict=True))
        agreement = AGREEMENTS[next(iter(pairs[0][1]))]
        print(f"{name}: {agreement(pairs, folder, Path(scratch))}", flush=True)


def same_classes(pairs, folder: Path, scratch: Path) -> str:
    best = [(row["top"][0], answer) for row, answer in pairs]
    gaps = [abs(a["score"] - b["score"]) for a, b in best if a["index"] == b["index"]]
    return f"the same top-1 for {len(gaps)} of {len(pairs)}; scores differ by {max(gaps):.1g}"


def same_boxes(pairs, folder: Path, scratch: Path) -> str:
    """Shoal clips boxes to the photo, so theirs are clipped too."""
    overlaps = []
    for row, answer in pairs:
        for box in answer["boxes"]:
            clipped = np.clip(box["box"], 0, [row["width"], row["height"]] * 2)
            ours = (b["box"] for b in row["boxes"] if b["index"] == box["index"])
            overlaps.append(max((iou(clipped, np.array(other)) for other in ours), default=0))
    found = sum(len(row["boxes"]) for row, _ in pairs)
    return f"{found} boxes for their {len(overlaps)}; the least IoU is {min(overlaps):.4f}"


def iou(a: np.ndarray, b: np.ndarray) -> float:
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def same_masks(pairs, folder: Path, scratch: Path) -> str:
    shares = [
        np.mean(np.ravel(Image.open(scratch / row["mask"])) == list(bytes.fromhex(answer["mask"])))
        for row, answer in pairs
    ]
    return f"the same class for at least {min(shares):.2%} of the pixels of {len(pairs)} photos"


def same_embeddings(pairs, folder: Path, scratch: Path) -> str:
    ours, theirs = (np.array([pair[side]["embedding"] for pair in pairs]) for side in (0, 1))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return f"cosine at least {cosines.min():.6f}; values differ by {abs(ours - theirs).max():.1g}"


def same_pixels(pairs, folder: Path, scratch: Path) -> str:
    gaps = []
    for row, answer in pairs:
        theirs = np.load(folder / answer["pixels"])
        if len(theirs) != len(row["embedding"]):
            return f"{len(row['embedding']):,} values for their {len(theirs):,}"
        gaps.append(abs(row["embedding"] - theirs).mean() / np.ptp(theirs))
    return f"pixels differ on average by {max(gaps):.3%} of their range"


AGREEMENTS = {
    "index": same_classes,
    "boxes": same_boxes,
    "mask": same_masks,
    "embedding": same_embeddings,
    "pixels": same_pixels,
}

if __name__ == "__main__":
    command, root, *names = sys.argv[1:]
    for case in names or CASES:
        {"record": record, "compare": compare}[command](case, Path(root, case))
