"""Frigate's protocol, from a REQ socket that does what its `zmq` detector does."""

import json
import socket
from contextlib import suppress

import numpy as np
import pytest
import zmq

from shoal.jobs.options import JobOptions
from shoal.serve.detections import find_detector
from shoal.serve.models import load_models

from support.litert import reference
from support.needs import corpus

FRAME = np.zeros((1, 3, 64, 96), np.float32)


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, header, *parts):
        self.socket.send_multipart([json.dumps(header).encode(), *parts])

    def ask(self, header, *parts):
        self.send(header, *parts)
        (answer,) = self.socket.recv_multipart()
        return answer

    def wants(self, file):
        return json.loads(self.ask({"model_request": True, "model_name": file}))

    def detect(self, frame):
        return self.ask(header_of(frame), frame.tobytes())


def header_of(frame):
    return {"shape": frame.shape, "dtype": frame.dtype.name, "model_type": "yologeneric"}


def rows_of(answer):
    return np.frombuffer(answer, np.float32).reshape(20, 6)


@pytest.fixture
def connect(server):
    def connect():
        socket = context.socket(zmq.REQ)
        socket.rcvtimeo = 120_000
        socket.connect(server.frigate)
        sockets.append(socket)
        return Client(socket)

    context, sockets = zmq.Context(), []
    yield connect
    context.destroy(linger=0)


def test_each_client_gets_the_boxes_of_its_own_model(server, connect):
    first, second = connect(), connect()
    assert first.wants("yolo.onnx") == {"model_available": True, "model_loaded": True}
    assert second.wants("other.onnx")["model_loaded"]
    rows = rows_of(first.detect(FRAME))
    expected = [
        [0, 0.9, 24 / 64, 20 / 96, 40 / 64, 40 / 96],
        [2, 0.6, 8 / 64, 78 / 96, 20 / 64, 1],
        [1, 0.3, 32 / 64, 54 / 96, 48 / 64, 66 / 96],
    ]
    np.testing.assert_allclose(rows[:3], expected, atol=1e-4)
    assert not rows[3:].any()
    wide = np.zeros((1, 3, 64, 192), np.float32)  # its model takes any size
    np.testing.assert_allclose(rows_of(second.detect(wide))[0], [1, 0.7, 0.25, 0.125, 0.75, 0.375])
    assert server.metric("shoal_requests_total", model="other", kind="frigate", status="200") == 1


@pytest.mark.parametrize("file", ["absent.onnx", "digits.tflite", ""])
def test_no_other_model_is_served_or_stored(connect, folder, file):
    client, before = connect(), set(folder.glob("*"))
    assert client.wants(file) == {"model_available": False, "model_loaded": False}
    upload = {"model_data": True, "model_name": str(folder / "uploaded.onnx")}
    answer = json.loads(client.ask(upload, (folder / "yolo.onnx").read_bytes()))
    assert answer == {"model_saved": False, "model_loaded": False}
    assert "is not served" in json.loads(client.detect(FRAME))["error"]
    assert set(folder.glob("*")) == before


@pytest.mark.parametrize(
    ("header", "parts", "cause"),
    [
        (header_of(FRAME.astype(np.uint8)), [bytes(FRAME.size)], "Frigate's input_dtype"),
        (header_of(FRAME.transpose(0, 2, 3, 1)), [FRAME.tobytes()], "input_tensor"),
        (header_of(FRAME), [b"short"], "has 5 bytes"),
        (header_of(FRAME), [], "and then its bytes"),
        ({"shape": [1], "dtype": "object"}, [bytes(8)], "$.dtype"),
        ([], [], "Expected `object`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_answered_with_its_cause(connect, header, parts, cause):
    client = connect()
    client.wants("yolo.onnx")
    answer = client.ask(header, *parts)
    assert cause in json.loads(answer)["error"] and len(answer) != 20 * 6 * 4
    assert rows_of(client.detect(FRAME))[0, 1] == pytest.approx(0.9)


def test_a_client_that_named_no_model_gets_no_guess(connect):
    silent, other = connect(), connect()
    silent.send(header_of(FRAME), FRAME.tobytes())
    other.wants("yolo.onnx")
    for _ in range(3):
        other.detect(FRAME)
    assert not silent.socket.poll(50)


def test_what_a_web_page_can_send_is_not_taken_for_a_client(server):
    """In ZMTP 1.0, `P` is the length of an identity, and `O` its flags."""
    header = json.dumps({"model_request": True, "model_name": "yolo.onnx"}).encode()
    identity = b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n".ljust(1 + ord("P"))
    message = b"\1\0" + b"\1\1" + bytes([1 + len(header), 0]) + header
    port, received = int(server.frigate.rpartition(":")[2]), b""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(identity + message)
        with suppress(ConnectionResetError):
            while b"model_available" not in received and (data := connection.recv(1000)):
                received += data
    assert b"model_available" not in received


def test_an_ssd_gives_the_rows_that_frigate_reads_from_litert():
    path = corpus("models", "tfs_ssd_mobilenet_v1_coco_uint8.tflite")
    (named,) = load_models([path], JobOptions(), {}, print)
    detector, photo = find_detector(named), corpus("inputs", "samples", "cats_and_dogs.jpg")
    frame, size = detector.preprocess(named.steps.preprocess(photo.read_bytes()).inputs[0])
    boxes, classes, scores, _ = outputs = reference(path.read_bytes(), frame)
    by_name = {tensor.name: y for tensor, y in zip(named.model.outputs, outputs, strict=True)}
    rows, kept = rows_of(detector.postprocess(by_name, size)), (scores >= 0.4).sum()
    expected = np.column_stack([classes[0], scores[0], boxes[0].clip(0, 1)])
    np.testing.assert_allclose(rows[:kept], expected[:kept], atol=1e-4)
    assert kept > 1 and not rows[kept:].any()
