"""Which targets this CPU can run."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from shoal.backends.cpu_acc.targets import ANY_CORE, ARM_CORES, TARGETS, Target

CPU_INFO = Path("/proc/cpuinfo")
_PROCESSOR = r"(?s)processor\s*: (\d+).*?CPU implementer\s*: (\w+).*?CPU part\s*: (\w+)"
_ARM_LIMITED = 0x41  # other makers number their parts in their own ways
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# The kernel reports only what all cores share, so big and little ones can run the same code.
_ARM_CAPABILITIES = {
    "neon": (_AT_HWCAP, 1),
    "fullfp16": (_AT_HWCAP, 10),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
}


@cache
def host_targets() -> tuple[Target, ...]:
    """The fastest is last."""
    machine = platform.machine()
    features = _arm_features() if machine == "aarch64" else _x86_features()
    part = _arm_part() if machine == "aarch64" else None
    return tuple(
        arm_target(target.name, part)
        for target in TARGETS.values()
        if target.architecture == machine and features.issuperset(target.features)
    )


def arm_target(name: str, part: int | None) -> Target:
    return replace(TARGETS[name], core=ARM_CORES.get(part or 0, ANY_CORE))


def _arm_part() -> int | None:
    """The part number of the fastest core that this process may use."""
    parts, allowed = set[int](), os.sched_getaffinity(0)
    with suppress(OSError):
        for number, maker, part in re.findall(_PROCESSOR, CPU_INFO.read_text()):
            if int(number) in allowed:
                parts.add(int(part, 16) if int(maker, 16) == _ARM_LIMITED else 0)
    return min(
        parts, key=lambda part: (ARM_CORES.get(part, ANY_CORE).in_order, -part), default=None
    )


def _arm_features() -> set[str]:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name for name, (word, bit) in _ARM_CAPABILITIES.items() if getauxval(word) >> bit & 1}


def _x86_features() -> set[str]:
    from llvmlite import binding  # asks CPUID, and whether the kernel saves the wide registers

    return {name for name, present in binding.get_host_cpu_features().items() if present}
