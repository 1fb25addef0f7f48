"""YOLO files, from a photo to its row. The answers are worked out from the layouts."""

import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shoal
from shoal import InputError, ModelError

from support.jobs import HERE, command, encoded, job, rows, write
from support.needs import corpus
from support.yolo_models import (
    CELLS,
    HEIGHT,
    NAMES,
    SILENT,
    WIDTH,
    columns,
    padded,
    save_onnx,
    save_tflite,
)

# The photo is halved to 96x40, and has 12 rows of padding above it.
PHOTO = (192, 80)
FRACTIONS = np.array([WIDTH, HEIGHT] * 2)
OBJECTS = [  # centre, size, class, score
    ((30, 32, 20, 16), 0, 0.9),
    ((31, 32, 20, 16), 0, 0.8),  # the same cat, with an IoU of 0.905
    ((32, 32, 20, 16), 1, 0.7),  # a dog in front of it
    ((90, 14, 20, 12), 2, 0.6),  # partly off the photo
    ((60, 32, 10, 10), 0, 0.2),  # too faint
    ((60, 5, 10, 8), 1, 0.5),  # on the padding
]
DISTINCT = OBJECTS[:1] + OBJECTS[2:]
FOUND = [
    ("cat", 0.9, [40, 24, 80, 56]),
    ("dog", 0.7, [44, 24, 84, 56]),
    ("traffic light", 0.6, [160, 0, 192, 16]),
]
STRETCHED = [[40, 30, 80, 50], [44, 30, 84, 50], [160, 10, 192, 25], [110, 1.2, 130, 11.2]]
OLD = {"head": None, "end2end": None}
YOLOV5 = SILENT | {"stride": 32, "names": NAMES}


def scored(objects=OBJECTS, unit=1):
    return [[*np.divide(box, unit), *np.eye(3)[index] * score] for box, index, score in objects]


def anchored(unit=1):
    rows = [[*row[:4], 0.95, *np.divide(row[4:], 0.95)] for row in scored(unit=unit)]
    return padded(rows, 3 * CELLS)


def suppressed(unit=1, objects=DISTINCT):
    rows = [
        [*np.divide([x - w / 2, y - h / 2, x + w / 2, y + h / 2], unit), score, index]
        for (x, y, w, h), index, score in objects
    ]
    return padded(rows, 300)


def queries():
    return padded([[*box / FRACTIONS, score, index] for box, index, score in DISTINCT], 300)


@pytest.fixture(autouse=True)
def photo(in_a_new_folder):
    write("in/a.png", encoded(Image.new("RGB", PHOTO, (255, 51, 0))))


def boxes(model, **options):
    job(model, "in", overwrite=True, **options)
    return rows()[0]["boxes"]


def found(model, **options):
    return [(box["label"], round(box["score"], 2), box["box"]) for box in boxes(model, **options)]


def said(capsys, model, *flags):
    return command(capsys, "run", model, "in", "-o", "out.jsonl", *HERE, *flags)


LAYOUTS = {
    "yolov5": lambda: save_onnx(anchored(), **YOLOV5),
    "yolov5 tflite": lambda: save_tflite(anchored(FRACTIONS), member="meta.txt", **YOLOV5),
    "yolov8": lambda: save_onnx(columns(scored())),
    "yolov8 tflite": lambda: save_tflite(columns(scored(unit=FRACTIONS))),
    "old yolov8": lambda: save_tflite(
        columns(scored(unit=FRACTIONS)), member="temp_meta.txt", **OLD
    ),
    "old yolov8, with data in a misleading folder": lambda: save_onnx(
        columns(scored()), description="Ultralytics best model trained on /rtdetr/a.yaml", **OLD
    ),
    "end2end": lambda: save_onnx(suppressed(), end2end=True),
    "end2end tflite": lambda: save_tflite(suppressed(), end2end=True),
    "old end2end": lambda: save_tflite(suppressed(FRACTIONS), **OLD),
    "nms": lambda: save_onnx(suppressed(), args={"nms": True}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_row(layout):
    assert found(LAYOUTS[layout]()) == FOUND
    assert (rows()[0]["width"], rows()[0]["height"]) == PHOTO


def test_quantised_outputs_are_right_to_a_step():
    model = save_tflite(columns(scored(unit=FRACTIONS)), step=1 / 255)
    labels, scores, corners = zip(*found(model), strict=True)
    assert labels == tuple(NAMES.values())
    assert scores == pytest.approx([0.9, 0.7, 0.6])
    np.testing.assert_allclose(corners, [box for *_, box in FOUND], atol=PHOTO[0] / 255)


@pytest.mark.parametrize("is_old", [False, True])
def test_rt_detr_stretches(is_old):
    if is_old:
        table = padded(scored(DISTINCT, FRACTIONS), 300)
        model = save_onnx(table, description="Ultralytics rt-detr-l model", **OLD)
    else:
        model = save_onnx(queries(), head="RTDETRDecoder")
    labels, _, corners = zip(*found(model), strict=True)
    assert labels == ("cat", "dog", "traffic light", "dog")
    np.testing.assert_allclose(corners, STRETCHED, atol=0.11)


@pytest.mark.parametrize(
    ("photo_size", "dynamic", "height", "top", "bottom"),
    [((192, 80), (), 64, 12, 52), ((192, 82), (), 64, 11, 52), ((192, 40), (2, 3), 32, 6, 26)],
)
def test_the_photo_is_letterboxed(photo_size, dynamic, height, top, bottom):
    write("in/a.png", encoded(Image.new("RGB", photo_size, (255, 51, 0))))
    job(save_onnx(columns(scored()), None, dynamic=dynamic), "in", task="raw")
    expected = np.full((1, 3, height, WIDTH), 114 / 255)
    expected[0, :, top:bottom] = np.reshape([1, 0.2, 0], (3, 1, 1))
    np.testing.assert_allclose(rows()[0]["outputs"]["y1"], expected, atol=1e-6)


def test_boxes_are_on_the_upright_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("in/a.png").unlink()
    write("in/a.jpg", encoded(Image.new("RGB", PHOTO[::-1]), "JPEG", exif=exif))
    assert found(save_onnx(columns(scored()))) == FOUND


@pytest.mark.parametrize("form", ["onnx", "old tflite", "end2end"])
def test_a_mask_becomes_a_polygon(form):
    """The mask is the input's left third. The dog's is empty, so there is no dog."""
    prototypes = np.ones((1, 2, HEIGHT // 4, WIDTH // 4), np.float32)
    prototypes[0, 0, :, 8:] = -1
    weights = [[1, 0], [0, -1]]
    objects = [((29.5, 31.5, 20, 16), 0, 0.9), OBJECTS[2]]  # a mask starts at the next whole pixel
    if form == "end2end":
        table = padded(np.hstack([suppressed(objects=objects)[0, :2], weights]), 300)
        model = save_onnx(table, prototypes, task="segment", end2end=True)
    elif form == "onnx":
        table = columns(np.hstack([scored(objects), weights]))
        model = save_onnx(table, prototypes, task="segment")
    else:
        table = columns(np.hstack([scored(objects, FRACTIONS), weights]))
        model = save_tflite(prototypes.transpose(0, 2, 3, 1), table, task="segment")
    (cat,) = boxes(model)
    assert cat["box"] == [39, 23, 79, 55]
    assert sorted(cat["polygon"]) == [[40, 24], [40, 56], [64, 24], [64, 56]]
    assert [list(box) for box in boxes(model, task="detect")] == 2 * [
        ["index", "label", "score", "box"]
    ]


@pytest.mark.parametrize(
    ("box_unit", "point_unit"), [(1, 1), (FRACTIONS, FRACTIONS[:2]), (FRACTIONS, 1)]
)
def test_key_points_are_placed_and_clipped(box_unit, point_unit):
    points = np.array([[25, 30, 0.75], [35, 40, 0.5], [400, 20, 0.125]])
    points[:, :2] /= point_unit
    table = columns([[*scored(unit=box_unit)[0], *points.ravel()]])
    (cat,) = boxes(save_tflite(table, task="pose", kpt_shape=[3, 3]))
    assert cat["keypoints"] == [[50, 36, 0.75], [70, 56, 0.5], [192, 16, 0.125]]


def test_rotated_boxes_compete_as_rotated():
    def bar(score, angle):
        return [48, 32, 30, 4, score, 0, 0, angle]

    table = columns([bar(0.9, math.pi / 2), bar(0.8, math.pi / 2 - 0.02), bar(0.7, 0)])
    upright, level = boxes(save_onnx(table, task="obb"))
    assert (upright["angle"], level["angle"]) == (1.5708, 0)
    assert upright["polygon"] == [[100, 10], [100, 70], [92, 70], [92, 10]]
    assert (upright["box"], level["box"]) == ([92, 10, 100, 70], [66, 36, 126, 44])


def test_a_classifier_gives_its_own_probabilities():
    job(save_onnx(np.float32([[0.125, 0.625, 0.25]]), task="classify"), "in", top_k=1)
    assert rows()[0]["top"] == [{"index": 1, "label": "dog", "score": 0.625}]


def test_a_semantic_mask_leaves_out_the_padding():
    classes = np.full((1, HEIGHT, WIDTH), 2, np.uint8)
    classes[0, 12:52] = np.arange(WIDTH) // 48
    job(save_onnx(classes, task="semantic"), "in")
    mask = np.asarray(Image.open(rows()[0]["mask"]))
    np.testing.assert_array_equal(mask, np.tile(np.arange(192) // 96, (80, 1)))


@pytest.mark.parametrize(
    ("flags", "scores"),
    [
        ("--iou 0.95", [0.9, 0.8, 0.7, 0.6]),
        ("--min-score 0.1", [0.9, 0.7, 0.6, 0.2]),
        ("--max-boxes 2", [0.9, 0.7]),
        ("--classes Dog,2", [0.7, 0.6]),
        ("--classes dog --max-boxes 1", [0.7]),
        ("--min-score 0.95", []),
    ],
)
def test_flags_override_the_defaults(capsys, flags, scores):
    assert said(capsys, save_onnx(columns(scored())), *flags.split()).status == 0
    assert [box["score"] for box in rows()[0]["boxes"]] == pytest.approx(scores)


def test_the_files_thresholds_come_before_the_defaults():
    model = save_onnx(columns(scored()), args={"conf": 0.65, "agnostic_nms": True})
    assert found(model) == FOUND[:1]


def test_the_job_says_what_it_will_do(capsys):
    opening = said(capsys, save_onnx(columns(scored()))).err
    assert "letterbox to 96x64" in opening
    assert "boxes that score at least 0.25 and have an IoU of at most 0.7" in opening
    assert "at most 300 a photo" in opening
    assert "labels: 3, from its Ultralytics metadata" in opening


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"iou": 0.5}, "removes overlapping boxes itself"),
        ({"iou": 2}, "from 0 to 1"),
        ({"classes": "cow"}, "cow"),
        ({"task": "pose"}, "the model's task is detect"),
    ],
)
def test_flags_that_cannot_apply_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        job(LAYOUTS["end2end"](), "in", **options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"names": "{0: 'cat'"}, "names cannot be parsed"),
        ({"names": "open('ran', 'w')"}, "names cannot be parsed"),
        ({"names": {"a": "cat"}}, "names is {'a': 'cat'}"),
        ({"names": ["cat", "dog"]}, "says detect with 2 labels, but the outputs are"),
        ({"imgsz": [32, 32]}, "says 32x32, but the input is"),
        ({"stride": 0}, "stride is 0"),
        ({"task": "juggle"}, "task is 'juggle'"),
        ({"task": "segment"}, "says segment"),
        ({"task": "classify"}, "says classify"),
        ({"task": "pose", "kpt_shape": [17, 5]}, "kpt_shape is [17, 5]"),
        ({"end2end": True}, "but the outputs are"),
        ({"args": {"conf": 7}}, "conf is 7"),
    ],
)
def test_bad_metadata_is_one_line(capsys, changes, cause):
    model = save_onnx(columns(scored()), **changes)
    status, _, error = said(capsys, model)
    assert status != 0 and cause in error and error.count("\n") == 1
    assert not Path("ran").exists() and not Path("out.jsonl").exists()
    assert [box["box"] for box in boxes(model, decoder="yolov8")] == [box for *_, box in FOUND]


def test_a_damaged_archive_is_named():
    file = Path(LAYOUTS["yolov8 tflite"]())
    file.write_bytes(file.read_bytes().replace(b"coco", b"loco"))
    with pytest.raises(ModelError, match="damaged"):
        job(file, "in")


def test_an_old_file_that_fits_two_layouts_is_not_guessed_at():
    model = save_onnx(suppressed(), description="Ultralytics best model", **OLD)
    with pytest.raises(ModelError, match="both --decoder end2end and --decoder rtdetr"):
        job(model, "in")
    assert found(model, decoder="end2end") == FOUND


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([1, 1, 9, 9, np.nan, 0], "scores that are NaN"),
        ([np.nan, 1, 9, 9, 0.5, 0], "boxes that are NaN"),
        ([1, 1, 9, 9, 40, 0], "scores over 1"),
        ([1, 1, 9, 9, 0.5, 3], "class 3, but has only 3 labels"),
    ],
)
def test_impossible_outputs_fail_the_photo(capsys, row, cause):
    assert cause in said(capsys, save_onnx(padded([row], 300), end2end=True)).out


@pytest.mark.parametrize(
    ("shape", "hint"),
    [
        ((1, 7, CELLS), "fit --decoder yolov8"),
        ((1, 3 * CELLS, 8), "fit --decoder yolov5"),
        ((1, CELLS, 8), "fit --decoder yolox"),
        ((1, 300, 8), "fit --decoder rtdetr"),
        ((1, 300, 6), "both --decoder end2end and --decoder rtdetr"),
        ((1, 300, 57), "both --decoder end2end and --decoder rtdetr"),
        ((1, 197, 64), "the usual choices are --mean"),  # a transformer's features
    ],
)
def test_a_silent_file_gets_the_decoders_that_fit(shape, hint):
    with pytest.raises(InputError, match=hint):
        job(save_onnx(np.zeros(shape, np.float32), **SILENT), "in")


@pytest.mark.parametrize(
    ("decoder", "table"),
    [("yolov5", anchored()), ("yolov8", columns(scored())), ("end2end", suppressed())],
)
def test_a_silent_file_is_read_by_the_named_decoder(decoder, table):
    write("names.txt", "\n".join(NAMES.values()))
    assert found(save_onnx(table, **SILENT), decoder=decoder, labels="names.txt") == FOUND


def test_a_silent_pose_model_has_one_class():
    model = save_onnx(columns([[30, 32, 20, 16, 0.9, 25, 30, 0.5]]), **SILENT)
    assert boxes(model, decoder="yolov8", task="pose")[0]["keypoints"] == [[50, 36, 0.5]]


@pytest.mark.parametrize("decoder", ["yolox", "end2end"])
def test_a_decoder_that_does_not_fit_is_refused(decoder):
    with pytest.raises(ModelError, match=rf"--decoder {decoder} .*\[1, 7, 126\]"):
        job(save_onnx(columns(scored()), **SILENT), "in", decoder=decoder)


@pytest.mark.parametrize("is_decoded", [False, True])
def test_yolox_counts_from_its_cells_and_the_top_left(is_decoded):
    table = np.zeros((1, CELLS, 8), np.float32)
    cell = 12 * 8 + 6 + 2  # the second grid's second row and third column
    table[0, cell] = [0.5, 0.25, math.log(2), 0, 0.8, 0, 0.5, 0]
    if is_decoded:
        table[0, cell, :4], table[0, -1, :4] = (40, 20, 32, 16), (80, 48, 32, 32)
    assert found(save_onnx(table, **SILENT), decoder="yolox") == [(None, 0.4, [48, 24, 112, 56])]


@pytest.mark.parametrize(
    "change", [{"iou": 0.5}, {"classes": "cat"}, {"max_boxes": 1}, {"min_score": 0.5}]
)
def test_a_job_resumes_only_with_the_same_thresholds(change):
    model = save_onnx(columns(scored()))
    write("in/b.png", encoded(Image.new("RGB", (50, 70))))
    job(model, "in", "whole.jsonl")
    job(model, "in", limit=1)
    with pytest.raises(InputError, match=f"--{next(iter(change)).replace('_', '-')}"):
        job(model, "in", **change)
    assert job(model, "in", iou=0.7).ran == 1
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_actors_decode(embedded_ray):
    shoal.run_job(save_onnx(columns(scored())), "in", "out.jsonl", backends=["CpuRef"])
    assert [box["box"] for box in rows()[0]["boxes"]] == [box for *_, box in FOUND]


@pytest.mark.parametrize(
    ("network", "recorded"),
    [("yolov8n", [104.6, 135.9, 366.1, 601.9]), ("yolo26n", [103.6, 137.1, 365.5, 606.1])],
)
def test_trained_files_find_the_person_that_ultralytics_does(network, recorded):
    """Its answers on LiteRT, which rounds activations in its own way."""
    model = corpus("recent", f"ultralytics_{network}_dynrange.tflite")
    shoal.run_job(model, corpus("inputs", "samples", "squat.bmp"), "out.jsonl", in_process=True)
    (person,) = rows()[0]["boxes"]
    assert person["label"] == "person"
    np.testing.assert_allclose(person["box"], recorded, atol=3)


def test_trained_yolox_finds_the_cat():
    """Where the trained YOLOv8n does, to a twentieth of the photo's width."""
    model, cat = corpus("models", "opencv_yolox_nano.onnx"), corpus("inputs", "samples", "cat.bmp")
    options = {"decoder": "yolox", "labels": corpus("labels", "coco80_names.txt")}
    shoal.run_job(model, cat, "out.jsonl", in_process=True, **options)
    best = rows()[0]["boxes"][0]
    assert best["label"] == "cat"
    np.testing.assert_allclose(best["box"], [46.7, 36.8, 364.1, 336.0], atol=25)


@pytest.mark.parametrize(
    ("results", "options", "cause"),
    [
        ("out.npz", {"min_score": 0.5}, "a .jsonl or .csv file holds boxes"),
        ("out.npz", {"classes": "cat"}, "a .jsonl or .csv file holds boxes"),
        ("out.npz", {"draw": "seen"}, "a .npz file holds tensors"),
        ("out.jsonl", {"task": "raw", "classes": "cat"}, "the task is raw"),
        ("out.jsonl", {"draw": "seen", "postprocess": len}, "--postprocess makes the rows"),
        ("out.jsonl", {"decoder": "none"}, "the usual choices are --mean"),
    ],
)
def test_a_refusal_names_the_choice_that_rules_boxes_out(results, options, cause):
    with pytest.raises(InputError, match=cause):
        job(save_onnx(columns(scored())), "in", results, **options)


def test_a_score_in_percent_gets_a_warning():
    notices = job(save_onnx(columns(scored())), "in", min_score=25).notices
    assert "warning: scores run from 0 to 1, so --min-score keeps no box" in notices


def test_another_resize_is_the_only_difference_named():
    model = save_onnx(columns(scored()))
    job(model, "in")
    with pytest.raises(InputError, match="now stretch; use --overwrite"):
        job(model, "in", resize="stretch")
