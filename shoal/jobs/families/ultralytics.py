"""Ultralytics' exports: YOLOv5 to YOLO26, and RT-DETR."""

import ast
import io
import json
import zipfile
import zlib
from dataclasses import replace

from shoal.graph.errors import ModelError
from shoal.graph.model import Model
from shoal.jobs.families.config import MOST_BYTES, Config
from shoal.jobs.families.description import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Description,
    PhotoInput,
    check_classes,
    picture_layout,
    shapes,
)
from shoal.jobs.families.yolo import Anchored, AnchorFree, EndToEnd, RtDetr, YoloDecoder
from shoal.jobs.postprocess.detection.task import BOX_FIELDS, Thresholds
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.interpolation import OPENCV_LINEAR
from shoal.jobs.preprocess.pixels import Layout
from shoal.jobs.preprocess.scaling import Cover, Letterbox, Scaler
from shoal.wording import count

ORIGIN = "its Ultralytics metadata"
DECODERS: dict[str, type[YoloDecoder]] = {
    "yolov5": Anchored,
    "yolov8": AnchorFree,
    "end2end": EndToEnd,
    "rtdetr": RtDetr,
}
# In ONNX these are Python literals. A TFLite file ends in a ZIP that holds one of these files.
LITERALS = ("names", "stride", "imgsz", "kpt_shape", "args", "end2end")
MEMBERS = ("metadata.json", "temp_meta.txt", "meta.txt")
DAMAGE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
COCO_POINTS = (17, 3)


def recognises(model: Model) -> bool:
    if model.format == "tflite":
        text = _zipped(model)
        return b"stride" in text or b"Ultralytics" in text
    found = model.metadata.properties
    return found.get("author") == "Ultralytics" or {"names", "stride"} <= found.keys()


def describe(model: Model, decoder: str | None = None) -> Description:
    """`decoder` overrides the layout that the file names."""
    config = _config(model)
    labels, layout = config.labels("names"), picture_layout(model, ORIGIN)
    task = config.choice("task", (*BOX_FIELDS, "classify", "semantic"), _task_by_shape(model))
    height, width = config.sizes("imgsz", (layout.height or 640, layout.width or 640), 2)
    if layout.size not in (None, (width, height)):
        raise ModelError(f"{ORIGIN} says {width}x{height}, but the input is {shapes(model.inputs)}")
    if task == "classify":
        return _classifier(model, config, layout, (width, height))
    if task == "semantic":
        if [tensor.rank for tensor in model.outputs] not in ([3], [4]):
            raise ModelError(f"{ORIGIN} says semantic, but the outputs are {shapes(model.outputs)}")
        photo = _photo(layout, config, "yolov8", (width, height))
        return Description("ultralytics", ORIGIN, photo, None, "segment", labels, model.outputs[0])
    points = config.sizes("kpt_shape", COCO_POINTS, 2) if task == "pose" else (0, 0)
    if task == "pose" and points[1] not in (2, 3):
        raise config.wrong("kpt_shape", "points of 2 or 3 numbers")
    fits = {
        name: fit
        for name in ([decoder] if decoder else _layouts(config))
        if (
            fit := DECODERS[name].of(
                model, task, len(labels) or None, layout.channels_first, points
            )
        )
    }
    if not fits:
        raise ModelError(
            f"{ORIGIN} says {task} with {count(len(labels), 'label')}, but the outputs are "
            f"{shapes(model.outputs)}"
        )
    # A row whose length is left open fits any layout.
    name, *others = [name for name, fit in fits.items() if fit.row_length] or [*fits][:1]
    if others:
        raise ModelError(
            f"{ORIGIN} and outputs fit both --decoder {name} and --decoder {others[0]}: "
            "give the one that it was exported as"
        )
    photo = _photo(layout, config, name, (width, height))
    return replace(_detector(name, fits[name], photo, config.section("args")), labels=labels)


def describe_as(name: str, model: Model, task: str, classes: int | None) -> Description:
    """For --decoder. `classes` tells a row's scores from its key points."""
    origin, silent = f"--decoder {name}", Config({}, ORIGIN)
    layout = picture_layout(model, origin)
    task = task if task in BOX_FIELDS and task != "detect" else _task_by_shape(model)
    if task == "pose":
        decoder = _pose_decoder(DECODERS[name], model, classes or 1, layout)
    else:
        decoder = DECODERS[name].of(model, task, None, layout.channels_first)
    if decoder is None:
        raise ModelError(f"{origin} cannot read {shapes(model.outputs)}")
    photo = _photo(layout, silent, name, layout.size or (640, 640))
    return replace(_detector(name, decoder, photo, silent), origin=origin)


def _pose_decoder(
    kind: type[YoloDecoder], model: Model, classes: int, layout: Layout
) -> YoloDecoder | None:
    """The points are what is left of a row, three numbers each."""
    width = model.outputs[0].shape[kind.row_axis] if model.outputs[0].rank == 3 else None
    taken = 6 if kind is EndToEnd else kind.before_scores + classes
    points = (max((width - taken) // 3, 1), 3) if width else COCO_POINTS
    return kind.of(model, "pose", classes, layout.channels_first, points)


def _task_by_shape(model: Model) -> str:
    """For files that do not say, as YOLOv5's."""
    ranks = sorted(tensor.rank for tensor in model.outputs)
    return "classify" if ranks == [2] else "segment" if ranks == [3, 4] else "detect"


def _layouts(config: Config) -> list[str]:
    """Those that the file may have, likeliest first. Older files say less."""
    if "task" not in config and "author" not in config:
        return ["yolov5"]
    # The description names the network, and then the path of its data.
    network = (config.text("head") or config.text("description").split(" trained on")[0]).lower()
    if "rtdetr" in network.replace("-", ""):
        return ["rtdetr"]
    if config.flag("end2end") or config.section("args").flag("nms"):
        return ["end2end"]
    if "end2end" in config:
        return ["yolov8"]
    return ["yolov8", "end2end"] if "yolo" in network else ["yolov8", "end2end", "rtdetr"]


def _photo(layout: Layout, config: Config, decoder: str, size: Size) -> PhotoInput:
    if decoder == "rtdetr":
        return PhotoInput(layout, Scaler(size, filter=OPENCV_LINEAR))
    (stride,) = config.sizes("stride", (32,), 1)
    is_padded_less = layout.size is None and decoder != "yolov5"
    return PhotoInput(layout, Letterbox(size, stride=stride if is_padded_less else None))


def _detector(name: str, decoder: YoloDecoder, photo: PhotoInput, args: Config) -> Description:
    iou = args.number("iou", 0.45 if name == "yolov5" else 0.7, 0, 1)
    thresholds = Thresholds(
        args.number("conf", 0.25, 0, 1),
        iou if decoder.overlaps else None,
        int(args.number("max_det", 300, 1)),
        args.flag("agnostic_nms"),
    )
    return Description(
        name, ORIGIN, photo, task=decoder.task, decoder=decoder, thresholds=thresholds
    )


def _classifier(model: Model, config: Config, layout: Layout, size: Size) -> Description:
    scores, labels = model.outputs[0], config.labels("names")
    if scores.rank != 2:
        raise ModelError(f"{ORIGIN} says classify, but the outputs are {shapes(model.outputs)}")
    check_classes(labels, scores, 1, ORIGIN)
    scaler = Cover(size, size, rounds_to_even=True) if size[0] == size[1] else Scaler(size)
    described = Description("ultralytics", ORIGIN, PhotoInput(layout, scaler), None, "classify")
    if "task" not in config:  # YOLOv5's are normalised as ImageNet's, and give logits
        scaler = Cover(size, size, filter=OPENCV_LINEAR)
        photo = PhotoInput(layout, scaler, IMAGENET_MEAN, IMAGENET_STD)
        described = replace(described, photo=photo, activation="softmax")
    return replace(described, labels=labels, output=scores)


def _config(model: Model) -> Config:
    if model.format == "tflite":
        return Config(_parsed(_zipped(model), "its text"), ORIGIN)
    found = model.metadata.properties
    return Config({**found, **{k: _parsed(found[k], k) for k in LITERALS if k in found}}, ORIGIN)


def _parsed(text: str | bytes, what: str) -> object:
    try:
        if len(text) > MOST_BYTES:
            raise ValueError("too long")
        text = text if isinstance(text, str) else text.decode("utf-8-sig")
        try:
            return json.loads(text)
        except ValueError:
            return ast.literal_eval(text.strip())
    except DAMAGE as error:
        raise ModelError(f"{ORIGIN} is damaged: {what} cannot be parsed") from error


def _zipped(model: Model) -> bytes:
    """The metadata at the end of a TFLite file. Empty if it has none."""
    if not zipfile.is_zipfile(io.BytesIO(model.data)):
        return b""
    try:
        with zipfile.ZipFile(io.BytesIO(model.data)) as archive:
            for name in (name for name in MEMBERS if name in archive.namelist()):
                with archive.open(name) as member:
                    return member.read(MOST_BYTES + 1)
    except ZIP_DAMAGE as error:
        raise ModelError(f"the metadata at its end is damaged: {error}") from error
    return b""
