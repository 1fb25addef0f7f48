"""--truth for detectors."""

import json
import sys
from pathlib import Path

import pytest

from shoal import InputError

from support.finders import finder, save_scenes
from support.jobs import command, job, write

CAT = {"id": 0, "image_id": 7, "category_id": 17, "bbox": [160, 80, 320, 160]}
DOG = {"id": 0, "image_id": 7, "category_id": 0, "bbox": [640, 160, 480, 200]}  # IoU 0.625
IMAGE = {"id": 7, "file_name": "a.png", "width": 1280, "height": 640}


@pytest.fixture(autouse=True)
def photo():
    save_scenes("in/a.png")


def truth(**changes):
    """Its ids are not the model's numbers."""
    categories = [{"id": 0, "name": "Dog"}, {"id": 17, "name": "cat"}, {"id": 2, "name": "fox"}]
    data = {"images": [IMAGE], "categories": categories, "annotations": [CAT, DOG]}
    return write("truth.json", json.dumps(data | changes))


@pytest.mark.parametrize(
    ("results", "format"), [("o.jsonl", None), ("o.csv", None), ("o.json", "coco"), ("o", "yolo")]
)
def test_classes_are_matched_by_name_in_finished_results(results, format, capsys):
    save_scenes("in/b.png")
    write("in/c.png", "")
    job(finder(), "in", results, format=format)
    images = [IMAGE, {"id": 8, "file_name": "gone.png"}]
    summary = job(finder(), "in", results, format=format, truth=truth(images=images))
    ap = summary.mean_ap
    assert (ap.overall, ap.at_50, ap.at_75) == pytest.approx(((1 + 0.3) / 2, 1, 0.5))
    assert (summary.ran, ap.scored, ap.failed, ap.unmatched, ap.unused) == (0, 1, 1, 1, 1)
    assert capsys.readouterr() == ("", "")


def test_the_command_says_what_it_left_out(capsys):
    path = truth(annotations=[CAT, DOG | {"category_id": 2}], images=[IMAGE | {"width": 640}])
    flags = ("-o", "out.jsonl", "--truth", path, "--in-process", "--backends", "CpuRef")
    _, out, err = command(capsys, "run", finder(), "in", *flags)
    assert "box mAP 1.000 (1.000 at IoU 0.5, 1.000 at 0.75) of 1 scored" in out
    assert "no class for: fox" in err and "another size for 1 photo" in err


def test_no_boxes_score_zero():
    assert job(finder(), "in", min_score=1, truth=truth()).mean_ap.overall == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"images": None}, 'no list of "images"'),
        ({"images": [IMAGE, IMAGE]}, r"images\[1\] repeats the id 7"),
        ({"images": [IMAGE, IMAGE | {"id": 8}]}, "lists the photo a.png twice"),
        ({"images": [IMAGE | {"file_name": "z.png"}]}, "names none of the job's photos"),
        ({"annotations": [CAT | {"category_id": 5}]}, "category_id 5, which is not listed"),
        ({"annotations": [CAT | {"bbox": [1, 2, "3", 4]}]}, "needs a bbox"),
        ({"annotations": [CAT | {"category_id": 2}]}, "no box of the model's classes"),
    ],
)
def test_bad_annotations_are_refused_before_the_work(changes, cause):
    with pytest.raises(InputError, match=cause):
        job(finder(), "in", truth=truth(**changes))
    assert not Path("out.jsonl").exists()


def test_a_table_is_not_annotations():
    with pytest.raises(InputError, match="is not JSON"):
        job(finder(), "in", truth=write("truth.csv", "a.png,cat"))


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    with pytest.raises(InputError, match=r"shoal\[coco\]"):
        job(finder(), "in", truth=truth())
