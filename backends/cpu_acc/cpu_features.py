"""Which targets this CPU can run."""

import ctypes
import platform
from dataclasses import replace
from functools import cache

from shoal.backends.cpu_acc.cores import sized
from shoal.backends.cpu_acc.targets import ANY_CORE, ARM_CORES, TARGETS, Target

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
    """For any core. The fastest is last."""
    machine = platform.machine()
    features = _arm_features() if machine == "aarch64" else _x86_features()
    return tuple(
        target
        for target in TARGETS.values()
        if target.architecture == machine and features.issuperset(target.features)
    )


def arm_target(name: str, part: int, threads: int = 1) -> Target:
    """That of a board that does not report its caches."""
    return replace(TARGETS[name], core=sized(ARM_CORES.get(part, ANY_CORE), threads))


def _arm_features() -> set[str]:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name for name, (word, bit) in _ARM_CAPABILITIES.items() if getauxval(word) >> bit & 1}


def _x86_features() -> set[str]:
    from llvmlite import binding  # asks CPUID, and whether the kernel saves the wide registers

    return {name for name, present in binding.get_host_cpu_features().items() if present}
