"""--then, against two separate jobs."""

import csv
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import InputError, demo

from support.finders import finder, save_scenes
from support.jobs import command, echo, job, rows, write
from support.media import moving, save_video
from support.needs import corpus


def boxes():
    return [box for row in rows() for box in row.get("boxes", ())]


def assert_answers_are_those_of(second):
    answers = {f"cut/{row.pop('id')}": row for row in rows(second)}
    assert answers
    assert {box["crop"]: box["then"] for box in boxes()} == answers


def test_photos_and_frames_get_the_answers_of_a_job_over_their_crops():
    save_scenes("in/a.png", "in/b.png")
    save_video("in/v.mp4", moving(3))
    write("in/broken.jpg", b"no photo")
    assert job(finder(), "in", then=demo.MODEL, top_k=2, crops="cut").failed == 1
    job(demo.MODEL, "cut", "second.jsonl", top_k=2)
    assert_answers_are_those_of("second.jsonl")
    with_crops = [box["then"] for box in boxes()]
    job(finder(), "in", then=demo.MODEL, top_k=2, overwrite=True)
    assert [box["then"] for box in boxes()] == with_crops
    assert not any("crop" in box for box in boxes())


def test_real_models_on_different_backends_of_a_cluster(embedded_ray):
    detector = corpus("models", "tfs_ssd_mobilenet_v1_coco_uint8.tflite")
    classifier = corpus("models", "coral_mobilenet_v1_0.25_128_quant.tflite")
    for photo in sorted(corpus("inputs", "imagenet200").glob("*.jpg"))[:3]:
        write(f"in/{photo.name}", photo.read_bytes())
    own = {"backends": ["CpuAcc"], "labels": corpus("labels", "coral_imagenet_labels.txt")}
    summary = shoal.run_job(
        detector, "in", "out.jsonl", backends=["LiteRt"], crops="cut", min_score=0.4,
        then=classifier, then_options=own, top_k=3,
    )  # fmt: skip
    assert {device.backend for device in summary.stats.backends} == {"LiteRt"}
    shoal.run_job(classifier, "cut", "second.jsonl", top_k=3, in_process=True, **own)
    assert_answers_are_those_of("second.jsonl")
    with closing(sqlite3.connect("out.jsonl.resume")) as record:
        routes = [route for (route,) in record.execute("SELECT made_by FROM rows")]
    assert any(re.fullmatch(".*/LiteRt,.*/CpuAcc", route) for route in routes)


def test_the_command_passes_the_second_models_flags(capsys):
    detector = corpus("models", "tfs_ssd_mobilenet_v1_coco_uint8.tflite")
    write("my labels.txt", "\n".join("abcdefghij"))
    photo, second = corpus("inputs", "samples", "cat.bmp"), ("--then", demo.MODEL, "--then-options")
    flags = "--labels 'my labels.txt' --top-k 1"
    here = "--in-process", "--backends", "LiteRt"
    outcome = command(capsys, "run", detector, photo, "-o", "o.csv", *second, flags, *here)
    assert outcome.status == 0, outcome.err
    line = next(csv.DictReader(Path("o.csv").read_text().splitlines()))
    assert line["label"] == "cat"
    assert line["then_label_1"] == "abcdefghij"[int(line["then_index_1"])]


def test_a_box_that_fails_makes_its_row_an_error_that_can_be_retried():
    def best(outputs):
        if Path("fail").exists():
            raise ValueError("not now")
        return {"best": np.argmax(*outputs.values())}

    save_scenes("in/a.png")
    options = {"then": demo.MODEL, "then_options": {"postprocess": best}}
    write("fail", "")
    assert job(finder(), "in", **options).failed == 1
    assert "not now" in rows()[0]["error"]
    Path("fail").unlink()
    assert job(finder(), "in", retry_failed=True, **options).failed == 0
    assert [list(box["then"]) for box in boxes()] == [["best"], ["best"]]


def test_another_second_model_is_another_job():
    save_scenes("in/a.png")
    job(finder(), "in", then=demo.MODEL, top_k=1)
    for options in ({}, {"then": demo.MODEL, "top_k": 2}):
        with pytest.raises(InputError, match="--overwrite"):
            job(finder(), "in", **options)


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        (lambda: demo.MODEL, {"then": demo.MODEL}, "--then"),
        (finder, {"then": echo((1, 5))}, "--then echo: .* not a photo"),
        (finder, {"then_options": {"top_k": 1}}, "no --then is given"),
        (finder, {"then": demo.MODEL, "then_options": {"hop": 1}}, "--hop is not among"),
    ],
)
def test_what_cannot_work_is_refused(first, options, message):
    save_scenes("in/a.png")
    with pytest.raises(InputError, match=message):
        job(first(), "in", **options)
    assert not Path("out.jsonl").exists()
