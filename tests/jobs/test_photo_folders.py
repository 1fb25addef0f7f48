"""Hugging Face and timm folders of models that take photos."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shoal import InputError, ModelError

from support.folders import (
    CLASSIFIER,
    MEAN_COLOUR,
    PROCESSOR,
    save_classifier,
    save_configs,
    save_network,
    softmax,
)
from support.jobs import job, rows

PRETRAINED = {
    "input_size": [3, 8, 8],
    "interpolation": "bicubic",
    "crop_pct": 0.8,
    "mean": [0.1, 0.2, 0.3],
    "std": [0.5, 0.25, 0.5],
}
TIMM = {"num_classes": 3, "num_features": 192, "pretrained_cfg": PRETRAINED}
FLAT = "image_embeds = Flatten(x)"
BICUBIC, BILINEAR = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR


@pytest.fixture(autouse=True)
def photo():
    """It is 60x40, and mostly green."""
    pixels = np.random.default_rng(0).integers(0, (100, 256, 160), (40, 60, 3))
    image = Image.fromarray(pixels.astype(np.uint8))
    image.save("a.png")
    return image


def row(**options):
    job("model", "a.png", **options)
    (only,) = rows()
    return only


def scores(found):
    return [each["score"] for each in sorted(found["top"], key=lambda each: each["index"])]


def mean_colour(photo):
    return np.mean(photo.resize((8, 8), BILINEAR), (0, 1)) / 127.5 - 1


def assert_fed(found, picture, mean, std):
    """Within one grey level, as cropping and resizing in one step may round otherwise."""
    values = np.reshape(found["embedding"], (3, picture.height, picture.width)).transpose(1, 2, 0)
    assert (values * std + mean) * 255 == pytest.approx(np.asarray(picture), abs=1.001)


@pytest.mark.parametrize("file", ["model.onnx", "onnx/model.onnx"])
def test_a_classifier_has_the_folders_labels_and_a_softmax(photo, file):
    save_classifier(file)
    found = row()
    assert [each["label"] for each in found["top"]] == ["green", "blue", "red"]
    assert scores(found) == pytest.approx(softmax(mean_colour(photo)), abs=1e-5)


@pytest.mark.parametrize("config", [CLASSIFIER, TIMM])
def test_an_export_that_ends_in_a_softmax_gets_no_second_one(config):
    save_configs(config=config, preprocessor_config=PROCESSOR)
    save_network()
    expected = scores(row())
    save_network(f"{MEAN_COLOUR} y = Softmax(logits)", "y")
    assert scores(row(overwrite=True)) == pytest.approx(expected, abs=1e-5)


def test_labels_that_do_not_exclude_each_other_get_a_sigmoid(photo):
    save_classifier()
    save_configs(config=CLASSIFIER | {"problem_type": "multi_label_classification"})
    assert scores(row()) == pytest.approx(1 / (1 + np.exp(-mean_colour(photo))), abs=1e-5)


def test_scores_are_not_taken_for_an_embedding():
    save_classifier()
    save_configs(config={"transformers_version": "5.0"})
    assert "embedding" not in row()


@pytest.mark.parametrize(
    ("kind", "values", "scaled", "crop"),
    [
        ("ViT", {"size": 6, "crop_pct": 0.5}, (6, 6), None),
        ("ViT", {"size": {"height": 6, "width": 10}}, (10, 6), None),
        ("CLIP", {"size": 10, "crop_size": 8, "crop_pct": 0.5}, (15, 10), (3, 1, 11, 9)),
        ("DeiT", {"size": 10, "crop_size": 8}, (10, 10), (1, 1, 9, 9)),
        ("ConvNext", {"size": 8, "crop_pct": 0.8}, (15, 10), (3, 1, 11, 9)),
        ("Detr", {"size": {"shortest_edge": 20, "longest_edge": 99}}, (30, 20), None),
        ("Detr", {"size": 20, "max_size": 24, "format": "coco_detection"}, (24, 16), None),
        ("Yolos", {"size": {"shortest_edge": 36, "longest_edge": 99}}, (48, 32), None),
    ],
)
def test_a_size_means_what_its_processor_takes_it_for(photo, kind, values, scaled, crop):
    mean, std = PRETRAINED["mean"], PRETRAINED["std"]
    processor = {"feature_extractor_type": f"{kind}FeatureExtractor", "resample": 3, **values}
    processor |= {"image_mean": mean, "image_std": std}
    save_configs(config={"architectures": ["AModel"]}, preprocessor_config=processor)
    save_network(FLAT, "image_embeds", dynamic=(2, 3))
    assert_fed(row(), photo.resize(scaled, BICUBIC).crop(crop), mean, std)


@pytest.mark.parametrize(
    ("mode", "scaled", "crop"),
    [("center", (15, 10), (4, 1, 12, 9)), ("squash", (10, 10), (1, 1, 9, 9))],
)
def test_timm_without_its_classifier_gives_an_embedding(photo, mode, scaled, crop):
    save_configs(config=TIMM | {"pretrained_cfg": PRETRAINED | {"crop_mode": mode}})
    save_network(FLAT, "image_embeds")
    picture = photo.resize(scaled, BICUBIC).crop(crop)
    assert_fed(row(), picture, PRETRAINED["mean"], PRETRAINED["std"])


def test_a_thousand_unnamed_classes_of_timm_are_imagenets():
    save_configs(config=TIMM | {"num_classes": 1000})
    bias = np.zeros(1000, np.float32)
    bias[[0, 281, 999]] = 3, 2, 1
    weights = np.zeros((3, 1000), np.float32)
    save_network(f"{MEAN_COLOUR} y = Gemm(logits, w, b)", "y", w=weights, b=bias)
    assert [each["label"] for each in row(top_k=3)["top"]] == ["tench", "tabby", "toilet tissue"]


@pytest.mark.parametrize(("kind", "pool"), [("vit", lambda t: t[0]), ("swin", lambda t: t.mean(0))])
def test_an_encoders_tokens_are_pooled(photo, kind, pool):
    config = {"architectures": ["AModel"], "model_type": kind}
    save_configs(config=config, preprocessor_config=PROCESSOR)
    save_network("last_hidden_state = Reshape(x, to)", "last_hidden_state", to=[1, 3, 64])
    tokens = np.reshape(photo.resize((8, 8), BILINEAR), (64, 3)).T / 127.5 - 1
    assert row()["embedding"] == pytest.approx(pool(tokens), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "logits", "expected"),
    [
        ("detr", [[0, 4, 1], [1, 0, 9]], [("dog", softmax([0, 4, 1])[1])]),
        ("rt_detr", [[1, 2], [-3, -4]], [("dog", softmax([0, 2])[1]), ("cat", softmax([0, 1])[1])]),
    ],
)
def test_a_detectors_boxes_are_in_the_photos_pixels(kind, logits, expected):
    config = {"architectures": ["AForObjectDetection"], "id2label": ["cat", "dog"]}
    processor = {"image_processor_type": "DetrImageProcessor", "size": 20}
    save_configs(config=config | {"model_type": kind}, preprocessor_config=processor)
    save_network(
        "sum = ReduceSum<keepdims=0>(x) zero = Sub(sum, sum) "
        "pred_boxes = Add(zero, boxes) logits = Add(zero, scores)",
        "pred_boxes logits",
        inputs={"x": np.zeros((1, 3, 8, 8), "f4"), "pixel_mask": np.zeros((1, 64, 64), "i8")},
        boxes=np.float32([[[0.5, 0.25, 0.5, 0.25], [0.2, 0.2, 0.1, 0.1]]]),
        scores=np.float32([logits]),
    )
    assert [(box["label"], box["score"], box["box"]) for box in row()["boxes"]] == [
        (label, pytest.approx(score, abs=1e-4), [15, 5, 45, 15]) for label, score in expected
    ]


def test_a_segmenters_scores_are_enlarged_before_the_best_is_chosen():
    """A cell is 4 pixels wide, and the boundary runs through the second."""
    photo = Image.new("RGB", (8, 8), (0, 0, 70))
    photo.paste((255, 0, 0), (0, 0, 4, 8))
    photo.save("a.png")
    save_classifier()
    save_configs(config=CLASSIFIER | {"architectures": ["AForSemanticSegmentation"]})
    save_network("logits = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x)")
    found = row()
    assert np.asarray(Image.open(found["mask"])).tolist() == [[0] * 5 + [2] * 3] * 8
    assert {each["label"]: each["pixels"] for each in found["classes"]} == {"red": 40, "blue": 24}


def with_processor(**values):
    return {"preprocessor_config": PROCESSOR | values}


def with_pretrained(**values):
    return {"config": TIMM | {"pretrained_cfg": PRETRAINED | values}}


UNUSABLE = [
    ({"config": '{"architectures": ['}, "config.json is damaged"),
    ({"config": CLASSIFIER | {"id2label": ["a", "b"]}}, "config.json has 2 labels"),
    ({"config": CLASSIFIER | {"id2label": {"x": "a"}}}, "id2label is {'x': 'a'}"),
    ({"config": CLASSIFIER | {"architectures": ["AForObjectDetection"]}}, "says a detector"),
    ({"config": TIMM | {"num_classes": 7}}, "has 7 classes"),
    ({"preprocessor_config": "[]"}, "preprocessor_config.json is damaged"),
    (with_processor(image_processor_type="DPTImageProcessor"), "not know: DPTImageProcessor"),
    (with_processor(size=10**9), "size is 1000000000"),
    (with_processor(resample="soft"), "resample is 'soft'"),
    (with_processor(image_std=[1, 0, 1]), "other than 0"),
    (with_processor(do_center_crop=True, crop_size=4), "then the central 4x4, but the input is"),
    (with_processor(do_center_crop=True, crop_size=8, do_resize=False), "do_resize is False"),
    (with_processor(do_pad=True, pad_size={"height": 9, "width": 9}), "does not pad"),
    (with_pretrained(mean=None), "mean is missing"),
    (with_pretrained(crop_mode="../x"), "crop_mode is '../x'"),
]


@pytest.mark.parametrize(("configs", "cause"), UNUSABLE)
def test_an_unusable_config_is_one_line_and_flags_get_round_it(photo, configs, cause):
    save_classifier()
    save_configs(**configs)
    with pytest.raises(ModelError) as refusal:
        row()
    assert cause in str(refusal.value) and "\n" not in str(refusal.value)
    assert not Path("out.jsonl").exists()

    lines = []
    found = row(mean=127.5, std=127.5, resize="stretch", top_k=3, notify=lines.append)
    assert scores(found) == pytest.approx(mean_colour(photo), abs=1e-5)
    assert any(line.startswith("warning: ignoring") and cause in line for line in lines)


@pytest.mark.parametrize("config", ['{"crop_pct": 0.5}', '{"architectures": ["x86"]}', "\0 no"])
def test_another_programs_config_describes_nothing(config):
    save_configs(config=config)
    save_network()
    with pytest.raises(InputError, match="does not say how to normalise"):
        row()


def test_a_model_that_takes_pixels_needs_no_flags_beside_an_unusable_config():
    save_configs(config=TIMM | {"num_classes": 7})
    pixels = {"pixels": np.zeros((1, 3, 8, 8), np.uint8)}
    save_network(f"x = Cast<to=1>(pixels) {MEAN_COLOUR}", inputs=pixels)
    assert row(top_k=1)["top"][0]["index"] == 1


@pytest.mark.parametrize("config", [CLASSIFIER, TIMM | {"num_classes": 7}])
def test_a_folder_of_arrays_gives_tensors(config):
    save_classifier()
    save_configs(config=config)
    Path("in").mkdir()
    np.save("in/a.npy", np.ones((1, 3, 8, 8), np.float32))
    job("model", "in")
    assert np.ravel(rows()[0]["outputs"]["logits"]).tolist() == [1, 1, 1]


def test_a_job_that_predates_families_resumes_beside_an_unusable_config(photo):
    save_network()
    photo.save("b.png")
    flags = {"mean": 127.5, "std": 127.5, "top_k": 3}
    job("model", ["a.png", "b.png"], limit=1, **flags)
    with closing(sqlite3.connect("out.jsonl.resume")) as record, record:
        assert record.execute("DELETE FROM settings WHERE name = '--decoder'").rowcount == 1
    save_configs(config='{"pretrained_cfg": 1}')
    job("model", ["a.png", "b.png"], **flags)
    first, second = rows()
    assert first["top"] == second["top"]
