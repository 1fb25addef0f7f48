"""Plug-ins that come, go and misbehave, on the embedded Ray."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import demo
from shoal.backends.host.plugins import Plugin
from shoal.cluster.protocol.state import SeatState
from shoal.testing import cases, check_backend

from support.cluster import assert_same, chain, eventually, numbered, plugin
from support.needs import ROOT

SEGFAULT = "import ctypes; ctypes.string_at(0)"
HANG_WITH_THE_GIL = "import ctypes; ctypes.PyDLL(None).sleep(999)"


def seats(runtime, backend):
    return [seat for seat in runtime._controller.current().seats if seat.backend == backend]


def expected(count):
    return list(shoal.compile(chain(), ["CpuRef"]).map(numbered(count)))


def test_a_watched_folder_plugs_swaps_and_unplugs(embedded_ray, tmp_path, caplog):
    def write(version):
        return plugin(tmp_path, "Watched", running=f"return [arrays[0] * 0 + {version}]")

    def version():
        return net.run(numbered(1)[0])["y"].flat[0]

    with shoal.Runtime(plugin_dirs=[tmp_path]) as runtime:
        spec = runtime.device_spec
        path = write(1)
        eventually(lambda: spec.dynamic_backends == {"Watched"})
        net = runtime.prepare(chain(), ["Watched"])
        assert version() == 1
        path.write_text("def half(")
        eventually(lambda: "SyntaxError" in caplog.text)
        assert version() == 1
        write(2)
        eventually(lambda: version() == 2)
        path.unlink()
        eventually(lambda: not spec.dynamic_backends)
        assert spec.supported_backends >= {"CpuAcc", "CpuRef"}


def test_each_device_has_an_actor_and_clearing_unplugs_them(runtime, tmp_path):
    constructor = "def __init__(self, device=0):\n    self.device, self.device_count = device, 2"
    running = "time.sleep(0.01); return [arrays[0] * 0 + self.device]"
    path = plugin(tmp_path, "Twin", attributes=constructor, running=running)
    path.write_text(f"{path.read_text()}\nassert os.getpid() != {os.getpid()}  # not in the driver")
    (board,) = runtime.boards
    assert [seat.name for seat in runtime.plug(path)] == [f"{board}/Twin", f"{board}/Twin#1"]
    net = runtime.prepare(chain(), ["Twin"])
    assert {outputs["y"].flat[0] for outputs in net.map(numbered(40))} == {0, 1}
    spec = runtime.device_spec
    assert spec.on(board).dynamic_backends == {"Twin"}
    assert not spec.on("another").supported_backends
    spec.clear_dynamic_backends()
    assert not seats(runtime, "Twin")
    assert "CpuRef" in spec.supported_backends


@pytest.mark.parametrize(
    ("source", "timeout", "reason"),
    [
        (
            SEGFAULT,
            60,
            "disabled after repeated failures: its process died of SIGSEGV as it started",
        ),
        (
            HANG_WITH_THE_GIL,
            1,
            "disabled after repeated failures: it hung past its timeout of 1 s as it started",
        ),
    ],
)
def test_one_that_cannot_be_imported_is_refused(runtime, tmp_path, source, timeout, reason):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(shoal.BackendError, match=reason):
        runtime.plug(tmp_path / "bad.py", timeout=timeout)
    assert not seats(runtime, "bad.py")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise SystemExit(3)", "failed to import: SystemExit"),
        ("x = 1", "defines no subclass"),
        ("class A(Backend): pass", "needs an id other than 'Unknown'"),
        ("class A(Backend): id = ''", "needs an id"),
        ("class A(Backend): id, api_version = 'A', (2, 0)", "API version"),
        ("class A(Backend): id, api_version = 'A', (1, 1)", "API version"),
    ],
)
def test_the_rules_on_ids_and_versions(source, reason):
    with pytest.raises(shoal.BackendError, match=reason):
        Plugin("a.py", f"from shoal.backends import Backend\n{source}".encode()).load()


def test_one_that_hangs_is_restarted_and_then_set_aside(runtime, tmp_path):
    """Each life hangs in another way. A compile that is slow, and holds the GIL, is let be."""
    lives = tmp_path / "lives"
    constructor = f"""
run_timeout = 1
def __init__(self):
    with open({str(lives)!r}, "a+") as lives:
        print(os.getpid(), file=lives)
        lives.seek(0)
        self.life = len(lives.readlines())
    self.compile_timeout = 1 if self.life == 3 else 60
"""
    path = plugin(
        tmp_path,
        "Hung",
        attributes=constructor,
        supports="self.life > 1 or time.sleep(999)",
        compiling="import ctypes; ctypes.PyDLL(None).sleep({2: 4, 3: 999}.get(self.life, 0))",
        running="(time if self.life == 2 else ctypes.PyDLL(None)).sleep(999)",
    )
    runtime.plug(path)
    net = runtime.prepare(chain(), ["Hung", "CpuRef"])
    assert {backend for _, backend in net.placement} == {"CpuRef"}
    assert net.fallbacks[0].reason == "it hung in supports past its timeout of 1 s"
    eventually(lambda: seats(runtime, "Hung")[0].state is SeatState.READY)
    net = runtime.prepare(chain(), ["Hung", "CpuRef"])
    assert {backend for _, backend in net.placement} == {"Hung"}
    assert len(lives.read_text().split()) == 2
    assert_same(list(net.map(numbered(3))), expected(3))
    while seats(runtime, "Hung")[0].state is not SeatState.ABSENT:
        with runtime.prepare(chain(), ["Hung", "CpuRef"]) as net:
            assert_same(list(net.map(numbered(3))), expected(3))
    reason = seats(runtime, "Hung")[0].reason
    assert re.fullmatch("disabled after repeated failures: it hung.* its timeout of 1 s", reason)
    pids = lives.read_text().split()
    assert len(pids) == 4
    eventually(lambda: not any(Path("/proc", pid).exists() for pid in pids))


@pytest.mark.parametrize(
    ("name", "code", "signal"),
    [
        ("Wild", SEGFAULT, "SIGSEGV"),
        ("Mute", "import os; os.dup2(os.open(os.devnull, os.O_WRONLY), 2); os.abort()", "SIGABRT"),
    ],
)
def test_the_signal_that_ends_one_is_named(runtime, tmp_path, name, code, signal):
    runtime.plug(plugin(tmp_path, name, compiling=code))
    with pytest.raises(shoal.PlacementError, match=f"its process died of {signal}"):
        runtime.prepare(chain(), [name])


def test_compiling_does_not_hold_up_inference(runtime, tmp_path):
    began, go_on = tmp_path / "began", tmp_path / "go on"
    compiling = f"""
while len(graph.nodes) == 2 and not os.path.exists({str(go_on)!r}):
    open({str(began)!r}, "w").close()
    time.sleep(0.05)
"""
    runtime.plug(plugin(tmp_path, "Busy", compiling=compiling))
    net = runtime.prepare(chain(), ["Busy"])
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(runtime.prepare, chain(2), ["Busy"])
        eventually(began.exists)
        assert_same([net.submit(numbered(1)[0]).result(20)], expected(1))
        go_on.touch()
        assert {backend for _, backend in other.result().placement} == {"Busy"}


def test_one_that_dies_of_a_question_does_not_silence_the_others(runtime, tmp_path):
    runtime.plug(plugin(tmp_path, "Frail", supports="os._exit(1)"))
    (answer,) = runtime.supported_operations(chain(1), ["Frail", "CpuRef"])
    assert answer.backends == ("CpuRef",)
    assert "its process died" in answer.reasons["Frail"]


def test_the_small_example_runs_its_layers_and_conforms():
    path = ROOT / "examples" / "dense_plugin.py"
    assert len(path.read_text().splitlines()) < 50
    net = shoal.compile(chain(), ["MatrixUnit"], plugins=[path])
    assert_same(list(net.map(numbered(5))), expected(5))
    (kind,) = Plugin.read(path).load()
    report = check_backend(kind(), cases("dense/*"))
    assert report
    assert report.passed


def test_the_whole_model_example_runs_its_artifact():
    path, image = ROOT / "examples" / "whole_model_plugin.py", np.zeros((8, 8, 1), np.int8)
    net = shoal.compile(
        demo.MODEL, ["VendorNpu"], plugins=[path], artifacts={"VendorNpu": demo.MODEL}
    )
    (scores,) = net.run(image).values()
    (wanted,) = shoal.compile(demo.MODEL, ["CpuRef"]).run(image).values()
    assert scores.argmax() == wanted.argmax()
    assert scores.shape == wanted.shape
