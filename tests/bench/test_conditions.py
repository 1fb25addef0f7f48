import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from shoal import demo
from shoal.bench import cpu_use, machine
from shoal.bench.conditions import DRIVER, Conditions, Reading
from shoal.bench.cpu_use import CpuUse, core_wait, cores_of_others, read_cpu_use
from shoal.bench.throttling import Throttling, read_throttling, throttling_causes

from support.jobs import command, write

CLOCK = "sys/devices/system/cpu/cpu{}/cpufreq/"
COOLER = "sys/class/thermal/cooling_device0/"
PI = "sys/devices/platform/soc/soc:firmware/get_throttled"


@pytest.fixture(autouse=True)
def board(monkeypatch, tmp_path):
    """Its /proc and /sys are in the current folder, and Shoal may use its cores 0 and 1."""
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def lay_out(files):
    for path, value in files.items():
        write(path, f"{value}\n")


def clock(core=0, **files):
    files = {"cpuinfo_max_freq": 2400000, "scaling_max_freq": 2400000} | files
    return {CLOCK.format(core) + name: value for name, value in files.items()}


def cooler(kind, state, transitions=0):
    files = {"type": kind, "cur_state": state, "stats/total_trans": transitions}
    return {COOLER + name: value for name, value in files.items()}


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({}, {}, None),
        (clock(), {}, None),
        (clock(), clock(scaling_max_freq=1500000), "limited to 1500 of 2400 MHz"),
        (clock(1, scaling_max_freq=1500000), clock(1), "limited to 1500 of 2400 MHz"),
        (clock(5, scaling_max_freq=1500000), {}, None),
        (clock(scaling_max_freq="<unknown>"), {}, None),
        (clock(scaling_governor="powersave", scaling_driver="cpufreq-dt"), {}, "powersave"),
        (clock(scaling_governor="powersave", scaling_driver="intel_pstate"), {}, None),
        (cooler("cpufreq-cpu4", 0, 6), {}, None),
        (cooler("cpufreq-cpu4", 2), {}, "cooling device cpufreq-cpu4"),
        (cooler("cpufreq-cpu4", 0, 6), cooler("cpufreq-cpu4", 0, 8), "cooling device"),
        (cooler("pwm-fan", 3), {}, None),
        ({PI: 0}, {}, None),
        ({PI: 0}, {PI: "10000"}, "reports low voltage."),
        ({PI: "80000"}, {PI: "80008"}, "reports a lowered clock."),
        ({PI: "10000"}, {}, "low voltage since boot"),
    ],
)
def test_throttling_is_named_once(before, after, cause):
    lay_out(before)
    first = read_throttling()
    lay_out(after)
    causes = throttling_causes(first, read_throttling())
    assert [cause in f"{found}." for found in causes] == ([True] if cause else [])


def test_the_kernels_counters_are_read(monkeypatch):
    def reading(second, with_ray=True):
        """Of each second, this process takes 0.5, Ray 0.25, and a compiler 0.75."""
        now = SimpleNamespace(monotonic=lambda: second, process_time=lambda: second / 2)
        monkeypatch.setattr(cpu_use, "time", now)
        ticks = second * os.sysconf("SC_CLK_TCK") // 4
        cores = "".join(f"cpu{n} {2 * ticks} 0 {ticks} {ticks} 0 0 0 0 0 0\n" for n in range(3))
        write("proc/stat", f"cpu  9 9 9 9 9 9 9 9 9 9\n{cores}")
        write("proc/7/stat", f"7 (raylet) S {'0 ' * 10}{ticks} 0 0 0")
        write("proc/8/stat", f"8 (cc) (1) R {'0 ' * 10}{3 * ticks} 0 0 0")
        write("proc/self/task/9/schedstat", f"1 {second * 10**8} 1")
        return read_cpu_use(with_ray)

    assert cores_of_others([(reading(1), reading(5))]) == pytest.approx(0.75)
    assert cores_of_others([(reading(1, False), reading(5, False))]) == pytest.approx(1)
    assert core_wait(reading(1), reading(5)) == pytest.approx(0.4)


def readings(seconds, processes):
    """Each process uses one core, on a machine that has so many in use."""
    return {
        process: Reading(
            boot_id,
            Throttling([], {}, 0),
            CpuUse(seconds, {0}, {0: in_use * seconds}, {pid: seconds}, {}),
        )
        for pid, (process, (boot_id, in_use)) in enumerate(processes.items())
    }


def test_only_other_programs_make_a_machine_busy():
    processes = {("head", "CpuAcc"): ("a", 2), ("pi", "CpuAcc"): ("b", 2), DRIVER: ("a", 2)}
    start = readings(0, processes)
    assert list(Conditions(start, readings(3, processes)).warnings()) == [
        "pi was busy: other programs used 1.0 of its cores"
    ]
    assert not list(Conditions(start, readings(0.1, processes)).warnings())


def test_a_warning_reaches_every_form_of_the_report(capsys):
    lay_out({PI: "50005"})
    words = "bench", demo.MODEL, "--in-process", "--warmup", 0, "--iterations", 2
    status, out, _ = command(capsys, *words, "--csv", "a.csv", "--plot", "a.svg")
    warning = "was throttled: the firmware reports low voltage"
    assert status == 0
    assert warning in out
    assert warning in Path("a.csv").read_text()
    assert "busy or throttled in 1 of 1 run" in Path("a.svg").read_text()
    _, out, err = command(capsys, *words, "--json")
    assert warning in json.loads(out)["warnings"][0]
    assert warning in err
