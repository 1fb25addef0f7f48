"""The loops around the tiles of a convolution. A matrix product is one with a 1x1 window.

The output is made in bands of lines. Where the input needs padding or another type, each band's
part of it is first staged in scratch memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Position, address
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import (
    F16,
    F32,
    I32,
    U8,
    Index,
    least,
    offset_of,
    unravel,
)
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.accumulation import Prefetch, Sums, Walk, pack
from shoal.backends.cpu_acc.kernels.axes import Axes
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.multiply_add import MultiplyAdd
from shoal.backends.cpu_acc.kernels.staging import Staging
from shoal.backends.cpu_acc.kernels.tiling import (
    L1_SHARE,
    L2_SHARE,
    RegisterTile,
    Sizes,
    choose_tile,
)
from shoal.backends.cpu_acc.targets import AMPLE_CACHE, Target
from shoal.graph.shapes.symbolic import is_symbolic, larger, same, smaller, typical

_FEW_TILES = 4  # that can fetch all of the next weights, where their number is symbolic
_LARGEST_PANEL = 160 << 10  # bytes: the second cache holds it, the next one, and a band's data
# Of floats in one register, before it drifts by about 1e-4, or in halves by about 3e-3.
_LONGEST_SUM = {F32: 1 << 15, F16: 1 << 9}


class _Band(NamedTuple):
    outer: Position
    first: Index
    lines: Index
    most_lines: int
    data: Pointer
    extras: Pointer | None = None  # for each pixel, what is added to its sums


@dataclass(frozen=True)
class Gemm:
    """`x [*outer, H, W, C]` through a window, into the epilogue's `[*outer, H', W', columns]`.

    The multiply-add gets each element plus `shift`, and `pad_value` for padding.
    """

    target: Target
    madd: MultiplyAdd
    x: TensorView
    axes: Axes
    epilogue: Epilogue
    shift: int = 0
    pad_value: int = 0
    may_split: bool = True
    chosen: RegisterTile | None = None  # where the weights are already packed for one

    @cached_property
    def is_staged(self) -> bool:
        x, madd = self.x, self.madd
        return (
            any(axis.is_padded for axis in self.axes)
            or not x.has_dense_rows
            or (x.stored, x.flip) != (madd.data, self.shift)
            or not same(x.shape[-1] % madd.depth, 0)
        )

    @cached_property
    def pitches(self) -> tuple[int, ...]:
        """Of the lines and the pixels that tiles read."""
        if not self.is_staged:
            return self.x.strides[-3:-1]
        across, channels = self.axes[1], self.x.shape[-1]
        return across.reach(across.outputs) * channels, channels

    @cached_property
    def walk(self) -> Walk:
        pairs = list(zip(self.axes, self.pitches, strict=True))
        loops = [(axis.taps, axis.dilation * pitch) for axis, pitch in pairs if axis.taps > 1]
        run = self.x.shape[-1]
        if is_symbolic(run):  # a step at a time
            loops, run = [*loops, (-(-run // self.madd.depth), self.madd.depth)], self.madd.depth
        while loops and same(loops[-1][1], run) and not is_symbolic(loops[-1][0]):
            run *= loops.pop()[0]
        line_pitch, pixel_pitch = (axis.stride * pitch for axis, pitch in pairs)
        may_overrun = self.is_staged and self.madd.data.kind != "f"
        return Walk(line_pitch, pixel_pitch, tuple(loops), run, may_overrun)

    @cached_property
    def sizes(self) -> Sizes:
        """For estimates, and so with typical numbers for those that are symbolic."""
        walk, (lines, pixels, columns) = self.walk, map(typical, self.epilogue.shape[-3:])
        pitch = typical(walk.pixel_pitch if pixels > 1 else walk.line_pitch)
        if is_symbolic(self.pixels):  # tiles shrink along one axis only
            lines = 1
        return Sizes(lines, pixels, columns, typical(self.runs), walk.run, pitch, self.may_split)

    @property
    def lines(self) -> int:
        return self.epilogue.shape[-3]

    @property
    def pixels(self) -> int:
        return self.epilogue.shape[-2]

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.walk.loops)

    @cached_property
    def tile(self) -> RegisterTile:
        return self.chosen or choose_tile(self.target, self.madd, self.sizes)

    @cached_property
    def is_long(self) -> bool:
        longest = _LONGEST_SUM.get(self.madd.sums)
        return longest is not None and self.runs * self.walk.run > longest

    @cached_property
    def slices(self) -> tuple[list[tuple[int, int]], Walk]:
        """Loops that cut the depth so that a panel's part stays in cache, and one part's walk."""
        walk, tile = self.walk, self.tile
        units = -(-walk.run // tile.unit)
        run_bytes = units * tile.unit * tile.columns * self.madd.weights.itemsize
        # Slices of a long sum change how it rounds, which must not depend on the threads' number.
        cache_bytes = AMPLE_CACHE if self.is_long else self.target.core.cache_bytes
        largest = min(_LARGEST_PANEL, cache_bytes // 3)
        if (
            is_symbolic(self.runs)
            or self.runs * run_bytes <= largest
            or self.sizes.lines * self.sizes.pixels == tile.rows
        ):
            return [], walk
        wanted = -(-run_bytes // (3 * largest // 5))
        even = (n for n in range(wanted, 4 * wanted) if walk.run % (n * tile.unit) == 0)
        pieces = next(even, 1)
        run = walk.run // pieces
        return [*walk.loops, (pieces, run)], walk._replace(loops=(), run=run)

    def generate(
        self, steps: Steps, weights: TensorView, bias: TensorView, data_factor: int = 0
    ) -> None:
        """Weights and bias are packed, `[*outer, panels, values]`.

        Each sum also gets `data_factor` times the sum of its data, for a zero point in the weights.
        """
        kernel, tile, sizes = steps.kernel(), self.tile, self.sizes
        outer, panels = self.x.shape[:-3], weights.shape[-2]
        weights, bias = (view.broadcast((*outer, *view.shape[-2:])) for view in (weights, bias))
        most_lines = self._band_lines(panels * weights.shape[-1] * weights.dtype.itemsize)
        # Threads share whichever operand is larger, so that each reads only its part of that.
        shares_panels = same(math.prod(outer), 1) and sizes.columns > sizes.lines * sizes.pixels
        among = kernel.parts if shares_panels else None

        for position in kernel.positions(outer, kernel.parts):
            for first, end in self._bands(kernel, most_lines):
                data = self._data(kernel, position, first, end, most_lines)
                band = _Band(position, first, end - first, most_lines, data)
                if data_factor:
                    band = band._replace(extras=self._data_sums(kernel, band, data_factor))
                for column, width in kernel.spans(self.epilogue.shape[-1], tile.columns, among):
                    self._panel(kernel, band, column, width, weights, bias)

        cycles = math.prod(outer) * tile.cycles(sizes)
        if is_symbolic(work := math.prod(self.epilogue.shape[-3:]) * self.runs):
            cycles *= work / (sizes.lines * sizes.pixels * sizes.columns * sizes.runs)
        parts = panels if shares_panels else math.prod(outer)
        row_accesses = self.epilogue.row_accesses(self.axes[0].row_access(self.x), -3)
        steps.add(kernel, Extent(self.lines, cycles, tile.lines, parts), *row_accesses)

    def _panel(
        self,
        kernel: Kernel,
        band: _Band,
        column: Index,
        width: int,
        weights: TensorView,
        bias: TensorView,
    ) -> None:
        """Some columns of a band. Between slices of the depth, sums wait in scratch memory."""
        tile, (loops, walk) = self.tile, self.slices
        counts, strides = [count for count, _ in loops], [stride for _, stride in loops]
        slices, panel = math.prod(counts), (*band.outer, column // tile.columns, 0)
        slice_size, tile_size = weights.shape[-1] // slices, tile.rows * tile.vectors * tile.lanes
        tiles = self._tile_count(band.most_lines)
        # A range that is shorter than a tile takes up to half a tile's rows, one by one.
        room = tiles * (max(tile.rows // 2, 2) if is_symbolic(self.lines, self.pixels) else 1)
        waiting = kernel.scratch(room * tile_size * (slices > 1), self.madd.sums)
        is_cold = weights.buffer.place == "constant" and weights.buffer.array.nbytes > L1_SHARE
        # A single row has too little arithmetic to hide the extra loads behind.
        has_one_row = self.sizes.lines * self.sizes.pixels == 1
        for part in kernel.range(0, slices):
            factors = address(kernel, weights, panel) + part * slice_size
            data = band.data + offset_of(unravel(part, counts), strides)
            for number, line, pixel, own in self._tiles(kernel, band, tile):
                prefetches = is_cold and not has_one_row and (own.rows > 1 or own is tile)
                sums = Sums(kernel, own, width, address(kernel, bias, panel))
                if slices > 1:
                    with kernel.when(kernel.index(part) > 0):
                        sums.restore(waiting + number * tile_size)
                ahead = self._prefetch(factors, slice_size, number, tiles) if prefetches else None
                add = sums.add_in_runs if self.is_long else sums.add
                add(walk, data + walk.offset(line, pixel), factors, ahead)
                if slices == 1:
                    self._finish(kernel, band, sums, line, pixel, column)
                    continue
                with kernel.when(kernel.index(part) < slices - 1):
                    sums.save(waiting + number * tile_size)
                with kernel.when(kernel.index(part).equals(slices - 1)):
                    self._finish(kernel, band, sums, line, pixel, column)

    def _finish(
        self, kernel: Kernel, band: _Band, sums: Sums, line: Index, pixel: Index, column: Index
    ) -> None:
        blocks, values = sums.results((*band.outer, band.first + line, pixel, column))
        if band.extras:
            own, strides = band.extras + (line * self.pixels + pixel), (self.pixels, 1, 0)
            values = [
                v + own.gather(b.offsets(strides)) for b, v in zip(blocks, values, strict=True)
            ]
        self.epilogue.finish(kernel, blocks, values)

    def _band_lines(self, weight_bytes: int) -> int:
        """Weights that stay in the second cache may be read often, by short bands."""
        cache_bytes = self.target.core.cache_bytes
        share, longest = (min(most, cache_bytes // 2) for most in (L2_SHARE, 3 * L2_SHARE // 2))
        budget = L1_SHARE if typical(weight_bytes) <= share else longest
        down, tile = self.axes[0], self.tile
        line_bytes = down.stride * math.prod(self.x.shape[-2:]) * self.madd.data.itemsize
        # A staged band repeats the lines that it shares with the next.
        fewest = 3 * (down.reach(1) - 1) if self.is_staged else 0
        lines = larger(budget // line_bytes, 1)
        if fewest:
            lines = larger(lines, smaller(fewest, share // line_bytes))
        if budget > L1_SHARE:  # each band reads all the weights, so none should be short
            lines = -(-down.outputs // larger(_nearest_quotient(down.outputs, lines), 1))
        return -(-smaller(lines, down.outputs) // tile.lines) * tile.lines

    def _bands(self, kernel: Kernel, band: int) -> Iterator[tuple[Index, Index]]:
        start, stop = kernel.rows
        for line in kernel.range(start, stop, band):
            first = line if is_symbolic(self.lines) else least(line, stop - self.tile.lines)
            yield first, least(line + band, stop)

    def _tile_count(self, lines: int) -> int:
        down, across = -(-lines // self.tile.lines), -(-self.pixels // self.tile.pixels)
        return down * across

    def _tiles(
        self, kernel: Kernel, band: _Band, tile: RegisterTile
    ) -> Iterator[tuple[Index, Index, Index, RegisterTile]]:
        """Each tile's number, line and pixel within the band, and its size."""
        if is_symbolic(self.lines, self.pixels):
            yield from self._shrinking_tiles(kernel, band, tile)
            return
        for line in kernel.tiles(0, band.lines, tile.lines):
            above = (line + tile.lines - 1) // tile.lines * self._tile_count(1)
            for pixel in kernel.tiles(0, self.sizes.pixels, tile.pixels):
                yield above + (pixel + tile.pixels - 1) // tile.pixels, line, pixel, tile

    def _shrinking_tiles(
        self, kernel: Kernel, band: _Band, tile: RegisterTile
    ) -> Iterator[tuple[Index, Index, Index, RegisterTile]]:
        heights, widths = (
            [size, -(-size // 2), 1] if is_symbolic(total) else [size]
            for size, total in ((tile.lines, self.lines), (tile.pixels, self.pixels))
        )
        number = Variable(kernel.number(0))
        for line, height in kernel.shrinking_tiles(0, band.lines, heights):
            for pixel, width in kernel.shrinking_tiles(0, self.pixels, widths):
                yield number.value, line, pixel, replace(tile, lines=height, pixels=width)
                number.value += 1

    def _prefetch(self, weights: Pointer, size: int, number: Index, tiles: int) -> Prefetch:
        """Each tile fetches a share of the weights that follow these."""
        nbytes = size * weights.dtype.itemsize
        step_bytes = self.tile.columns * self.tile.unit * weights.dtype.itemsize
        own = most = -(-step_bytes // tiles)
        if is_symbolic(own):
            most = -(-step_bytes // _FEW_TILES)
            own = smaller(own, most)
        share = nbytes // step_bytes * own
        return Prefetch(weights.to(U8) + nbytes + least(number * share, nbytes - share), own, most)

    def _data(
        self, kernel: Kernel, outer: Position, first: Index, end: Index, band: int
    ) -> Pointer:
        """Where the first window of a band starts."""
        down, across = self.axes
        top = first * down.stride - down.before
        if not self.is_staged:
            return address(kernel, self.x, (*outer, top, -across.before, 0))
        slack = self.tile.unit * self.target.lanes  # for runs that overrun
        stage = kernel.scratch(down.reach(band) * self.pitches[0] + slack, self.madd.data)
        lines = (end - first - 1) * down.stride + down.reach(1)
        Staging(kernel, self.x, self.axes, self.shift, self.pad_value).lines(
            outer, top, lines, stage
        )
        return stage

    def _data_sums(self, kernel: Kernel, band: _Band, factor: int) -> Pointer:
        """For each pixel of a band, the sum of its window's data, times the factor."""
        sizes, madd = self.sizes, self.madd
        split = math.gcd(-(-sizes.run // madd.depth), self.target.lanes)
        tile = replace(self.tile, vectors=1, split=split if madd.splits else 1)
        ones = kernel.constant(pack(np.ones((1, sizes.runs, sizes.run)), tile), madd.weights)
        zeros = kernel.constant(np.zeros(tile.lanes), I32)
        totals = kernel.scratch(band.most_lines * self.pixels, I32)
        for _, line, pixel, fitted in self._tiles(kernel, band, tile):
            own, sums = totals + (line * self.pixels + pixel), Sums(kernel, fitted, 1, zeros)
            sums.add(self.walk, band.data + self.walk.offset(line, pixel), ones)
            for block, value in zip(*sums.results(()), strict=True):
                own.scatter(value * factor, block.offsets((self.pixels, 1, 0)))
        return totals


def _nearest_quotient(total: int, size: int) -> int:
    return (total + size // 2) // size if is_symbolic(total, size) else round(total / size)
