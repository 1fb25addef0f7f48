"""A job uses what its model says of itself, unless it began without."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from shoal import InputError, demo

from support.jobs import job, rows, save_digits, write

NAMES = [f"digit {number}" for number in range(10)]


@pytest.fixture
def classes():
    """Of the photos in `in`. The demo's model lies in `model`, a Hugging Face folder."""
    config = {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification"],
        "id2label": dict(enumerate(NAMES)),
    }
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": 8, "width": 8},
        "do_normalize": False,
    }
    write("model/config.json", json.dumps(config))
    write("model/preprocessor_config.json", json.dumps(processor))
    shutil.copy(demo.MODEL, "model/model.tflite")
    return save_digits("in/a.png", "in/b.png")


def test_a_folder_runs_with_no_flags(classes):
    job("model", "in")
    assert [row["top"][0]["label"] for row in rows()] == [NAMES[index] for index in classes]


def test_arrays_give_tensors_whatever_the_family(classes):
    np.save("x.npy", np.zeros((1, 8, 8, 1), np.int8))
    job("model", "x.npy")
    assert list(rows()[0]) == ["id", "outputs"]


def test_another_decoder_is_another_job(classes):
    job("model", "in", decoder="none", limit=1)
    with pytest.raises(InputError, match="--decoder was not set"):
        job("model", "in")


def test_a_job_that_predates_families_resumes_as_it_began(classes):
    job("model", "in", "whole.jsonl", decoder="none")
    job("model", "in", decoder="none", limit=1)
    with closing(sqlite3.connect("out.jsonl.resume")) as record, record:
        assert record.execute("DELETE FROM settings WHERE name = '--decoder'").rowcount == 1
    assert [job("model", "in").ran for _ in range(2)] == [1, 0]
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    job("model", "in", overwrite=True)
    assert "top" in rows()[0]
