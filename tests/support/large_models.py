"""ONNX models whose weights are large enough to be held by reference."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def layers(count=3, width=160, seed=0):
    """Matrix products from `x [2, width]` to `y`, with their weights in both orientations."""
    random, names = np.random.default_rng(seed), ["x", *(f"h{n}" for n in range(1, count)), "y"]
    nodes, weights = [], []
    for n in range(count):
        values = (random.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5
        weights.append(numpy_helper.from_array(values, f"w{n}"))
        nodes.append(helper.make_node("Gemm", [names[n], f"w{n}"], [names[n + 1]], transB=n % 2))
    x, y = (helper.make_tensor_value_info(name, 1, [2, width]) for name in "xy")
    graph = helper.make_graph(nodes, "layers", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def save(model, folder, external=False):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights.bin")
    return folder / "model.onnx"
