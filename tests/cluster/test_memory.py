"""Starting with little memory, and what follows a kill for it. No test really exhausts any."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import shoal
from shoal.backends.host import resources
from shoal.cluster.auth.address import LOOPBACK, Address
from shoal.cluster.protocol.state import Crash, SeatState
from shoal.cluster.ray_runtime.node import Role, running_node

from support.cluster import assert_same, chain, numbered, plugin
from support.fake_ray import FakeCluster
from support.needs import ROOT, require, tool

MODEL, ITEMS = chain(), numbered(12)
EXPECTED = list(shoal.compile(MODEL, ["CpuRef"]).map(ITEMS))


def test_too_little_to_start_is_one_line_with_the_figures(tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text("MemAvailable: 50000 kB\n")
    monkeypatch.setattr(resources, "MEMINFO", tmp_path / "meminfo")
    with (
        pytest.raises(shoal.ClusterError, match=r"^too little memory.* 200 MB, and 51 MB of .*$"),
        running_node(Role.EMBEDDED, Address(LOOPBACK, 0), ({}, 0)),
    ):
        pass


@pytest.fixture
def cluster():
    with FakeCluster(["a"], ["CpuRef"], lane_timeout=1e9) as cluster:
        yield cluster


def run(cluster, is_killed):
    """Runs all calls, but kills the actor on those chosen. The cause arrives after the error."""
    for _ in range(5):
        cluster.loop.run_until_idle()
        while cluster.calls:
            method, arguments, _ = cluster.calls[0]
            if is_fatal := not method.handle.is_dead and is_killed(method.name, arguments):
                method.handle.is_dead = True
            cluster.run_call()
            cluster.loop.run_until_idle()
            if is_fatal:
                cluster.start("a", "CpuRef", Crash(method.handle._id, "out of memory", True))
                cluster.loop.run_until_idle()
        cluster.loop.time += 0.1


def test_items_that_exhaust_memory_fail_alone_and_cost_no_backend(cluster, caplog):
    def is_killed(method, arguments):
        return method == "run" and any(x.flat[0] in (3, 4) for x in arguments[0][1].columns["x"])

    net = cluster.prepare(MODEL, ["Absent", "CpuRef"])
    run(cluster, is_killed)
    requests = [net.submit(item) for item in ITEMS]
    run(cluster, is_killed)
    for request in requests[3:5]:
        assert "CpuRef failed on it: out of memory" in str(request.exception(0))
    assert_same([r.result(0) for r in requests[:3] + requests[5:]], EXPECTED[:3] + EXPECTED[5:])
    assert "a/CpuRef: out of memory" in caplog.text and "cannot run" not in caplog.text


def test_neither_a_restart_nor_a_wait_for_memory_starts_the_last_resort():
    with FakeCluster(["a"], ["CpuAcc"], lane_timeout=1e9) as cluster:
        net = cluster.prepare(MODEL, ["CpuAcc", "CpuRef"])
        cluster.run_until_idle()
        cluster.dispatch.actors.suspend(cluster.view.seats[0])
        cluster.run_until_idle()
        cluster.start("a", "CpuAcc")
        cluster.run_until_idle()
        crash = Crash("", "out of memory", True)
        cluster._publish(
            seats=(replace(cluster.view.seats[0], state=SeatState.ABSENT, crash=crash),)
        )
        cluster.run_until_idle()
        cluster.start("a", "CpuAcc")
        cluster.run_until_idle()
        assert list(cluster.view.wanted) == ["CpuAcc"] and net.backends == ["a/CpuAcc"]


def test_a_network_that_is_killed_as_it_loads_is_tried_again_later(cluster):
    net = cluster.prepare(MODEL, ["CpuRef"])
    cluster.run_until_idle()
    cluster.start("a", "CpuRef")
    request = net.submit(ITEMS[0])
    run(cluster, lambda method, _: method == "load")
    assert not request.done()
    cluster.loop.time += 60
    run(cluster, lambda *_: False)
    assert_same([request.result(0)], EXPECTED[:1])


def test_a_network_that_never_fits_is_refused_for_memory(cluster):
    net = cluster.prepare(MODEL, ["CpuRef"])
    run(cluster, lambda method, _: method == "load")
    with pytest.raises(shoal.PlacementError, match=r"no board has the memory.*out of memory"):
        net._deployment.ready.result(0)


MEMINFO = "".join(
    f"{name}: {{{at}:9}} kB\n"
    for name, at in {
        "MemTotal": 0,
        "MemFree": 1,
        "MemAvailable": 1,
        "Buffers": 2,
        "Cached": 2,
    }.items()
)
AVAILABLE, TAKEN = (MEMINFO.format(16_000_000, free, 0) for free in (500_000, 20_000))
# What the kernel does when another program takes the rest of the memory.
KILL = f"""
if open("vmstat").read() == "oom_kill 0":
    assert open("/proc/self/oom_score_adj").read() == "1000\\n"
    open("meminfo", "r+").write({TAKEN!r})
    open("vmstat", "r+").write("oom_kill 1")
    os.kill(os.getpid(), 9)
"""
DRIVER = f"""
import shoal
from support.cluster import chain, eventually, numbered

with shoal.Runtime() as runtime:
    runtime.plug("victim.py")
    net = runtime.prepare(chain(), ["Victim"])
    request = net.submit(numbered(1)[0])
    reasons = lambda: str([seat.reason for seat in runtime._controller.view.seats])
    eventually(lambda: "waits for" in reasons() or request.done(), 120)
    assert not request.done(), (request.exception(), reasons())
    open("meminfo", "r+").write({AVAILABLE!r})
    print(list(request.result(120)))
"""


def test_a_job_starts_with_3_percent_free_and_outlives_a_program_that_takes_that(tmp_path):
    require(os.geteuid() == 0, "mocking /proc needs root")
    (tmp_path / "meminfo").write_text(AVAILABLE)
    (tmp_path / "vmstat").write_text("oom_kill 0")
    plugin(tmp_path, "Victim", running=KILL)
    script = """mount --bind meminfo /proc/meminfo; mount --bind vmstat /proc/vmstat
        mount -t tmpfs none /sys/fs/cgroup; exec "$@" """
    done = subprocess.run(
        [tool("unshare"), "-m", "sh", "-ec", script, "sh", sys.executable, "-c", DRIVER],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests")},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "['y']\n", done.stderr
    assert "Victim: its process was killed, out of memory (512 MB was available" in done.stderr
