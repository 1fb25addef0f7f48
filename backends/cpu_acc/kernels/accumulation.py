"""One tile of a matrix product: the loop in which nearly all of a network's time is spent."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Block, Cell, Position
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.in_order import Load, place_loads
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.memory import Cursor, Pointer
from shoal.backends.cpu_acc.codegen.values import F16, F32, Index, Value, least, power_of_two
from shoal.backends.cpu_acc.kernels.tiling import RegisterTile
from shoal.graph.ir import Array

_UNROLLED = 64  # multiply-adds that need no loop around them
_IN_ORDER_PASS = 256  # multiplies in a pass of the loop, at most
_LINE = 64
_TERMS_A_RUN = {F32: 1024, F16: 256}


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
    """Weights to fetch for later: `step_bytes` at each step, which is at most `most_bytes`."""

    start: Pointer
    step_bytes: int
    most_bytes: int


def pack(weights: Array, tile: RegisterTile) -> Array:
    """From `[..., columns, runs, run]` to `[..., panels, values]`, in the order of their use."""
    *outer, columns, runs, run = weights.shape
    pads = [(0, 0)] * len(outer) + [(0, -columns % tile.columns), (0, 0), (0, -run % tile.unit)]
    padded = np.pad(weights.astype(tile.madd.weights, copy=False), pads)
    steps, pieces = runs * -(-run // tile.unit), tile.madd.pieces
    # NumPy moves a piece much faster as one element than as a short row.
    whole = np.ascontiguousarray(padded).view(f"V{tile.unit // pieces * padded.itemsize}")
    units = whole.reshape(-1, tile.vectors, tile.vector_columns, steps, pieces)
    panels = units.transpose(0, 3, 1, 4, 2).ravel().view(padded.dtype)
    return panels.reshape(*outer, -1, steps * tile.unit * tile.columns)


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
        self._add_all(walk, data, weights, prefetch)

    def add_in_runs(
        self, walk: Walk, data: Pointer, weights: Pointer, prefetch: Prefetch | None = None
    ) -> None:
        """`add` for float sums so long that they would drift. Runs are added up in float32."""
        lanes = self._tile.lanes
        memory = self._kernel.scratch(len(self._sums) * lanes, F32)  # the runs need the registers
        totals = [memory + at * lanes for at in range(len(self._sums))]
        for total in totals:
            total.store(self._kernel.number(0, F32, lanes))
        length = Variable(self._kernel.number(0))

        def make_room(terms: int) -> None:
            with self._kernel.when(length.value + terms > _TERMS_A_RUN[self._tile.madd.sums]):
                for total, run in zip(totals, self._sums, strict=True):
                    total.store(total.load(lanes) + run.value.to(F32))
                    run.value = run.value.like(0)
                length.value = self._kernel.number(0)
            length.value += terms

        self._add_all(walk, data, weights, prefetch, make_room)
        for total, run in zip(totals, self._sums, strict=True):
            run.value = (run.value.to(F32) + total.load(lanes)).to(run.value.dtype)

    def _add_all(
        self,
        walk: Walk,
        data: Pointer,
        weights: Pointer,
        prefetch: Prefetch | None,
        make_room: Callable[[int], None] | None = None,
    ) -> None:
        kernel, tile, factors = self._kernel, self._tile, Cursor(weights)
        ahead = Cursor(prefetch.start) if prefetch else None
        for offset in _runs(kernel, walk.loops):
            values = Cursor(data + offset)
            for count in _passes(kernel, tile, walk, len(self._sums), make_room):
                steps = -(-count // tile.unit)
                if prefetch and ahead:
                    for start in range(0, steps * prefetch.most_bytes, _LINE):
                        (ahead.pointer + start).prefetch()
                    ahead.advance(steps * prefetch.step_bytes)
                self._add_pass(walk, values.pointer, factors.pointer, count)
                values.advance(count)
                factors.advance(steps * tile.unit * tile.columns)

    def _add_pass(self, walk: Walk, data: Pointer, weights: Pointer, count: int) -> None:
        """Takes `count` values from each row."""
        tile, units = self._tile, list[_Unit]()
        size = tile.vector_columns * tile.unit
        span = tile.unit * tile.units_loaded
        # Where a 64-bit load is free beside a multiply, the data comes in those.
        piece = max(span // 2, tile.unit) if tile.target.core.has_free_loads else span
        for first in range(0, count, piece):
            values = min(piece, count - first)
            lanes = power_of_two(-(-values // tile.unit) * tile.unit)
            may_split = tile.units_loaded == 1
            loads = {
                place: Load(data + (first + walk.offset(*place)), values, lanes, may_split)
                for group in self._groups
                for place in group
            }
            rows = [[loads[place] for place in group] for group in self._groups]
            for start in range(first, first + values, tile.unit):
                offsets = (start * tile.columns + at * size for at in range(self._vectors))
                factors = [Load(weights + offset, size, size) for offset in offsets]
                units.append(_Unit(rows, (start - first) // tile.unit, factors))
        # LLVM would start many products before it adds any, and run out of registers.
        add = _add_in_order if tile.target.core.in_order or tile.madd.products else _add
        totals = add(tile, units, [variable.value for variable in self._sums])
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


class _Unit(NamedTuple):
    """One multiply-add for each register of sums."""

    rows: Sequence[Sequence[Load]]
    number: int  # among the units that are in each load of data
    factors: Sequence[Load]


def _add(tile: RegisterTile, units: Sequence[_Unit], totals: list[Value]) -> list[Value]:
    loaded = cache(lambda load: load.pointer.load(load.count, load.lanes))
    for unit in units:
        factors = [loaded(load) for load in unit.factors]
        for row, loads in enumerate(unit.rows):
            spread = tile.madd.spread(list(map(loaded, loads)), unit.number, tile.split, tile.lanes)
            for at, factor in enumerate(factors, row * len(factors)):
                totals[at] = tile.madd.add(totals[at], spread, factor)
    return totals


def _add_in_order(tile: RegisterTile, units: Sequence[_Unit], totals: list[Value]) -> list[Value]:
    """Each instruction of a multiply-add is done for all rows, which hides its latency."""
    madd = tile.madd
    multiplies = [
        (unit, vector, stage, row)
        for unit in units
        for vector in range(len(unit.factors))
        for stage in range(len(madd.products) + 1)
        for row in range(len(unit.rows))
    ]
    uses = [[unit.factors[vector], *unit.rows[row]] for unit, vector, _, row in multiplies]
    spread: dict[int, Value] = {}
    carried: dict[int, Value] = {}
    latest = None
    for (unit, vector, stage, row), parts in zip(
        multiplies, place_loads(tile.target.core, uses), strict=True
    ):
        for part in parts:
            part()
        factor, at = unit.factors[vector], row * len(unit.factors) + vector
        if vector == stage == 0:
            loaded = [load.value for load in unit.rows[row]]
            spread[row] = madd.spread(loaded, unit.number, tile.split, tile.lanes)
        data = spread[row]
        if stage:
            operand = carried[row].pinned(latest)
        else:
            operand = factor.value = factor.value.pinned(latest)
        if stage < len(madd.products):
            latest = carried[row] = madd.products[stage](operand, data, factor.value)
        else:
            latest = totals[at] = madd.step(totals[at], data, operand)
    return totals


def _runs(kernel: Kernel, loops: Sequence[tuple[int, int]]) -> Iterator[Index]:
    """Loops over the offsets at which runs start."""
    if not loops:
        yield 0
        return
    count, stride = loops[-1]
    for offset in _runs(kernel, loops[:-1]):
        for index in kernel.range(0, count):
            yield offset + index * stride


def _passes(
    kernel: Kernel,
    tile: RegisterTile,
    walk: Walk,
    sums: int,
    make_room: Callable[[int], None] | None = None,
) -> Iterator[int]:
    """Loops over a run, and gives the number of values for each piece of code.

    `make_room` is told, outside the innermost loop, how many terms each lane is about to get.
    """
    run = -(-walk.run // tile.unit) * tile.unit
    span, steps = tile.unit * tile.units_loaded, run // tile.unit
    length = run if walk.may_overrun else walk.run

    def passes(count: int, unroll: int) -> Iterator[Index]:
        if not make_room:
            yield from kernel.range(0, count, unroll)
            return
        most = _TERMS_A_RUN[tile.madd.sums]
        stretch = most // tile.units_loaded // unroll * unroll
        for start in kernel.range(0, max(count, 1), stretch):
            make_room(min(steps, most))
            yield from kernel.range(start, least(start + stretch, count), unroll)

    whole = length // span
    unroll = _unrolling(tile, whole, sums)
    looped = 0 if steps * sums <= _UNROLLED else whole - whole % unroll
    for _ in passes(looped, unroll):
        yield unroll * span
    if length > looped * span:
        yield length - looped * span


def _unrolling(tile: RegisterTile, steps: int, sums: int) -> int:
    multiplies = sums * tile.units_loaded
    if not tile.target.core.in_order:
        return max(12 // multiplies, 1)
    # The first loads of a pass have no multiplies beside them. Steps left over take more code.
    most = min(max(_IN_ORDER_PASS // (multiplies * tile.madd.instructions), 1), 4)
    return next((n for n in range(most, most // 2, -1) if steps % n == 0), most)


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
    """Brings sums to one lane for each result, with the columns of a row side by side."""
    lanes = tile.lanes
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
