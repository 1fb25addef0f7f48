"""Finds the OpenCL devices that GpuAcc may use."""

import os
import shutil
import sys
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.backends.backend import Unavailable

if TYPE_CHECKING:
    import pyopencl as cl

DEVICES = Path("/dev")
GPU_FILES = ("mali*", "dri/renderD*", "nvidia[0-9]*", "kgsl*", "galcore", "kfd", "dxg")

DRIVERS = (
    "for a Mali, register libmali in /etc/OpenCL/vendors, or install mesa-opencl-icd and set "
    "RUSTICL_ENABLE=panfrost; for another GPU, install its maker's OpenCL driver"
)


def device_count(named: bool = False) -> int:
    """How many instances of GpuAcc this board can have."""
    try:
        return len(find_devices(named))
    except Unavailable:
        return 0


def find_devices(named: bool) -> list["cl.Device"]:
    """Every GPU. If there is none, a backend that was asked for by name gets one other device."""
    # Loading the drivers costs time and memory, so a board with no GPU skips it.
    if not named and not may_have_gpu():
        raise Unavailable(
            f"there is no GPU in {DEVICES}; named in `backends`, GpuAcc also runs on a CPU's OpenCL"
        )
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # its caches are not checked for damage
    try:
        import pyopencl as cl
    except ImportError as error:
        raise Unavailable(f"pyopencl cannot be loaded: {error}") from error
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise Unavailable(f"there is no OpenCL driver: {DRIVERS}") from error
    by_platform = [_usable_devices(platform) for platform in platforms]
    gpus: list[cl.Device] = []
    for devices in by_platform:
        seen = {gpu.name for gpu in gpus}  # a driver that is registered twice offers them twice
        gpus += [d for d in devices if d.type & cl.device_type.GPU and d.name not in seen]
    if gpus:
        return gpus
    fault = None
    for device in chain(*by_platform) if named else ():
        if not (fault := _fault_of(device)):
            return [device]
    raise Unavailable(fault or f"no driver offers a GPU with OpenCL 1.2: {DRIVERS}")


def may_have_gpu() -> bool:
    return sys.platform != "linux" or any(any(DEVICES.glob(pattern)) for pattern in GPU_FILES)


@cache
def _fault_of(device: "cl.Device") -> str | None:
    """Why it can build no kernel. The compiler in PoCL's wheel does not know recent CPUs."""
    import pyopencl as cl

    if "PoCL" in device.version and not shutil.which("ld"):
        return "PoCL needs the linker `ld`: install binutils"  # or else it aborts
    try:
        cl.Program(cl.Context([device]), "kernel void nothing() {}").build(["-w"])
    except cl.Error:
        return f"the driver of {device.name} cannot build a kernel: install a newer one"
    return None


def _usable_devices(platform: "cl.Platform") -> list["cl.Device"]:
    import pyopencl as cl

    try:
        return [
            device
            for device in platform.get_devices()
            if device.available and device.compiler_available and device.version >= "OpenCL 1.2"
        ]
    except cl.Error:  # one broken driver must not hide the others
        return []
