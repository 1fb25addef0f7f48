"""Chooses the tile of a matrix product that stays in registers, by an estimate of its cycles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from shoal.backends.cpu_acc.kernels.multiply_add import MultiplyAdd
from shoal.backends.cpu_acc.targets import Target

L1_SHARE = 16 << 10  # bytes that one operand may count on keeping in the first cache
L2_SHARE = 256 << 10
_LATENCY = 4  # of a multiply-add
_L2_BYTES_A_CYCLE = 20
_SECOND_BODY = 1.02  # what a narrower last panel must gain, as a board compiles it slowly
_SET_PERIOD = 4096  # addresses this far apart compete for the same few lines of the first cache


class Sizes(NamedTuple):
    """The result is `lines` by `pixels` by `columns`. Each is a sum over `runs` of `run` values."""

    lines: int
    pixels: int
    columns: int
    runs: int
    run: int
    pitch: int  # the elements between the data of one result and the next
    may_split: bool


@dataclass(frozen=True)
class RegisterTile:
    """Sums for `lines` by `pixels` rows, each in `vectors` registers.

    With a `split`, that many neighbouring lanes share a column and are added up at the end.
    That keeps lanes busy where columns are few.
    """

    target: Target
    madd: MultiplyAdd
    lines: int
    pixels: int
    vectors: int
    split: int

    @property
    def rows(self) -> int:
        return self.lines * self.pixels

    @property
    def unit(self) -> int:
        """The values of a row that one step takes."""
        return self.madd.depth * self.split

    @property
    def lanes(self) -> int:
        return self.madd.lanes(self.target)

    @property
    def vector_columns(self) -> int:
        return self.lanes // self.split // self.madd.rows

    @property
    def columns(self) -> int:
        return self.vectors * self.vector_columns

    @property
    def units_loaded(self) -> int:
        """Arm loads a register of each row's data, and multiplies by its lanes in turn."""
        return 16 // (self.unit * self.madd.data.itemsize) if self.target.is_arm else 1

    def cycles(self, sizes: Sizes) -> float:
        panels, rest = divmod(sizes.columns, self.columns)
        each = panels * self._cycles(sizes, self.vectors)
        if rest:
            each += 1.02 * self._cycles(sizes, -(-rest // self.vector_columns))  # and more code
            if panels and self.target.is_arm:
                each *= _SECOND_BODY
        return each * -(-sizes.lines // self.lines) * -(-sizes.pixels // self.pixels)

    def _cycles(self, sizes: Sizes, vectors: int) -> float:
        if self.target.is_arm:
            return self._cycles_on_arm(sizes, vectors)
        steps = sizes.runs * -(-sizes.run // self.unit)
        sums = -(-self.rows // self.madd.rows) * vectors
        arithmetic = sums * self.madd.instructions
        loads = vectors + self.rows / self.units_loaded
        weight_bytes = vectors * self.vector_columns * self.unit * self.madd.weights.itemsize
        waiting = weight_bytes / _L2_BYTES_A_CYCLE if steps * weight_bytes > L1_SHARE else 0
        step = max(arithmetic / 2, loads / 1.6, (arithmetic + loads + 3) / 3.6, _LATENCY)
        step += 0.05 * loads + 0.15 * waiting + max(waiting - step, 0)
        # Measured: splitting, and many rows, each cost a little more than their instructions say.
        step *= 1 + 0.03 * math.log2(self.split) + 0.003 * self.rows
        sets = _SET_PERIOD // math.gcd(sizes.pitch * self.madd.data.itemsize, _SET_PERIOD)
        if self.rows > 6 * sets:
            step *= 1.2
        splitting = 1.5 * sums * (1 - 1 / self.split) * (1 + self.split / 8)
        return steps * step + 3 * sizes.runs + 20 + splitting + 2 * sums / self.split

    def _cycles_on_arm(self, sizes: Sizes, vectors: int) -> float:
        core, madd = self.target.core, self.madd
        sums = -(-self.rows // madd.rows) * vectors
        # A multiply can take one lane of the data. Any other part must first be repeated.
        is_repeated = self.units_loaded > 1 and max(self.split, madd.pieces, madd.rows) > 1
        arithmetic = sums * madd.instructions + is_repeated * self.rows * madd.pieces / madd.rows
        rows = self.rows / self.units_loaded
        if core.loads_stall:
            step = arithmetic + vectors + rows * (1 if self.units_loaded == 1 else 2)
        elif core.in_order:
            step = max(arithmetic, 3 * vectors + rows * (3 if self.units_loaded == 1 else 2))
        else:
            step = max(arithmetic, (vectors + rows) * 1.25) / core.multiplies
        if core.in_order and madd.products:
            step += 2 * vectors * max(_LATENCY - self.rows, 0)
        step = max(step, _LATENCY) + 0.15 * (vectors + rows)
        if sizes.pixels > 1:  # lines are too far apart to share a pointer
            step += 0.25 * (self.lines - 1)
        # Each register starts from the bias, and is added to its neighbours if lanes are split.
        ends = sums * (2 - 1 / self.split) / core.multiplies + 3 * sums / self.split
        return sizes.runs * (-(-sizes.run // self.unit) * step + 3 + 5 * core.in_order) + ends + 15


@lru_cache(maxsize=1024)
def choose_tile(target: Target, madd: MultiplyAdd, sizes: Sizes) -> RegisterTile:
    return min(_candidates(target, madd, sizes), key=lambda tile: tile.cycles(sizes))


def _candidates(target: Target, madd: MultiplyAdd, sizes: Sizes) -> Iterator[RegisterTile]:
    lanes = madd.lanes(target)
    can_split = sizes.may_split and madd.splits
    for split in (1, 2, 4, 8, 16)[: lanes.bit_length() if can_split else 1]:
        needed = -(-sizes.columns * split * madd.rows // lanes)
        for vectors in range(1, min(needed, 8) + 1):
            rows = _most_rows(target, madd, vectors, split)
            for pixels in _even_cuts(sizes.pixels, rows):
                for lines in _even_cuts(sizes.lines, rows // pixels)[-3:]:
                    yield RegisterTile(target, madd, lines, pixels, vectors, split)


def _most_rows(target: Target, madd: MultiplyAdd, vectors: int, split: int) -> int:
    free = target.registers - vectors - madd.instructions
    if target.core.in_order:  # weights pass through three registers, and a fourth is spare
        free = target.registers - 3
    if madd.products:  # each row's products wait in a register, and so may its repeated data
        return (target.registers - 3) // (vectors + (2 if split == 4 else 4))
    if madd.rows == 2:
        return (free - 1) // (vectors + 2) * 2
    if madd.data.itemsize == 2 and target.is_arm:
        # Only the first 16 registers can give 16-bit lanes.
        return min((free - 1) // (vectors + 1), 6)
    return (free - 1) // (vectors + 1) if target.is_arm else min(max(free // vectors, 1), 16)


def _even_cuts(total: int, most: int) -> list[int]:
    """The sizes up to `most` that are the smallest for their number of pieces."""
    return sorted({-(-total // -(-total // size)) for size in range(1, min(total, most) + 1)})
