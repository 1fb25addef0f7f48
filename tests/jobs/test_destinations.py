"""No output of any command replaces one of its inputs."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import shoal
from shoal import InputError, demo

from support.jobs import HERE, command, echo, job, save_digits, write
from support.readers import SAMPLES

INPUTS = ["m.tflite", "in/a.png", "list.txt", "x.npy", "labels.txt", "truth.csv", "plugs/p.py"]


@pytest.fixture(autouse=True)
def files(in_a_new_folder):
    shutil.copy(demo.MODEL, "m.tflite")
    save_digits("in/a.png")
    np.save("x.npy", np.zeros((1, 8, 8, 1), np.int8))
    write("list.txt", "in/a.png")
    write("labels.txt", "\n".join(demo.NAMES))
    write("truth.csv", "in/a.png,0")
    write("plugs/p.py", "# a plug-in")


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "output", "link"),
    [(name, "trace.json", Path.symlink_to) for name in INPUTS]
    + [("truth.csv", f"o.csv{end}", Path.hardlink_to) for end in ("", ".resume", ".draft")],
)
def test_a_job_replaces_no_input_through_any_link(name, output, link):
    link(Path(output), name)
    before = everything()
    options = {"labels": "labels.txt", "truth": "truth.csv", "plugin_dirs": ["plugs"]}
    with pytest.raises(InputError, match="would replace the input"):
        job(
            "m.tflite",
            ["list.txt", "x.npy"],
            "o.csv",
            trace="trace.json",
            overwrite=True,
            **options,
        )
    assert everything() == before


@pytest.mark.parametrize("inputs", ["arrays", "arrays/*.npz"])
def test_results_replace_no_array_in_the_input_folder(inputs):
    Path("arrays").mkdir()
    for name in "ab":
        np.savez(f"arrays/{name}.npz", x=[[1.0, 2]])
    with pytest.raises(InputError, match="would replace the input"):
        job(echo((1, 2)), inputs, "arrays/a.npz", overwrite=True)
    for _ in range(2):  # its own results are no input
        assert job(echo((1, 2)), inputs, "arrays/out.npz", overwrite=True).total == 2


def test_a_trace_replaces_no_hook_and_no_external_data():
    write("hook.py", "def f(outputs): return 1")
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load(SAMPLES / "net.onnx"), "net.onnx", **external)
    model, before = shoal.load("net.onnx"), everything()
    for trace in ("hook.py", "net.onnx", "in/../weights"):
        with pytest.raises(InputError, match="would replace the input"):
            job(model, "in", mean=0, std=1, postprocess="hook.py:f", trace=trace)
    assert everything() == before


@pytest.mark.parametrize(
    "arguments",
    [
        ("bench", "--inputs", "in", "--plot", "in/a.png"),
        ("bench", "--inputs", "list.txt", "--trace", "in/a.png"),
        ("bench", "--baseline", "truth.csv", "--csv", "./truth.csv"),
        ("bench", "--json", "link"),
        ("plan", "--json", "link"),
        ("plan", "--plugin-dir", "plugs", "--json", "plugs/p.py"),
        ("compare", "--inputs", "in", "--json", "in/a.png"),
    ],
)
def test_nor_does_another_command(arguments, capsys):
    Path("link").hardlink_to("m.tflite")
    before = everything()
    status, _, err = command(capsys, arguments[0], "m.tflite", *arguments[1:], *HERE)
    assert (status, everything()) == (2, before)
    assert "would replace the input" in err
