"""The tilings of a matrix product, ranked by a rough estimate of their time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from shoal.backends.gpu_acc.kernels.kernel import Macros, Schedule, ceil_div
from shoal.backends.gpu_acc.target import GpuTarget

_LANES, _REGISTERS = 128, 65536  # of a compute unit of a discrete GPU


class GemmShape(NamedTuple):
    """One item's products. A batch has more rows if it `stacks_rows`, and else more matrices."""

    rows: int
    columns: int
    depth: int
    matrices: int
    stacks_rows: bool
    parts: int = 0  # of each operand, if matrix instructions can multiply them
    max_block: tuple[int, int] = (4, 1)  # the rows and quads that fit a Mali's registers

    def tile_count(self, items: int, rows: int, quads: int) -> int:
        """How many tiles of this size cover a batch."""
        down = (
            ceil_div(items * self.rows, rows)
            if self.stacks_rows
            else items * ceil_div(self.rows, rows)
        )
        return self.matrices * down * ceil_div(self.columns, 4 * quads)


class BlockTiling(NamedTuple):
    """See `blocks.cl`."""

    block_rows: int
    block_quads: int
    group_size: int

    def schedule(self, gemm: GemmShape) -> Schedule:
        def groups(items: int) -> int:
            return ceil_div(gemm.tile_count(items, *self[:2]), self.group_size)

        return Schedule(("product", "blocks"), _macros(self._asdict()), self.group_size, groups)

    def cost(self, gemm: GemmShape, target: GpuTarget, items: int) -> float:
        """The instructions of the inner loop, as Mesa compiles it for a Mali-G610."""
        (rows, quads), (max_rows, max_quads) = self[:2], gemm.max_block
        busy = max(gemm.tile_count(items, rows, quads), 256 * target.units)
        spilling = 4 if rows > max_rows or rows * quads > max_rows * max_quads else 1
        return busy * (16 * rows * quads + 8 * (rows + 4 * quads)) * spilling


@dataclass(frozen=True)
class StagedTiling:
    """See `staged.cl`."""

    block_rows: int
    block_quads: int
    down: int
    across: int
    step: int
    slices: int = 1

    templates: ClassVar[tuple[str, ...]]

    @property
    def group(self) -> int:
        return self.down * self.across * self.slices

    @property
    def extent(self) -> tuple[int, int]:
        """In rows and quads."""
        return self.down * self.block_rows, self.across * self.block_quads

    @property
    def fetches(self) -> float:
        """Of each work item, in each step."""
        rows, quads = self.extent
        return self.step * (rows / 4 + quads) / self.group

    def staged_bytes(self, gemm: GemmShape) -> int:
        raise NotImplementedError

    def fits(self, gemm: GemmShape, target: GpuTarget) -> bool:
        slice_bytes = 16 * self.slices * math.prod(self.extent) * (self.slices > 1)
        local_bytes = max(self.staged_bytes(gemm), slice_bytes)
        return self.group <= target.max_group and local_bytes <= target.local_bytes

    def schedule(self, gemm: GemmShape) -> Schedule:
        def groups(items: int) -> int:
            return gemm.tile_count(items, *self.extent)

        templates = ("product", "staged", *self.templates)
        return Schedule(templates, _macros(vars(self)), self.group, groups)


class LocalTiling(StagedTiling):
    """See `tiles.cl`."""

    templates = ("tiles",)

    def staged_bytes(self, gemm: GemmShape) -> int:
        rows, quads = self.extent
        return 2 * 16 * (rows * (self.step // 4 + 1) + self.step * quads)

    def cost(self, gemm: GemmShape, target: GpuTarget, items: int) -> float:
        """In cycles of one compute unit: those that it issues, and those that it waits.

        The weights were fitted to the layers of two image networks on an NVIDIA H100.
        """
        steps, sums = ceil_div(gemm.depth, self.step), self.block_rows * self.block_quads
        tiles = ceil_div(gemm.tile_count(items, *self.extent), target.units)
        multiplying = 16 * sums + 1.7 * (self.block_rows + 4 * self.block_quads)
        issued = steps * (multiplying * self.step / 4 / self.slices + 27 * self.fetches) + 5 * sums
        waited = 250 * steps + 60 * sums + 320
        resident = min(_REGISTERS // (self.group * (40 + 8 * sums)), 16)
        return tiles * issued * self.group / _LANES + ceil_div(tiles, resident) * waited


@dataclass(frozen=True)
class MmaTiling(StagedTiling):
    """See `mma.cl`."""

    stages: int = 2

    templates = ("fragments", "mma")

    def staged_bytes(self, gemm: GemmShape) -> int:
        rows, quads = self.extent
        return self.stages * gemm.parts * 2 * self.step * (rows + 4 * quads)

    def cost(self, gemm: GemmShape, target: GpuTarget, items: int) -> float:
        """As `LocalTiling.cost`. The weights were fitted to five image networks on an H200."""
        steps, sums = ceil_div(gemm.depth, self.step), self.block_rows * self.block_quads
        tiles = ceil_div(gemm.tile_count(items, *self.extent), target.units)
        products = sums * self.step / 16 / self.slices
        if gemm.parts == 1:
            issued = steps * (7 * products + 18 * self.fetches) + 45 * sums
            waited = 215.0 * steps + 12 * sums + 410
        else:
            issued = steps * (41 * products + 45 * self.fetches) + 36 * sums
            waited = steps * (250 + 4 * products) + 15 * sums + 275
        resident = _REGISTERS // (self.group * min(40 + 8 * sums + 4 * self.fetches, 255))
        return tiles * issued * self.group / _LANES + math.ceil(tiles / resident) * waited


BLOCKS = [
    BlockTiling(rows, quads, group)
    for group in (64, 32, 128, 16)
    for rows, quads in ((4, 1), (2, 2), (2, 1), (1, 1), (4, 2), (8, 1), (1, 2))
]
TILES = [
    LocalTiling(8, 2, 8, 16, 8),
    LocalTiling(8, 1, 8, 16, 16),
    LocalTiling(4, 2, 16, 8, 32),
    LocalTiling(4, 2, 16, 6, 16),
    LocalTiling(4, 1, 16, 8, 16),
    LocalTiling(4, 1, 32, 6, 16),
    LocalTiling(4, 1, 32, 4, 32),
    LocalTiling(4, 2, 16, 8, 32, slices=2),
    LocalTiling(4, 1, 16, 8, 32, slices=2),
    LocalTiling(4, 2, 8, 4, 32, slices=4),
    LocalTiling(4, 2, 8, 4, 64, slices=8),
    LocalTiling(4, 1, 4, 8, 64, slices=8),
    LocalTiling(4, 1, 4, 4, 128, slices=16),
    LocalTiling(2, 1, 4, 4, 128, slices=16),
]
MMA_TILES = {  # by the parts of an operand
    1: [
        MmaTiling(8, 4, 16, 8, 64, stages=1),
        MmaTiling(8, 4, 16, 8, 32),
        MmaTiling(8, 3, 16, 8, 64, stages=1),
        MmaTiling(8, 3, 16, 8, 32),
        MmaTiling(4, 4, 32, 4, 64, stages=1),
        MmaTiling(4, 4, 16, 8, 32),
        MmaTiling(4, 3, 16, 8, 32),
        MmaTiling(4, 3, 16, 8, 16),
        MmaTiling(4, 2, 16, 8, 64),
        MmaTiling(4, 2, 32, 4, 32),
        MmaTiling(4, 1, 32, 4, 32),
        MmaTiling(2, 3, 32, 4, 32),
        MmaTiling(2, 2, 16, 8, 64),
        MmaTiling(4, 4, 16, 4, 64, slices=2),
        MmaTiling(4, 2, 8, 4, 64, slices=4),
        MmaTiling(2, 2, 8, 4, 128, slices=8),
        MmaTiling(2, 1, 8, 4, 128, slices=8),
    ],
    3: [
        MmaTiling(8, 3, 16, 8, 16),
        MmaTiling(8, 2, 16, 8, 32, stages=1),
        MmaTiling(4, 4, 32, 4, 16),
        MmaTiling(4, 4, 16, 8, 16),
        MmaTiling(4, 3, 16, 8, 16),
        MmaTiling(4, 2, 16, 8, 32, stages=1),
        MmaTiling(4, 2, 32, 4, 16),
        MmaTiling(2, 3, 32, 4, 16),
        MmaTiling(2, 2, 32, 4, 16),
        MmaTiling(2, 2, 16, 8, 32),
        MmaTiling(4, 4, 16, 4, 32, slices=2, stages=1),
        MmaTiling(4, 2, 8, 4, 64, slices=4, stages=1),
        MmaTiling(2, 1, 8, 4, 128, slices=8, stages=1),
    ],
}


@lru_cache(1024)
def schedules(gemm: GemmShape, target: GpuTarget, items: int) -> list[Schedule]:
    """Those of the device's family that fit it. Every device can run some block."""
    staged: list[LocalTiling | MmaTiling] = [*MMA_TILES.get(gemm.parts, ()), *TILES]
    tiles = [tile for tile in staged if target.tiling == "tiles" and tile.fits(gemm, target)]
    blocks = [block for block in BLOCKS if block.group_size <= target.max_group]
    fitting: Sequence[LocalTiling | MmaTiling | BlockTiling] = tiles or blocks
    ranked = sorted(fitting, key=lambda tiling: tiling.cost(gemm, target, items))
    return [tiling.schedule(gemm) for tiling in ranked]


def _macros(fields: Macros) -> Macros:
    return {name.upper(): value for name, value in fields.items()}
