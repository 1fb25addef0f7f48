"""--format: files that other tools read."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from shoal import InputError

from support.finders import finder, save_scenes
from support.jobs import job, rows, write


@pytest.fixture(autouse=True)
def photos():
    save_scenes("in/a.png", "in/day/c.png")
    write("in/b.png", "")


def test_pycocotools_reads_the_coco_file():
    job(finder(), "in", "out.json", format="coco")
    coco = COCO("out.json")
    image = coco.dataset["images"][1]
    assert (image["file_name"], image["width"], image["height"]) == ("day/c.png", 1280, 640)
    found = coco.loadAnns(coco.getAnnIds(image["id"]))
    assert [(coco.cats[a["category_id"]]["name"], a["bbox"], a["score"]) for a in found] == [
        ("cat", [160, 80, 320, 160], 0.875),
        ("dog", [640, 160, 480, 320], 0.75),
    ]
    assert len(coco.loadRes(coco.dataset["annotations"]).anns) == 4
    assert coco.dataset["failed"] == [{"file_name": "b.png", "error": "the file is empty"}]


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # from inside pycocotools
@pytest.mark.parametrize("task", ["segment", "obb"])
def test_coco_polygons_are_masks(task):
    job(finder(task), "in/a.png", "out.json", format="coco")
    coco = COCO("out.json")
    mask = coco.annToMask(coco.anns[2])
    assert mask[170:470, 650:1110].mean() > 0.99
    assert mask.sum() == pytest.approx(coco.anns[2]["area"], rel=0.01)


def test_coco_key_points_have_flags():
    job(finder("pose"), "in/a.png", "out.json", format="coco")
    coco = COCO("out.json")
    assert (coco.anns[1]["keypoints"], coco.anns[1]["num_keypoints"]) == ([240, 120, 2, 0, 0, 0], 1)
    assert coco.cats[1]["keypoints"] == ["0", "1"]


def test_megadetector_boxes_are_fractions():
    job(finder(), "in", "out.json", format="megadetector", classes="cat")
    results = json.loads(Path("out.json").read_text())
    assert results["info"]["format_version"] == "1.6"
    assert results["detection_categories"] == {"1": "cat", "2": "bird", "3": "dog"}
    cat = {"category": "1", "conf": 0.875, "bbox": [0.125, 0.125, 0.25, 0.25]}
    assert results["images"] == [
        {"file": "a.png", "detections": [cat]},
        {"file": "b.png", "failure": "the file is empty", "detections": None},
        {"file": "day/c.png", "detections": [cat]},
    ]


@pytest.mark.parametrize("format", ["coco", "megadetector"])
def test_a_json_file_resumes_unless_it_was_edited(format):
    job(finder(), "in", "whole.json", format=format)
    options = {"format": format, "draw": "seen"}
    assert [job(finder(), "in", "out.json", limit=n, **options).ran for n in (1, 3, 3)] == [1, 2, 0]
    assert Path("out.json").read_text() == Path("whole.json").read_text()
    write("out.json", Path("out.json").read_text().replace("dog", "fox"))
    with pytest.raises(InputError, match="holds what Shoal did not write"):
        job(finder(), "in", "out.json", **options)


@pytest.mark.parametrize(
    ("task", "line"),
    [
        ("detect", [0, 0.25, 0.25, 0.25, 0.25]),
        ("pose", [0, 0.25, 0.25, 0.25, 0.25, 0.1875, 0.1875, 2, 0, 0, 0]),
        ("obb", [0, 0.3125, 0, 0.3125, 0.5, 0.1875, 0.5, 0.1875, 0]),
    ],
)
def test_yolo_labels_are_fractions(task, line):
    job(finder(task), "in", "set", format="yolo")
    np.testing.assert_allclose(np.loadtxt("set/labels/day/c.txt")[0], line, atol=1e-4)
    assert Path("set/labels/classes.txt").read_text() == "cat\nbird\ndog\n"
    assert not Path("set/labels/b.txt").exists()


def test_yolo_labels_resume_and_keep_corrections():
    job(finder(), "in", "set", format="yolo", min_score=1)
    write("set/labels/a.txt", "1 0.5 0.5 1 1")
    Path("set/labels/day/c.txt").unlink()
    assert job(finder(), "in", "set", format="yolo", min_score=1).ran == 1
    texts = [Path("set", row["label_file"]).read_text() for row in rows("set/boxes.jsonl")[::2]]
    assert texts == ["1 0.5 0.5 1 1", ""]


def test_a_photo_whose_label_file_is_taken_is_an_error_row():
    save_scenes("in/a.tif", "in/classes.png")
    job(finder(), "in", "set", format="yolo")
    taken = [row["id"] for row in rows("set/boxes.jsonl") if "is taken" in row.get("error", "")]
    assert taken == ["a.tif", "classes.png"]
    assert np.loadtxt("set/labels/a.txt").shape == (2, 5)


def test_a_data_sets_own_labels_are_never_replaced():
    write("set/labels/a.txt", "1 0.5 0.5 1 1\n")
    with pytest.raises(InputError, match="holds what Shoal did not write"):
        job(finder(), "in", "set", format="yolo", overwrite=True)


@pytest.mark.parametrize(
    ("results", "options", "cause"),
    [
        ("out.json", {}, "needs --format coco or megadetector"),
        ("out.jsonl", {"format": "coco"}, r"writes a \.json file"),
        ("out.txt", {"format": "yolo"}, "writes a folder"),
        ("out.json", {"format": "voc"}, "must be one of"),
        ("out.json", {"format": "coco", "task": "raw"}, "--format needs boxes"),
    ],
)
def test_refusals(results, options, cause):
    with pytest.raises(InputError, match=cause):
        job(finder(), "in", results, **options)


def test_corrected_labels_outlast_a_lost_drawing_but_not_starting_over():
    options = {"format": "yolo", "draw": "seen"}
    job(finder(), "in", "set", **options)
    files = [Path("set/labels/a.txt"), Path("set/labels/classes.txt")]
    made, before = [file.read_text() for file in files], rows("set/boxes.jsonl")
    corrected = ["3 0.5 0.5 0.1 0.1\n", made[1] + "fox\n"]
    for file, text in zip(files, corrected, strict=True):
        file.write_text(text)
    Path("seen/a.png.jpg").unlink()
    assert job(finder(), "in", "set", **options).ran == 1
    assert Path("seen/a.png.jpg").exists()
    assert [file.read_text() for file in files] == corrected
    assert rows("set/boxes.jsonl") == before
    job(finder(), "in", "set", overwrite=True, **options)
    assert [file.read_text() for file in files] == made
