"""Moves registers to and from views. A block says which element each lane stands for."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product
from operator import mul
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.instructions import narrow, saturate
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.memory import Offsets, Pointer
from shoal.backends.cpu_acc.codegen.values import F32, I32, Index, Value, offset_of
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.graph.ir import DType
from shoal.graph.shapes.symbolic import is_symbolic, same

Position = tuple[Index, ...]
Cell = tuple[int, ...] | None  # steps from an origin along the last axes, or an unused lane


class Block(NamedTuple):
    origin: Position
    cells: tuple[Cell, ...]

    def offsets(self, strides: tuple[int, ...]) -> Offsets:
        return _offsets(self.cells, strides[::-1])


@lru_cache(maxsize=4096)
def _offsets(cells: tuple[Cell, ...], backwards: tuple[int, ...]) -> Offsets:
    return tuple(sum(map(mul, cell[::-1], backwards)) if cell else None for cell in cells)


def in_registers(origin: Position, cells: Iterable[Cell], lanes: int) -> list[Block]:
    cells = list(cells)
    cells += [None] * (-len(cells) % lanes)
    return [Block(origin, tuple(cells[at : at + lanes])) for at in range(0, len(cells), lanes)]


def cover(origin: Position, sizes: Sequence[int], lanes: int) -> list[Block]:
    """The blocks of a box on the last axes, row after row with no gaps."""
    return in_registers(origin, product(*map(range, sizes)), lanes)


def sweep_heights(rows: int, columns: int, lanes: int) -> tuple[int, ...]:
    """How many rows `sweep` takes at once: about four registers' worth, if there are so many."""
    if is_symbolic(columns):
        return (1,)
    most = max(4 // -(-columns // lanes), 1) * max(lanes // columns, 1)
    return (most, 1) if is_symbolic(rows) else (min(rows, most),)


def sweep(
    kernel: Kernel,
    outer: Position,
    rows: tuple[Index, Index],
    heights: Sequence[int],
    columns: int,
    lanes: int,
) -> Iterator[list[Block]]:
    """Loops over a range of rows of the last two axes, a few blocks at a time."""
    together = 1 if is_symbolic(columns) else max(lanes // columns, 1)
    for row, height in kernel.shrinking_tiles(*rows, heights):
        for column, width in kernel.spans(columns, 4 * lanes):
            yield [
                block
                for first in range(0, height, together)
                for block in in_registers(
                    (*outer, row, column),
                    product(range(first, min(first + together, height)), range(width)),
                    lanes,
                )
            ]


def computed_as(dtype: DType) -> DType:
    """The type in which values are held while kernels compute on them."""
    return dtype if dtype.itemsize == 8 else F32 if dtype.kind == "f" else I32


def address(kernel: Kernel, view: TensorView, position: Position) -> Pointer:
    return kernel.pointer(view) + offset_of(position, view.strides)


def load_stored(kernel: Kernel, view: TensorView, block: Block) -> Value:
    return address(kernel, view, block.origin).gather(block.offsets(view.strides))


def store_stored(kernel: Kernel, view: TensorView, block: Block, value: Value) -> None:
    address(kernel, view, block.origin).scatter(value, block.offsets(view.strides))


def store_moved(
    kernel: Kernel, source: TensorView, value: Value, view: TensorView, block: Block
) -> None:
    """Stores what was stored in another view."""
    value = value ^ 128 if source.flipped != view.flipped else value
    store_stored(kernel, view, block, value.to(view.stored))


def load(kernel: Kernel, view: TensorView, block: Block) -> Value:
    """The elements, widened as `computed_as` says."""
    return load_stored(kernel, view, block).to(computed_as(view.dtype)) - view.flip


def store(
    kernel: Kernel, view: TensorView, blocks: Sequence[Block], values: Iterable[Value]
) -> None:
    """Narrows widened values, saturating integers. The blocks share one origin."""
    stored, pending = view.stored, iter(values)
    if stored.itemsize > 1:
        for block, value in zip(blocks, pending, strict=True):
            if stored.kind != "f" and stored.itemsize < value.dtype.itemsize:
                value = saturate(value, stored)
            store_stored(kernel, view, block, value.to(stored))
        return
    for group in _packs(view, blocks):
        packed = narrow([next(pending) + view.flip for _ in group], stored)
        cells = tuple(cell for block in group for cell in block.cells)
        store_stored(kernel, view, Block(group[0].origin, cells), packed)


def _packs(view: TensorView, blocks: Sequence[Block]) -> list[list[Block]]:
    """Groups of up to four blocks. Three that are one long store take on no second store."""
    groups: list[list[Block]] = []

    def is_one_run(*group: Block) -> bool:
        offsets = [at for block in group for at in block.offsets(view.strides) if at is not None]
        return all(same(b, a + 1) for a, b in pairwise(offsets))

    for block in blocks:
        last = groups[-1] if groups else []
        breaks_run = len(last) == 3 and is_one_run(*last) and not is_one_run(*last, block)
        if 0 < len(last) < 4 and not breaks_run:
            last.append(block)
        else:
            groups.append([block])
    return groups
