"""The tilings of a matrix product, ranked by a rough estimate of their time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shoal.backends.gpu_acc.kernels.kernel import Schedule, ceil_div
from shoal.backends.gpu_acc.target import GpuTarget

_LANES, _REGISTERS = 128, 65536  # of a compute unit of a discrete GPU


class GemmShape(NamedTuple):
    """One item's products. A batch has more rows if it `stacks_rows`, and else more matrices."""

    rows: int
    columns: int
    depth: int
    matrices: int
    stacks_rows: bool

    def tile_count(self, items: int, rows: int, quads: int) -> int:
        """How many tile_count of this size cover a batch."""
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

        return Schedule(("product", "blocks"), _macros(self), self.group_size, groups)

    def cost(self, gemm: GemmShape, target: GpuTarget, items: int) -> float:
        rows, quads = self[:2]
        busy = max(gemm.tile_count(items, rows, quads), 256 * target.units)
        # Past 16 sums, a Mali runs half as many threads.
        register_pressure = max(rows * quads / 4, 1)
        return busy * (4 * rows * quads + 2 * (rows + 4 * quads)) * register_pressure


class LocalTiling(NamedTuple):
    """See `tiles.cl`."""

    block_rows: int
    block_quads: int
    down: int
    across: int
    step: int
    slices: int = 1

    @property
    def group(self) -> int:
        return self.down * self.across * self.slices

    @property
    def extent(self) -> tuple[int, int]:
        """In rows and quads."""
        return self.down * self.block_rows, self.across * self.block_quads

    @property
    def local_bytes(self) -> int:
        rows, quads = self.extent
        stage = rows * (self.step // 4 + 1) + self.step * quads
        return 16 * max(2 * stage, self.slices * rows * quads * (self.slices > 1))

    def fits(self, target: GpuTarget) -> bool:
        return self.group <= target.max_group and self.local_bytes <= target.local_bytes

    def schedule(self, gemm: GemmShape) -> Schedule:
        def groups(items: int) -> int:
            return gemm.tile_count(items, *self.extent)

        return Schedule(("product", "tiles"), _macros(self), self.group, groups)

    def cost(self, gemm: GemmShape, target: GpuTarget, items: int) -> float:
        """In cycles of one compute unit: those that it issues, and those that it waits.

        The weights were fitted to the layers of two image networks on an NVIDIA H100.
        """
        rows, quads = self.extent
        steps, sums = ceil_div(gemm.depth, self.step), self.block_rows * self.block_quads
        tiles = ceil_div(gemm.tile_count(items, rows, quads), target.units)
        multiplying = 16 * sums + 1.7 * (self.block_rows + 4 * self.block_quads)
        fetches = self.step * (rows / 4 + quads) / self.group
        issued = steps * (multiplying * self.step / 4 / self.slices + 27 * fetches) + 5 * sums
        waited = 250 * steps + 60 * sums + 320
        resident = min(_REGISTERS // (self.group * (40 + 8 * sums)), 16)
        return tiles * issued * self.group / _LANES + ceil_div(tiles, resident) * waited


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


@lru_cache(1024)
def schedules(gemm: GemmShape, target: GpuTarget, items: int) -> list[Schedule]:
    """Those of the device's family that fit it. Every device can run some block."""
    tiles = [tile for tile in TILES if target.tiling == "tiles" and tile.fits(target)]
    blocks = [block for block in BLOCKS if block.group_size <= target.max_group]
    fitting: Sequence[LocalTiling | BlockTiling] = tiles or blocks
    ranked = sorted(fitting, key=lambda tiling: tiling.cost(gemm, target, items))
    return [tiling.schedule(gemm) for tiling in ranked]


def _macros(tiling: BlockTiling | LocalTiling) -> dict[str, int]:
    return {name.upper(): value for name, value in tiling._asdict().items()}
