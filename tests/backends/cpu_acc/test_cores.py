"""Caches, and chips with big and little cores, from made-up descriptions."""

import os
import threading
from dataclasses import replace

import numpy as np
import pytest

import shoal
from shoal import ops
from shoal.backends import CpuRef
from shoal.backends.conformance.case import Case
from shoal.backends.conformance.check import assert_same
from shoal.backends.cpu_acc import CpuAcc, backend, cores
from shoal.backends.cpu_acc.codegen.values import Value
from shoal.backends.cpu_acc.cores import ThreadGroup, choose_groups
from shoal.backends.cpu_acc.runtime import big_little, code_cache
from shoal.backends.cpu_acc.runtime.big_little import BigLittleProgram, little_share
from shoal.backends.cpu_acc.runtime.thread_pool import ThreadPool
from shoal.backends.cpu_acc.scheduling.row_tiling import Move, in_strips
from shoal.backends.cpu_acc.targets import AMPLE_CACHE, ANY_CORE
from shoal.backends.host.code_transfer import read_code, write_code
from shoal.backends.host.device import Device
from shoal.demo import MODEL

from support.chips import A53, A55, A72, A76, write_caches, write_cpu_info
from support.cluster import eventually
from support.needs import require

RK3588 = dict(enumerate([A55] * 4 + [A76] * 4))


@pytest.fixture
def chip(tmp_path, monkeypatch):
    def lay(parts, allowed=None):
        monkeypatch.setattr(cores, "CPU_INFO", write_cpu_info(tmp_path / "cpuinfo", parts))
        monkeypatch.setattr(cores, "CPUS", tmp_path)
        if (allowed := set(allowed or parts)) != os.sched_getaffinity(0):
            monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)

    return lay


def kibibytes(threads):
    return [group.core.cache_bytes >> 10 for group in choose_groups(threads)]


@pytest.mark.parametrize(
    ("caches", "parts"),
    [
        ([(1, "32K", "1"), (2, "256K", "f")], [256, 128, 64]),
        ([(2, "512K", "1"), (3, "2048K", "00000000,0000000f")], [1024, 1024, 512]),
        ([(1, "32K", "1"), (2, None, "f")], [512, 256, 128]),
        ([(2, "0K", "f")], [512, 256, 128]),
        ([], [512, 256, 128]),
    ],
)
def test_threads_divide_the_reported_caches_or_else_the_usual(chip, tmp_path, caches, parts):
    chip(dict.fromkeys(range(4), A53))
    write_caches(tmp_path, range(4), *caches)
    assert [kibibytes(threads) for threads in (1, 2, 4)] == [[part] for part in parts]


@pytest.mark.parametrize(
    ("allowed", "threads", "expected"),
    [
        (None, 8, [("a76", 4, {4, 5, 6, 7}), ("a55", 4, {0, 1, 2, 3})]),
        (None, 5, [("a76", 4, {4, 5, 6, 7}), ("a55", 1, {0, 1, 2, 3})]),
        (None, 3, [("a76", 3, {4, 5, 6, 7})]),
        ({0, 7}, 4, [("a76", 3, {7}), ("a55", 1, {0})]),
        ({0, 1}, 2, [("a55", 2, set())]),
        ({6, 7}, 2, [("a76", 2, set())]),
    ],
)
def test_big_cores_come_first_within_the_affinity_mask(chip, allowed, threads, expected):
    chip(RK3588, allowed)
    assert [(t.core.name[-3:], t.threads, t.cpus) for t in choose_groups(threads)] == expected


def test_boards_are_of_one_kind_only_if_all_their_code_is(chip):
    def kind(*parts):
        chip(dict(enumerate(parts)))
        return CpuAcc(len(parts)).code_kind

    chips = [(A76, A55), (A76, A53), (A72, A55), (A76, A76), (A55, A55)]
    assert len({kind(*parts) for parts in chips}) == len(chips)
    assert kind(A55, A76) == kind(A76, A55)


@pytest.mark.parametrize(
    ("items", "slowness", "share"), [(0, 3, 0), (1, 1, 0), (8, 3, 0), (20, 4, 4), (64, 3, 16)]
)
def test_little_cores_take_only_what_ends_a_batch_sooner(items, slowness, share):
    assert little_share(items, 4, 4, slowness) == share


def test_the_share_follows_the_measured_speed(monkeypatch):
    def timed(seconds, items):
        shares.append((seconds, len(items)))
        return list(items), seconds * len(items)

    monkeypatch.setattr(big_little, "_timed", timed)
    program, shares = BigLittleProgram((1, 2), [ThreadGroup(ANY_CORE, 1)] * 2), []
    for _ in range(10):
        assert program.batch(range(30)) == list(range(30))
    counts = [count for seconds, count in shares if seconds == 2]
    assert (counts[0], counts[-1]) == (6, 10)


def block(dtype):
    def drawing(s):
        y = s.layer(ops.Conv(), s.data((1, 56, 56, 24)), (96, 1, 1, 24))
        y = s.layer(ops.Conv(padding="same", groups=96), y, (96, 3, 3, 1))
        y = s.layer(ops.Conv(), y, (160, 1, 1, 96))
        return s.layer(ops.Conv((2, 2)), y, (128, 2, 2, 160))

    return Case("block", dtype, drawing)


@pytest.fixture
def runs(monkeypatch):
    """For each native call, its group, its count of items, and the CPUs that its caller may use."""
    calls, run = [], ThreadPool.run

    def spy(pool, task_list, arrays, items):
        calls.append((pool.group, items, os.sched_getaffinity(0)))
        return run(pool, task_list, arrays, items)

    monkeypatch.setattr(ThreadPool, "run", spy)
    return calls


@pytest.fixture
def two_kinds(chip, monkeypatch):
    """This machine's first CPU stands for a little core, and the others for big ones."""
    little, *big = sorted(os.sched_getaffinity(0))
    require(bool(big), "it takes two CPUs")
    monkeypatch.setattr(Value, "pinned", lambda value, *_: value)  # it names Arm's registers
    chip({little: A55, **dict.fromkeys(big, A76)})
    return CpuAcc(len(big) + 1), little


def test_little_cores_take_whole_items_with_their_own_code(two_kinds, runs):
    (cpu_acc, little), case, allowed = two_kinds, block("int8"), os.sched_getaffinity(0)
    program, items = cpu_acc.compile(case.graph), case.items(cpu_acc.batch_width)
    expected = [program(*item) for item in items]
    assert_same(expected[0], CpuRef().compile(case.graph)(*items[0]))
    assert {group.core.name for group, _, _ in runs} == {"cortex-a76"}
    assert np.array_equal(program.batch(items), expected)
    assert [run[1:] for run in runs if run[0].core.name == "cortex-a55"] == [(1, {little})]
    assert program._little._linked._functions.keys().isdisjoint(program._big._linked._functions)
    assert os.sched_getaffinity(0) == allowed


def test_map_makes_batches_that_little_cores_can_help_with(two_kinds, runs):
    with shoal.compile(MODEL, [two_kinds[0]], threads=2) as net:
        (tensor,) = net.inputs
        list(net.map([np.zeros([n or 1 for n in tensor.shape], tensor.dtype)] * 500))
    assert {group.core.name for group, _, _ in runs} == {"cortex-a76", "cortex-a55"}


def test_large_weights_exist_once(two_kinds, monkeypatch):
    monkeypatch.setattr(big_little, "machine_memory", lambda: 1 << 20)
    program = two_kinds[0].compile(block("int8").graph)
    assert program._little._linked._starts == program._big._linked._starts


def test_another_board_gets_the_code_of_both_kinds(two_kinds, monkeypatch, tmp_path):
    giver, graph = two_kinds[0], block("int8").graph
    giver.compile(graph)
    code = read_code(Device(giver), graph)
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "other"))
    taker = CpuAcc(giver.threads)
    write_code(Device(taker), code)
    monkeypatch.setattr(code_cache, "compile_object", None)
    monkeypatch.setattr(backend, "lower", None)
    assert isinstance(taker.compile(graph), BigLittleProgram)


def on_group(monkeypatch, threads, cache_bytes, cpus=frozenset()):
    group = ThreadGroup(replace(ANY_CORE, cache_bytes=cache_bytes), threads, cpus)
    monkeypatch.setattr(backend, "choose_groups", lambda _: [group])
    return CpuAcc(threads)


def test_workers_stay_on_their_kind_of_core(monkeypatch):
    cpus, case = frozenset([max(os.sched_getaffinity(0))]), block("int8")
    before, cpu_acc = set(threading.enumerate()), on_group(monkeypatch, 2, AMPLE_CACHE, cpus)
    cpu_acc.compile(case.graph).batch(case.items(2))
    (worker,) = set(threading.enumerate()) - before
    eventually(lambda: os.sched_getaffinity(worker.native_id) == cpus)
    cpu_acc.close()


@pytest.mark.parametrize(("cache_bytes", "calls"), [(128 << 10, [0] * 4), (AMPLE_CACHE, [4])])
def test_threads_share_an_item_where_their_cache_is_small(monkeypatch, runs, cache_bytes, calls):
    case = block("float32")
    on_group(monkeypatch, 2, cache_bytes).compile(case.graph).batch(case.items(4))
    assert [items for _, items, _ in runs] == calls


def test_threads_keep_whole_items_where_most_would_wait(monkeypatch, runs):
    def drawing(s):
        return s.op(ops.Softmax(1), s.data((1, 100_000)))

    case = Case("one task", "float32", drawing)
    monkeypatch.setattr("shoal.backends.cpu_acc.runtime.program._WORTH_SHARING", 0)
    on_group(monkeypatch, 2, 1).compile(case.graph).batch(case.items(2))
    assert [items for _, items, _ in runs] == [2]


def long_sum(s):
    return s.layer(ops.Conv(), s.data((1, 5, 5, 40_000)), (16, 1, 1, 40_000))


@pytest.mark.parametrize("case", [block("float32"), Case("long", "float32", long_sum)])
def test_the_size_of_the_cache_changes_no_bit(monkeypatch, case):
    (item,) = case.items(1)
    sizes = 32 << 10, 128 << 10, AMPLE_CACHE
    results = [on_group(monkeypatch, 1, size).compile(case.graph)(*item) for size in sizes]
    assert all(np.array_equal(result, results[0]) for result in results)


def test_rows_move_only_when_their_window_is_full():
    schedule = CpuAcc(1).build(block("float32").graph, winograd=False)
    calls = next(calls for calls, *_ in schedule.chains if len(calls) > 1)

    def moved(room):
        task, end = in_strips(calls, (0, calls[-1].rows), calls[-1].grain, 0, room)
        assert not room or end <= room + 64 * len(calls)
        return sum(step.nbytes for step in task if isinstance(step, Move))

    assert moved(0) > 2 * moved(1 << 20)
    assert moved(0) > moved(1 << 30) == 0
