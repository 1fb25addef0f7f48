"""A GPU's first compile takes up to a minute. Meanwhile the other devices work."""

import json
import os
import time
from dataclasses import asdict, replace

import pytest

import shoal
from shoal import demo
from shoal.api.remote import PreparedNetwork
from shoal.cluster.driver.actor_pool import ActorPool
from shoal.cluster.protocol.state import SeatState
from shoal.scheduler.plan import Stage

from support.cluster import assert_same, chain, eventually, numbered, plugin
from support.jobs import rows, spawn

MODEL, ITEMS = chain(), numbered(40)


def slow_device(folder, device_type="gpu"):
    """Its compile ends when the file `go` is in the folder."""
    waiting = f"while not os.path.exists({str(folder / 'go')!r}): time.sleep(0.02)"
    return plugin(folder, "Slow", compiling=waiting, attributes=f"device_type = {device_type!r}")


def test_the_cpu_starts_and_the_gpu_joins(runtime, tmp_path):
    expected = list(shoal.compile(MODEL, ["CpuRef"]).map(ITEMS))
    runtime.plug(slow_device(tmp_path))
    net = runtime.prepare(MODEL, wait_for_gpus=False)
    assert_same(list(net.map(ITEMS)), expected)
    assert net.stats().items_by_backend == {"CpuAcc": len(ITEMS)}
    assert [stage.backend for stage in net.loading] == ["Slow"]
    (tmp_path / "go").touch()
    eventually(lambda: not net.loading)
    assert_same(list(net.map(ITEMS)), expected)
    assert net.stats().items_by_backend["Slow"]


@pytest.mark.parametrize(
    ("device_type", "options"),
    [
        ("gpu", {}),
        ("gpu", {"wait_for_gpus": False, "backends": ["Slow"]}),
        ("accelerator", {"wait_for_gpus": False}),
    ],
    ids=["by default", "with no other lane", "for what is no GPU"],
)
def test_prepare_waits(runtime, tmp_path, device_type, options):
    runtime.prepare(MODEL, ["CpuAcc"]).close()  # so that the CPU's lane is soon ready
    runtime.plug(slow_device(tmp_path, device_type))
    with pytest.raises(shoal.DeadlineExceeded):
        runtime.prepare(MODEL, timeout=1, **options)
    (tmp_path / "go").touch()


def test_a_gpu_that_is_still_starting_holds_up_only_those_who_ask_for_it(runtime, monkeypatch):
    def adjusted(pool, seat, real=ActorPool._adjusted):
        if seat.backend != "GpuAcc":
            return real(pool, seat)
        # As a real GPU would be, even if an earlier test has started PoCL by name on this Ray.
        return replace(seat, state=SeatState.STARTING, only_named=False)

    monkeypatch.setattr(ActorPool, "_adjusted", adjusted)
    net = runtime.prepare(MODEL, wait_for_gpus=False)
    assert len(list(net.map(ITEMS))) == net.stats().items_by_backend["CpuAcc"] == len(ITEMS)
    for options in {}, {"wait_for_gpus": False, "backends": ["GpuAcc", "CpuAcc"]}:
        with pytest.raises(shoal.DeadlineExceeded):
            runtime.prepare(MODEL, timeout=1, **options)


def test_a_job_neither_starts_nor_ends_later_for_it(tmp_path):
    model, photos, _, _ = demo.lay_out(tmp_path / "files")
    (plugins := tmp_path / "plugins").mkdir()
    slow_device(plugins)
    process = spawn("run", model, photos, "-o", tmp_path / "out.jsonl", "--plugin-dir", plugins)
    table, said = process.communicate()
    assert process.returncode == 0, said
    assert "CpuAcc" in table and "Slow" not in table
    assert len(rows(tmp_path / "out.jsonl")) == len(list(photos.iterdir()))


@pytest.mark.parametrize("loading", [[], [Stage("a/GpuAcc", (0,), "GpuAcc", "a", "gpu")]])
def test_a_job_that_outran_the_gpu_says_so(embedded_ray, tmp_path, monkeypatch, loading):
    monkeypatch.setattr(PreparedNetwork, "loading", loading)
    model, photos, _, _ = demo.lay_out(tmp_path / "files")
    summary = shoal.run_job(model, photos, tmp_path / "out.jsonl", limit=3)
    assert sum("`shoal plan MODEL`" in line for line in summary.notices) == len(loading)


def test_a_summary_has_the_operators_of_every_lane(embedded_ray, tmp_path):
    model, photos, _, _ = demo.lay_out(tmp_path / "files")
    (plugins := tmp_path / "plugins").mkdir()
    plugin(plugins, "Npu")

    def meet(outputs):
        """Holds each lane up until the other has had an item too."""
        (tmp_path / f"{os.getpid()}.lane").touch()
        while len(list(tmp_path.glob("*.lane"))) < 2:
            time.sleep(0.02)

    results = tmp_path / "out.jsonl"
    summary = shoal.run_job(model, photos, results, plugin_dirs=[plugins], postprocess=meet)
    counts = {backend: sum(kinds.values()) for backend, kinds in summary.operators.items()}
    assert counts == dict.fromkeys(["CpuAcc", "Npu"], len(shoal.load(model).graph.nodes))
    assert json.loads(json.dumps(asdict(summary.stats)))["items"] == summary.total
