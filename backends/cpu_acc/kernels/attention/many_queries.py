"""Attention for a band of queries and a block of keys at a time, in scratch memory.

Lanes run along the queries, so a softmax needs no sum across lanes. Each row keeps its largest
score and its total so far, and its sums are scaled down when a later block has a larger score.
Queries past the last repeat it.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.lanes import lanes_below, transposed
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import F32, Index, Value, least
from shoal.backends.cpu_acc.kernels import multiply_add
from shoal.backends.cpu_acc.kernels.accumulation import Sums, Walk
from shoal.backends.cpu_acc.kernels.attention.head import LOWEST, Head, Matrix
from shoal.backends.cpu_acc.kernels.tiling import RegisterTile
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import DType

_BLOCK = 64  # keys
_RUN = 8  # keys: the products take a whole number of these
_BAND_BYTES = 128 << 10  # of a band's queries and sums


def register_tile(target: Target, floats: DType) -> RegisterTile:
    """Its rows are keys, or columns of the values. Its columns are a panel of queries."""
    rows = _RUN if target.registers == 32 else _RUN // 2
    vectors = 3 if "avx2" in target.features else 2
    return RegisterTile(target, multiply_add.for_floats(target, floats), 1, rows, vectors, 1)


class _Queries(NamedTuple):
    """Neighbours in one panel. Each pointer is to the first one's column of a `[rows, panel]`."""

    first: Index
    size: int
    q: Pointer
    sums: Pointer
    state: Pointer  # the largest scores, and the totals


class ManyQueries:
    def __init__(self, head: Head) -> None:
        self._head, kernel = head, head.kernel
        self._kernel, self._lanes = kernel, kernel.target.lanes
        self._tile = register_tile(kernel.target, head.floats)
        self._panel = panel = self._tile.columns
        self._band = max(_BAND_BYTES // (4 * panel * (head.depth + head.width)), 1) * panel
        self._q = kernel.scratch(self._band * head.depth, head.floats)
        self._sums = kernel.scratch(self._band * head.width, F32)
        self._state = kernel.scratch(self._band * 2, F32)
        self._k = kernel.scratch(_BLOCK * head.depth, head.floats)  # [keys, depth]
        self._v = kernel.scratch(head.width * _BLOCK, head.floats)  # [width, keys]
        # These are [keys, panel].
        self._scores = kernel.scratch(_BLOCK * panel, F32)
        is_shared = head.floats == F32
        self._weights = self._scores if is_shared else kernel.scratch(_BLOCK * panel, head.floats)
        self._masks = [kernel.scratch(_BLOCK * panel * m.has_rows, F32) for m in head.masks]
        self._zeros = kernel.constant(np.zeros(panel), head.floats)

    def attend(self, start: Index, stop: Index) -> None:
        kernel, keys = self._kernel, self._kernel.index(self._head.keys)
        for first in kernel.range(start, stop, self._band):
            count = kernel.index(least(stop - first, self._band))
            last, padded = first + count - 1, _rounded(count, self._tile.lanes)
            for offset in kernel.range(0, padded, self._lanes):
                self._begin(self._queries(first, offset, self._lanes), last)
            for key in kernel.range(0, keys, _BLOCK):
                block = (keys - key).at_most(_BLOCK)
                self._stage(key, block)
                for queries in self._panels(first, padded):
                    self._multiply_keys(queries, block)
                    decays = self._softmax(queries, last, key, block)
                    self._multiply_values(queries, block, decays)
            for offset in kernel.range(0, count, self._lanes):
                self._finish(self._queries(first, offset, self._lanes), last)

    def _queries(self, band: Index, offset: Index, count: int) -> _Queries:
        column, head = offset % self._panel, self._head
        areas = (self._q, head.depth), (self._sums, head.width), (self._state, 2)
        starts = (start + ((offset - column) * rows + column) for start, rows in areas)
        return _Queries(band + offset, count, *starts)

    def _panels(self, band: Index, count: Value) -> Iterator[_Queries]:
        """Whole panels, and then single registers."""
        whole = count - count % self._panel
        for start, stop, size in (0, whole, self._panel), (whole, count, self._tile.lanes):
            for offset in self._kernel.range(start, stop, size):
                yield self._queries(band, offset, size)

    def _columns(
        self, matrix: Matrix, first: Index, last: Index, length: int
    ) -> Iterator[tuple[Index, Value]]:
        """Each column of a register's worth of rows."""
        lanes = self._lanes
        for column, count in self._kernel.spans(length, lanes):
            rows = (matrix.at(least(first + lane, last), column) for lane in range(lanes))
            columns = transposed([row.load(count, lanes).to(F32) for row in rows])
            yield from ((column + at, columns[at]) for at in range(count))

    def _begin(self, queries: _Queries, last: Index) -> None:
        head, zeros = self._head, self._kernel.number(0, F32, self._lanes)
        for column, values in self._columns(head.q, queries.first, last, head.depth):
            (queries.q + column * self._panel).store((values * head.scale).to(head.floats))
        for column in self._kernel.range(0, head.width):
            (queries.sums + column * self._panel).store(zeros)
        queries.state.store(zeros.like(LOWEST))
        (queries.state + self._panel).store(zeros)

    def _stage(self, first: Index, count: Value) -> None:
        """Keys past the last repeat it, and their values are zero."""
        head, kernel, lanes = self._head, self._kernel, self._lanes
        last, padded = first + count - 1, _rounded(count, _RUN)
        for key in kernel.range(0, padded):
            source, place = head.k.at(least(first + key, last)), self._k + key * head.depth
            for at in range(0, head.depth, lanes):
                size = min(lanes, head.depth - at)
                (place + at).store((source + at).load(size, lanes).to(head.floats), size)
        for key in kernel.range(0, padded, lanes):
            is_real = lanes_below(count - key, lanes)
            for column, values in self._columns(head.v, first + key, last, head.width):
                (self._v + (column * _BLOCK + key)).store(is_real.select(values, 0).to(head.floats))

    def _multiply_keys(self, queries: _Queries, count: Value) -> None:
        depth, tile = self._head.depth, self._tile_for(queries)
        for key in self._kernel.range(0, count, tile.rows):
            sums = Sums(self._kernel, tile, queries.size, self._zeros)
            sums.add(Walk(0, depth, (), depth, False), self._k + key * depth, queries.q)
            for row, column, products in self._results(sums, tile.rows, queries):
                (self._scores + ((key + row) * self._panel + column)).store(products)

    def _softmax(self, queries: _Queries, last: Index, first: Index, count: Value) -> list[Value]:
        """Turns the block's products into weights. Returns how much earlier sums shrink by."""
        head, kernel, lanes = self._head, self._kernel, self._lanes
        columns = range(0, queries.size, lanes)
        self._stage_masks(queries, last, first, count)
        earlier = [(queries.state + column).load(lanes) for column in columns]
        largest = list(map(Variable, earlier))
        for key in kernel.range(0, count):
            for column, top in zip(columns, largest, strict=True):
                at = key * self._panel + column
                masks = [
                    (staged + at).load(lanes)
                    if mask.has_rows
                    else mask.at(0, first + key).load().to(F32).splat(lanes)
                    for mask, staged in zip(head.masks, self._masks, strict=True)
                ]
                products = (self._scores + at).load(lanes)
                if (scores := head.masked(products, masks)) is not products:
                    (self._scores + at).store(scores)
                top.value = top.value.at_least(scores)
        tops = [top.value for top in largest]
        totals = [Variable(top.like(0)) for top in tops]
        for key in kernel.range(0, count):
            for column, peak, total in zip(columns, tops, totals, strict=True):
                at = key * self._panel + column
                power = head.power((self._scores + at).load(lanes) - peak)
                (self._weights + at).store(head.weight(power).to(head.floats))
                total.value += power
        for key in kernel.range(count, _rounded(count, _RUN)):
            (self._weights + key * self._panel).store(self._zeros.load(queries.size))
        decays = [head.power(old - new) for old, new in zip(earlier, tops, strict=True)]
        for column, peak, total, decay in zip(columns, tops, totals, decays, strict=True):
            so_far = queries.state + (self._panel + column)
            so_far.store(so_far.load(lanes).fma(decay, total.value))
            (queries.state + column).store(peak)
        return list(map(head.weight, decays))

    def _stage_masks(self, queries: _Queries, last: Index, first: Index, count: Value) -> None:
        kernel, lanes = self._kernel, self._lanes
        for mask, staged in zip(self._head.masks, self._masks, strict=True):
            for column in kernel.range(0, queries.size * mask.has_rows, lanes):
                rows = [least(queries.first + column + lane, last) for lane in range(lanes)]
                for key in kernel.range(0, count, lanes):
                    loaded = [mask.load_before(r, first + key, count + first, lanes) for r in rows]
                    for at, values in enumerate(transposed(loaded)):
                        (staged + ((key + at) * self._panel + column)).store(values)

    def _multiply_values(self, queries: _Queries, count: Value, decays: list[Value]) -> None:
        kernel, tile, walk = self._kernel, self._tile_for(queries), Walk(0, _BLOCK, (), _RUN, False)
        for first, rows in kernel.spans(self._head.width, tile.rows):
            sums = Sums(kernel, replace(tile, pixels=rows), queries.size, self._zeros)
            for key in kernel.range(0, count, _RUN):
                sums.add(walk, self._v + (first * _BLOCK + key), self._weights + key * self._panel)
            for row, column, mixed in self._results(sums, rows, queries):
                place = queries.sums + ((first + row) * self._panel + column)
                place.store(place.load(self._lanes).fma(decays[column // self._lanes], mixed))

    def _finish(self, queries: _Queries, last: Index) -> None:
        head, lanes = self._head, self._lanes
        inverse = head.inverse((queries.state + self._panel).load(lanes))
        for column, count in self._kernel.spans(head.width, lanes):
            places = (column + min(at, count - 1) for at in range(lanes))
            sums = [(queries.sums + at * self._panel).load(lanes) * inverse for at in places]
            for lane, row in enumerate(transposed(sums)):
                place = head.y.at(least(queries.first + lane, last), column)
                place.store(row.to(place.dtype), count)

    def _tile_for(self, queries: _Queries) -> RegisterTile:
        """A single register of queries needs more rows, to hide the latency of each sum."""
        return self._tile if queries.size == self._panel else replace(self._tile, pixels=_RUN)

    def _results(
        self, sums: Sums, rows: int, queries: _Queries
    ) -> Iterator[tuple[int, int, Value]]:
        """Each register's row and column, in float32."""
        places = product(range(rows), range(0, queries.size, self._tile.lanes))
        for (row, column), values in zip(places, sums.results(())[1], strict=True):
            for at in range(0, values.lanes, self._lanes):
                yield row, column + at, values.part(at, self._lanes).to(F32)


def _rounded(count: Value, multiple: int) -> Value:
    return (count + (multiple - 1)) // multiple * multiple
