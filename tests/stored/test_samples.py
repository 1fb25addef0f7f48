"""What an earlier release stored still opens whole.

Never write a sample again: when a format changes, add a folder of new ones and keep these passing.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack
import numpy as np
import pytest

import shoal
from shoal.api.model_cache import CacheEntry
from shoal.backends.host.device import Artifact
from shoal.backends.host.plugins import Plugin
from shoal.graph.interpreter import Interpreter
from shoal.graph.serialization import loads
from shoal.jobs.sinks.record import VERSION

from support import readers
from support.readers import SAMPLES, contents, sample


def assert_is_the_network(graph):
    (scores,) = Interpreter(graph)(np.ones((1, 3, 4, 4), np.float32))
    np.testing.assert_allclose(scores, [[0.492969, 0.507031]], atol=1e-5)


@pytest.mark.parametrize("results", readers.JOBS)
def test_a_job_resumes_under_a_later_release(results, monkeypatch):
    monkeypatch.setattr(shoal, "__version__", "99.0")
    summary = readers.resume(results, sample(f"{results}.resume"))
    assert (summary.total, summary.failed, summary.ran) == (3, 1, 0)
    assert contents(Path(results)) == contents(SAMPLES / results)


@pytest.mark.parametrize("results", readers.JOBS)
def test_a_record_of_version_1_is_migrated_and_its_job_goes_on(results):
    def version():
        with closing(sqlite3.connect(f"{results}.resume")) as record:
            return record.execute("PRAGMA user_version").fetchone()[0]

    Path(f"{results}.resume").write_bytes(old := sample(f"{results}.resume"))
    assert version() == 1
    readers.resume(results, old)
    shutil.copy(min(Path("photos").iterdir()), "photos/new.png")
    assert readers.resume(results, old).ran == 1
    assert version() == VERSION
    summary = readers.resume(results, migrated := Path(f"{results}.resume").read_bytes())
    assert (summary.ran, summary.rows) == (0, 4)
    assert contents(Path(results)) != contents(SAMPLES / results)
    Path("photos/new.png").unlink()
    readers.resume(results, migrated, prune=True)
    assert contents(Path(results)) == contents(SAMPLES / results)


def test_a_graph_runs():
    assert_is_the_network(loads(sample("graph.msgpack")))


@pytest.mark.parametrize("version", [shoal.__version__, "99.0"])
def test_a_prepared_model_opens(version, monkeypatch):
    monkeypatch.setattr(shoal, "__version__", version)
    entry = CacheEntry("sample")
    entry.path.parent.mkdir(parents=True)
    shutil.copy(SAMPLES / "prepared", entry.path)
    model, artifacts = entry.read()
    assert (model.name, model.format, model.data) == ("net.onnx", "onnx", sample("net.onnx"))
    assert artifacts == {"MyNpu": Artifact("net.npu", b"compiled")}
    assert_is_the_network(model.graph)


def test_a_later_release_does_not_need_a_prepared_models_graph(monkeypatch):
    (entry := CacheEntry("sample")).write(shoal.load(SAMPLES / "net.onnx"), {})
    record = msgpack.unpackb(entry.path.read_bytes()[readers.HASH_BYTES :])
    payload = msgpack.packb(record | {"graph": b"of operators that have changed since"})
    with pytest.raises(shoal.ModelError, match="graph is damaged"):
        readers.prepared_entry(payload)
    monkeypatch.setattr(shoal, "__version__", "99.0")
    assert_is_the_network(readers.prepared_entry(payload)[0].graph)


def test_gpu_programs_open():
    ((name, binary),) = readers.gpu_programs(sample("gpu-programs.bin")).items()
    assert (name.split("/")[0], binary) == ("shoal-1", b"a driver's binary")


def test_gpu_tuning_opens():
    (layers,) = readers.gpu_tuning(sample("gpu-tuning.json")).values()
    assert list(layers.values()) == [("blocks BLOCK_ROWS=1 BLOCK_QUADS=1 GROUP_SIZE=64", 3)]


def test_a_baseline_judges_a_new_benchmark():
    options = {"backends": "CpuRef", "in_process": True, "iterations": 1, "warmup": 0}
    result = shoal.benchmark(SAMPLES / "net.onnx", **options)
    baseline = readers.baseline(sample("baseline.json"))
    (change,) = baseline.changes(result)
    assert change.old == json.loads(sample("baseline.json"))["items_per_second"]
    assert "model" not in baseline.differences(result)


def test_a_heads_plugins_open():
    assert readers.plugins(sample("plugins")) == [
        (Plugin("my_npu.py", b"# a plug-in's source\n"), 60.0)
    ]
