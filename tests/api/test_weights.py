"""Weights by reference: what a load reads, and what happens to its files and its cache."""

import errno
import gc
import hashlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import fields

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import shoal
from shoal.api.model_cache import CacheEntry
from shoal.backends import weight_store
from shoal.graph import importers, weights
from shoal.graph.importers import source
from shoal.graph.serialization import detached, fingerprint, loads

from support.large_models import layers, save
from support.needs import require, tool
from support.onnx_models import session

X = np.random.default_rng(0).standard_normal((2, 160)).astype(np.float32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(source, "_TICK_NS", 0)  # tests change files far less than a tick apart
    return tmp_path / "cache"


@pytest.fixture
def imports(monkeypatch):
    calls, load = [], importers.load
    monkeypatch.setattr(importers, "load", lambda *given: calls.append(given) or load(*given))
    return calls


def assert_right(model, proto, backend="CpuAcc"):
    with shoal.compile(model, [backend], threads=1) as net:
        np.testing.assert_allclose(
            net.run(X)["y"], session(proto).run(None, {"x": X})[0], atol=1e-4
        )


def restart():
    """As a new process would, it finds nothing mapped."""
    gc.collect()
    weight_store._mapped.clear()


@pytest.mark.parametrize("external", [False, True])
def test_a_warm_start_skips_the_import_and_gives_the_same_model(tmp_path, imports, external):
    path = save(layers(), tmp_path, external)
    cold, warm = shoal.load(path), shoal.load(path)
    assert len(imports) == 1
    assert fingerprint(cold.graph) == fingerprint(warm.graph)
    plain = importers.load(path)
    for name in {field.name for field in fields(plain)} - {"graph", "source"} | {"data", "sha256"}:
        assert getattr(warm, name) == getattr(plain, name)
    assert_right(warm, layers())


@pytest.mark.parametrize("external", [False, True])
def test_the_hash_is_that_of_one_file_that_holds_everything(tmp_path, external):
    """Resume records and baselines hold it."""
    model, whole = shoal.load(save(layers(), tmp_path, external)), layers().SerializeToString()
    assert (model.data, model.sha256) == (whole, hashlib.sha256(whole).hexdigest())


@pytest.mark.parametrize("changed", ["model.onnx", "weights.bin"])
def test_a_change_is_noticed_though_it_keeps_size_and_time(tmp_path, changed):
    path, other = (save(layers(seed=n), tmp_path / str(n), changed != "model.onnx") for n in (0, 1))
    shoal.load(path)
    before = (file := path.with_name(changed)).stat()
    with file.open("r+b") as opened:
        opened.write(other.with_name(changed).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_right(path, layers(seed=1))


def test_a_file_that_was_written_just_now_is_not_remembered(tmp_path, imports, monkeypatch):
    monkeypatch.setattr(source, "_TICK_NS", 10**12)
    path = save(layers(), tmp_path)
    shoal.load(path), shoal.load(path)
    assert len(imports) == 2


def test_a_lower_limit_holds_for_a_remembered_model(tmp_path, monkeypatch):
    shoal.load(path := save(layers(), tmp_path))
    monkeypatch.setenv("SHOAL_MAX_NODES", "2")
    with pytest.raises(shoal.ModelError, match="over the limit"):
        shoal.load(path)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("fate", ["overwritten", "truncated", "deleted"])
def test_a_loaded_model_outlives_its_files_and_the_cache(tmp_path, cache, external, fate):
    model = shoal.load(save(layers(), tmp_path / "m", external))
    for file in model.files:
        with file.open("r+b") as opened:
            opened.write(b"\x55" * file.stat().st_size)
            opened.truncate(0 if fate == "truncated" else None)
        if fate == "deleted":
            file.unlink()
            shutil.rmtree(cache, ignore_errors=True)
    for backend in "CpuAcc", "CpuRef":
        assert_right(model, layers(), backend)
    assert model.data == layers().SerializeToString()


@pytest.mark.parametrize("keeps_size", [False, True])
def test_a_file_that_changes_as_it_is_read_is_refused(tmp_path, monkeypatch, keeps_size):
    path, add = save(layers(), tmp_path), weight_store.WeightStore.add
    os.utime(path, (0, 0))

    def add_and_overwrite(*arguments):
        blob = add(*arguments)
        path.write_bytes(layers(seed=1).SerializeToString() if keeps_size else b"")
        return blob

    monkeypatch.setattr(weight_store.WeightStore, "add", add_and_overwrite)
    with pytest.raises(shoal.ModelError, match="while it was being read"):
        shoal.load(path)


def test_a_model_may_come_through_a_pipe(tmp_path):
    with subprocess.Popen(["cat", save(layers(), tmp_path)], stdout=subprocess.PIPE) as cat:
        assert_right(f"/dev/fd/{cat.stdout.fileno()}", layers())


@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda data: data[:99], lambda _: b""])
def test_damaged_weights_in_the_cache_are_rebuilt(tmp_path, cache, damage):
    assert_right(path := save(layers(), tmp_path), layers())
    restart()
    for file in (cache / "weights").iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert_right(path, layers())


def test_a_power_cut_is_noticed_and_sound_files_are_hashed_once(tmp_path, cache, monkeypatch):
    assert_right(path := save(layers(), tmp_path), layers())
    restart()
    lost = max((cache / "weights").iterdir(), key=lambda file: file.stat().st_size)
    before = lost.stat()
    lost.write_bytes(bytes(before.st_size))
    os.utime(lost, ns=(before.st_atime_ns, before.st_mtime_ns))
    monkeypatch.setattr(weight_store, "_boot_mark", lambda: 2)
    assert_right(path, layers())
    restart()
    monkeypatch.setattr(weight_store, "_verified", None)
    assert_right(path, layers())


def refuse(*_, **__):
    raise OSError(errno.EROFS, "Read-only file system")


@pytest.mark.parametrize("has_scratch", [True, False])
def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, cache, monkeypatch, has_scratch):
    cache.write_text("not a folder")
    if not has_scratch:
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    model = shoal.load(save(layers(), tmp_path))
    assert (weights.blob_of(model.graph.nodes[0].inputs[1].value)._memory is None) == has_scratch
    assert_right(model, layers())


def test_a_disk_that_fills_in_the_middle_of_a_write_costs_only_time(tmp_path, cache):
    path, before = save(layers(), tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, before[1]))
    try:
        net = shoal.compile(path, ["CpuAcc"], threads=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    np.testing.assert_allclose(net.run(X)["y"], session(layers()).run(None, {"x": X})[0], atol=1e-4)
    assert not list(cache.rglob(".draft-*"))


def test_the_weights_used_least_recently_go_first(monkeypatch):
    monkeypatch.setattr(weight_store, "SIZE_LIMIT", 350)
    monkeypatch.setattr(weight_store, "_TRIM_BYTES", 0)
    store = weight_store.weight_store()
    a, b, c = (store.add([bytes([n]) * 100], 100).digest for n in range(3))
    assert store.find(a)
    store.add([bytes([9]) * 100], 100)
    assert [bool(store.find(digest)) for digest in (a, b, c)] == [True, False, True]


CHURN = """
import sys, numpy as np
from shoal.backends import weight_store
weight_store.SIZE_LIMIT, weight_store._TRIM_BYTES = 10 * 70_000, 0
store, held = weight_store.weight_store(), []
print(flush=True), input()
for number in np.random.default_rng(int(sys.argv[1])).integers(0, 30, 300):
    held = [*held[-2:], (number, store.put(np.full(70_000, number, np.uint8)))]
    assert all((np.asarray(blob) == n).all() and blob.nbytes == 70_000 for n, blob in held)
"""


def test_processes_that_fill_and_trim_one_cache_keep_their_weights(cache):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = [subprocess.Popen([sys.executable, "-c", CHURN, n], **pipes) for n in "123"]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    assert [(p.communicate()[0], p.returncode) for p in processes] == [(b"", 0)] * 3
    files = list((cache / "weights").iterdir())
    assert 5 < len(files) <= 10 + 3 * 3  # each spares what it holds
    assert all(hashlib.sha256(file.read_bytes()).hexdigest() == file.name for file in files)


ON_A_SMALL_DISK = """
import os, subprocess, sys, numpy as np, shoal
from shoal.backends.weight_store import weight_store
mount = lambda *options: subprocess.check_call(["mount", *options, os.environ["SHOAL_CACHE_DIR"]])
def run():
    with shoal.compile(sys.argv[1], ["CpuAcc"], threads=1) as net:
        return net.run(np.load(sys.argv[2]))["y"]
mount("-t", "tmpfs", "-o", "size=250k", "none")
assert weight_store().disk_room() == 0  # it is in memory
results = [run(), run()]
mount("-o", "remount,size=100m")
results.append(run())
mount("--bind", "-o", "ro", os.environ["SHOAL_CACHE_DIR"])
np.save(sys.argv[2], [*results, run()])
"""


def test_a_file_system_that_is_full_or_read_only_costs_only_time(tmp_path, cache):
    trial = subprocess.run([tool("unshare"), "--mount", "true"], capture_output=True)
    require(trial.returncode == 0, "namespaces cannot be made: that needs root")
    cache.mkdir()
    np.save(arrays := tmp_path / "arrays.npy", X)
    script = sys.executable, "-c", ON_A_SMALL_DISK, save(layers(), tmp_path), arrays
    ran = subprocess.run(["unshare", "--mount", *script], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    expected = session(layers()).run(None, {"x": X})
    np.testing.assert_allclose(np.load(arrays), expected * 4, atol=1e-4)


def test_a_prepared_model_needs_neither_its_file_nor_the_weight_store(tmp_path, cache, monkeypatch):
    CacheEntry("token").write(shoal.load(save(layers(), tmp_path / "m", True)), {})
    shutil.rmtree(tmp_path / "m")
    for version in shoal.__version__, "99.0":
        shutil.rmtree(cache / "weights")
        restart()
        monkeypatch.setattr(shoal, "__version__", version)
        assert_right(CacheEntry("token").read()[0], layers())
    shutil.rmtree(cache / "weights")
    restart()
    path = CacheEntry("token").path
    path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
    with pytest.raises(shoal.ModelError, match="is damaged"):
        CacheEntry("token").read()


def test_halves_and_parts_of_one_initializer_become_blobs_of_their_own():
    stacked = np.random.default_rng(0).standard_normal((160, 320)).astype(np.float16) / 16
    nodes = [
        helper.make_node("Cast", ["w"], ["wide"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Split", ["wide"], ["a", "b"], axis=1),
        helper.make_node("MatMul", ["x", "a"], ["h"]),
        helper.make_node("MatMul", ["h", "b"], ["y"]),
    ]
    proto = layers()
    proto.graph.ClearField("node"), proto.graph.ClearField("initializer")
    proto.graph.node.extend(nodes)
    proto.graph.initializer.append(numpy_helper.from_array(stacked, "w"))
    model = shoal.load(proto.SerializeToString())
    data, blobs = detached(model.graph, weights.Store())
    assert [blob.nbytes for blob in blobs.values()] == [160 * 160 * 4] * 2 and len(data) < 4000
    assert fingerprint(loads(data, blobs)) == fingerprint(model.graph)
    assert_right(model, proto)


@pytest.mark.parametrize("size", [1, 7, 100, 10_000])
def test_chunks_are_the_bytes_of_any_view(size):
    array = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6)
    for view in (
        array,
        array.T,
        array[::-1, 1:, ::2],
        np.broadcast_to(array[0, 0], (9, 6)),
        array[:0],
    ):
        assert b"".join(weights.chunks(view, size)) == view.tobytes()


PEAK = """
import sys, numpy as np, onnx, shoal
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
shoal.compile(sys.argv[1], ["CpuAcc"], threads=1).close()
before = peak()
net = shoal.compile(sys.argv[2], ["CpuAcc"], threads=1)
compiled = peak()
net.run(np.ones((2, 1024), np.float32))
print(compiled - before, peak() - before)
"""


def test_weights_are_in_memory_once_and_only_when_they_run(tmp_path):
    small, large = save(layers(), tmp_path / "s"), save(layers(24, 1024), tmp_path / "l")
    printed = subprocess.check_output([sys.executable, "-c", PEAK, small, large], text=True)
    compiled, ran = (int(growth) / large.stat().st_size for growth in printed.split())
    assert compiled < 0.4 and 0.7 < ran < 1.2
