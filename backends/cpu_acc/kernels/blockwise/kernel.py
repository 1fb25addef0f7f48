"""Lowers `BlockDense`: threads share its panels of columns, and its rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.blocks import Block
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, Index, Value, least, unravel
from shoal.backends.cpu_acc.codegen.views import TensorView, merged, reshaping
from shoal.backends.cpu_acc.kernels.blockwise import on_bytes, on_floats
from shoal.backends.cpu_acc.kernels.blockwise.rounding import RoundedInput, round_input
from shoal.backends.cpu_acc.kernels.blockwise.weights import VECTORS, PackedWeights
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import contiguous
from shoal.graph.ir import Node
from shoal.graph.shapes.symbolic import is_symbolic, smaller

BLOCKS = (16, 32, 64, 128, 256)
_GRAIN = 48  # rows, which repay unpacking a panel
_BAND_BYTES = 384 << 10  # of the input, which meets every panel while it is in the cache


class _Tile(NamedTuple):
    """`row` counts all of the input's rows."""

    panel: Index
    row: Index
    height: int


def block_dense(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    weights = PackedWeights.of(node, steps.target)
    op, columns = weights.op, epilogue.shape[-1]
    *outer, rows = merged(epilogue.views, range(len(epilogue.shape) - 1))
    epilogue, total = epilogue.map(reshaping((*outer, rows, columns))), math.prod(outer) * rows
    x = contiguous(steps, steps.read(node.inputs[0])).reshape((total, op.depth))
    # Up to here, three bytes for each element cost less than making floats of the weights.
    few = 8 if steps.target.has_dot_products else 2
    rounded = None
    if op.rounds_input or is_symbolic(total) or total <= few:
        rounded = round_input(steps, x, op, total if op.rounds_input else smaller(total, few))
    loops = _Loops(steps.kernel(), weights, epilogue)
    kernel = loops.kernel
    if not rounded:
        loops.on_floats(x)
    elif op.rounds_input:
        loops.on_bytes(rounded)
    else:
        suits_bytes = _is_finite(kernel, rounded) & (kernel.index(total) <= few)
        with kernel.when(suits_bytes):
            loops.on_bytes(rounded)
        with kernel.when(suits_bytes ^ 1):
            loops.on_floats(x)
    cycles = (total / 8 + 1 / 2) * op.depth * columns / steps.target.lanes
    grain = _GRAIN if is_symbolic(rows) else min(rows, _GRAIN)
    steps.add(kernel, Extent(rows, cycles, grain, weights.codes.shape[0]))


def _is_finite(kernel: Kernel, rounded: RoundedInput) -> Value:
    scales = Variable(kernel.number(0, F32))
    for block in kernel.range(0, math.prod(rounded.totals.shape[:2])):
        scales.value += rounded.totals_at(kernel, 0, block).load()
    return scales.value >= 0


class _Loops(NamedTuple):
    kernel: Kernel
    weights: PackedWeights
    epilogue: Epilogue

    def on_bytes(self, x: RoundedInput) -> None:
        def multiply(tile: _Tile) -> list[Value]:
            rows = [tile.row + at for at in range(tile.height)]
            return on_bytes.multiply(self.kernel, self.weights, x, tile.panel, rows)

        heights = on_bytes.tile_heights(self.kernel.target, x.length)
        self._run(heights, self.weights.op.depth * x.length, lambda panel: None, multiply)

    def on_floats(self, x: TensorView) -> None:
        kernel, weights, depth = self.kernel, self.weights, self.weights.op.depth
        floats = kernel.scratch(weights.blocks * weights.op.block * weights.columns, F32)

        def multiply(tile: _Tile) -> list[Value]:
            start = kernel.pointer(x) + tile.row * depth
            return on_floats.multiply(kernel, floats, start, depth, tile.height)

        def begin(panel: Index) -> None:
            on_floats.dequantize(kernel, weights, panel, floats)

        self._run(on_floats.tile_heights(kernel.target), 4 * depth, begin, multiply)

    def _run(
        self,
        heights: Sequence[int],
        row_bytes: int,
        begin: Callable[[Index], None],
        multiply: Callable[[_Tile], list[Value]],
    ) -> None:
        kernel, (*outer, rows, columns) = self.kernel, self.epilogue.shape
        heights = [n for n in dict.fromkeys(heights) if is_symbolic(rows) or n <= rows]
        band = max(_BAND_BYTES // row_bytes // heights[0], 4) * heights[0]
        for first in kernel.range(*kernel.rows, band):
            end = least(first + band, kernel.rows[1])
            for column, width in kernel.spans(columns, self.weights.columns, kernel.parts):
                begin(panel := column // self.weights.columns)
                for number in kernel.range(0, math.prod(outer)):
                    for row, height in _shrinking(kernel, first, end, heights):
                        values = multiply(_Tile(panel, number * rows + row, height))
                        self._finish((*unravel(number, outer), row, column), width, values)

    def _finish(self, origin: tuple[Index, ...], width: int, values: Sequence[Value]) -> None:
        lanes = self.kernel.target.lanes
        used = [
            (Block(origin, tuple((row, at) if at < width else None for at in columns)), value)
            for number, value in enumerate(values)
            for row, vector in [divmod(number, VECTORS)]
            if (columns := range(vector * lanes, (vector + 1) * lanes))[0] < width
        ]
        self.epilogue.finish(self.kernel, [block for block, _ in used], [v for _, v in used])


def _shrinking(
    kernel: Kernel, start: Index, stop: Index, heights: Sequence[int]
) -> Iterator[tuple[Index, int]]:
    for height in heights:
        end = stop - (stop - start) % height
        for row in kernel.range(start, end, height):
            yield row, height
        start = end
