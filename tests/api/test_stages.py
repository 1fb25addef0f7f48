"""A network that is cut across actors."""

import os
import subprocess
import sys

import numpy as np
import pytest
import ray

import shoal
from shoal.cluster.driver import batch_call

from support.cluster import assert_same, chain, fork, numbered, plugin
from support.needs import ROOT


@pytest.fixture(scope="module")
def split(embedded_ray, tmp_path_factory):
    """A runtime with a device that takes an arbitrary subset of nodes."""
    with shoal.Runtime() as runtime:
        wanted = "node.name in ('n0', 'n2', 'n3', 'left')"
        runtime.plug(plugin(tmp_path_factory.mktemp("split"), "Picky", supports=wanted))
        yield runtime


def expected(model, items):
    return list(shoal.compile(model, ["CpuRef"]).map(items))


def test_a_cut_changes_no_result(split):
    model, items = chain(6), numbered(50)
    net = split.prepare(model, ["Picky", "CpuRef"])
    assert_same(list(net.map(items)), expected(model, items))
    assert [backend for _, backend in net.placement] == [
        "Picky", "CpuRef", "Picky", "Picky", "CpuRef", "CpuRef",
    ]  # fmt: skip
    assert net.stats().items_by_backend == {"Picky": 50, "CpuRef": 50}
    assert {(f.node, f.refused_by, f.reason) for f in net.fallbacks} == {
        (node, "Picky", "not its kind of node") for node in ("n1", "n4", "n5")
    }


def test_tensors_between_stages_never_reach_the_driver(split, monkeypatch):
    fetched, future = [], batch_call.BatchCall.returned
    monkeypatch.setattr(
        batch_call.BatchCall, "returned", lambda s, p: (fetched.append(p), future(s, p))
    )
    gets = []
    monkeypatch.setattr(ray, "get", lambda *a, **k: gets.append(a))
    net = split.prepare(chain(2, rows=8192), ["Picky", "CpuRef"])
    net.run(np.ones((8192, 8), np.float32))
    monkeypatch.undo()
    (data,) = fetched
    assert list(data.columns) == ["y"] and not gets
    assert [span.backend for _, span in sorted(data.spans.items())] == ["Picky", "CpuRef"]


def test_hooks_run_at_the_ends_of_a_lane(split):
    def decode(number):
        if number == 3:
            raise ValueError("no three")
        return shoal.Prepared(np.full(8, number, np.float32), f"item {number}")

    def summary(outputs, context):
        return context, outputs["y"][0, 0], outputs["z"][0, 0]

    net = split.prepare(fork(), ["Picky", "CpuRef"])
    results = list(net.map(range(20), "return", preprocess=decode, postprocess=summary))
    failed = results.pop(3)
    assert (failed.index, str(failed)) == (3, "ValueError: no three")
    assert results == [(f"item {n}", 5 * n + 2, 2 * n + 1) for n in range(20) if n != 3]
    assert (net.stats().items, net.stats().failed) == (19, 1)


def test_branches_and_batches_run_at_once(split, tmp_path):
    """Each device finishes an item only when the other has begun one, or it would wait for ever."""

    def meeting(own, other):
        return (
            f"open(f'{tmp_path}/{own}{{number}}', 'w')\n"
            f"while not os.path.exists(f'{tmp_path}/{other}'): time.sleep(0.01)"
        )

    ahead = "left{number + (number == 2)}"  # Right also holds item 2 until Left has item 3
    split.plug(plugin(tmp_path, "Left", "node.name == 'left'", meeting("left", "right{number}")))
    split.plug(plugin(tmp_path, "Right", "node.name == 'right'", meeting("right", ahead)))
    net, items = split.prepare(fork(), ["Left", "Right", "CpuRef"], batch_size=1), numbered(4)
    requests = [net.submit(item) for item in items]
    assert_same([request.result(60) for request in requests], expected(fork(), items))


TWO_BOARDS = """
import ray, shoal
from shoal.cluster.auth.address import Address
from shoal.cluster.ray_runtime.resources import node_resources
from shoal.cluster.ray_runtime.node import Role, running_node
from support.cluster import assert_same, chain, eventually, numbered

model, items = chain(width=256), numbered(20, width=256)
with shoal.Runtime() as runtime:
    head = Address.parse(ray.get_runtime_context().gcs_address)
    with running_node(Role.BOARD, head, node_resources(), name="second"):
        eventually(lambda: len(runtime.boards) == 2)
        net = runtime.prepare(model, ["CpuRef"])
        assert_same(list(net.map(items)), list(shoal.compile(model, ["CpuRef"]).map(items)))
        print(*(len(stage.nodes) for stage in net.plan.lanes[0].stages))
        print(*net.stats().items_by_board.values())
"""


def test_a_model_that_fits_no_board_runs_over_two():
    settings = {"SHOAL_MEMORY_LIMIT": "600000", "PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-c", TWO_BOARDS]
    said = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert said.stdout.splitlines() == ["2 2", "20 20"], said.stderr
