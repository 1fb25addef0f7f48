"""Checks this machine. Each problem comes with its fix."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from shoal.backends.cache import cache_folder
from shoal.backends.host.resources import available_memory, machine_memory
from shoal.bench.machine import (
    installed,
    system_file,
    this_machine,
    versions,
)
from shoal.bench.throttling import CPUS, SINCE_BOOT, TOO_HOT, UNDER_VOLTAGE, pi_flags
from shoal.cluster.ray_runtime.memory import NODE_BYTES
from shoal.wording import count, size

VERSION = 1
LEAST_MEMORY = NODE_BYTES + 130e6  # a driver takes the rest before it starts Ray
AMPLE_MEMORY = 600e6
LEAST_SHARED_MEMORY = 200e6
LEAST_DISK = 200e6
PROBE_SECONDS = 120
SHARED_MEMORY = Path("/dev/shm")

KERNELS = """
from shoal.backends.cpu_acc import CpuAcc
backend = CpuAcc()
print(f"{backend.describe()}; the CPU has {', '.join(backend.target.features)}")
"""
OPENCL = """
from shoal.backends import Unavailable
from shoal.backends.gpu_acc.discovery import find_devices
try:
    print("found", ", ".join(device.name.strip() for device in find_devices(named=True)))
    find_devices(named=False)
except Unavailable as error:
    print(error)
"""


class Finding(NamedTuple):
    topic: str
    state: Literal["ok", "note", "problem"]  # with a problem, Shoal fails or is far slower
    text: str
    fix: str = ""


def findings() -> Iterator[Finding]:
    for check in (
        cpu,
        cores,
        power,
        opencl,
        memory,
        shared_memory,
        cache,
        packages,
        plotting_tools,
    ):
        yield from check()


def cpu() -> Iterator[Finding]:
    here = this_machine()
    yield Finding("CPU", "ok", f"{here.cpu}, {here.architecture}, {here.system}")
    worked, text = _probe(KERNELS)
    fix = "use a 64-bit system on AArch64 or x86-64, and reinstall llvmlite; CpuRef works anywhere"
    yield Finding("CpuAcc", "ok", text) if worked else Finding("CpuAcc", "problem", text, fix)


def cores() -> Iterator[Finding]:
    usable = sorted(os.sched_getaffinity(0))

    def setting(core: int, name: str) -> str:
        return system_file(f"{CPUS}/cpu{core}/{name}")

    clocks = {core: int(setting(core, "cpufreq/cpuinfo_max_freq") or 0) for core in usable}
    powers = {core: int(setting(core, "cpu_capacity") or clocks[core]) for core in usable}
    big = [core for core in usable if powers[core] >= 0.8 * max(powers.values())]
    kinds = Counter((core in big, round(clocks[core] / 1e6, 1)) for core in usable)
    text = ", ".join(
        (f"{number} {'big' if is_big else 'little'}" if big != usable else count(number, "core"))
        + (f" at {ghz} GHz" if ghz else "")
        for (is_big, ghz), number in sorted(kinds.items(), reverse=True)
    )
    if big == usable:
        yield Finding("cores", "ok", text)
    else:
        pinned = f"taskset -c {','.join(map(str, big))} shoal ..."
        yield Finding("cores", "note", text, f"for the least latency, use the big ones: {pinned}")
    if "powersave" in {setting(core, "cpufreq/scaling_governor") for core in usable}:
        fix = f"echo performance | sudo tee /{CPUS}/cpu*/cpufreq/scaling_governor"
        yield Finding("cores", "note", "the powersave governor may hold the clock down", fix)


def power() -> Iterator[Finding]:
    flags = pi_flags()
    flags |= flags >> SINCE_BOOT
    if flags & UNDER_VOLTAGE:
        fix = "use a stronger power supply, and a short, thick cable"
        yield Finding("power", "problem", "the voltage has dropped, which slows the cores", fix)
    elif flags & TOO_HOT:
        yield Finding("power", "problem", "heat has slowed the cores", "fit a heat sink or a fan")


def opencl() -> Iterator[Finding]:
    worked, text = _probe(OPENCL)
    if not worked:
        fix = "update the OpenCL driver, or remove its file from /etc/OpenCL/vendors"
        yield Finding("OpenCL", "problem", text, fix)
    elif text.startswith("found"):
        devices, _, why_not = text.partition("\n")
        yield Finding("OpenCL", "ok", devices.removeprefix("found "))
        if why_not:
            yield Finding("GpuAcc", "note", why_not)
    else:
        reason, _, fix = text.partition(": ")
        yield Finding("OpenCL", "note", reason, fix)


def memory() -> Iterator[Finding]:
    free, fix = available_memory(), "close other programs, or use --in-process"
    text = f"{size(free)} free of {size(machine_memory())}"
    if free < LEAST_MEMORY:
        yield Finding(
            "memory", "problem", f"{text}; a job needs {size(LEAST_MEMORY)} to start", fix
        )
    elif free < AMPLE_MEMORY:
        yield Finding("memory", "note", f"{text}, which is enough only for small models", fix)
    else:
        yield Finding("memory", "ok", text)


def shared_memory() -> Iterator[Finding]:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    fix = (
        "tensors between actors will go through the disk: sudo mount -o remount,size=1G "
        f"{SHARED_MEMORY}, or start the container with --shm-size=1g"
    )
    text = f"{size(free)} free in {SHARED_MEMORY}"
    yield _enough("shared memory", text, free >= LEAST_SHARED_MEMORY, fix)


def cache() -> Iterator[Finding]:
    folder = cache_folder()
    fix = "every start will compile again: set SHOAL_CACHE_DIR to a writable folder with room"
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        used = sum(path.stat().st_size for path in folder.glob("*/*"))
    except OSError as error:
        yield Finding("cache", "problem", f"cannot write to {folder}: {error.strerror}", fix)
        return
    free = shutil.disk_usage(nearest).free
    yield _enough("cache", f"{size(used)} in {folder}, {size(free)} free", free >= LEAST_DISK, fix)


def packages() -> Iterator[Finding]:
    yield Finding("versions", "ok", ", ".join(f"{name} {v}" for name, v in versions().items()))
    for need in map(Requirement, metadata.requires("shoal") or ()):
        version = installed(need.name)
        is_met = version is not None and need.specifier.contains(version, prereleases=True)
        if not is_met and (need.marker is None or need.marker.evaluate({"extra": ""})):
            text = f"{need.name} is {version or 'missing'}, but Shoal needs {need}"
            yield Finding("versions", "problem", text, f"pip install '{need}'")
    worked, text = _probe("import ray")
    if not worked:
        fix = "pip install --force-reinstall ray; meanwhile, --in-process needs no Ray"
        yield Finding("Ray", "problem", text, fix)


def plotting_tools() -> Iterator[Finding]:
    if not shutil.which("dot"):
        fix = "sudo apt install graphviz"
        yield Finding("pictures", "note", "without Graphviz, `plan` draws only .dot files", fix)
    if not installed("matplotlib"):
        fix = "pip install 'shoal[plot]'"
        yield Finding("plots", "note", "without matplotlib, `bench` has no --plot", fix)


def _enough(topic: str, text: str, is_enough: bool, fix: str) -> Finding:
    return Finding(topic, "ok", text) if is_enough else Finding(topic, "problem", text, fix)


def _probe(code: str) -> tuple[bool, str]:
    """Whether it ran, and what it printed or why not. Native code may crash, so it runs apart."""
    command = [sys.executable, "-P", "-c", code]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"it did not answer in {PROBE_SECONDS} s"
    if done.returncode < 0:
        return False, f"it crashed: {signal.strsignal(-done.returncode)}"
    if done.returncode:
        return False, done.stderr.strip().rpartition("\n")[2]
    return True, done.stdout.strip()
