"""Models that give the outputs that a test chooses, with the metadata of a YOLO export."""

import io
import json
import zipfile

import numpy as np
import onnx

from support.jobs import write
from support.onnx_models import parse
from support.tflite_models import Net, units

WIDTH, HEIGHT = 96, 64  # of the input
CELLS = 126  # of its three grids
NAMES = {0: "cat", 1: "dog", 2: "traffic light"}
METADATA = {
    "author": "Ultralytics",
    "description": "Ultralytics YOLO11n model trained on coco.yaml",
    "task": "detect",
    "head": "Detect",
    "stride": 32,
    "imgsz": [HEIGHT, WIDTH],
    "names": NAMES,
    "args": {"nms": False},
    "end2end": False,
}
SILENT = dict.fromkeys(METADATA)


def padded(rows, count):
    """[1, count, row]"""
    table = np.zeros((1, count, len(rows[0])), np.float32)
    table[0, : len(rows)] = rows
    return table


def columns(rows):
    """[1, row, cells]"""
    return padded(rows, CELLS).transpose(0, 2, 1).copy()


def save_onnx(*outputs, dynamic=(), **changes):
    """A change to None leaves that key out. An output of None is the input itself."""
    given = {f"c{n}": array for n, array in enumerate(outputs) if array is not None}
    body = " ".join(
        f"y{n} = Identity({'x' if array is None else f'c{n}'})" for n, array in enumerate(outputs)
    )
    pixels = {"x": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)}
    names = " ".join(f"y{n}" for n in range(len(outputs)))
    model = parse(body, pixels, names, dynamic=dynamic, **given)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in _with(changes).items()})
    write("yolo.onnx", model.SerializeToString())
    return "yolo.onnx"


def save_tflite(*outputs, step=None, member="metadata.json", **changes):
    """Channels last, as older exports are. With a `step`, the outputs are int8."""
    net = Net()
    net.input((1, HEIGHT, WIDTH, 3))
    results = []
    for array in outputs:
        if step:
            values = net.constant(np.rint(array / step) - 128, np.int8, units(step, -128))
        else:
            values = net.constant(array)
        results.append(net.op("RESHAPE", values, net.ints(array.shape)))
    file = io.BytesIO(net.file(results))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(member, (json.dumps if member.endswith("json") else str)(_with(changes)))
    write("yolo.tflite", file.getvalue())
    return "yolo.tflite"


def _with(changes):
    return {key: value for key, value in (METADATA | changes).items() if value is not None}
