"""A file in, and the row of `shoal run` out."""

import base64
from pathlib import Path

import numpy as np
import pytest

from shoal import demo

from support.jobs import encoded, held_out, job, rows, write

PHOTO = np.random.default_rng(0).integers(0, 256, (80, 192, 3), np.uint8)


def test_a_classifier_gives_the_line_of_a_job(server):
    (image,), (digit,) = held_out(1)
    photo = write("é.png", encoded(image))
    job(demo.MODEL, photo, top_k=3)
    reply = server.ask("/v2/models/digits/run?id=%C3%A9.png&priority=1", photo.read_bytes())
    assert reply.body == Path("out.jsonl").read_bytes()
    assert reply.json["top"][0]["index"] == digit


def test_a_detector_needs_no_flags(server, folder):
    photo = write("a.jpg", encoded(PHOTO, "JPEG"))
    job(folder / "yolo.onnx", photo)
    row = server.ask("/v2/models/yolo/run", photo.read_bytes()).json
    assert [{"id": "a.jpg", **row}] == rows()
    assert [box["label"] for box in row["boxes"]] == ["cat", "traffic light", "dog"]
    assert server.metric("shoal_backend_seconds_total", model="yolo", phase="hooks") > 0


def test_a_mask_is_in_its_row(server, folder):
    photo = write("a.png", encoded(PHOTO))
    job(folder / "mask.onnx", photo, task="segment", mean=0, std=255)
    (expected,), row = rows(), server.ask("/v2/models/mask/run", photo.read_bytes()).json
    mask = base64.b64decode(row["mask"].removeprefix("data:image/png;base64,"))
    assert (mask, row["classes"]) == (Path(expected["mask"]).read_bytes(), expected["classes"])


def test_hooks_take_any_file(server):
    assert server.ask("/v2/models/minus/run", bytes([1, 2, 3])).json == {"sum": -6}
    reply = server.ask("/v2/models/minus/run", bytes(3))
    assert (reply.status, "cannot be written as JSON" in reply.json["error"]) == (500, True)


@pytest.mark.parametrize("data", [b"", b"no photo", encoded(PHOTO, "JPEG")[:900]], ids=len)
def test_a_bad_file_gets_the_error_of_a_job(server, data):
    job(demo.MODEL, write("a.jpg", data), top_k=3)
    reply = server.ask("/v2/models/digits/run", data)
    assert (reply.status, [{"id": "a.jpg", **reply.json}]) == (400, rows())


@pytest.mark.parametrize(
    ("path", "type", "cause"),
    [
        ("types/run", "image/png", "types takes no files: the model takes x_bool"),
        ("digits/run?top_k=1", "image/png", "unknown field `top_k`"),
        ("digits/run", "multipart/form-data; boundary=x", "--data-binary"),
    ],
)
def test_what_cannot_give_a_row_says_why(server, path, type, cause):
    reply = server.ask(f"/v2/models/{path}", encoded(PHOTO), Content_Type=type)
    assert (reply.status, cause in reply.json["error"]) == (400, True), reply
