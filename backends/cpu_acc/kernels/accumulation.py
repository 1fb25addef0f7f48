"""One tile of a matrix product: the loop in which nearly all of a network's time is spent."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Block, Cell, Position
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import F16, F32, Index, Value, power_of_two
from shoal.backends.cpu_acc.kernels.tiling import RegisterTile
from shoal.graph.ir import Array

_UNROLLED = 64  # multiply-adds that need no loop around them
_LINE = 64
_STEPS_A_RUN = 1024

Step = tuple[Index, Index, int]  # its number, its data's offset, and how many values it loads


class Walk(NamedTuple):
    """Where the data of a tile's rows lie, in elements: runs of values, in nested loops."""

    line_pitch: int
    pixel_pitch: int
    loops: tuple[tuple[int, int], ...]  # count and stride, outermost first
    run: int
    may_overrun: bool  # whether what follows a run can be read, to be multiplied by zero

    def offset(self, line: Index, pixel: Index) -> Index:
        return line * self.line_pitch + pixel * self.pixel_pitch


class Prefetch(NamedTuple):
    """Weights to fetch for later, so many cache lines at each step."""

    start: Pointer
    lines: int


def pack(weights: Array, tile: RegisterTile) -> Array:
    """From `[..., columns, runs, run]` to `[..., panels, values]`, in the order of their use."""
    *outer, columns, runs, run = weights.shape
    pads = [(0, 0)] * len(outer) + [(0, -columns % tile.columns), (0, 0), (0, -run % tile.unit)]
    padded = np.pad(weights.astype(tile.madd.weights, copy=False), pads)
    units = padded.reshape(*outer, -1, tile.columns, runs * -(-run // tile.unit), tile.unit)
    return np.ascontiguousarray(units.swapaxes(-2, -3)).reshape(*units.shape[:-3], -1)


def pack_bias(bias: Array, tile: RegisterTile) -> Array:
    """From `[..., columns]` to `[..., panels, values]`: the registers that a row starts from."""
    pads = [(0, 0)] * (bias.ndim - 1) + [(0, -bias.shape[-1] % tile.columns)]
    vectors = np.pad(bias, pads).reshape(*bias.shape[:-1], -1, 1, tile.vector_columns, 1)
    is_first = np.broadcast_to(np.arange(tile.split) == 0, (tile.madd.rows, 1, tile.split))
    shares = np.where(is_first, vectors, 0)  # a product would make NaN of an infinite bias
    values = shares.reshape(*bias.shape[:-1], -1, tile.vectors * tile.lanes)
    return np.asarray(values.astype(tile.madd.sums))


class Sums:
    """The registers of a tile's first `columns`. They start from the bias."""

    def __init__(self, kernel: Kernel, tile: RegisterTile, columns: int, bias: Pointer) -> None:
        self._kernel, self._tile, self._columns = kernel, tile, columns
        self._vectors, rows = -(-columns // tile.vector_columns), tile.madd.rows
        places = list(product(range(tile.lines), range(tile.pixels)))
        places += places[-1:] * (len(places) % rows)
        self._groups = [places[at : at + rows] for at in range(0, len(places), rows)]
        starts = [(bias + at * tile.lanes).load(tile.lanes) for at in range(self._vectors)]
        self._sums = [Variable(start) for _ in self._groups for start in starts]

    def add(
        self, walk: Walk, data: Pointer, weights: Pointer, prefetch: Prefetch | None = None
    ) -> None:
        for step in _steps(self._kernel, self._tile, walk, len(self._sums)):
            self._add_step(step, walk, data, weights, prefetch)

    def add_in_runs(
        self, walk: Walk, data: Pointer, weights: Pointer, prefetch: Prefetch | None = None
    ) -> None:
        """`add` for float sums so long that they would drift. Each run starts from zero."""
        totals = [Variable(run.value.like(0)) for run in self._sums]
        steps = Variable(self._kernel.number(0))

        def end_run() -> None:
            for total, run in zip(totals, self._sums, strict=True):
                total.value += run.value
                run.value = run.value.like(0)

        for step in _steps(self._kernel, self._tile, walk, len(self._sums)):
            with self._kernel.when((steps.value % _STEPS_A_RUN).equals(0)):
                end_run()
            steps.value += 1
            self._add_step(step, walk, data, weights, prefetch)
        for total, run in zip(totals, self._sums, strict=True):
            run.value += total.value

    def _add_step(
        self, where: Step, walk: Walk, data: Pointer, weights: Pointer, prefetch: Prefetch | None
    ) -> None:
        step, offset, count = where
        tile, vectors, madd = self._tile, self._vectors, self._tile.madd
        vector_size, step_size = tile.vector_columns * tile.unit, tile.columns * tile.unit
        units = -(-count // tile.unit)
        if prefetch:
            for line in range(units * prefetch.lines):
                (prefetch.start + step * (prefetch.lines * _LINE) + line * _LINE).prefetch()
        loaded: dict[tuple[int, int], Value] = {}
        totals = [variable.value for variable in self._sums]
        for unit in range(units):
            panel = weights + step * step_size + unit * step_size
            factors = [(panel + at * vector_size).load(vector_size) for at in range(vectors)]
            for row, group in enumerate(self._groups):
                for place in (place for place in group if place not in loaded):
                    start = data + offset + walk.offset(*place)
                    loaded[place] = start.load(count, power_of_two(units * tile.unit))
                rows = [loaded[place] for place in group]
                spread = madd.spread(rows, unit, tile.split, tile.lanes)
                for at, factor in enumerate(factors, row * vectors):
                    totals[at] = madd.step(totals[at], spread, factor)
        for variable, total in zip(self._sums, totals, strict=True):
            variable.value = total

    def save(self, memory: Pointer) -> None:
        for at, variable in enumerate(self._sums):
            (memory + at * self._tile.lanes).store(variable.value)

    def restore(self, memory: Pointer) -> None:
        for at, variable in enumerate(self._sums):
            variable.value = (memory + at * self._tile.lanes).load(self._tile.lanes)

    def results(self, origin: Position) -> tuple[list[Block], list[Value]]:
        """In full registers, row after row."""
        places = product(self._groups, range(self._vectors))
        registers = [
            (_cells(self._tile, group, vector, self._columns), variable.value)
            for (group, vector), variable in zip(places, self._sums, strict=True)
        ]
        used = [r for r in _reduced(self._tile, registers, self._vectors) if any(r[0])]
        return [Block(origin, tuple(cells)) for cells, _ in used], [value for _, value in used]


def _steps(kernel: Kernel, tile: RegisterTile, walk: Walk, sums: int) -> Iterator[Step]:
    """Loops over the depth."""
    run = -(-walk.run // tile.unit) * tile.unit
    span, steps = tile.unit * tile.units_loaded, run // tile.unit
    length = run if walk.may_overrun else walk.run

    def runs(loops: Sequence[tuple[int, int]]) -> Iterator[tuple[Index, Index]]:
        if not loops:
            yield 0, 0
            return
        count, stride = loops[-1]
        for number, offset in runs(loops[:-1]):
            for index in kernel.range(0, count):
                yield number * count + index, offset + index * stride

    for number, offset in runs(walk.loops):
        whole = length // span
        unroll = max(1, 12 // sums // tile.units_loaded)
        looped = 0 if steps * sums <= _UNROLLED else whole - whole % unroll
        for first in kernel.range(0, looped, unroll):
            for index in range(unroll):
                step = number * steps + first * tile.units_loaded + index * tile.units_loaded
                yield step, offset + first * span + index * span, span
        for start in range(looped * span, length, span):
            yield number * steps + start // tile.unit, offset + start, min(span, length - start)


Register = tuple[list[Cell], Value]


def _cells(
    tile: RegisterTile, group: Sequence[tuple[int, int]], vector: int, columns: int
) -> list[Cell]:
    first = vector * tile.vector_columns
    return [
        (*place, column) if column < columns and place not in group[:at] else None
        for at, place in enumerate(group)
        for column in range(first, first + tile.vector_columns)
        for _ in range(tile.split)
    ]


def _reduced(tile: RegisterTile, registers: list[Register], vectors: int) -> list[Register]:
    """Brings sums to one 32-bit lane for each result, with the columns of a row side by side."""
    lanes = tile.target.lanes
    if tile.madd.sums == F16:
        return [
            (cells[at : at + lanes], value.part(at, lanes).to(F32))
            for cells, value in registers
            for at in (0, lanes)
        ]
    if tile.madd.rows == 2:
        return [
            _picked(first, second, half)
            for start in range(0, len(registers), vectors)
            for half in ([0, 1, 4, 5], [2, 3, 6, 7])
            for first, second in _pairs(registers[start : start + vectors])
        ]
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(tile.split.bit_length() - 1):
        halves = [(_picked(a, b, evens), _picked(a, b, odds)) for a, b in _pairs(registers)]
        registers = [(even[0], even[1] + odd[1]) for even, odd in halves]
    return registers


def _pairs(registers: list[Register]) -> Iterator[tuple[Register, Register]]:
    cells, value = registers[-1]
    spare: Register = ([None] * len(cells), value)
    return zip(registers[::2], [*registers[1::2], spare], strict=False)


def _picked(first: Register, second: Register, lanes: Sequence[int]) -> Register:
    cells = first[0] + second[0]
    return [cells[lane] for lane in lanes], first[1].pick(lanes, second[1])
