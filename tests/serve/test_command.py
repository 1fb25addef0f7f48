"""What `shoal serve` refuses to start with; and its key and TLS."""

import socket
import subprocess
import sys

import gevent.ssl
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from shoal import demo
from shoal.cluster.auth.token import Token
from shoal.serve.models import model_name

from support.jobs import command, write
from support.machines import Host
from support.needs import tool
from support.serving import infer, save_model, serving

KEY = "0123456789abcdef-key"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "it needs an API key"),
        (["--host", "::"], "it needs an API key"),
        (["--api-key-file", "short"], "short must hold a key of 16 to 256"),
        (["--api-key-file", "home/token"], "must not be the cluster's token"),
        (["--tls-key", "short"], "--tls-key needs --tls-cert"),
        (["--tls-cert", "short"], "must be a certificate and its unencrypted key"),
        (["--max-body", "0"], "--max-body must be a positive number"),
        (["--max-queue", "0"], "--max-queue must be a whole number"),
        (["digits.onnx"], "would both be served as digits"),
        (["--iou", "0.5"], "digits: --iou does not apply"),
        (["--flags", "other=--top-k 1"], "--flags names other, but the models are digits"),
        (["--flags", "digits=--port 1"], "No such option"),
        (["--frigate", "5555"], "must be tcp://ADDRESS:PORT or ipc://PATH"),
        (["--frigate", "ipc://short"], "would replace short"),
        (["--frigate", "tcp://127.0.0.1:*"], "--frigate needs a detector"),
    ],
)
def test_bad_usage_is_refused(capsys, monkeypatch, flags, cause):
    monkeypatch.setenv("SHOAL_HOME", "home")
    write("short", "secret")
    Token.new(tls=True).save()
    outcome = command(capsys, "serve", demo.MODEL, "--port", 0, *flags)
    assert (outcome.status, cause in outcome.err) == (2, True), outcome


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = command(capsys, "serve", demo.MODEL, "--port", port)
    assert f"cannot listen on 127.0.0.1, port {port}: Address already in use" in outcome.err


def test_without_the_extra_it_is_named(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "shoal.serve.server", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'shoal[serve]'" in command(capsys, "serve", demo.MODEL).err


def test_a_name_is_a_stem_or_a_whole_folder(tmp_path):
    sources = ["a/net.v2.TFLITE", "hf:owner/bge-v1.5", "hf:owner/name/onnx/q4.onnx", "a/b.1/", "."]
    assert list(map(model_name, sources)) == ["net.v2", "bge-v1.5", "q4", "b.1", tmp_path.name]


def test_a_key_over_tls(tmp_path):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=shoal -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([tool("openssl"), *f"{make} {names}".split()], check=True, capture_output=True)
    x = {"x": np.ones((1, 4), np.float32)}
    key_file = write("api.key", f"\ufeff{KEY}\r\n")
    flags = ("--api-key-file", key_file, "--tls-cert", "cert", "--tls-key", "key")
    tls = {
        "ssl_options": {"ca_certs": "cert"},
        "ssl_context_factory": gevent.ssl.create_default_context,
    }
    model = save_model("net.onnx", "y = Neg(x)", x)
    with serving(Host(tmp_path), model, *flags, "--backends", "CpuRef") as server:
        with server.client(ssl=True, **tls) as client:
            headers = {"Authorization": f"Bearer {KEY}", "Host": "behind.a.proxy"}
            assert infer(client, "net", x, headers=headers)["y"].tolist() == [[-1] * 4]
            assert client.is_server_live() and client.is_server_ready()
            for wrong in ("", KEY, "Bearer", f"Bearer {KEY[:-1]}", f"Basic {KEY}", "Bearer é"):
                with pytest.raises(InferenceServerException, match=r"401.*give the API key"):
                    infer(client, "net", x, headers={"Authorization": wrong})
            with pytest.raises(InferenceServerException, match="401"):
                client.get_model_config("absent")
        with pytest.raises(ConnectionError):
            server.ask("/v2")  # in the clear
    assert KEY not in server.log.read_text()
