"""What holds for a network in this process and on actors alike."""

import io
import os
import subprocess
import sys
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import shoal
from shoal.backends.host.registry import SHIPPED, shipped_class

from support.cluster import assert_same, chain, numbered, plugin
from support.needs import ROOT

MODEL, DYNAMIC = chain(), chain(rows=None)
reference = shoal.compile(DYNAMIC, ["CpuRef"])


@pytest.fixture(scope="module")
def shared(embedded_ray):
    with shoal.Runtime(threads=2) as runtime:
        yield runtime


@pytest.fixture(params=["in process", "on actors"])
def open_network(request):
    def local(model, backends, plugins=()):
        return shoal.compile(model, backends, threads=2, plugins=plugins)

    def remote(model, backends, plugins=()):
        runtime = request.getfixturevalue("shared")
        for path in plugins:
            runtime.plug(path, replace=True)
        return runtime.prepare(model, backends)

    return local if request.param == "in process" else remote


def rows(count, number=1):
    return np.full((count, 8), number, np.float32)


TOO_TALL = "(graph.inputs[0].shape[0] or 0) > 4"
REFUSALS = {
    "in supports": {"supports": "(node.inputs[0].shape[0] or 0) <= 4"},
    "in compile": {"compiling": f"if {TOO_TALL}: raise MemoryError('too tall')"},
    "as it runs": {
        "attributes": "dynamic_shapes = True",
        "running": "if len(arrays[0]) > 4: raise MemoryError('too tall')",
    },
}


@pytest.mark.parametrize("how", REFUSALS)
def test_a_refusal_at_one_shape_moves_only_that_shape(open_network, tmp_path, how):
    net = open_network(DYNAMIC, ["Npu", "CpuRef"], [plugin(tmp_path, "Npu", **REFUSALS[how])])
    items = [rows(9)] * 30 + [rows(5 + n % 3 if n % 4 == 0 else 2, n) for n in range(200)]
    assert_same(list(net.map(items)), list(reference.map(items)))
    assert_same([net.run(rows(9))], [reference.run(rows(9))])
    stats = net.stats()
    assert stats.items_by_backend == {"Npu": 150, "CpuRef": 81} and not stats.failed
    assert {backend for _, backend in net.placement} == {"Npu"}
    assert {fallback.refused_by for fallback in net.fallbacks} == {"Npu"}


def test_a_refused_shape_keeps_its_context_and_fails_alone_with_no_other_backend(
    open_network, tmp_path
):
    path = plugin(tmp_path, "Npu", **REFUSALS["in supports"])
    hooks = {
        "preprocess": lambda count: shoal.Prepared(np.ones((count, 8), np.float32), count),
        "postprocess": lambda outputs, count: (count, len(outputs["y"])),
    }
    counts = [1, 9, 2, 7] * 10
    both = open_network(DYNAMIC, ["Npu", "CpuRef"], [path])
    assert list(both.map(counts, **hooks)) == [(count, count) for count in counts]
    results = list(open_network(DYNAMIC, ["Npu"], [path]).map(counts, "return", **hooks))
    assert results[::2] == [(count, count) for count in counts[::2]]
    assert all("at this shape: not its kind of node" in str(error) for error in results[1::2])


def test_a_backend_that_fails_on_everything_costs_no_item(open_network, tmp_path):
    path = plugin(tmp_path, "Npu", running="raise OSError('no bus')")
    net = open_network(MODEL, ["Npu", "CpuRef"], [path])
    assert_same(list(net.map(numbered(60))), list(reference.map(numbered(60))))
    assert net.stats().items_by_backend == {"CpuRef": 60}
    assert {fallback.reason for fallback in net.fallbacks} == {"Npu failed: OSError: no bus"}


Pair = namedtuple("Pair", "number frame")


@dataclass
class Holder:
    frame: object
    lock: object = None


WRAPPERS = {
    "tuple": (lambda frame: (0, frame), lambda item: item[1]),
    "nested": (lambda frame: {"frames": [Pair(0, frame)]}, lambda item: item["frames"][0].frame),
    "object": (Holder, lambda item: item.frame),
    "memoryview": (lambda frame: [frame.data], lambda item: np.asarray(item[0])),
    "beside a lock": (lambda frame: Pair(threading.Lock(), frame), lambda item: item.frame),
    "with a lock": (lambda frame: Holder(frame, threading.Lock()), lambda item: item.frame),
}


@pytest.mark.parametrize("form", WRAPPERS)
def test_map_copies_whatever_it_is_given(form):
    (wrap, unwrap), frame = WRAPPERS[form], rows(1)

    def camera():
        for number in range(300):
            frame[:] = number
            yield wrap(frame)

    results = shoal.compile(MODEL, ["CpuRef"]).map(camera(), preprocess=unwrap)
    assert_same(list(results), list(reference.map(numbered(300))))


def test_an_open_file_is_an_item_in_process(tmp_path):
    np.save(tmp_path / "x.npy", rows(1))
    with io.FileIO(tmp_path / "x.npy") as file:
        results = list(reference.map([file], preprocess=np.load))
    assert_same(results, [reference.run(rows(1))])


def test_a_hook_may_fill_the_same_array_again(open_network):
    def fill(number, frames={}):  # noqa: B006
        frame = frames.setdefault(threading.get_ident(), np.empty((1, 8), np.float32))
        frame[:] = number
        return frame

    results = open_network(MODEL, ["CpuRef"]).map(range(300), preprocess=fill)
    assert_same(list(results), list(reference.map(numbered(300))))


def test_each_item_of_a_batch_that_fails_whole_has_its_own_error(open_network):
    def decode(number):
        raise ValueError(f"bad {number}")

    hooks = {"preprocess": decode, "postprocess": lambda outputs, context: 0}
    errors = open_network(MODEL, ["CpuRef"]).map(range(50), "return", **hooks)
    assert all(f"ValueError: bad {n}" in str(error) for n, error in enumerate(errors))


def test_an_observer_that_raises_costs_no_item(open_network):
    net, trips = open_network(MODEL, ["CpuRef"]), []
    net.observe(lambda trip: 1 / 0)
    net.observe(trips.append)
    assert_same(list(net.map(numbered(20))), list(reference.map(numbered(20))))
    assert sum(trip.items for trip in trips) == 20


def test_submit_copies_its_item(open_network):
    net, x, requests = open_network(MODEL, ["CpuRef"]), rows(1), []
    for number in range(50):
        x[:] = number
        requests.append(net.submit(x))
    assert_same([request.result(60) for request in requests], list(reference.map(numbered(50))))


def test_a_plug_in_can_be_a_last_resort(tmp_path):
    path = plugin(tmp_path, "Npu", attributes="last_resort = True")
    net = shoal.compile(MODEL, ["CpuAcc", "Npu"], plugins=[path], unsupported=["n1"])
    assert dict(net.placement)["n1"] == "Npu"


@pytest.mark.parametrize("backend", SHIPPED)
def test_the_registry_agrees_with_the_class(backend):
    kind = shipped_class(backend)
    assert SHIPPED[backend][1:] == (kind.device_type, kind.last_resort)


FORKING = """
import os, sys, pytest, shoal
from support.cluster import chain, numbered

(item,) = numbered(1)
local = shoal.compile(chain(), threads=2)
list(local.map([item] * 500, preprocess=abs)), local.submit(item).result()
with shoal.Runtime() as runtime:
    net, buffer = runtime.prepare(chain(), ["CpuRef"]), runtime.allocate((1, 8))
    results = net.map([item] * 100_000)
    next(results)
    if not (child := os.fork()):
        for call in (
            lambda: net.run(item),
            lambda: net.map([item]),
            lambda: list(results),
            lambda: runtime.prepare(chain()),
            lambda: runtime.backends,
            buffer.read,
            shoal.Runtime,
        ):
            with pytest.raises(shoal.ClusterError, match="a forked process"):
                call()
        print(len(list(local.map([item] * 500, preprocess=abs))), *local.submit(item).result())
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    results.close()
    print(*runtime.prepare(chain(), ["CpuAcc"]).run(item))
"""


def test_a_forked_child_gets_errors_and_leaves_its_parent_whole():
    variables = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    variables["PYTHONPATH"] = str(ROOT / "tests")
    command = [sys.executable, "-c", FORKING]
    said = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    assert (said.returncode, said.stdout) == (0, "500 y\n7\ny\n"), said.stderr
    assert "Traceback" not in said.stderr
