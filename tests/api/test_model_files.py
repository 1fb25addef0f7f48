"""A model may be named by its folder, or as hf:OWNER/NAME."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from PIL import Image

import shoal
from shoal import InputError, ModelError

from support.folders import MEAN_COLOUR, save_classifier, save_configs, save_network
from support.jobs import command, write


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a.onnx", "._a.onnx"], "a.onnx"),
        (["onnx/model_int8.onnx", "onnx/model.onnx", "a.onnx"], "model.onnx"),
    ],
)
def test_a_folder_stands_for_its_only_or_its_usual_model(files, chosen):
    for file in files:
        save_network(file=file)
    assert shoal.load("model").name == chosen


def test_a_folder_with_no_model_or_with_several_is_refused():
    save_configs(config={})
    with pytest.raises(ModelError, match=r"holds no \.onnx or \.tflite file: export one"):
        shoal.load("model")
    save_network(file="a.onnx")
    save_network(file="b.onnx")
    with pytest.raises(ModelError, match=r"several models .* as in model/a\.onnx"):
        shoal.load("model")


def test_compile_takes_a_folder():
    save_classifier()
    with shoal.compile("model", backends=["CpuRef"]) as network:
        assert network.run(np.ones((1, 3, 8, 8), np.float32))["logits"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    "arguments",
    [
        "plan model",
        "compare model",
        "bench model --inputs a.png --in-process --iterations 2",
        "run model a.png -o out.jsonl --in-process",
    ],
)
def test_commands_take_a_folder(capsys, arguments):
    save_classifier()
    Image.new("RGB", (9, 9)).save("a.png")
    outcome = command(capsys, *arguments.split(), "--backends", "CpuRef")
    assert outcome.status == 0, outcome.err


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The hub is out of reach, and its cache holds owner/name."""
    commit, repository = "0" * 40, tmp_path / "models--owner--name"
    save_classifier("onnx/model.onnx")
    save_network(file="onnx/small[1].onnx")
    write(repository / "refs/main", commit)
    (repository / "snapshots").mkdir()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return (tmp_path / "model").rename(repository / "snapshots" / commit)


@pytest.mark.parametrize("file", ["", "/onnx/small[1].onnx"])
def test_the_hubs_cache_serves_offline(cached, file):
    assert shoal.load(f"hf:owner/name{file}").files == (cached / (file[1:] or "onnx/model.onnx"),)


def test_external_weights_are_read_through_the_caches_links(cached):
    weights = np.arange(3000, dtype=np.float32).reshape(3, -1)
    model = onnx.load(save_network(f"{MEAN_COLOUR} y = MatMul(logits, w)", "y", w=weights))
    onnx.save(model, "model/big.onnx", save_as_external_data=True, location="big.onnx_data")
    for number, name in enumerate(["big.onnx", "big.onnx_data"]):
        blob = write(cached.parents[1] / f"blobs/{number}", Path("model", name).read_bytes())
        (cached / name).symlink_to(os.path.relpath(blob, cached))
    with shoal.compile("hf:owner/name/big.onnx", backends=["CpuRef"]) as network:
        assert network.run(np.ones((1, 3, 8, 8), np.float32))["y"].tolist() == [
            list(weights.sum(0))
        ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf:owner/other", "cannot download hf:owner/other: "),
        ("hf:owner/name/b.onnx", "has no file b.onnx"),
        ("hf:name", "is not hf:OWNER/NAME"),
        ("hf:owner/name/../a.onnx", "is not hf:OWNER/NAME"),
        ("owner/name", "cannot read the model owner/name"),
    ],
)
def test_a_bad_name_is_one_line(cached, name, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        shoal.load(name)
    assert "\n" not in str(refusal.value)


def test_the_hub_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"pip install 'shoal\[hub\]'"):
        shoal.load("hf:owner/name")
