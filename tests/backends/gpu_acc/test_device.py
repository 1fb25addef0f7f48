"""Finding a device, moving batches through it, and going on when it is full or gone."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyopencl as cl
import pytest

import shoal
from shoal.backends import CpuRef, DeviceLost, Unavailable
from shoal.backends.conformance.check import assert_same
from shoal.backends.gpu_acc import GpuAcc, device_count, discovery, gpu, program
from shoal.backends.gpu_acc.gather import gather
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.testing import cases

from support.cluster import as_model
from support.opencl import assert_passes, gpu_acc, one_program

(CASE,) = cases("dense/row/int8")
ITEMS = CASE.items(23)
EXPECTED = [CpuRef().compile(CASE.graph)(*item) for item in ITEMS]


@pytest.fixture(scope="module")
def backend():
    backend = gpu_acc()
    with one_program(backend, [CASE.graph]):
        yield backend


def assert_all_right(results):
    for result, expected in zip(results, EXPECTED, strict=True):
        assert_same(list(result.values()) if isinstance(result, dict) else result, expected)


def failing(code):
    def fail(*_, **__):
        raise cl.RuntimeError(cl._cl._ErrorRecord("clMock", code, "as a driver would"))

    return fail


def offer(monkeypatch, *platforms):
    """Each platform is a list of its devices' names, which start with their type."""

    def device(name):
        kind = getattr(cl.device_type, name[:3])
        version = "OpenCL 1.1" if "old" in name else f"OpenCL 3.0 {name}"
        made = Mock(type=kind, available=True, compiler_available=True, version=version)
        made.name = name
        return made

    def program(devices, _):
        fails = "outdated" in devices[0].name
        return Mock(build=failing(cl.status_code.BUILD_PROGRAM_FAILURE)) if fails else Mock()

    found = [SimpleNamespace(get_devices=lambda p=p: list(map(device, p))) for p in platforms]
    broken = SimpleNamespace(get_devices=failing(cl.status_code.OUT_OF_HOST_MEMORY))
    monkeypatch.setattr(cl, "get_platforms", lambda: [broken, *found])
    monkeypatch.setattr(cl, "Context", list)
    monkeypatch.setattr(cl, "Program", program)
    monkeypatch.setattr(discovery, "may_have_gpu", lambda: True)


def test_a_board_with_no_gpu_loads_no_driver(tmp_path):
    script = f"""
import sys
from pathlib import Path
from shoal.backends.gpu_acc import device_count, discovery
discovery.DEVICES = Path({str(tmp_path)!r})
print(device_count(), "pyopencl" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 False\n"


def test_a_cpu_device_serves_only_by_name_and_where_there_is_no_gpu(monkeypatch):
    offer(monkeypatch, ["CPU a"], ["CPU b", "GPU old"])
    assert (device_count(), device_count(named=True)) == (0, 1)
    offer(monkeypatch, ["CPU a"], ["GPU x", "GPU x"], ["GPU x", "GPU y"])
    assert [d.name for d in discovery.find_devices(named=True)] == ["GPU x", "GPU x", "GPU y"]
    with pytest.raises(Unavailable, match="no device 3"):
        GpuAcc(device=3)


def test_pocl_with_no_linker_is_refused_before_it_can_abort(monkeypatch, tmp_path):
    offer(monkeypatch, ["CPU PoCL"])
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="binutils"):
        GpuAcc(named=True)


def test_a_cpu_driver_that_can_build_nothing_gives_way_to_one_that_can(monkeypatch):
    offer(monkeypatch, ["CPU outdated"], ["CPU a"])
    assert [d.name for d in discovery.find_devices(named=True)] == ["CPU a"]
    offer(monkeypatch, ["CPU outdated"])
    with pytest.raises(Unavailable, match="CPU outdated cannot build a kernel"):
        GpuAcc(named=True)


def test_with_no_driver_it_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", failing(cl.status_code.PLATFORM_NOT_FOUND_KHR))
    with pytest.raises(Unavailable, match=r"no OpenCL driver.*libmali"):
        GpuAcc(named=True)


@pytest.mark.parametrize(
    ("name", "memory", "extensions", "tiling", "dot"),
    [
        ("Mali-G610 r0p0", "GLOBAL", "cl_arm_integer_dot_product_int8", "blocks", "arm"),
        ("Mali-G52 (Panfrost)", "LOCAL", "", "blocks", "none"),
        ("Mali-G610 (Panfrost) 25.0.7", "LOCAL", "cl_khr_integer_dot_product", "blocks", "none"),
        ("Mali-G610 (Panfrost) 26.1.2", "LOCAL", "cl_khr_integer_dot_product", "blocks", "khr"),
        ("NVIDIA H100", "LOCAL", "cl_nv_device_attribute_query", "tiles", "ptx"),
    ],
)
def test_the_family_follows_from_the_device(name, memory, extensions, tiling, dot):
    device = SimpleNamespace(
        name=name,
        local_mem_type=getattr(cl.device_local_mem_type, memory),
        extensions=extensions,
        version="OpenCL 3.0",
        driver_version=name.split()[-1],
        compute_capability_major_nv=9,
        compute_capability_minor_nv=0,
        max_compute_units=4,
        max_work_group_size=256,
        local_mem_size=32768,
    )
    target = gpu.target_of(device, None, fp16=False)
    assert (target.tiling, target.dot) == (tiling, dot)


@pytest.mark.parametrize("is_unified", [True, False])
def test_long_batches_from_many_threads_keep_their_order(backend, is_unified, monkeypatch):
    monkeypatch.setattr(backend.gpu, "is_unified", is_unified)
    monkeypatch.setattr(program, "WORKSPACE_BYTES", 400)  # five items
    compiled = backend.compile(CASE.graph)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(compiled.batch, [ITEMS] * 6):
            assert_all_right(results)
    assert compiled.batch([]) == []


@pytest.mark.parametrize("size", [1, 15, 16, 37, 1000, 300_001])
def test_gathering_equals_stacking_and_writes_nothing_else(size):
    values = np.random.default_rng(size).random((size, 5), np.float32)
    arrays = [*values.T[:3], values[:, 3].astype(np.float64), values[:, 4].copy()[None]]
    memory = np.full((7, size), -1, np.float32)
    gather(memory[1:6], arrays)
    np.testing.assert_array_equal(memory, np.pad(values.T, [(1, 1), (0, 0)], constant_values=-1))
    for wrong in (arrays[1:], [np.zeros(size + 1)] * 5):
        with pytest.raises(ValueError, match="cannot reshape"):
            gather(memory[1:6], wrong)


def test_a_batch_is_one_launch_for_each_layer(backend, monkeypatch):
    launches, real = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: launches.append(a) or real(*a))
    assert_all_right(backend.compile(CASE.graph).batch(ITEMS))
    assert len(launches) == 1


@pytest.mark.parametrize("tiling", ["blocks", "tiles"])
def test_long_launches_are_split(tiling, monkeypatch):
    chosen, backend = cases("conv/wide/float32", "softmax/beta/float32"), gpu_acc(tiling=tiling)
    monkeypatch.setattr(GpuTarget, "max_launch_work", 1)
    launches, real = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: launches.append(a) or real(*a))
    assert_passes(backend, chosen)
    assert all(size == group for _, _, size, group, _ in launches)
    assert any(first for *_, (first,) in launches)


def test_a_failed_kernel_does_not_return_the_last_result(backend, monkeypatch):
    def killed(queue, *_):
        event = cl.UserEvent(queue.context)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        return event

    compiled = backend.compile(CASE.graph)
    assert_same(compiled(*ITEMS[0]), EXPECTED[0])
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", killed)
    with pytest.raises(shoal.BackendError, match="failed"):
        compiled(*ITEMS[1])


def test_a_profile_names_the_nodes_of_each_launch(backend):
    ((names, seconds),) = backend.compile(CASE.graph).profile(*ITEMS[0])
    assert names == (CASE.graph.nodes[0].name,)
    assert seconds > 0


def limit_memory(backend, nbytes, monkeypatch):
    real, fail = backend.gpu.allocate, failing(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)
    monkeypatch.setattr(
        backend.gpu, "allocate", lambda size, **how: (fail if size > nbytes else real)(size, **how)
    )


def test_a_full_device_shrinks_the_batch(backend, monkeypatch, caplog):
    limit_memory(backend, 200, monkeypatch)
    assert_all_right(backend.compile(CASE.graph).batch(ITEMS))
    assert "out of memory: batches shrink to 2" in caplog.text


@pytest.mark.parametrize("is_full_at_first", [True, False])
def test_with_no_room_for_one_item_the_subgraph_moves(backend, is_full_at_first, monkeypatch):
    if is_full_at_first:
        limit_memory(backend, 0, monkeypatch)
    network = shoal.compile(as_model(CASE.graph), [backend, "CpuRef"])
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", failing(cl.status_code.OUT_OF_RESOURCES))
    assert_all_right(network.map(ITEMS))
    assert {owner for _, owner in network.placement} == {"CpuRef"}


def test_a_lost_device_loses_no_item(backend, monkeypatch):
    compiled = backend.compile(CASE.graph)
    network = shoal.compile(as_model(CASE.graph), [backend, "CpuRef"])
    results = [network.run(ITEMS[0])]
    for call in ("enqueue_nd_range_kernel", "enqueue_copy"):
        monkeypatch.setattr(cl, call, failing(cl.status_code.OUT_OF_RESOURCES))
    with pytest.raises(DeviceLost, match="no longer responds"):
        compiled.batch(ITEMS)
    assert_all_right([*results, *network.map(ITEMS[1:])])
    assert network.stats().items_by_backend == {"GpuAcc": 1, "CpuRef": 22}


def test_a_bad_index_fails_its_own_item_alone():
    (case,), backend = cases("gather/embedding/float32"), gpu_acc()
    items = case.items(9)
    items[6] = [np.full_like(items[6][0], 99)]
    with one_program(backend, [case.graph]):
        results = list(shoal.compile(as_model(case.graph), [backend]).map(items, errors="return"))
    assert [at for at, result in enumerate(results) if isinstance(result, Exception)] == [6]


@pytest.mark.usefixtures("backend")
def test_an_actor_runs_it(runtime):
    with runtime.prepare(as_model(CASE.graph), backends=["GpuAcc"]) as network:
        assert_all_right(network.map(ITEMS))
        assert network.stats().items_by_backend == {"GpuAcc": len(ITEMS)}
