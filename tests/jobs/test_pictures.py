"""--draw and --crops: what the pictures show, where they go, and how they resume."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shoal import InputError
from shoal.jobs.postprocess.drawing import Drawing, colour
from shoal.jobs.postprocess.pictures import WithPictures
from shoal.jobs.postprocess.tasks import Answer
from shoal.jobs.preprocess.resize import Photo

from support.finders import BLUE, BOXES, GREY, RED, finder, save_scenes
from support.jobs import command, digit_job, echo, encoded, ids, job, rows, save_digits, write

BOTH = {"draw": "seen", "crops": "cut"}


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def is_near(found, expected):
    return np.abs(np.subtract(found, expected)).max() < 24


def pictures(*folders):
    return sorted(str(path) for folder in folders for path in Path(folder).rglob("*.jpg"))


def test_actors_draw_and_crop(capsys, embedded_ray):
    save_scenes("in/day/a.png")
    flags = ("--draw", "seen", "--crops", "cut", "--backends", "CpuRef")
    assert command(capsys, "run", finder(), "in", "-o", "out.jsonl", *flags).status == 0
    (row,) = rows()
    cat, dog = (box["crop"] for box in row["boxes"])
    assert (cat, dog) == ("cut/0_cat/day/a.png.1.jpg", "cut/2_dog/day/a.png.2.jpg")
    assert pixels(cat).shape == (160, 320, 3) and is_near(pixels(cat), RED)
    assert pixels(dog).shape == (320, 480, 3) and is_near(pixels(dog), BLUE)
    drawn = pixels(row["drawing"])
    assert (row["drawing"], drawn.shape) == ("seen/day/a.png.jpg", (640, 1280, 3))
    assert is_near(drawn[160, 480], colour(0)) and is_near(drawn[480, 800], colour(2))
    assert is_near(drawn[160, 320], RED) and is_near(drawn[600, 20], GREY)


def test_pictures_are_of_the_upright_photo():
    save_scenes("scene.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open("scene.png") as scene:
        scene.rotate(90, expand=True).save("a.jpg", exif=exif, subsampling=0, quality=95)
    job(finder(), "a.jpg", **BOTH)
    assert pixels("seen/a.jpg").shape == (640, 1280, 3)
    assert is_near(pixels("cut/0_cat/a.jpg.1.jpg"), RED)


@pytest.mark.parametrize(
    ("task", "y", "x", "expected"),
    [
        ("obb", 310, 400, colour(0)),
        ("pose", 120, 240, colour(0)),
        ("pose", 200, 400, RED),  # a doubtful point
        ("segment", 320, 880, np.average([BLUE, colour(2)], 0, [140, 115])),
    ],
)
def test_each_task_draws_its_own(task, y, x, expected):
    save_scenes("a.png")
    job(finder(task), "a.png", draw="seen")
    assert is_near(pixels("seen/a.png.jpg")[y, x], expected)


def test_a_rotated_box_is_cropped_upright():
    scene = np.zeros((640, 1280, 3), np.uint8)
    scene[:160, 320:] = 255
    job(finder("obb"), write("a.png", encoded(scene)), crops="cut")
    crop = pixels("cut/0_cat/a.png.1.jpg")  # turned a quarter back, so top right is top left
    assert crop.shape == (160, 320, 3)
    assert [crop[y, x, 0] > 128 for y in (40, 120) for x in (80, 240)] == [1, 0, 0, 0]


def test_a_mask_of_classes_is_drawn_over_all_but_the_background():
    photo = write("a.png", encoded(np.uint8([[0, 0, 3, 3]] * 4)))
    job(echo((1, 4, 4, 1), np.uint8), photo, task="segment", draw="seen")
    drawn = pixels(rows()[0]["drawing"])
    assert is_near(drawn[600, 100], 0)
    assert is_near(drawn[600, 600], np.multiply(colour(3), 115 / 255))
    assert pixels(rows()[0]["mask"]).tolist() == [[0, 0, 3, 3]] * 4


@pytest.mark.parametrize("size", [(1, 1), (32, 32), (2000, 3), (640, 480), (3000, 2000)])
def test_a_label_is_on_the_picture_and_legible_at_any_size(size):
    drawing = Drawing(Image.new("RGB", size, "white"), size)
    drawing.add_boxes([{"index": 0, "label": "H", "score": 1, "box": [0, 0, *size]}])
    inked = np.count_nonzero((np.asarray(drawing.image.convert("L")) < 100).any(axis=1))
    assert inked >= max(9, min(drawing.image.size) / 60)


@pytest.mark.parametrize("results", ["out.jsonl", "-out.csv"])
def test_a_picture_that_is_lost_or_torn_is_made_again(results):
    save_scenes("in/a.png", "in/b.png")
    assert [job(finder(), "in", results, limit=n, **BOTH).ran for n in (1, 2, 2)] == [1, 1, 0]
    before = {name: Path(name).read_bytes() for name in (results, *pictures("seen", "cut"))}
    assert len(before) == 7
    Path("cut/2_dog/a.png.2.jpg").unlink()
    write("seen/b.png.jpg", before["seen/b.png.jpg"][:-9])
    assert job(finder(), "in", results, **BOTH).ran == 2
    assert {name: Path(name).read_bytes() for name in before} == before
    with pytest.raises(InputError, match="--crops was cut, now not set"):
        job(finder(), "in", results, draw="seen")


def test_a_table_names_the_drawing_of_a_photo_without_boxes():
    save_scenes("a.png")
    job(finder(), "a.png", "out.csv", min_score=1, **BOTH)
    (line,) = csv.DictReader(io.StringIO(Path("out.csv").read_text()))
    assert (line["drawing"], line["crop"], line["photo_width"]) == ("seen/a.png.jpg", "", "1280")


def test_pictures_are_synced_before_their_row_is_recorded(synced_before_rows):
    save_scenes("in/day/a.png")
    job(finder(), "in", "rows/out.jsonl", draw="out/seen", crops="out/cut")
    assert {path.stat().st_ino for path in Path("out").rglob("*")} <= synced_before_rows[0]
    assert rows("rows/out.jsonl")[0]["drawing"] == "../out/seen/day/a.png.jpg"
    assert job(finder(), "in", "rows/out.jsonl", draw="out/seen", crops="out/cut").ran == 0


def test_pictures_go_with_their_rows_and_other_files_stay():
    save_scenes("in/a.png", "in/b.png", "in/c.png")
    job(finder(), "in", **BOTH)
    write("seen/mine.jpg", encoded(np.zeros((4, 4), np.uint8), "JPEG"))
    Path("in/a.png").unlink()
    write("in/b.png", "no longer a photo")
    job(finder(), "in", prune=True, **BOTH)
    assert pictures("cut") == ["cut/0_cat/c.png.1.jpg", "cut/2_dog/c.png.2.jpg"]
    job(finder(), "in", classes="dog", overwrite=True, **BOTH)
    assert pictures("cut", "seen") == ["cut/2_dog/c.png.1.jpg", "seen/c.png.jpg", "seen/mine.jpg"]


def test_no_id_or_label_shares_a_file_or_leaves_the_folder():
    names = ["../x.png", "__/x.png", "A.png", "a.png", "a.png.jpg", "x" * 251 + ".png"]
    Path("in").mkdir()
    save_scenes(*(f"in/{name}" for name in names))
    model = finder(names=("../../up", "bird", "/猫\0\n" + "y" * 300))
    for limit in (3, None):
        assert not job(model, write("in/list.txt", "\n".join(names)), limit=limit, **BOTH).failed
    named = [name for r in rows() for name in (r["drawing"], *(b["crop"] for b in r["boxes"]))]
    assert sorted(named) == pictures("cut", "seen")
    assert len({name.casefold() for name in named}) == 3 * len(names)
    assert all(row["boxes"][0]["crop"].startswith("cut/0_up/") for row in rows())


def test_a_later_job_reads_the_pictures_only_if_told_to():
    save_scenes("in/a.png")
    for _ in range(2):
        assert job(finder(), "in", draw="in/seen", crops="in/cut").total == 1
    for inputs, skipped in (("in", 2), ("in/*", 2), ("in/**/*", 3)):
        later = job(finder(), inputs, "later.jsonl", overwrite=True)
        assert (later.total, later.skipped) == (1, {"written by Shoal": skipped})
    assert not job(finder(), "in/cut", "crops.jsonl").skipped
    assert ids("crops.jsonl") == ["0_cat/a.png.1.jpg", "2_dog/a.png.2.jpg"]
    expanded = job(finder(), ["in/a.png", "in/seen"], "all.jsonl")
    assert "reading what Shoal wrote as photos: in/seen" in expanded.notices


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ("in", {"draw": "in"}, "both an input and where the results go"),
        ("in", {"draw": "in/day"}, "holds what Shoal did not write"),
        ("in", {"crops": "x.npy"}, "holds what Shoal did not write"),
        ("in/day/b.png", {"draw": "in"}, "would replace the input"),
        ("in", {"draw": "."}, "its folder is for the drawings"),
        ("in", {"draw": "seen", "crops": "seen/"}, "given for something else"),
        ("in", {"draw": "seen", "crops": "seen/cut"}, "its folder is for the drawings"),
        ("in", {"draw": "seen", "task": "raw"}, "--draw needs boxes or masks"),
    ],
)
def test_a_refusal_writes_nothing(inputs, options, cause):
    save_scenes("in/a.png", "in/day/b.png")
    np.save("x.npy", [0])
    model, before = finder(), set(Path().rglob("*"))
    with pytest.raises(InputError, match=cause):
        job(model, inputs, overwrite=True, **options)
    assert set(Path().rglob("*")) == before


def test_crops_need_boxes():
    save_digits("a.png")
    with pytest.raises(InputError, match="--crops needs boxes, but the task is classify"):
        digit_job("a.png", crops="cut")


def test_a_folder_belongs_to_one_job():
    save_scenes("a.png", "b.png")
    job(finder(), "a.png", draw="seen")
    with pytest.raises(InputError, match=r"seen belongs to .*out\.jsonl"):
        job(finder(), "b.png", "other.jsonl", draw="seen")
    job(finder(), "b.png", "other.jsonl", draw="seen", overwrite=True)
    assert pictures("seen") == ["seen/b.png.jpg"]
    assert [box["box"] for box in rows("other.jsonl")[0]["boxes"]] == BOXES


@pytest.mark.parametrize(
    ("box", "size"),
    [
        ({"box": [0, 0, 70_000, 4]}, (65_500, 4)),
        (
            {"angle": 0, "polygon": [[0, -2000], [4000, -2000], [4000, 2000], [0, 2000]]},
            (1058,) * 2,
        ),
    ],
)
def test_a_crop_of_a_very_wide_photo_is_reduced(box, size):
    task = WithPictures(lambda *_: Answer({"boxes": [box]}), False, True, 10**6)
    (crop,) = task({}, Photo(None, None, encoded(Image.new("RGB", (70_000, 4))))).files
    assert Image.open(io.BytesIO(crop.data)).size == size


def test_a_table_with_a_long_polygon_resumes(monkeypatch):
    outline = np.random.default_rng(0).random((20_000, 2))
    monkeypatch.setattr("shoal.jobs.postprocess.detection.task.mask_polygon", lambda *_: outline)
    save_scenes("a.png")
    assert [job(finder("segment"), "a.png", "out.csv", crops="cut").ran for _ in "12"] == [1, 0]
    assert Path("out.csv").stat().st_size > 500_000
