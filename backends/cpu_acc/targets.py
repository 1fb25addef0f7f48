"""The instruction sets and the kinds of core that code is generated for, as data."""

from dataclasses import dataclass, field
from typing import Literal

Dot = Literal["widen", "pairs", "vnni", "sdot", "i8mm"]
AMPLE_CACHE = 1 << 20  # bytes for each thread: more would change nothing in the code


@dataclass(frozen=True)
class Core:
    """What a kernel's speed depends on, beyond the instruction set."""

    name: str
    # An in-order core cannot start a 128-bit load beside a multiply, but can two 64-bit loads.
    in_order: bool = False
    # Whether even a 64-bit load into a vector register takes a cycle from the multiplies.
    loads_stall: bool = False
    # In the table, the last cache of the usual boards. In a backend's target, one thread's part.
    # It is no part of a function's key, as most functions are the same for every size.
    cache_bytes: int = field(default=AMPLE_CACHE, repr=False)
    multiplies: int = 2  # of whole registers, in a cycle

    @property
    def has_free_loads(self) -> bool:
        return self.in_order and not self.loads_stall


ANY_CORE = Core("generic")
# By Arm's part number.
ARM_CORES = {
    0xD03: Core("cortex-a53", in_order=True, loads_stall=True, cache_bytes=512 << 10, multiplies=1),
    0xD04: Core("cortex-a35", in_order=True, loads_stall=True, cache_bytes=512 << 10, multiplies=1),
    0xD05: Core("cortex-a55", in_order=True, cache_bytes=512 << 10, multiplies=1),
    0xD07: Core("cortex-a57", multiplies=1),
    0xD08: Core("cortex-a72", multiplies=1),
    0xD09: Core("cortex-a73", multiplies=1),
    0xD0B: Core("cortex-a76", cache_bytes=2 << 20),
}


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Literal["x86_64", "aarch64"]
    features: tuple[str, ...]  # in LLVM's words
    vector_bytes: int
    registers: int
    dot: Dot  # how 8-bit products are summed
    core: Core = ANY_CORE

    @property
    def lanes(self) -> int:
        """The 32-bit lanes of a register."""
        return self.vector_bytes // 4

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def is_avx512(self) -> bool:
        """It loads and stores parts of registers quickly, and rounds as each instruction says."""
        return "avx512bw" in self.features

    @property
    def has_dot_products(self) -> bool:
        return self.dot in ("vnni", "sdot", "i8mm")

    @property
    def converts_halves(self) -> bool:
        return self.is_arm or "f16c" in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# For each architecture, from the one that every CPU has to the fastest.
TARGETS = {
    target.name: target
    for target in (
        Target("sse2", "x86_64", ("sse2",), 16, 16, "pairs"),
        Target("avx2", "x86_64", _AVX2, 32, 16, "pairs"),
        Target("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 32, 16, "vnni"),
        Target("avx512", "x86_64", _AVX512, 64, 32, "pairs"),
        Target("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 64, 32, "vnni"),
        Target("neon", "aarch64", ("neon",), 16, 32, "widen"),
        Target("neon-dot", "aarch64", ("neon", "dotprod", "fullfp16"), 16, 32, "sdot"),
        Target("neon-i8mm", "aarch64", ("neon", "dotprod", "fullfp16", "i8mm"), 16, 32, "i8mm"),
    )
}
