"""What holds this machine's clocks down, as Linux's sysfs reports it."""

import os
import re
from typing import NamedTuple

from shoal.bench.machine import system_file, system_number, system_paths

CPUS = "sys/devices/system/cpu"
COOLING = "sys/class/thermal/cooling_device*"
SLOWS = re.compile(r"freq|idle|Processor|powerclamp")  # by its type; a fan slows nothing
# A Raspberry Pi's. The firmware's node is under `soc` on a Pi 4, and `soc@ADDRESS` on a Pi 5.
THROTTLED = "sys/devices/platform/*/*firmware/get_throttled"
UNDER_VOLTAGE, TOO_HOT = 0x1, 0xE
SINCE_BOOT = 16  # each flag is also kept, shifted by so many bits


class Cooling(NamedTuple):
    kind: str
    state: int
    transitions: int


class Throttling(NamedTuple):
    clock_limits: list[str]
    cooling: dict[str, Cooling]
    pi_flags: int


def read_throttling() -> Throttling:
    cooling = {
        path.name: Cooling(
            kind, system_number(path / "cur_state"), system_number(path / "stats/total_trans")
        )
        for path in system_paths(COOLING)
        if SLOWS.search(kind := system_file(path / "type"))
    }
    limits = [limit for core in sorted(os.sched_getaffinity(0)) if (limit := _clock_limit(core))]
    return Throttling(limits, cooling, pi_flags())


def pi_flags() -> int:
    return max((system_number(path, base=16) for path in system_paths(THROTTLED)), default=0)


def throttling_causes(before: Throttling, after: Throttling) -> list[str]:
    """Of a run between the two readings."""
    causes = before.clock_limits + after.clock_limits
    for name, now in after.cooling.items():
        if now.state or now != before.cooling.get(name, now):
            causes.append(f"heat has turned on the cooling device {now.kind}")
    kept = before.pi_flags >> SINCE_BOOT
    during = before.pi_flags | after.pi_flags | (after.pi_flags >> SINCE_BOOT & ~kept)
    for flags, cause in (UNDER_VOLTAGE, "low voltage"), (TOO_HOT, "a lowered clock"):
        if during & flags:
            causes.append(f"the firmware reports {cause}")
        elif kept & flags:  # the flag stays set, so it cannot show a second time
            causes.append(f"the firmware reports {cause} since boot, perhaps not in this run")
    return list(dict.fromkeys(causes))


def _clock_limit(core: int) -> str | None:
    folder = f"{CPUS}/cpu{core}/cpufreq"
    allowed, highest = (system_number(f"{folder}/{f}_max_freq") for f in ("scaling", "cpuinfo"))
    if 0 < allowed < highest:
        return f"the clock is limited to {allowed // 1000} of {highest // 1000} MHz"
    governor, driver = (system_file(f"{folder}/scaling_{f}") for f in ("governor", "driver"))
    if governor == "powersave" and "pstate" not in driver:  # those drivers still raise the clock
        return "the powersave governor keeps the clock at its lowest"
    return None
