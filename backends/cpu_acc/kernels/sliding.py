"""Windows that treat each channel on its own, as depthwise convolution and pooling do."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import NamedTuple, cast

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Block, Position, address, in_registers
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.layout import Layout
from shoal.backends.cpu_acc.codegen.memory import Offsets, Pointer
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F16, Index, Value, least
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.kernels.axes import Axes, Axis
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import copy
from shoal.graph.ir import Array
from shoal.graph.shapes.symbolic import is_symbolic, same, typical

_MOST_TERMS = 200  # in one tile, to bound the code
_MOST_POINTERS = 16  # that a tile can keep in Arm's general registers

Tap = tuple[
    tuple[int | None, ...], int
]  # for each line of a group its tap down, and the tap across


class Combiner:
    """What is done with the values in a window. It takes `depth` lines of input at once."""

    depth = 1
    width = 1  # how many results it makes at once, for each 32 bits of a register
    registers = 1  # that those need meanwhile
    pad_value: float = 0  # the element that stands in the padding

    def start(self, kernel: Kernel, block: Block) -> Value:
        raise NotImplementedError

    def operand(self, lines: Sequence[Value]) -> Value:
        """From what is stored in a group of lines."""
        raise NotImplementedError

    def add(self, kernel: Kernel, block: Block, total: Value, operand: Value, tap: Tap) -> Value:
        raise NotImplementedError

    def end(self, block: Block, total: Value) -> Value:
        return total


class _Tile(NamedTuple):
    lines: int
    pixels: int
    channels: int


class _Line(NamedTuple):
    """A tile's line of input. By their offsets, some columns have pointers of their own."""

    start: Pointer
    edges: dict[int, Pointer]

    def read(self, channel: Index, offsets: Offsets, padding: Value | None) -> Value:
        if (first := offsets[0]) is not None and first in self.edges:
            within = tuple(None if at is None else at - first for at in offsets)
            return (self.edges[first] + channel).gather(within, padding)
        return (self.start + channel).gather(offsets, padding)


def slide(steps: Steps, x: TensorView, axes: Axes, combiner: Combiner, epilogue: Epilogue) -> None:
    """`x [N, H, W, C]`, which is `forward`, into the epilogue's `[N, H', W', C]`."""
    x = with_fixed_pitch(steps, x, axes)
    kernel, (down, across) = steps.kernel(), axes
    loops = _symbolic_loops if down.is_symbolic or across.is_symbolic else _fixed_loops
    tile = loops(kernel, x, axes, combiner, epilogue)
    terms = math.prod(epilogue.shape) / kernel.target.lanes * (down.taps * across.taps + 8)
    extent = Extent(down.outputs, 0.7 * terms, tile.lines, x.shape[0])
    steps.add(kernel, extent, *epilogue.row_accesses(down.row_access(x), -3))


def with_fixed_pitch(steps: Steps, x: TensorView, axes: Axes) -> TensorView:
    """A view in which neighbouring pixels are a number apart.

    With symbolic axes that number tells a window's columns from each other, so it is not zero.
    """
    if not (is_symbolic(x.strides[-2], x.shape[-1]) or any(axis.is_symbolic for axis in axes)):
        return x
    x = x.broadcast((*x.shape[:-1], channels := int(x.shape[-1])))
    if same(x.shape[-2], 1):  # a second column is never read
        strides = (*x.array.strides[:2], channels * x.dtype.itemsize, x.dtype.itemsize)
        layout = Layout((*x.shape[:2], 2, channels), strides, x.dtype, x.byte_offset)
        return replace(x, array=cast(Array, layout))
    if not is_symbolic(x.strides[-2]) and x.strides[-2]:
        return x
    dense = replace(steps.temporary(x.shape, x.dtype), flipped=x.flipped)
    copy(steps, x, dense)
    return dense


def _lines_read(down: Axis, lines: int) -> list[int]:
    places = product(range(lines), range(down.taps))
    return sorted({line * down.stride + tap * down.dilation for line, tap in places})


def _fixed_loops(
    kernel: Kernel, x: TensorView, axes: Axes, combiner: Combiner, epilogue: Epilogue
) -> _Tile:
    """Each tile's code knows which of its columns are padding."""
    (down, across), channels = axes, x.shape[-1]
    tile = _choose_tile(kernel, axes, channels, combiner)
    needed = _lines_read(down, tile.lines)

    edges = _switched_columns(kernel, across, tile, len(needed), channels)
    if edges:
        padding = padding_line(kernel, x, x.shape[-2], combiner.pad_value)

    for (image,) in kernel.positions(x.shape[:1], kernel.parts):
        for line in kernel.tiles(*kernel.rows, tile.lines):
            sources = line_pointers(kernel, x, down, (image, line), needed, combiner.pad_value)
            for pixel, padded in _tiles(kernel, across, tile.pixels, edges):
                start = pixel * (across.stride * x.strides[-2])
                lines = {step: _Line(pointer + start, {}) for step, pointer in sources.items()}
                for column, (own, switched) in product(edges, lines.values()):
                    is_outside = _is_outside(kernel.index(pixel * across.stride + column), across)
                    offset = column * x.strides[-2]
                    switched[offset] = (own + offset).unless(is_outside, padding)
                for channel in kernel.tiles(0, channels, tile.channels):
                    origin = (image, line, pixel, channel)
                    totals = _window(kernel, x, axes, combiner, tile, origin, padded, lines)
                    epilogue.finish(kernel, list(totals), totals.values())
    return tile


def _symbolic_loops(
    kernel: Kernel, x: TensorView, axes: Axes, combiner: Combiner, epilogue: Epilogue
) -> _Tile:
    """Tiles cover the columns that meet no padding, if they fit. The rest goes pixel by pixel."""
    (down, across), channels = axes, x.shape[-1]
    (left, right), (start, stop) = across.interior, kernel.rows
    usual = (
        Axis(0, typical(down.outputs), *down[2:5]),
        Axis(0, max(typical(right - left), 1), *across[2:5]),
    )
    tile = _choose_tile(kernel, usual, channels, combiner)
    padding = padding_line(kernel, x, across.reach(tile.pixels), combiner.pad_value)

    def compute(tile: _Tile, at: Position, checks_columns: bool) -> None:
        pointers = window_lines(kernel, x, axes, at, _lines_read(down, tile.lines), padding)
        lines = {step: _Line(pointer, {}) for step, pointer in pointers.items()}
        for tap, (own, edges) in product(range(across.taps * checks_columns), lines.values()):
            offset = tap * across.dilation * x.strides[-2]
            edges[offset] = (own + offset).unless(is_padding(kernel, across, at[2], tap), padding)
        for channel in kernel.tiles(0, channels, tile.channels):
            totals = _window(kernel, x, usual, combiner, tile, (*at, channel), set(), lines)
            epilogue.finish(kernel, list(totals), totals.values())

    fits = (stop - start >= tile.lines) & (kernel.index(right - left) >= tile.pixels)
    covered = fits.select(kernel.index(right - left), 0)
    for (image,) in kernel.positions(x.shape[:1], kernel.parts):
        for first in kernel.range(start, stop, tile.lines):
            with kernel.when(fits):
                for pixel in kernel.tiles(left, right, tile.pixels):
                    compute(tile, (image, least(first, stop - tile.lines), pixel), False)
            for line in kernel.range(first, least(first + tile.lines, stop)):
                for number in map(kernel.index, kernel.range(0, across.outputs - covered)):
                    pixel = (number < left).select(number, number + covered)
                    compute(_Tile(1, 1, tile.channels), (image, line, pixel), across.is_padded)
    return tile


def window_lines(
    kernel: Kernel,
    x: TensorView,
    axes: Axes,
    at: Position,
    offsets: Iterable[int],
    padding: Pointer,
) -> dict[int, Pointer]:
    """`line_pointers`, to the first column of a pixel's window. The padding may then be short."""
    (down, across), (image, line, pixel), pointers = axes, at, {}
    for step in offsets:
        source = kernel.index(line * down.stride + (step - down.before))
        pointers[step] = address(kernel, x, (image, source, 0, 0)) + (
            (pixel * across.stride - across.before) * x.strides[-2]
        )
        if down.is_padded:
            pointers[step] = pointers[step].unless(_is_outside(source, down), padding)
    return pointers


def is_padding(kernel: Kernel, axis: Axis, output: Index, tap: int) -> Value:
    return _is_outside(kernel.index(output) * axis.stride + axis.input(0, tap), axis)


def line_pointers(
    kernel: Kernel,
    x: TensorView,
    down: Axis,
    at: Position,
    offsets: Iterable[int],
    pad_value: float,
) -> dict[int, Pointer]:
    """The lines of input at these offsets into the window of an image's line of output."""
    (image, line), pointers = at, {}
    padding = padding_line(kernel, x, x.shape[-2], pad_value) if down.is_padded else None
    for step in offsets:
        source = kernel.index(line * down.stride + (step - down.before))
        pointers[step] = address(kernel, x, (image, source, 0, 0))
        if padding:
            pointers[step] = pointers[step].unless(_is_outside(source, down), padding)
    return pointers


def padding_line(kernel: Kernel, x: TensorView, pixels: int, pad_value: float) -> Pointer:
    size = (pixels - 1) * x.strides[-2] + x.shape[-1]
    return kernel.pointer(constant_view(np.full(size, pad_value + x.flip), x.stored))


def _is_outside(position: Value, axis: Axis) -> Value:
    return (position < 0) | (position >= axis.inputs)


def _choose_tile(kernel: Kernel, axes: Axes, channels: int, combiner: Combiner) -> _Tile:
    (down, across), lanes = axes, kernel.target.lanes * combiner.width
    registers = min(kernel.target.registers // 2, max(_MOST_TERMS // (down.taps * across.taps), 4))
    registers = max((registers + combiner.registers - 1) // combiner.registers, 4)
    # Neighbouring lines are worth a tile only if their windows share lines of input.
    shares_lines = down.dilation == down.stride < down.taps * down.dilation
    lines = 2 if shares_lines and down.stride == 1 else 1
    width = _even(
        across.outputs, registers // lines * max(lanes // channels, 1) // (1 + (not shares_lines))
    )
    if width * channels <= 2 * lanes:
        lines = max(registers // 2 // -(-width * min(channels, lanes) // lanes), 1)
    return _Tile(_even(down.outputs, lines), width, min(channels, lanes))


def _even(total: int, most: int) -> int:
    return -(-total // -(-total // max(most, 1)))


def tiles_across(kernel: Kernel, across: Axis, width: int) -> Iterator[tuple[Index, int]]:
    """Each tile's first pixel, and a known one whose tile meets the padding in the same way."""
    last = across.outputs - width

    def padding(number: int) -> set[int]:
        return _padded_columns(across, min(number * width, last), width)

    for _, group in groupby(range(-(-across.outputs // width)), padding):
        numbers = list(group)
        for number in kernel.range(numbers[0], numbers[-1] + 1):
            overlaps = numbers[-1] * width > last
            yield (
                least(number * width, last) if overlaps else number * width,
                min(numbers[0] * width, last),
            )


def _padded_columns(across: Axis, first: int, width: int) -> set[int]:
    """Which columns of a tile's input are padding. They count from its first pixel's."""
    columns = {across.input(*pair) for pair in product(range(width), range(across.taps))}
    return {n for n in columns if not 0 <= first * across.stride + n < across.inputs}


def _switched_columns(
    kernel: Kernel, across: Axis, tile: _Tile, lines: int, channels: int
) -> list[int]:
    """The columns whose pointers each tile switches to the padding, so that one code serves all.

    There are none unless the pointers fit the registers, and many channels share their cost.
    """
    ends = {0, across.outputs - tile.pixels}
    edges = sorted({n for first in ends for n in _padded_columns(across, first, tile.pixels)})
    fits = kernel.target.is_arm and lines * (1 + len(edges)) <= _MOST_POINTERS
    return edges if fits and len(ends) > 1 and channels >= 4 * tile.channels else []


def _tiles(
    kernel: Kernel, across: Axis, width: int, switched: Sequence[int]
) -> Iterator[tuple[Index, set[int]]]:
    """Each tile's first pixel, and the columns that its code knows to be padding."""
    if switched:
        return ((pixel, set()) for pixel in kernel.tiles(0, across.outputs, width))
    tiles = tiles_across(kernel, across, width)
    return ((pixel, _padded_columns(across, example, width)) for pixel, example in tiles)


def _window(
    kernel: Kernel,
    x: TensorView,
    axes: Axes,
    combiner: Combiner,
    tile: _Tile,
    origin: Position,
    padded: set[int],
    lines: dict[int, _Line],
) -> dict[Block, Value]:
    """The tile's results. Each register of input is loaded once, and serves all that need it."""
    (down, across), lanes = axes, kernel.target.lanes * combiner.width
    together = lanes // tile.channels
    blocks = [
        block
        for line in range(tile.lines)
        for first in range(0, tile.pixels, together)
        for block in in_registers(
            origin,
            product([line], range(first, min(first + together, tile.pixels)), range(tile.channels)),
            lanes,
        )
    ]
    totals = [combiner.start(kernel, block) for block in blocks]
    padding = kernel.number(combiner.pad_value + x.flip, x.stored, lanes)

    def offsets(block: Block, tap: int) -> Offsets:
        starts = {
            pixel: across.input(pixel, tap) * x.strides[-2]
            for pixel in range(tile.pixels)
            if across.input(pixel, tap) not in padded
        }
        return tuple(
            starts[cell[1]] + cell[2] if cell and cell[1] in starts else None
            for cell in block.cells
        )

    # Every line of the tile reads the same places along its lines.
    in_line = blocks[: len(blocks) // tile.lines]
    reads = [[offsets(block, tap) for tap in range(across.taps)] for block in in_line] * tile.lines
    steps = list(lines)
    for group in (steps[at : at + combiner.depth] for at in range(0, len(steps), combiner.depth)):
        users: defaultdict[Offsets, list[tuple[int, Tap]]] = defaultdict(list)
        for at, block in enumerate(blocks):
            top = (block.cells[0] or (0,))[0] * down.stride
            taps = {top + tap * down.dilation: tap for tap in range(down.taps)}
            if taps.keys() & group:
                for tap, read in enumerate(reads[at]):
                    users[read].append((at, (tuple(map(taps.get, group)), tap)))
        for read, uses in users.items():
            is_padded = any(
                c and n is None for c, n in zip(blocks[uses[0][0]].cells, read, strict=True)
            )
            needs_padding = is_padded or len({blocks[at].cells.count(None) for at, _ in uses}) > 1
            operand = combiner.operand(
                [lines[s].read(origin[-1], read, padding if needs_padding else None) for s in group]
            )
            for at, window_tap in uses:
                totals[at] = combiner.add(kernel, blocks[at], totals[at], operand, window_tap)
    size = lanes if totals[0].dtype == F16 else kernel.target.lanes
    return {
        Block(origin, block.cells[at : at + size]): total.part(at, size)
        for block, total in zip(blocks, map(combiner.end, blocks, totals), strict=True)
        for at in range(0, lanes, size)
        if any(block.cells[at : at + size])
    }
