"""Small detectors that find the same objects in every photo, and photos for them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.jobs import encoded, write

SIDE = 64
RED, BLUE, GREY = (255, 0, 0), (0, 0, 255), (90, 90, 90)
# Centre, width and height in the model's pixels, and then each class's score.
OBJECTS = [(16, 24, 16, 8, 0.875, 0, 0), (44, 32, 24, 16, 0, 0, 0.75)]
BOXES = [[160, 80, 480, 240], [640, 160, 1120, 480]]  # on a scene


def finder(task="detect", names=("cat", "bird", "dog")):
    """Writes a YOLOv8 file."""
    extra = {
        "detect": [(), ()],
        "obb": [(np.pi / 2 - 1e-4,), (0,)],
        "pose": [(12, 22, 0.9, 20, 26, 0.1), (40, 30, 0.9, 50, 36, 0.9)],
        "segment": [(1,) * 32] * 2,
    }[task]
    head = np.zeros((1, 7 + len(extra[0]), 84))
    head[0, :, :2] = np.hstack([OBJECTS, extra]).T
    outputs = [head, np.ones((1, 32, 16, 16))] if task == "segment" else [head]
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["mean"], keepdims=0),
        helper.make_node("Sub", ["mean", "mean"], ["zero"]),
        *(helper.make_node("Add", [f"c{n}", "zero"], [f"output{n}"]) for n in range(len(outputs))),
    ]
    graph = helper.make_graph(
        nodes,
        "finder",
        [_floats("images", (1, 3, SIDE, SIDE))],
        [_floats(f"output{n}", array.shape) for n, array in enumerate(outputs)],
        [numpy_helper.from_array(np.float32(array), f"c{n}") for n, array in enumerate(outputs)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    said = {"author": "Ultralytics", "task": task, "stride": 32, "imgsz": [SIDE, SIDE]}
    said |= {"names": dict(enumerate(names))} | ({"kpt_shape": [2, 3]} if task == "pose" else {})
    helper.set_model_props(model, {name: str(value) for name, value in said.items()})
    onnx.save(model, "finder.onnx")
    return "finder.onnx"


def _floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def save_scenes(*names):
    """Grey, 1,280 by 640, with the first object red and the second blue."""
    pixels = np.full((640, 1280, 3), GREY, np.uint8)
    for (left, top, right, bottom), colour in zip(BOXES, (RED, BLUE), strict=True):
        pixels[top:bottom, left:right] = colour
    data = encoded(pixels)
    for name in names:
        write(name, data)
