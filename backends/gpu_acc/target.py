"""What the kernel generators need to know about a device."""

from dataclasses import dataclass
from typing import Literal

Tiling = Literal["tiles", "blocks"]
"""Tiles are shared through local memory. Blocks stay in one work item's registers."""

Dot = Literal["ptx", "arm", "khr", "none"]
"""Whose instruction multiplies and sums four pairs of bytes."""


@dataclass(frozen=True)
class GpuTarget:
    tiling: Tiling
    dot: Dot = "none"
    units: int = 1  # compute units
    max_group: int = 256  # work items
    local_bytes: int = 32768
    fp16: bool = False
    half: bool = False  # whether it computes with halves
    mma: bool = False  # whether tiles may use NVIDIA's matrix instructions

    @property
    def reads_halves(self) -> bool:
        """Whether a product has a use for halves that are not yet converted."""
        return self.half or self.tiling == "tiles"

    @property
    def language(self) -> str:
        """The compiler's option. Khronos's dot product is declared only in OpenCL C 3.0."""
        return "-cl-std=CL3.0" if self.dot == "khr" else "-cl-std=CL1.2"

    @property
    def max_launch_work(self) -> int:
        """The multiply-adds in one launch. Linux kills a launch on a Mali after 500 ms.

        This is a tenth of a second for cores that each do one in a nanosecond.
        """
        return self.units * (10**8 if self.tiling == "blocks" else 10**10)

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The batches for which kernels are scheduled. Any schedule runs a batch of any size.

        One item fills a small GPU. A large one needs smaller tiles for a small batch.
        """
        return (1, 64) if self.tiling == "tiles" else (4,)

    @property
    def group(self) -> int:
        """The work-group size of kernels that have no reason for another."""
        return min(128 if self.tiling == "tiles" else 64, self.max_group)
