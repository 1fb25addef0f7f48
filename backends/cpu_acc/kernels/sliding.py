"""Windows that treat each channel on its own, as depthwise convolution and pooling do."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Block, Position, address, in_registers
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.memory import Offsets, Pointer
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F16, Index, Value, least
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.kernels.axes import Axes, Axis
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue

_MOST_TERMS = 200  # in one tile, to bound the code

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


def slide(steps: Steps, x: TensorView, axes: Axes, combiner: Combiner, epilogue: Epilogue) -> None:
    """`x [N, H, W, C]`, which is `forward`, into the epilogue's `[N, H', W', C]`."""
    kernel, (down, across) = steps.kernel(), axes
    tile, channels = _choose_tile(kernel, axes, x.shape[-1], combiner), x.shape[-1]
    needed = sorted(
        {n * down.stride + k * down.dilation for n in range(tile.lines) for k in range(down.taps)}
    )

    for (image,) in kernel.positions(x.shape[:1], kernel.parts):
        for line in kernel.tiles(*kernel.rows, tile.lines):
            sources = line_pointers(kernel, x, down, (image, line), needed, combiner.pad_value)
            for pixel, example in tiles_across(kernel, across, tile.pixels):
                for channel in kernel.tiles(0, channels, tile.channels):
                    origin = (image, line, pixel, channel)
                    start = pixel * (across.stride * x.strides[-2]) + channel
                    lines = {step: pointer + start for step, pointer in sources.items()}
                    totals = _window(kernel, x, axes, combiner, tile, origin, example, lines)
                    epilogue.finish(kernel, list(totals), totals.values())

    terms = math.prod(epilogue.shape) / kernel.target.lanes * (down.taps * across.taps + 8)
    extent = Extent(down.outputs, 0.7 * terms, tile.lines, x.shape[0])
    steps.add(kernel, extent, *epilogue.row_accesses(down.row_access(x), -3))


def line_pointers(
    kernel: Kernel,
    x: TensorView,
    down: Axis,
    at: Position,
    offsets: Iterable[int],
    pad_value: float,
) -> dict[int, Pointer]:
    """The lines of input at these offsets into the window of an image's line of output."""
    (image, line), size = at, (x.shape[-2] - 1) * x.strides[-2] + x.shape[-1]
    padding = constant_view(np.full(size, pad_value + x.flip), x.stored)
    pointers = {}
    for step in offsets:
        source = kernel.index(line * down.stride + (step - down.before))
        pointers[step] = address(kernel, x, (image, source, 0, 0))
        if down.is_padded:
            is_outside = (source < 0) | (source >= down.inputs)
            pointers[step] = pointers[step].unless(is_outside, kernel.pointer(padding))
    return pointers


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

    def padding(number: int) -> tuple[bool, ...]:
        first = min(number * width, last)
        pairs = product(range(first, first + width), range(across.taps))
        return tuple(0 <= across.input(pixel, tap) < across.inputs for pixel, tap in pairs)

    for _, group in groupby(range(-(-across.outputs // width)), padding):
        numbers = list(group)
        for number in kernel.range(numbers[0], numbers[-1] + 1):
            overlaps = numbers[-1] * width > last
            yield (
                least(number * width, last) if overlaps else number * width,
                min(numbers[0] * width, last),
            )


def _window(
    kernel: Kernel,
    x: TensorView,
    axes: Axes,
    combiner: Combiner,
    tile: _Tile,
    origin: Position,
    example: int,
    lines: dict[int, Pointer],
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
            if 0 <= across.input(example + pixel, tap) < across.inputs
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
                [lines[s].gather(read, padding if needs_padding else None) for s in group]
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
