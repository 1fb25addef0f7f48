"""Whole subgraphs: chains of strips, threads, memory, and the disk cache."""

import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import ops
from shoal.backends import CpuRef
from shoal.backends.cache import DiskCache
from shoal.backends.conformance.case import Case
from shoal.backends.conformance.check import assert_same
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.codegen.code import Code
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.runtime import code_cache
from shoal.backends.cpu_acc.scheduling import layer_fusion
from shoal.graph.builder import Builder
from shoal.testing import cases, check_backend

from support.needs import corpus
from support.odd_cases import odd_cases


@pytest.fixture(autouse=True)
def all_work_is_shared(monkeypatch):
    """Otherwise it depends on this CPU's instructions whether these small graphs use threads."""
    monkeypatch.setattr("shoal.backends.cpu_acc.runtime.program._WORTH_SHARING", 0)


def tower(s):
    """Layers that each feed only the next, with windows of random reach."""
    y = s.data((1, *s.random.integers(70, 100, 2).tolist(), 3))
    for _ in range(6):
        channels, kind = y.dims[-1], s.random.integers(5)
        taps, stride, spacing = s.random.integers(1, [5, 3, 3]).tolist()
        dilation = (spacing, 1)
        if kind == 0:
            y = s.layer(
                ops.Conv((stride, 1), dilation, "same", channels), y, (channels, taps, 3, 1)
            )
        elif kind == 1:
            y = s.op(
                ops.MaxPool((taps, 2), (stride, 1), (), "same"), y, quantization=y.quantization
            )
        elif kind == 2:
            y = s.layer(ops.Conv(padding="same"), y, (16, 3, 3, channels))
        else:
            y = s.layer(ops.Conv((stride, 1)), y, (s.random.integers(8, 40), 1, 1, channels))
    return y


@pytest.mark.parametrize("seed", range(12))
def test_strips_give_the_same_results(seed, monkeypatch, tmp_path):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(layer_fusion, "_SMALLEST_INTERMEDIATE", 0)
    monkeypatch.setattr(
        layer_fusion, "_STRIP_BYTES", (30_000 + 4000 * seed) // (1 + 3 * (seed % 2))
    )
    case = Case(f"tower/{seed}", ["float32", "int8"][seed % 2], tower)
    backend = CpuAcc(threads=1 + seed % 3)
    steps = lower(case.graph, Steps(backend.target)).steps
    assert any(
        len(c.steps) > 1 and c.strip < steps[c.steps[-1]].extent.rows
        for c in layer_fusion.find_chains(steps, backend.target.core.cache_bytes)
    )
    assert check_backend(backend, [case])


@pytest.fixture(scope="module")
def block():
    """An inverted residual."""

    def drawing(s):
        x = s.data((1, 56, 56, 24))
        y = s.layer(ops.Conv(clamp=(0.0, 6.0)), x, (144, 1, 1, 24))
        y = s.layer(ops.Conv(padding="same", groups=144), y, (144, 3, 3, 1))
        y = s.op(ops.Add(), s.layer(ops.Conv(), y, (24, 1, 1, 144)), x)
        return [y, s.op(ops.Mean((1, 2)), y)]

    case = Case("block", "int8", drawing)
    items = case.items(5)
    return case.graph, items, [CpuRef().compile(case.graph)(*item) for item in items]


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_any_number_of_threads_gives_the_same_bits(block, threads):
    graph, items, expected = block
    program, before = CpuAcc(threads).compile(graph), set(threading.enumerate())
    program(*items[0])
    assert len(set(threading.enumerate()) - before) == threads - 1
    for _ in range(5):
        for results in [program(*item) for item in items], program.batch(items):
            for ours, exact in zip(results, expected, strict=True):
                assert_same(ours, exact)


def test_callers_may_share_a_program(block):
    graph, items, expected = block
    program = CpuAcc(2).compile(graph)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda item: program(*item), items * 8)
        for ours, exact in zip(results, expected * 8, strict=True):
            assert_same(ours, exact)


def test_a_batch_may_be_longer_than_the_task_runners_tables():
    (case,) = cases("dense/row/int8")
    items, program = case.items(2501), CpuAcc(2).compile(case.graph)
    assert np.array_equal(program.batch(items), [program(*item) for item in items])


def test_closing_ends_the_workers(block):
    backend, before = CpuAcc(3), set(threading.enumerate())
    backend.compile(block[0])(*block[1][0])
    workers = set(threading.enumerate()) - before
    backend.close()
    assert [worker.is_alive() for worker in workers] == [False, False]


def test_the_widest_tensor_of_a_block_never_exists(block):
    assert CpuAcc(1).compile(block[0]).working_bytes < 56 * 56 * 144


def test_a_profile_names_every_node(block):
    graph, items, _ = block
    times = CpuAcc(1).compile(graph).profile(*items[0])
    assert [name for names, _ in times for name in names] == [node.name for node in graph.nodes]


def test_arrays_of_another_size_or_number_never_reach_a_kernel(block):
    graph, ((x,), *_), _ = block
    program = CpuAcc(2).compile(graph)
    for arrays in [x[:, 1:]], [x.astype(np.int16)], [x, x], []:
        with pytest.raises(shoal.InputError, match="shapes and types"):
            program(*arrays)
        with pytest.raises(shoal.InputError, match="shapes and types"):
            program.batch([[x], arrays])


def test_inputs_need_not_be_dense_arrays(block):
    graph, ((x,), *_), (expected, *_) = block
    program = CpuAcc(2).compile(graph)
    for given in np.asfortranarray(x), np.ma.array(x), memoryview(x):
        assert_same(program(given), expected)
        assert_same(program.batch([[x], [given]])[1], expected)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """An empty cache, and the sources that LLVM has been given since."""
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))
    sources, original = [], code_cache.compile_object
    monkeypatch.setattr(
        code_cache, "compile_object", lambda s, t: sources.append(s) or original(s, t)
    )
    return sources


def test_a_second_compile_comes_from_the_disk(compiles):
    assert check_backend(CpuAcc(1), odd_cases(3))
    compiles.clear()
    assert check_backend(CpuAcc(2), odd_cases(3))
    assert not compiles


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
def test_any_damaged_entry_is_rebuilt(compiles, harm, monkeypatch):
    case = cases("dense/odd/int8")
    assert check_backend(CpuAcc(1), case)
    for path in sorted(DiskCache("cpu").folder.iterdir()):
        data = path.read_bytes()
        path.write_bytes(data[:9] if harm == "truncate" else bytes([data[0] ^ 1]) + data[1:])
        if harm == "delete":
            path.unlink()
        assert check_backend(CpuAcc(1), case)
        # A function may come back in another object file, so not every entry is as it was.
        compiles.clear()
        with monkeypatch.context() as patch:
            patch.setattr(CpuAcc, "build", None)
            assert check_backend(CpuAcc(1), case)
        assert not compiles


def test_names_never_reach_the_source():
    def sources(name):
        builder = Builder()
        with builder.scope(name, ()):
            y = builder.apply(ops.Neg(), builder.input(f"{name} x", (4,), np.float32))
        steps, *_ = lower(builder.finish({f"{name} y": y}), Steps(CpuAcc().target, False))
        return [step.source for step in steps]

    assert sources('"\n} ; ') == sources("plain") != []


def test_a_cache_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert check_backend(CpuAcc(2), cases("conv/3x3/int8"))


def test_the_cache_is_private_and_drops_what_was_used_least(compiles):
    cache = DiskCache("test", limit=10_000)
    for number in range(30):
        cache.put(str(number), bytes(1000))
    assert sum(path.stat().st_size for path in cache.folder.iterdir()) <= 10_000
    assert (cache.get("0"), cache.get("29")) == (None, bytes(1000))
    assert cache.folder.stat().st_mode & 0o077 == 0


def test_short_processes_seldom_list_the_cache_and_still_bound_it(compiles, monkeypatch):
    listed, real = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: listed.append(folder) or real(folder))
    for number in range(1000):
        (cache := DiskCache("test", limit=50_000)).put(str(number), bytes(100))
    assert len(listed) < 60
    assert sum(path.stat().st_size for path in cache.folder.iterdir()) < 60_000


def test_cached_detection_needs_no_numba():
    path = corpus("models", "tfs_ssd_mobilenet_v1_coco_uint8.tflite")
    shoal.compile(path, ["CpuAcc"]).close()
    script = (
        "import shoal, sys, numpy\n"
        "net = shoal.compile(sys.argv[1], ['CpuAcc'])\n"
        "print(len(net.run(numpy.zeros((300, 300, 3), 'u1'))), 'numba' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert done.stdout.split() == ["4", "False"], done.stderr


def returning(number, target):
    code = Code(target, parameters=0)
    code.leave(code.number(number).at_most(1000))  # each declares the same intrinsic
    return code.text()


@pytest.mark.parametrize(("threads", "files"), [(1, 2), (4, 4)])
def test_functions_share_object_files_and_are_found_alone(compiles, threads, files):
    target = CpuAcc(1).target
    sources = [returning(number, target) for number in range(50)]
    code_cache.CodeCache(target).add_functions(sources, threads)
    assert len(compiles) == files
    for number, source in enumerate(sources):
        function = code_cache.CodeCache(target).function_for(source)
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(function.address)() == number
    assert len(compiles) == files
