"""Chooses the tile of a matrix product that stays in registers, by an estimate of its cycles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from shoal.backends.cpu_acc.kernels.multipliers import Multiplier
from shoal.backends.cpu_acc.targets import Target

L1_SHARE = 16 << 10  # bytes that one operand may count on keeping in the first cache
L2_SHARE = 256 << 10
_LATENCY = 4  # of a multiply-add
_L2_BYTES_A_CYCLE = 20
_SET_PERIOD = 4096  # addresses this far apart compete for the same few lines of the first cache


class Sizes(NamedTuple):
    """The result is `lines` by `pixels` by `columns`. Each is a sum over `runs` of `run` values."""

    lines: int
    pixels: int
    columns: int
    runs: int
    run: int
    pitch: int  # the elements between the data of one result and the next
    may_fold: bool


@dataclass(frozen=True)
class RegisterTile:
    """Sums for `lines` by `pixels` rows, each in `vectors` registers.

    With a `fold`, that many neighbouring lanes share a column and are added up at the end.
    That keeps lanes busy where columns are few.
    """

    target: Target
    multiplier: Multiplier
    lines: int
    pixels: int
    vectors: int
    fold: int

    @property
    def rows(self) -> int:
        return self.lines * self.pixels

    @property
    def unit(self) -> int:
        """The values of a row that one step takes."""
        return self.multiplier.depth * self.fold

    @property
    def lanes(self) -> int:
        return self.multiplier.lanes(self.target)

    @property
    def vector_columns(self) -> int:
        return self.lanes // self.fold // self.multiplier.rows

    @property
    def columns(self) -> int:
        return self.vectors * self.vector_columns

    @property
    def units_loaded(self) -> int:
        """Arm loads a register of each row's data, and multiplies by its lanes in turn."""
        return 16 // (self.unit * self.multiplier.data.itemsize) if self.target.is_arm else 1

    def cycles(self, sizes: Sizes) -> float:
        panels, rest = divmod(sizes.columns, self.columns)
        each = panels * self._cycles(sizes, self.vectors)
        if rest:
            each += 1.02 * self._cycles(sizes, -(-rest // self.vector_columns))  # and more code
        return each * -(-sizes.lines // self.lines) * -(-sizes.pixels // self.pixels)

    def _cycles(self, sizes: Sizes, vectors: int) -> float:
        steps = sizes.runs * -(-sizes.run // self.unit)
        sums = -(-self.rows // self.multiplier.rows) * vectors
        arithmetic = sums * self.multiplier.instructions
        loads = vectors + self.rows / self.units_loaded
        weight_bytes = vectors * self.vector_columns * self.unit * self.multiplier.weights.itemsize
        waiting = weight_bytes / _L2_BYTES_A_CYCLE if steps * weight_bytes > L1_SHARE else 0
        step = max(arithmetic / 2, loads / 1.6, (arithmetic + loads + 3) / 3.6, _LATENCY)
        step += (
            (0.3 if self.target.is_arm else 0.05) * loads + 0.15 * waiting + max(waiting - step, 0)
        )
        # Measured: folding, and many rows, each cost a little more than their instructions say.
        step *= 1 + 0.03 * math.log2(self.fold) + 0.003 * self.rows
        sets = _SET_PERIOD // math.gcd(sizes.pitch * self.multiplier.data.itemsize, _SET_PERIOD)
        if self.rows > 6 * sets:
            step *= 1.2
        folding = 1.5 * sums * (1 - 1 / self.fold) * (1 + self.fold / 8)
        return steps * step + 3 * sizes.runs + 20 + folding + 2 * sums / self.fold


@lru_cache(maxsize=1024)
def choose_tile(target: Target, multiplier: Multiplier, sizes: Sizes) -> RegisterTile:
    return min(_candidates(target, multiplier, sizes), key=lambda tile: tile.cycles(sizes))


def _candidates(target: Target, multiplier: Multiplier, sizes: Sizes) -> Iterator[RegisterTile]:
    lanes = multiplier.lanes(target)
    can_fold = sizes.may_fold and multiplier.folds
    for fold in (1, 2, 4, 8, 16)[: lanes.bit_length() if can_fold else 1]:
        needed = -(-sizes.columns * fold * multiplier.rows // lanes)
        for vectors in range(1, min(needed, 8) + 1):
            rows = _most_rows(target, multiplier, vectors)
            for pixels in _even_cuts(sizes.pixels, rows):
                for lines in _even_cuts(sizes.lines, rows // pixels)[-3:]:
                    yield RegisterTile(target, multiplier, lines, pixels, vectors, fold)


def _most_rows(target: Target, multiplier: Multiplier, vectors: int) -> int:
    free = target.registers - vectors - multiplier.instructions
    if multiplier.rows == 2:
        return (free - 1) // (vectors + 2) * 2
    if multiplier.data.itemsize == 2 and target.is_arm:
        # Only the first 16 registers can give 16-bit lanes.
        return min((free - 1) // (vectors + 1), 6)
    return (free - 1) // (vectors + 1) if target.is_arm else min(max(free // vectors, 1), 16)


def _even_cuts(total: int, most: int) -> list[int]:
    """The sizes up to `most` that are the smallest for their number of pieces."""
    return sorted({-(-total // -(-total // size)) for size in range(1, min(total, most) + 1)})
