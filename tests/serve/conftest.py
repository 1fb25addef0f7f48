from contextlib import chdir

import numpy as np
import pytest

from shoal import demo

from support.jobs import write
from support.machines import Host
from support.serving import save_model, serving
from support.stateful import alternating_sum
from support.yolo_models import columns, save_onnx

TYPES = ["bool", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]
HOOKS = """
import numpy as np

def prepare(data):
    return np.frombuffer(data, np.uint8).astype(np.float32)

def describe(outputs):
    return {"sum": outputs["y"].sum() if outputs["y"].any() else object()}
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with chdir(folder):
        inputs = {f"x_{name}": np.zeros((2, 3), name) for name in TYPES}
        body = " ".join(f"y_{name} = Transpose(x_{name})" for name in TYPES)
        save_model("types.onnx", body, inputs, " ".join(f"y_{name}" for name in TYPES))
        row = {"x": np.zeros((1, 4), np.float32)}
        save_model("twice v1.2.onnx", "y = Add(x, x)", row, dynamic=[1])
        save_model("minus.onnx", "y = Neg(x)", row, dynamic=[1])
        save_model("mask.onnx", "y = Relu(x)", {"x": np.zeros((1, 3, 8, 8), np.float32)})
        dog = save_onnx(columns([[48, 32, 48, 32, 0, 0.7, 0]]), dynamic=[2, 3])
        (folder / dog).rename("other.onnx")
        # A cat, the same cat again, a faint dog, and a traffic light that is partly outside.
        cats = [[30, 32, 20, 16, 0.9, 0, 0], [31, 32, 20, 16, 0.8, 0, 0]]
        save_onnx(columns([*cats, [60, 40, 12, 16, 0, 0.3, 0], [90, 14, 24, 12, 0, 0, 0.6]]))
        write("hooks.py", HOOKS)
        write("sum.tflite", alternating_sum())
    return folder


@pytest.fixture(scope="session")
def server(folder):
    hooks = folder / "hooks.py"
    flags = {
        "digits": "--top-k 3",
        "mask": "--task segment --mean 0 --std 255",
        "minus": f"--preprocess {hooks}:prepare --postprocess {hooks}:describe",
    }
    own = [word for name in flags for word in ("--flags", f"{name}={flags[name]}")]
    models = [demo.MODEL, folder / "sum.tflite", *sorted(folder.glob("*.onnx"))]
    arguments = ("--max-body", 1, "--frigate", "tcp://127.0.0.1:*", "--backends", "CpuAcc,CpuRef")
    with serving(Host(folder), *models, *own, *arguments) as server:
        server.frigate = server.announced("Frigate at (.*)")
        yield server
