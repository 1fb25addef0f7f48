"""Every recipe of the pages on sound, video, text and detection runs, and gives what they say."""

import csv
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pyarrow import parquet

import shoal
from shoal import cli

from support.folders import save_configs, save_network
from support.jobs import rows, write
from support.manual import blocks, commands
from support.media import resampled, save_sound, save_video, whole_sound
from support.needs import corpus
from support.onnx_models import floats

YOLO = "recent/ultralytics_yolov8n_dynrange.tflite"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(page, files):
    """`files` are the corpus's, by the names that the page gives them."""
    for name, source in files.items():
        write(name, corpus(source).read_bytes())
    for words in commands(page):
        quick = ["--in-process", "--backends", "LiteRt" if ".tflite" in words[1] else "OnnxRuntime"]
        assert cli.invoke([*words, *quick]) == 0, words


def table(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def test_sound():
    speech = resampled(whole_sound(corpus("recent/sentences_16k.wav"), 16000), 16000, 44100)
    save_sound("recordings/porch.mp3", np.stack([speech[: 4 * 44100]] * 2), 44100)
    write("features.py", *blocks("sound.md", "py"))
    inputs = {"x": floats(1, 49, 10, 1)}
    save_network("logits = Flatten(x)", inputs=inputs)
    Path("model/model.onnx").rename("keywords.onnx")
    models = {"yamnet.tflite": "tfs_yamnet.tflite", "silero_vad.onnx": "silero_vad.onnx"}
    follow("sound.md", {name: f"models/{file}" for name, file in models.items()})
    second = rows("heard.jsonl")[1]
    assert (second["start"], second["end"], second["top"][0]["label"]) == (0.975, 1.95, "Speech")
    events = rows("events.jsonl")
    assert [row["start"] for row in events[:3]] == [0, 0.5, 1]
    assert min(entry["score"] for row in events for entry in row["top"]) >= 0.3
    with np.load("speech.npz") as found:
        assert found["end"][-1] == 4
        assert found["output"].max() > 0.9
    assert [line["start"] for line in table("words.csv")] == ["0.0", "1.0", "2.0", "3.0"]


def test_video():
    cat = np.asarray(Image.open(corpus("inputs/samples/cat.bmp")).convert("RGB").resize((320, 240)))
    save_video("clips/gate.mp4", [cat] * 3, times=[0, 500, 1000])
    follow("video.md", {"yolo.tflite": YOLO})
    seen = [(row["frame"], row["time"], row["boxes"][0]["label"]) for row in rows("boxes.jsonl")]
    assert seen == [(0, 0, "cat"), (1, 0.5, "cat"), (2, 1, "cat")]
    last = table("seconds.csv")[-1]
    assert last["drawing"] == "seen/gate.mp4/000002.jpg"
    assert Path(last["drawing"]).is_file()
    assert Path(last["crop"]).is_file()
    (entry,) = json.loads(Path("card.json").read_text())["images"]
    assert entry["frames_processed"] == [0, 1, 2]


def test_text(tmp_path):
    vectors = np.float32([[0, 0], [1, 0], [0, 1]])
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "bad": 1, "good": 2}, "unk_token": "?"},
    }
    inputs = dict.fromkeys(["input_ids", "attention_mask"], np.zeros((1, 1), np.int64))
    body = "last_hidden_state = Gather(vectors, input_ids) "
    body += "logits = ReduceSum<keepdims=0>(last_hidden_state, tokens)"
    for folder, output, architecture in (
        ("encoder", "last_hidden_state", "BertModel"),
        ("sentiment", "logits", "BertForSequenceClassification"),
    ):
        save_network(body, output, inputs=inputs, dynamic=(1,), vectors=vectors, tokens=[1])
        config = {"architectures": [architecture], "id2label": {0: "sad", 1: "glad"}}
        save_configs(config=config, tokenizer=tokenizer)
        shutil.move("model", folder)
    write("lines.txt", "good\nbad good\n")
    write("reviews.csv", "sku,text\n007,good\n008,bad\n")
    write("documents/a.md", "good\n\nbad")
    write("split.py", blocks("text.md", "py")[0].replace("/models", str(tmp_path)))
    follow("text.md", {})
    assert np.load("lines.npy").tolist() == [[0, 1], [0.5, 0.5]]
    assert {line["id"]: line["label_1"] for line in table("moods.csv")} == {
        "007": "glad",
        "008": "sad",
    }
    parts = parquet.read_table("parts.parquet").to_pydict()
    assert (parts["part"], parts["embedding"]) == ([0, 1], [[0, 1], [1, 0]])


def test_detection(monkeypatch):
    files = {
        "yolo.tflite": YOLO,
        "breeds.tflite": "models/coral_mobilenet_v1_0.25_128_quant.tflite",
        "breeds.txt": "labels/coral_imagenet_labels.txt",
        "photos/cat.bmp": "inputs/samples/cat.bmp",
    }
    follow("detection.md", files)
    monkeypatch.setattr(
        shoal, "run_job", partial(shoal.run_job, in_process=True, backends="LiteRt")
    )
    exec(*blocks("detection.md", "py"), {})
    assert table("pets.csv")[0]["label"] == "cat"
    crops = {f"cut/{row.pop('id')}": row for row in rows("crops.jsonl")}
    answers = [box["then"] for box in rows("breeds.jsonl")[0]["boxes"]]
    assert answers == [crops[box["crop"]] for box in rows("boxes.jsonl")[0]["boxes"]]
    assert "cat" in table("breeds.csv")[0]["then_label_1"]
