"""The Open Inference Protocol, mostly through Triton's own client."""

import ast
import gzip
import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

import shoal
from shoal import demo

from support.cluster import assert_same
from support.litert import reference
from support.serving import finish, infer, request_for
from support.yolo_models import NAMES

TWICE = "twice v1.2"
INFER = "/v2/models/twice%20v1.2/infer"
X = {"name": "x", "shape": [1, 2], "datatype": "FP32"}


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def extremes(dtype):
    if dtype.kind == "b":
        return [True, False, False, True, True, False]
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return [limits.max, limits.smallest_subnormal, -0.0, 1 / 3, -np.inf, np.nan]
    limits = np.iinfo(dtype)
    return [limits.min, limits.max, limits.max - 1, 0, 1, 2]


@pytest.mark.parametrize("binary", [True, False])
def test_a_quantised_model_gives_the_bits_of_litert(server, client, binary):
    (described,) = client.get_model_metadata("digits")["inputs"]
    for x in np.random.default_rng(0).integers(-128, 128, (5, 1, 8, 8, 1), np.int8):
        outputs = infer(client, "digits", {described["name"]: x}, binary, ["scores"])
        (expected,) = reference(demo.MODEL.read_bytes(), x)
        np.testing.assert_array_equal(outputs["scores"], expected, strict=True)
    assert server.metric("shoal_backend_items_total", model="digits", backend="CpuAcc") >= 5


@pytest.mark.parametrize("binary", [True, False])
def test_every_type_keeps_its_bits(client, binary):
    inputs = {}
    for tensor in reversed(client.get_model_metadata("types")["inputs"]):
        dtype = np.dtype(triton_to_np_dtype(tensor["datatype"]))
        inputs[f"x_{dtype}"] = np.array(extremes(dtype), dtype).reshape(tensor["shape"])
    names = [f"y_{x.dtype}" for x in inputs.values()]
    outputs = infer(client, "types", inputs, binary, names)
    assert list(outputs) == names and len(names) == 11
    for x, y in zip(inputs.values(), outputs.values(), strict=True):
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, (3, 2), x.T.tobytes())


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("width", [0, 1, 70_000])
def test_a_dynamic_model_takes_any_size(client, width, compression):
    x = np.arange(width, dtype=np.float32)[None]
    options = {"request_compression_algorithm": compression, "model_version": "1"}
    assert_same([infer(client, TWICE, {"x": x}, **options)], [{"y": 2 * x}])


def test_the_server_and_its_models_describe_themselves(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(TWICE)
    assert not client.is_model_ready("absent") and not client.is_model_ready(TWICE, "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata(TWICE)["inputs"] == [X | {"shape": [1, -1]}]
    config = client.get_model_config("yolo")
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [1, 3, 64, 96]}]
    metadata = ast.literal_eval(config["parameters"]["metadata"]["string_value"])
    assert ast.literal_eval(metadata["names"]) == NAMES
    scores = shoal.load(demo.MODEL).outputs[0].quantization
    (described,) = client.get_model_metadata("digits")["outputs"]
    assert described["parameters"] == {"scale": scores.scale, "zero_point": scores.zero_point}
    with pytest.raises(InferenceServerException, match=r"404.*absent.*the models are digits, "):
        client.get_model_config("absent")


def test_plain_json_may_nest_and_gets_its_id_back(server):
    body = {"id": "é\r\n", "inputs": [X | {"data": [[1, 2.5]]}], "parameters": {"other": 1}}
    reply = server.ask(INFER, body)
    output = {"name": "y", "datatype": "FP32", "shape": [1, 2], "data": [2, 5]}
    expected = {"model_name": TWICE, "model_version": "1", "id": body["id"], "outputs": [output]}
    assert (reply.headers["content-type"], reply.json) == ("application/json", expected)


def test_an_output_overrides_the_wish_for_binary(server):
    body = {"inputs": [X | {"data": [1, 2]}], "parameters": {"binary_data_output": True}}
    reply = server.ask(INFER, body)
    tensor = reply.body[int(reply.headers["Inference-Header-Content-Length"]) :]
    assert np.frombuffer(tensor, "<f4").tolist() == [2, 4]
    body["outputs"] = [{"name": "y", "parameters": {"binary_data": False}}]
    assert server.ask(INFER, body).json["outputs"][0]["data"] == [2, 4]


def with_x(**changes):
    return {"inputs": [X | {"data": [1, 2]} | changes]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "is not JSON"),
        (b"\xff\xfe\xfd", "is not JSON"),
        pytest.param(b"[" * 100_000, "is not JSON", id="deep"),
        (b"[]", "Expected `object`"),
        ({}, "field `inputs`"),
        ({"inputs": []}, "inputs are ['x'], not []"),
        ({"\ud800": 1}, "is not valid"),
        ({"inputs": 2 * with_x()["inputs"]}, "not ['x', 'x']"),
        (with_x(name="z" * 5000), "inputs are ['x'], not ['zz"),
        (with_x(datatype="FP64"), "must be FP32, not FP64"),
        (with_x(shape=[2, 1]), "must have shape [1, None], not [2, 1]"),
        (with_x(shape=[1, -2]), "$.inputs[0].shape[1]"),
        (with_x(shape=[1, 2**62]), "has 2 values"),
        (with_x(shape=[0, 2**62, 2**62], data=[]), "cannot have shape"),
        (with_x(data=[[1], [2]]), "nest as [2, 1]"),
        (with_x(data=[[1, [2]]]), "cannot hold [2]"),
        (with_x(data=[[[1], [2]], [[3, 4], [5, 6]]]), "nest as"),
        (with_x(data=[1, "2"]), 'cannot hold "2"'),
        (with_x(data=[1, None]), "cannot hold null"),
        (with_x(data=[1, True]), "cannot hold true"),
        (with_x(data=[1, 1e39]), "out of the range of FP32"),
        (with_x(data=[1, 10**400]), "out of the range of FP32"),
        (with_x(data=None), "either data or a binary_data_size"),
        (with_x(data=None, parameters={"binary_data_size": 8}), "only 0 follow"),
        (with_x(parameters={"shared_memory_region": "r"}), "shared memory extension"),
        (with_x() | {"outputs": [{"name": "z"}]}, "outputs are ['y'], not 'z'"),
        (with_x() | {"outputs": [{"name": "y", "parameters": {"classification": 3}}]}, "classif"),
        (with_x() | {"parameters": {"priority": -1}}, "$.parameters.priority"),
        (with_x() | {"parameters": {"timeout": "soon"}}, "$.parameters.timeout"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, body, cause):
    reply = server.ask(INFER, body)
    assert (reply.status, cause in reply.json["error"]) == (400, True), reply
    assert len(reply.body) < 1100


@pytest.mark.parametrize(("value", "cause"), [(128, "out of the range"), (0.5, "cannot hold 0.5")])
def test_integers_are_never_wrapped_or_rounded(server, value, cause):
    (input,) = server.ask("/v2/models/digits").json["inputs"]
    input |= {"shape": [1, 8, 8, 1], "data": [value] * 64}
    assert cause in server.ask("/v2/models/digits/infer", {"inputs": [input]}).json["error"]


@pytest.mark.parametrize(
    ("size", "sent", "length", "cause"),
    [
        (4, 4, None, "has 4 bytes, but its shape [1, 2] needs 8"),
        (8, 11, None, "3 bytes follow"),
        (8, 8, 10_000, "is 10000, but the body has"),
        (8, 8, -1, "is -1"),
        (8, 8, "many", "inference-header-content-length is not valid"),
    ],
)
def test_binary_sizes_must_agree(server, size, sent, length, cause):
    text = json.dumps(with_x(data=None, parameters={"binary_data_size": size})).encode()
    body = text + bytes(sent)
    reply = server.ask(INFER, body, Inference_Header_Content_Length=length or len(text))
    assert (reply.status, cause in reply.json["error"]) == (400, True), reply


def test_a_body_is_bounded_however_it_is_sent(server):
    large = bytes(2**20 + 1)
    announced = finish(server.begin(INFER, b"", length=10**12))
    chunked = server.ask(INFER, iter([large[:1000], large[1000:]]))
    compressed = server.ask(INFER, gzip.compress(large * 20), Content_Encoding="gzip")
    for reply in (announced, server.ask(INFER, large), chunked, compressed):
        assert (reply.status, "1 MiB" in reply.json["error"]) == (413, True)
    torn = gzip.compress(request_for([[1]]))[:-4]
    assert server.ask(INFER, torn, Content_Encoding="gzip").status == 400
    assert server.ask(INFER, b"{}", Content_Encoding="gzip").status == 400
    assert server.ask(INFER, b"{}", Content_Encoding="br").status == 415
    assert server.metric("shoal_queue_bytes") == 0


def test_headers_are_bounded(server):
    with pytest.raises(ConnectionError), server.begin(INFER, b"{}") as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nEndless: ")
        for _ in range(1000):
            connection.sendall(b"x" * 65536)


def test_other_paths_and_methods_get_json_errors(server):
    assert server.ask(INFER).status == 405
    reply = server.ask("/v2/repository/index", b"")
    assert (reply.status, "/v2/repository/index" in reply.json["error"]) == (404, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
        ({"Host": "rebound.example.com:8000"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Host": "LocalHost:8000", "Sec_Fetch_Site": "none"}, 200),
        ({"Host": "[::1]:8000", "Sec_Fetch_Mode": "cors"}, 200),  # as Node's fetch sends
    ],
)
def test_with_no_key_web_pages_are_refused(server, headers, status):
    assert server.ask(INFER, request_for([[1]]), **headers).status == status
    assert server.ask("/metrics", **headers).status == status
