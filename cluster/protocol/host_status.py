"""A board's cores, memory, temperature and load."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shoal.backends.host.resources import available_memory, machine_memory, usable_cores


class HostStatus(NamedTuple):
    cores: int
    memory_bytes: int
    free_memory_bytes: int
    celsius: float | None  # in its hottest zone
    load: float  # runnable processes, over the last minute
    shoal_version: str


def read_host_status(shoal_version: str, root: Path = Path("/")) -> HostStatus:
    millidegrees = []
    for zone in root.glob("sys/class/thermal/thermal_zone*/temp"):
        with suppress(OSError, ValueError):  # a sensor that is switched off
            millidegrees.append(int(zone.read_text()))
    celsius = max(millidegrees) / 1000 if millidegrees else None
    memory, free = machine_memory(), available_memory()
    return HostStatus(
        usable_cores(), memory, free, celsius, round(os.getloadavg()[0], 2), shoal_version
    )
