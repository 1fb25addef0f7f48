"""The cores and the memory that this process may use, within its control groups' limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    cores = [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    return min([len(os.sched_getaffinity(0)), *cores])


def machine_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for our group and each above it. Version 2 has no controller."""
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            group = Path(path.lstrip("/"))
            for folder in (GROUPS / controller / part for part in (group, *group.parents)):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield [int(n) for file in files for n in (folder / file).read_text().split()]
