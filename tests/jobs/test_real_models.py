"""Published models on real photos, and the examples."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from support.jobs import (
    command,
    encoded,
    job,
    line_count,
    rows,
    save_digits,
    spawn,
    wait_until,
    write,
)
from support.litert import reference
from support.needs import ROOT, corpus, require


def sample(name):
    return corpus("inputs", "samples", name)


def test_the_main_job_on_actors_is_killed_and_resumed(capsys, embedded_ray):
    model = corpus("models", "coral_tf2_mobilenet_v2_1.0_224_ptq.tflite")
    photos = corpus("inputs", "imagenet200")
    labels = corpus("labels", "coral_imagenet_labels.txt")
    run = ("run", model, photos, "--top-k", 5, "--labels", labels, "-o", "out.jsonl")
    with spawn(*run) as process:
        wait_until(lambda: line_count("out.jsonl") or process.poll())
        process.kill()
    saved = line_count("out.jsonl")
    status, out, err = command(capsys, *run, "--truth", photos / "labels.csv")
    assert status == 0, err
    assert saved and "resuming" in err
    assert "53 Conv" in next(line for line in out.splitlines() if "CpuAcc" in line)
    files = sorted(photos.glob("*.jpg"))
    assert [row["id"] for row in rows()] == [file.name for file in files]
    right = np.mean([row["top"][0]["index"] == int(row["id"][:4]) + 1 for row in rows()])
    assert right > 0.85 and f"top-1 {right:.1%}" in out
    with Image.open(files[-1]) as photo:
        left, top = (photo.width - 224) // 2, (photo.height - 224) // 2
        pixels = np.asarray(photo.crop((left, top, left + 224, top + 224)))
    ((scores,),) = reference(model, pixels[None])
    best = np.argsort(-scores.astype(int), kind="stable")[:5]
    expected = [(index, scores[index] / 256) for index in best]
    assert [(entry["index"], entry["score"]) for entry in rows()[-1]["top"]] == expected


def test_boxes_are_labelled_and_lie_on_the_upright_photo():
    model = corpus("models", "tfs_ssd_mobilenet_v1_coco_uint8.tflite")
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(sample("grace_hopper.bmp")) as photo:
        write("in/turned.png", encoded(photo.rotate(90, expand=True), exif=exif))
        size, pixels = photo.size, np.asarray(photo.resize((300, 300), Image.Resampling.BILINEAR))
    write("in/blank.png", encoded(np.zeros((9, 9), np.uint8)))
    summary = job(model, "in", min_score=0.6)
    assert "from the model's metadata" in summary.notices[1]
    blank, turned = rows()
    assert (blank["id"], blank["boxes"]) == ("blank.png", [])
    assert (turned["width"], turned["height"]) == tuple(size)
    ((boxes,), _, (scores,), _) = reference(model, pixels[None])
    expected = boxes[scores >= 0.6][:, [1, 0, 3, 2]].clip(0, 1) * (size * 2)
    np.testing.assert_allclose([box["box"] for box in turned["boxes"]], expected, atol=0.06)
    assert [box["label"] for box in turned["boxes"]] == ["person", "tie"]
    job(model, "in", "out.csv", min_score=0.6)
    lines = Path("out.csv").read_text().splitlines()
    header = "id,index,label,score,left,top,right,bottom,photo_width,photo_height,error"
    assert lines[:2] == [header, "blank.png,,,,,,,,9,9,"]
    assert [line.split(",")[2] for line in lines[2:]] == ["person", "tie"]


def test_a_table_that_began_without_sizes_resumes_without(monkeypatch):
    model = corpus("models", "tfs_ssd_mobilenet_v1_coco_uint8.tflite")
    save_digits("in/a.png", "in/b.png")
    with monkeypatch.context() as patch:
        patch.setattr("shoal.jobs.steps._predates_families", lambda earlier: True)
        job(model, "in", "out.csv", min_score=1, limit=1)
    with closing(sqlite3.connect("out.csv.resume")) as record, record:
        record.execute("DELETE FROM settings WHERE name = '--decoder'")
    assert job(model, "in", "out.csv", min_score=1).ran == 1
    assert Path("out.csv").read_text().splitlines()[1:] == ["a.png,,,,,,,,", "b.png,,,,,,,,"]


def test_a_mask_covers_what_its_publisher_marked():
    job(corpus("models", "tfs_deeplabv3_257_f32.tflite"), sample("bird_segmentation.bmp"))
    (row,) = rows()
    assert [entry["label"] for entry in row["classes"]] == ["background", "bird"]
    ours = np.asarray(Image.open(row["mask"])) > 0
    theirs = np.asarray(Image.open(sample("bird_segmentation_mask.bmp")).convert("L")) > 0
    assert (ours & theirs).sum() / (ours | theirs).sum() > 0.8


def test_the_yolox_example_finds_the_cat():
    example = ROOT / "examples" / "yolox_boxes.py"
    hooks = {"preprocess": f"{example}:prepare", "postprocess": f"{example}:boxes"}
    job(corpus("models", "opencv_yolox_nano.onnx"), sample("cat.bmp"), **hooks)
    names = corpus("labels", "coco80_names.txt").read_text().splitlines()
    best = rows()[0]["boxes"][0]
    left, top, right, bottom = np.divide(best["box"], Image.open(sample("cat.bmp")).size * 2)
    assert names[best["index"]] == "cat"
    assert 0 <= left < 0.5 < right <= 1 and 0 <= top < 0.5 < bottom <= 1


def test_the_minilm_example_agrees_with_onnx_runtime():
    name = "Xenova/all-MiniLM-L6-v2"
    try:
        model = hf_hub_download(name, "onnx/model.onnx")
    except OSError as error:
        require(False, f"cannot download {name}: {error}")
    lines = ["A cat sleeps on the sofa.", "Interest rates rose again."]
    example = ROOT / "examples" / "minilm_embeddings.py"
    hooks = {"preprocess": f"{example}:tokenize", "postprocess": f"{example}:embed"}
    job(model, write("lines.txt", "\n".join(lines)), "out.npz", **hooks)
    tokenizer = Tokenizer.from_pretrained(name).compile()
    session = onnxruntime.InferenceSession(model)
    for line, embedding in zip(lines, np.load("out.npz")["embedding"], strict=True):
        ids = np.array([tokenizer.encode(line, padding=None).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        assert embedding == pytest.approx(mean / np.linalg.norm(mean), abs=1e-4)
