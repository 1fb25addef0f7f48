"""Both MiniLM files at symbolic sizes, against the same sentences at their exact lengths."""

import numpy as np
import pytest

import shoal
from shoal.backends import CpuRef
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.host.device import Device
from shoal.graph.shapes.binding import bind

from support.needs import require


def minilm(file):
    from huggingface_hub import hf_hub_download

    try:
        return shoal.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
    except OSError as error:
        return require(False, f"MiniLM cannot be downloaded: {error}")


def sentence(length, attended):
    ids = np.random.default_rng(length).integers(1000, 20000, (1, length))
    return [ids, (np.arange(length)[None] < attended).astype(np.int64), np.zeros_like(ids)]


def test_float(monkeypatch):
    model, compiled, compile_it = minilm("model"), [], CpuAcc.compile
    monkeypatch.setattr(CpuAcc, "compile", lambda *a: compiled.append(a[1]) or compile_it(*a))
    reference = CpuRef().compile(model.graph)
    with shoal.compile(model, ["CpuAcc"], threads=1) as net:
        for arrays in sentence(9, 9), sentence(16, 16), sentence(12, 7), sentence(11, 0):
            np.testing.assert_allclose([*net.run(arrays).values()], reference(*arrays), atol=1e-4)
        with pytest.raises(shoal.InputError, match="513"):
            net.run(sentence(513, 513))
        with pytest.raises(shoal.InputError, match=r"\[1, 10\], \[1, 11\]"):
            net.run([sentence(10, 10)[0], *sentence(11, 11)[1:]])
        with pytest.raises(shoal.InputError, match="out of range"):
            net.run([np.full((1, 10), 10**6), *sentence(10, 10)[1:]])
    assert len(compiled) == 1


def test_quantised():
    """On one backend, since a quantiser's input that rounds the other way spreads far."""
    graph, backend = minilm("model_quantized").graph, CpuAcc(threads=1)
    arrays = sentence(13, 10)
    symbolic = Device(backend).compile(graph).program(*arrays)
    np.testing.assert_allclose(symbolic, backend.compile(bind(graph, arrays))(*arrays), atol=1e-4)
