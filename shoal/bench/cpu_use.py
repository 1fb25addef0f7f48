"""Who used a machine's cores, and how long a process waited for one, from Linux's /proc."""

import os
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from shoal.bench.machine import system_file, system_paths

RAY_SERVICES = ("raylet", "gcs_server")
SHORTEST = 0.5  # seconds; the kernel counts in hundredths, so a shorter run shows only noise


class CpuUse(NamedTuple):
    """One process's reading of counters, in seconds."""

    at: float
    cores: set[int]  # that it may use
    busy: dict[int, float]  # by core
    own: dict[int, float]  # by process: this one and Ray's services
    waited: dict[int, float]  # by thread of this process: ready to run, with no core


def read_cpu_use(with_ray: bool) -> CpuUse:
    tick = os.sysconf("SC_CLK_TCK")
    own = {os.getpid(): time.process_time()}
    for path in system_paths("proc/[0-9]*/stat") if with_ray else ():
        head, _, fields = system_file(path).rpartition(") ")
        if head.partition("(")[2] in RAY_SERVICES:
            own[int(path.parent.name)] = sum(map(int, fields.split()[11:13])) / tick
    busy = {}
    for core, fields in re.findall(r"^cpu(\d+) (.*)", system_file("proc/stat"), re.MULTILINE):
        # Interrupts are left out, since the benchmark's own traffic causes them.
        user, nice, system, _, _, _, _, stolen, *_ = map(int, fields.split())
        busy[int(core)] = (user + nice + system + stolen) / tick
    waited = {
        int(path.parent.name): int(counters[1]) / 1e9
        for path in system_paths("proc/self/task/*/schedstat")
        if (counters := system_file(path).split())
    }
    return CpuUse(time.monotonic(), os.sched_getaffinity(0), busy, own, waited)


def core_wait(before: CpuUse, after: CpuUse) -> float:
    """Seconds, summed over the threads."""
    return sum(_growth(before.waited, after.waited).values())


def cores_of_others(readings: Sequence[tuple[CpuUse, CpuUse]]) -> float:
    """How many cores other programs used, given each of our processes' readings on one machine."""
    before, after = readings[0]
    if (seconds := after.at - before.at) < SHORTEST:
        return 0.0
    cores = {core for _, last in readings for core in last.cores}
    busy = sum(used for core, used in _growth(before.busy, after.busy).items() if core in cores)
    own = {pid: used for old, new in readings for pid, used in _growth(old.own, new.own).items()}
    return max(busy - sum(own.values()), 0.0) / seconds


def _growth(before: dict[int, float], after: dict[int, float]) -> dict[int, float]:
    return {key: value - before.get(key, 0.0) for key, value in after.items()}
