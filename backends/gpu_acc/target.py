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
