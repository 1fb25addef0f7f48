"""Items that are many calls of the model, on every kind of lane."""

import time
import tracemalloc

import numpy as np
import pytest

import shoal
from shoal.backends.host import parts
from shoal.backends.host.hooks import FanOut

from support.cluster import chain, fork, numbered, plugin


def counted(count):
    """Part 3 cannot be made, and an item breaks after 1,500 parts."""
    reused = np.zeros((1, 8), np.float32)
    for number in range(count):
        if number == 1500:
            raise ValueError("too many")
        reused[:] = number
        yield number, shoal.InputError("no 3") if number == 3 else shoal.Prepared(reused, -number)


def summed(outputs, context):
    return float(outputs["y"].sum()), context


def results(network, counts, split=counted, **options):
    hooks = {"preprocess": FanOut(split, network.inputs), "postprocess": summed}
    return [
        [(label, getattr(made, "message", made)) for label, made in item]
        for item in network.map(counts, **hooks, **options)
    ]


def expected(model, counts):
    outputs = shoal.compile(model, ["CpuRef"]).map(numbered(min(max(counts), 1500)))
    whole = [(n, "no 3" if n == 3 else summed(made, -n)) for n, made in enumerate(outputs)]
    return [[*whole, (None, "ValueError: too many")][:count] for count in counts]


@pytest.fixture(params=["in process", "on actors"])
def prepare(request, tmp_path):
    def prepare(model, backends=None, **lines):
        path = plugin(tmp_path, "Npu", **lines)
        if request.param == "in process":
            return shoal.compile(model, backends, plugins=[path])
        runtime = request.getfixturevalue("runtime")
        runtime.plug(path)
        return runtime.prepare(model, backends, preference="low_power")

    return prepare


@pytest.mark.parametrize("model", [chain(), fork()], ids=["chain", "fork"])
def test_parts_cross_the_stages_of_a_lane(prepare, model):
    network = prepare(model, ["Npu", "CpuRef"], supports="node.name in ('n0', 'n2', 'left')")
    counts = [2, 0, 1600, 5, 0]
    assert results(network, counts) == expected(model, counts)
    calls = 2 + 1499 + 4  # without each fourth part, and those after the error
    assert network.stats().items_by_backend == {"Npu": calls, "CpuRef": calls}


@pytest.mark.parametrize("running", ["", "return [arrays[0] * 0]"], ids=["right", "wrong"])
def test_a_plug_in_is_checked_even_if_the_last_items_have_no_parts(prepare, running):
    network = prepare(chain(), running=running, attributes="device_type = 'accelerator'")
    counts = [9] * 20 + [0] * 20
    assert results(network, counts) == expected(chain(), counts)
    assert bool(network.rejected) == bool(running)
    assert running or network.stats().items_by_backend["Npu"]


def test_the_time_limit_is_for_each_part(monkeypatch):
    def slow(count):
        for number, made in counted(count):
            time.sleep(60 if number == 12 else 0.1)
            yield number, made

    monkeypatch.setattr(parts, "ROUND_SECONDS", 0)
    (found,) = results(shoal.compile(chain(), ["CpuRef"]), [20], slow, hook_timeout=1)
    assert found == [*expected(chain(), [12])[0], (None, "preprocess timed out after 1 s")]


def test_only_one_round_is_in_memory():
    def large(count):
        return ((n, np.ones((2**15, 8), np.float32)) for n in range(count))  # 1 MB

    network = shoal.compile(chain(1, rows=2**15), ["CpuRef"])
    tracemalloc.start()
    (found,) = results(network, [300], large)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(found) == 300
    assert peak < 6 * parts.ROUND_BYTES
