"""YOLO files: `shoal run` against Ultralytics' own predictor on the same file.

    python benchmarks/yolo.py agree PYTHON FOLDER [CASE...]     # the same answers?
    python benchmarks/yolo.py decode PYTHON FOLDER [CASE...]    # decoding's time, to the network's
    python benchmarks/yolo.py speed PYTHON FOLDER [CASE...]     # whole jobs, taking turns

PYTHON is that of an environment with `pip install ultralytics litert-torch onnxruntime onnxslim`.
FOLDER keeps the exports and Ultralytics' answers between runs. The two trained files are the
corpus's; the others have seeded weights.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from zipfile import ZipFile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import shoal
from shoal.jobs.families.ultralytics import describe
from shoal.jobs.options import JobOptions
from shoal.jobs.preprocess.pixels import Normalizer
from shoal.jobs.preprocess.resize import Photo
from shoal.jobs.task_choice import TaskChooser

HERE = Path(__file__).resolve().parent
CORPUS = Path(os.environ.get("SHOAL_CORPUS", HERE.parents[1] / "shared" / "corpus"))
SAMPLES = ("cat.bmp", "cats_and_dogs.jpg", "squat.bmp", "grace_hopper.bmp", "bird_segmentation.bmp")
IMAGENET = sorted((CORPUS / "inputs" / "imagenet200").glob("*.jpg"))
PHOTOS = [CORPUS / "inputs" / "samples" / name for name in SAMPLES] + IMAGENET[100::10]

SMALL = [160, 192]  # not square, so that a swapped height and width show
CLEAR = 0.3  # a score that rounding does not take under the threshold of 0.25
SAME_BOX = 0.98  # IoU
SMALL_MASK = 32 * 32  # pixels, as COCO has it
TIMED_SIZE = (640, 480)  # as COCO's photos are

ROUNDED = ("trained", "int8", "half")  # these cases round their activations, each engine its way

TRAINED = {
    "yolov8n-trained.tflite": "ultralytics_yolov8n_dynrange.tflite",
    "yolo26n-trained.tflite": "ultralytics_yolo26n_dynrange.tflite",
}
# The network, and the options of its export. `nms=False` asks for the end-to-end head.
SEEDED = {
    "yolo11n-640.onnx": ("yolo11n", {"imgsz": [640, 640]}),
    "yolo11n-seg-640.onnx": ("yolo11n-seg", {"imgsz": [640, 640]}),
    "yolo11n-dynamic.onnx": ("yolo11n", {"dynamic": True}),
    "yolo11n-seg-dynamic.onnx": ("yolo11n-seg", {"dynamic": True}),
    "yolo11n-pose.onnx": ("yolo11n-pose", {}),
    "yolo11n-obb.onnx": ("yolo11n-obb", {}),
    "yolo11n-cls.onnx": ("yolo11n-cls", {"imgsz": [224, 224]}),
    "yolov5nu.onnx": ("yolov5n", {}),
    "yolov8n-nms.onnx": ("yolov8n", {"nms": True}),
    "yolo26n.onnx": ("yolo26n", {}),
    "yolo26n-end2end.onnx": ("yolo26n", {"nms": False}),
    "yolo26n-end2end-dynamic.onnx": ("yolo26n", {"nms": False, "dynamic": True}),
    "yolo26n-seg-end2end.onnx": ("yolo26n-seg", {"nms": False}),
    "yolo26n-pose-end2end.onnx": ("yolo26n-pose", {"nms": False}),
    "yolo26n-obb-end2end.onnx": ("yolo26n-obb", {"nms": False}),
    "rtdetr.onnx": ("rtdetr-l", {}),
    "yolov8n-half.onnx": ("yolov8n", {"quantize": 16}),
    "yolov8n-int8.onnx": ("yolov8n", {"quantize": 8}),
    "yolo11n-seg.tflite": ("yolo11n-seg", {}),
    "yolo11n-pose.tflite": ("yolo11n-pose", {}),
    "yolo11n-cls.tflite": ("yolo11n-cls", {"imgsz": [224, 224]}),
    "yolo26n-obb.tflite": ("yolo26n-obb", {}),
    "yolo26n-end2end.tflite": ("yolo26n", {"nms": False}),
    "yolov8n-int8.tflite": ("yolov8n", {"quantize": 8}),
}


@dataclass
class Peer:
    python: Path
    folder: Path

    def __call__(self, *arguments: object) -> None:
        run(self.python, HERE / "yolo_peers.py", *arguments)

    @property
    def photos(self) -> Path:
        if not (folder := self.folder / "photos").exists():
            folder.mkdir(parents=True)
            for photo in PHOTOS:
                shutil.copyfile(photo, folder / photo.name)
        return folder

    def model(self, case: str) -> Path:
        file, photos = self.folder / case, self.photos
        if case in TRAINED:
            shutil.copyfile(CORPUS / "recent" / TRAINED[case], file)
        elif not file.exists():
            network, options = SEEDED[case]
            self("export", network, photos, file, json.dumps({"imgsz": SMALL} | options))
        return file

    def own_model(self, case: str) -> Path:
        """The trained YOLO26 predates the key `end2end`, and Ultralytics misreads it without."""
        if (file := self.model(case)).name != "yolo26n-trained.tflite":
            return file
        with ZipFile(file) as archive:
            metadata = json.loads(archive.read("metadata.json")) | {"end2end": True}
            network = file.read_bytes()[: archive.infolist()[0].header_offset]
        (file := file.with_stem("yolo26n-told")).write_bytes(network)
        with ZipFile(file, "a") as archive:
            archive.writestr("metadata.json", json.dumps(metadata))
        return file

    def answers(self, case: str) -> dict[str, dict]:
        if not (file := self.folder / f"{case}.jsonl").exists():
            # Ultralytics runs a dynamic file at 640, whatever size the file names.
            size = [SMALL] if "dynamic" in case else []
            self("predict", self.own_model(case), self.photos, file.with_suffix(".part"), *size)
            file.with_suffix(".part").rename(file)
        return read_rows(file)


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])


def read_rows(file: Path) -> dict[str, dict]:
    return {Path(row["id"]).name: row for row in map(json.loads, file.read_text().splitlines())}


def box_iou(a: list[float], b: list[float]) -> float:
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return float(shared / (areas - shared))


def mask_iou(polygon: list, mask: list, size: tuple[int, int]) -> tuple[float, int]:
    """Over the pixels of the model's input that show the photo. Also the mask's area."""
    (height, width), bits = mask
    theirs = np.unpackbits(np.frombuffer(bytes.fromhex(bits), np.uint8)).reshape(height, width)
    scaled = np.rint(np.multiply(size, min(width / size[0], height / size[1]))).astype(int)
    left, top = ((width, height) - scaled) // 2
    theirs = theirs[top : top + scaled[1], left : left + scaled[0]] > 0
    start = np.array(polygon) * scaled / size - 0.5
    ours = np.zeros_like(theirs)
    for (x0, y0), (x1, y1) in zip(start, np.roll(start, -1, axis=0), strict=True):
        for y in range(max(math.ceil(min(y0, y1)), 0), min(math.ceil(max(y0, y1)), scaled[1])):
            ours[y, max(math.ceil(x0 + (y - y0) / (y1 - y0) * (x1 - x0)), 0) :] ^= True
    return (ours & theirs).sum() / max((ours | theirs).sum(), 1), theirs.sum()


def compare(ours: dict, theirs: dict, figures: dict[str, list[float]]) -> None:
    """Adds to the figures. Each box that is clear of the threshold seeks its like in the other."""
    if "top" in theirs:
        a, b = ours["top"][0], theirs["top"][0]
        figures["same class"].append(a["index"] == b["index"])
        figures["score error"].append(abs(a["score"] - b["score"]))
        return
    size = ours["width"], ours["height"]
    for box in theirs["boxes"]:  # it leaves some unclipped, and some that lie on the padding
        box["box"] = np.clip(box["box"], 0, size * 2).round(1).tolist()
    visible = [b for b in theirs["boxes"] if np.less(b["box"][:2], b["box"][2:]).all()]

    def closest(box: dict, others: list[dict]) -> tuple[float, dict]:
        pairs = [(box_iou(box["box"], b["box"]), b) for b in others if b["index"] == box["index"]]
        return max(pairs, key=lambda pair: pair[0], default=(0.0, {}))

    figures["extra"] += [
        closest(box, visible)[0] <= SAME_BOX for box in ours["boxes"] if box["score"] >= CLEAR
    ]
    for box in (box for box in visible if box["score"] >= CLEAR):
        iou, own = closest(box, ours["boxes"])
        figures["box IoU"].append(iou)
        if iou <= SAME_BOX:
            continue
        figures["score error"].append(abs(own["score"] - box["score"]))
        if "mask" in box:
            iou, pixels = mask_iou(own["polygon"], box["mask"], size)
            figures["mask IoU" if pixels >= SMALL_MASK else "small mask IoU"].append(iou)
        if "keypoints" in box:
            figures["point error"].append(
                np.abs(np.subtract(own["keypoints"], box["keypoints"])).max()
            )
        if "angle" in box:
            figures["angle error"].append(
                abs(math.remainder(own["angle"] - box["angle"], math.tau))
            )
            corners = np.subtract(np.array(own["polygon"])[:, None], box["polygon"])
            figures["corner error"].append(np.linalg.norm(corners, axis=2).min(axis=1).max())


def summarise(name: str, values: list[float]) -> str:
    if name.endswith("IoU"):
        good = sum(value > SAME_BOX for value in values)
        spread = f"median {median(values):.3f}, least {min(values):.3f}"
        return f"{name} over {SAME_BOX}: {good}/{len(values)} ({spread})"
    if name.endswith("error"):
        return f"{name} {max(values):.2g}"
    return f"{name} {sum(values)}/{len(values)}"


def parts(file: Path) -> tuple[shoal.Model, Callable, Callable]:
    """The model, with what a job does before it and after it."""
    model, options = shoal.load(file), JobOptions()
    described = describe(model)
    photo = described.photo
    normalize = Normalizer(model.inputs[0], photo.layout, mean=photo.mean * 3, std=photo.std * 3)

    def prepare(path: Path) -> tuple[np.ndarray, Photo]:
        pixels, frame = photo.scaler(path.read_bytes())
        return normalize(pixels[None])[0], Photo(frame, pixels.shape[1::-1])

    return model, prepare, TaskChooser(model, described, options, lambda line: None).task(".jsonl")


def with_their_engine(file: Path) -> dict[str, dict]:
    """Shoal's rows where ONNX Runtime or LiteRT runs the network, as it does for Ultralytics."""
    model, prepare, task = parts(file)
    if model.format == "onnx":
        session = onnxruntime.InferenceSession(file)
    else:
        interpreter = Interpreter(str(file))
        interpreter.allocate_tensors()
    rows = {}
    for path in PHOTOS:
        pixels, photo = prepare(path)
        if model.format == "onnx":
            outputs = session.run(None, {model.inputs[0].name: pixels})
        else:
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels)
            interpreter.invoke()
            outputs = [interpreter.get_tensor(o["index"]) for o in interpreter.get_output_details()]
        named = {tensor.name: array for tensor, array in zip(model.outputs, outputs, strict=True)}
        rows[path.name] = task(named, photo).fields
    return rows


def agreement(ours: dict[str, dict], theirs: dict[str, dict]) -> str:
    figures = defaultdict(list)
    for name, row in theirs.items():
        compare(ours[name], row, figures)
    return "; ".join(summarise(name, values) for name, values in figures.items() if values)


def agree(peer: Peer, case: str, _: argparse.Namespace) -> str:
    model, theirs = peer.model(case), peer.answers(case)
    with TemporaryDirectory() as scratch:
        results = Path(scratch, "out.jsonl")
        shoal.run_job(model, peer.photos, results, in_process=True)
        report = agreement(read_rows(results), theirs)
    if any(word in case for word in ROUNDED):
        report += f"\n    with their engine: {agreement(with_their_engine(model), theirs)}"
    return report


def decode(peer: Peer, case: str, _: argparse.Namespace) -> str:
    """In one thread's CPU time, with the network and its decoding in turn, as in a job."""
    model, prepare, task = parts(peer.model(case))
    seconds, boxes = [], 0
    with shoal.compile(model, threads=1) as network:
        for path in PHOTOS * 3:
            (pixels, photo), start = prepare(path), time.thread_time()
            outputs, between = network.run(pixels), time.thread_time()
            answer = task(outputs, photo)
            seconds.append((between - start, time.thread_time() - between))
            boxes += len(answer.fields.get("boxes", ()))
    running, decoding = np.mean(seconds[len(PHOTOS) :], axis=0) * 1000  # the first pass warms up
    return (
        f"network {running:.1f} ms, decoding {decoding:.2f} ms ({decoding / running:.1%}), "
        f"{boxes / len(seconds):.1f} boxes a photo"
    )


def save_photos(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        file = folder / f"{number:04}.jpg"
        if number < len(IMAGENET):
            Image.open(IMAGENET[number]).convert("RGB").resize(TIMED_SIZE).save(file, quality=90)
        else:
            shutil.copyfile(folder / f"{number % len(IMAGENET):04}.jpg", file)
    return folder


def speed(peer: Peer, case: str, arguments: argparse.Namespace) -> str:
    """Whole processes, with each one's defaults. A small job first warms each one's caches.

    Ultralytics gives LiteRT one thread fewer than there are cores.
    """
    ours, theirs = peer.model(case), peer.own_model(case)
    with TemporaryDirectory() as scratch:
        results = Path(scratch, "out.jsonl")

        def seconds(photos: Path) -> tuple[float, float]:
            start = time.perf_counter()
            run(sys.executable, "-m", "shoal", "run", ours, photos, "-o", results, "--overwrite")
            between = time.perf_counter()
            peer("predict", theirs, photos, results.with_stem("peer"))
            return between - start, time.perf_counter() - between

        seconds(save_photos(Path(scratch, "few"), 4))
        photos = save_photos(Path(scratch, "many"), arguments.photos)
        rounds = [seconds(photos) for _ in range(arguments.rounds)]
        found = [
            sum(len(row.get("boxes", ())) for row in read_rows(file).values())
            for file in (results, results.with_stem("peer"))
        ]
    times = ", ".join(f"{own:.1f} s against {other:.1f} s" for own, other in rounds)
    ratio = median(other / own for own, other in rounds)
    return f"{ratio:.2f} times as fast ({times}; {found[0]:,} boxes against {found[1]:,})"


def main() -> None:
    measures = {"agree": agree, "decode": decode, "speed": speed}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("python", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--photos", type=int, default=1000, help="for speed")
    parser.add_argument("--rounds", type=int, default=1, help="for speed")
    arguments = parser.parse_args()
    peer = Peer(arguments.python, arguments.folder)
    usual = [*TRAINED, *SEEDED] if arguments.measure == "agree" else [*TRAINED, "yolo11n-640.onnx"]
    for case in arguments.cases or usual:
        print(f"{case}: {measures[arguments.measure](peer, case, arguments)}", flush=True)


if __name__ == "__main__":
    main()
