import json
import os
from pathlib import Path

import pytest

from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.bench import machine
from shoal.diagnosis import doctor

from support.jobs import command, write


@pytest.fixture
def board(monkeypatch, tmp_path):
    """Its /proc and /sys are in the current folder."""
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr("shoal.backends.host.resources.MEMINFO", tmp_path / "proc/meminfo")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))


def test_it_reports_this_machine_and_fails_on_a_problem(capsys, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(write("file", "") / "cache"))
    status, out, _ = command(capsys, "doctor", "--json", "found.json")
    found = json.loads(Path("found.json").read_text())["findings"]
    topics = {"CPU", "CpuAcc", "cores", "OpenCL", "memory", "shared memory", "cache", "versions"}
    assert status == 1
    assert topics <= {finding["topic"] for finding in found}
    assert all(finding["fix"] for finding in found if finding["state"] == "problem")
    assert f"{host_targets()[-1].name} kernels" in out
    assert "set SHOAL_CACHE_DIR" in out


def test_a_cache_that_is_yet_to_be_made_is_no_problem(monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", "a/b")
    assert [finding.state for finding in doctor.cache()] == ["ok"]
    assert not Path("a").exists()


def test_big_and_little_cores_are_told_apart(board):
    for core, (capacity, clock) in enumerate([(414, 1_800_000)] * 4 + [(1024, 2_400_000)] * 2):
        write(f"{doctor.CPUS}/cpu{core}/cpu_capacity", f"{capacity}\n")
        write(f"{doctor.CPUS}/cpu{core}/cpufreq/cpuinfo_max_freq", f"{clock}\n")
    (finding,) = doctor.cores()
    assert finding.text == "2 big at 2.4 GHz, 4 little at 1.8 GHz"
    assert "taskset -c 4,5" in finding.fix


def test_a_slow_governor_is_noted(board):
    write(f"{doctor.CPUS}/cpu0/cpufreq/scaling_governor", "powersave\n")
    cores, governor = doctor.cores()
    assert cores.text == "6 cores" and "performance" in governor.fix


@pytest.mark.parametrize(("flags", "fixes"), [("0", []), ("50005", ["supply"]), ("80008", ["fan"])])
@pytest.mark.parametrize("soc", ["soc", "soc@107c000000"])
def test_a_throttled_pi_is_a_problem(board, flags, fixes, soc):
    write(f"sys/devices/platform/{soc}/{soc}:firmware/get_throttled", f"{flags}\n")
    assert [w for f in doctor.power() for w in ("supply", "fan") if w in f.fix] == fixes


def test_an_arm_board_goes_by_its_name(board):
    write("proc/device-tree/model", "Raspberry Pi 5 Model B Rev 1.0\0")
    assert machine.this_machine().cpu == "Raspberry Pi 5 Model B Rev 1.0"


def test_the_machines_memory_is_not_its_room_for_weights(monkeypatch):
    monkeypatch.setenv("SHOAL_MEMORY_LIMIT", "1000")
    assert machine.this_machine().memory_bytes > 1000


def test_too_little_memory_is_a_problem(board, monkeypatch):
    write("proc/meminfo", "MemTotal: 2000000 kB\nMemAvailable:   100000 kB\n")
    monkeypatch.setattr(doctor, "SHARED_MEMORY", Path("absent"))
    (memory,), (shared,) = doctor.memory(), doctor.shared_memory()
    assert (memory.state, shared.state) == ("problem", "problem")
    assert "102 MB free" in memory.text and "--shm-size" in shared.fix


@pytest.mark.parametrize(("kilobytes", "state"), [(400_000, "note"), (600_000, "ok")])
def test_a_small_share_of_free_memory_is_no_problem(board, kilobytes, state):
    write("proc/meminfo", f"MemTotal: 8000000 kB\nMemAvailable: {kilobytes} kB\n")
    assert [finding.state for finding in doctor.memory()] == [state]


@pytest.mark.parametrize(
    ("source", "state", "cause"),
    [
        (
            "import os, signal; os.kill(os.getpid(), signal.SIGILL)",
            "problem",
            "Illegal instruction",
        ),
        (
            "class Error(Exception): pass\ndef get_platforms(): raise Error",
            "note",
            "no OpenCL driver",
        ),
    ],
)
def test_it_says_why_there_is_no_opencl(monkeypatch, tmp_path, source, state, cause):
    write("pyopencl.py", source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (finding,) = doctor.opencl()
    assert finding.state == state and cause in finding.text and finding.fix


def test_a_package_of_the_wrong_version_is_a_problem(monkeypatch):
    monkeypatch.setattr(
        doctor, "installed", lambda p: "1.0" if p == "ray" else machine.installed(p)
    )
    (problem,) = (finding for finding in doctor.packages() if finding.state == "problem")
    assert "ray is 1.0" in problem.text and problem.fix.startswith("pip install 'ray")
