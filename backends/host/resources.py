"""The cores and the memory that this process may use, within its control groups' limits."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
MEMINFO = Path("/proc/meminfo")
MOUNTS = Path("/proc/self/mountinfo")
VMSTAT = Path("/proc/vmstat")
# For each version of control groups: the controller, its limit, its use, and a prefix in its stats.
MEMORY_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cores() -> int:
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    cores = [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    return min([len(os.sched_getaffinity(0)), *cores])


def machine_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for (limit,) in limits)])


def available_memory() -> int:
    """What could be taken now without swapping. Cached files count, since they can be dropped."""
    amounts = [
        machine_memory(),
        *(kilobytes << 10 for kilobytes in _field(MEMINFO, "MemAvailable:")),
    ]
    for controller, limit, used, prefix in MEMORY_FILES:
        for group in _groups(controller):
            with suppress(OSError, ValueError):
                free = int((group / limit).read_text()) - int((group / used).read_text())
                cached = _field(
                    group / "memory.stat", f"{prefix}active_file", f"{prefix}inactive_file"
                )
                amounts.append(max(free + sum(cached), 0))
    return min(amounts)


def is_in_memory(device: int) -> bool:
    """Whether the file system with this `st_dev` keeps its files in memory."""
    with suppress(OSError):
        mounts = (line.partition(b" - ") for line in MOUNTS.read_bytes().splitlines())
        kinds = {mount.split()[2]: source.split()[0] for mount, _, source in mounts}
        return kinds.get(b"%d:%d" % (os.major(device), os.minor(device))) in (b"tmpfs", b"ramfs")
    return False


def return_free_memory() -> None:
    """glibc keeps what was freed below anything still in use, which after a compile is a lot."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def reuse_large_blocks() -> None:
    """Or glibc would give each large photo fresh pages. These are the most that it would choose."""
    trim_threshold, mmap_threshold = -1, -3  # malloc.h
    with suppress(AttributeError):  # another C library
        set_option = ctypes.CDLL(None).mallopt
        set_option(mmap_threshold, 32 << 20)
        set_option(trim_threshold, 64 << 20)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in our group, or else on the machine."""
    files = [
        *(group / "memory.oom_control" for group in _groups("memory")),
        *(group / "memory.events" for group in _groups("")),
        VMSTAT,
    ]
    return next((count for file in files for count in _field(file, "oom_kill")), 0)


def _field(file: Path, *names: str) -> list[int]:
    """The numbers on the lines that start with these names. A missing file has none."""
    with suppress(OSError):
        lines = (line.split() for line in file.read_text().splitlines())
        return [int(words[1]) for words in lines if words and words[0] in names]
    return []


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that has them."""
    for group in _groups(controller):
        with suppress(OSError, ValueError):  # no such file, or "max"
            yield [int(n) for file in files for n in (group / file).read_text().split()]


def _groups(controller: str) -> Iterator[Path]:
    """The folders of our group and of each above it. Version 2 has no controller."""
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (GROUPS / controller / part for part in (group, *group.parents))
