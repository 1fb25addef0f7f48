"""Which cores a backend's threads run on, and how much cache each thread can count on."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shoal.backends.cpu_acc.targets import AMPLE_CACHE, ANY_CORE, ARM_CORES, Core

CPU_INFO = Path("/proc/cpuinfo")
CPUS = Path("/sys/devices/system/cpu")
_PROCESSOR = r"(?s)processor\s*: (\d+).*?CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)"
_ARM_LIMITED = 0x41  # other makers number their parts in their own ways
_USUAL_SHARERS = 4  # of the cache of a core in the table


class ThreadGroup(NamedTuple):
    """Threads that run the same code."""

    core: Core
    threads: int
    cpus: frozenset[int] = frozenset()  # that they stay on, where the chip has two kinds
    shares_items: bool = True


def choose_groups(threads: int) -> list[ThreadGroup]:
    """Among the cores that this process may use: the big ones, and then any little ones needed."""
    parts = _part_numbers()
    cores = {cpu: ARM_CORES.get(part, ANY_CORE) for cpu, part in parts.items()}
    little = frozenset(cpu for cpu, core in cores.items() if core.in_order)
    big = frozenset(cores) - little

    def core_of(cpus: frozenset[int]) -> Core:
        newest = max(sorted(cpus), key=parts.__getitem__)
        return sized(cores[newest], threads, _caches(newest))

    if not (big and little):
        return [ThreadGroup(core_of(big or little), threads)]
    spare = min(max(threads - len(big), 0), len(little))
    first = ThreadGroup(core_of(big), threads - spare, big)
    return (
        [first, ThreadGroup(core_of(little), spare, little, shares_items=False)]
        if spare
        else [first]
    )


def sized(core: Core, threads: int = 1, caches: list[tuple[int, int]] | None = None) -> Core:
    """The core with one thread's part of its caches, which are bytes and how many share them."""
    caches = caches or [(core.cache_bytes, 1 if core == ANY_CORE else _USUAL_SHARERS)]
    part = max(nbytes // min(threads, sharers) for nbytes, sharers in caches)
    return replace(core, cache_bytes=min(part, AMPLE_CACHE))


def stay_on(cpus: frozenset[int]) -> None:
    """Keeps the calling thread on those of these CPUs that the process may still use, if any."""
    if allowed := cpus & os.sched_getaffinity(os.getpid()):
        with suppress(OSError):
            os.sched_setaffinity(0, allowed)


def _part_numbers() -> dict[int, int]:
    """Arm's number for each CPU that this process may use, or 0 for another maker's."""
    parts, allowed = {}, os.sched_getaffinity(0)
    with suppress(OSError):
        for entry in CPU_INFO.read_text().split("\n\n"):
            if (found := re.search(_PROCESSOR, entry)) and (cpu := int(found[1])) in allowed:
                parts[cpu] = int(found[3], 16) if int(found[2], 16) == _ARM_LIMITED else 0
    return parts or dict.fromkeys(allowed, 0)


def _caches(cpu: int) -> list[tuple[int, int]]:
    """Those after the first. Many boards' device trees give no sizes."""
    caches = []
    with suppress(OSError, ValueError):
        # qemu replaces this listing, though it would show the host's files beneath it.
        if CPUS / f"cpu{cpu}" in CPUS.iterdir():
            for folder in CPUS.glob(f"cpu{cpu}/cache/index*"):
                if int((folder / "level").read_text()) > 1:
                    nbytes = int((folder / "size").read_text().strip().removesuffix("K")) << 10
                    sharers = int((folder / "shared_cpu_map").read_text().replace(",", ""), 16)
                    caches.append((nbytes, sharers.bit_count()))
            return [cache for cache in caches if all(cache)]
    return []
