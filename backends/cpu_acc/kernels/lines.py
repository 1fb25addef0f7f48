"""Loops for operators that go along some axes of a tensor, for each position on the others."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.blocks import (
    Block,
    Position,
    computed_as,
    cover,
    in_registers,
    load,
)
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import BOOL, F32, F64, Value
from shoal.backends.cpu_acc.codegen.views import TensorView, merged, reshaping
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.graph.ir import Array, DType
from shoal.graph.shapes.symbolic import is_symbolic, same, same_shape, typical

_CHAINS = 4  # registers that are folded side by side, to hide the latency of each step
_LONGEST_CHAIN = 256  # additions in float32, whose rounding then stays below 1e-5 of the sum


class Fold(NamedTuple):
    dtype: DType
    start: float
    combine: Callable[[Value, Value], Value]


def total(dtype: DType) -> Fold:
    return Fold(computed_as(dtype), 0, Value.__add__)


class Lines(NamedTuple):
    """The lines that one register serves.

    With a `width` there are that many, each in its own lane. Without, the lanes run along one.
    """

    kernel: Kernel
    x: TensorView
    epilogue: Epilogue
    origin: Position
    sizes: Sequence[int]
    width: int

    def load(self, block: Block) -> Value:
        return load(self.kernel, self.x, block)

    def groups(self) -> Iterator[list[Block]]:
        """Loops over the elements, a few blocks at a time."""
        kernel, lanes, (*outer, size) = self.kernel, self.kernel.target.lanes, self.sizes
        for position in kernel.positions(outer):
            for first, count in kernel.spans(size, _CHAINS if self.width else _CHAINS * lanes):
                origin = (*self.origin, *position, first)
                if not self.width:
                    yield cover(origin, [count], lanes)
                    continue
                rest = [[0]] * len(outer)
                cells = (product(range(self.width), *rest, [step]) for step in range(count))
                yield [in_registers(origin, one, lanes)[0] for one in cells]

    def fold(self, how: Fold, term: Callable[[Block], Value]) -> Value:
        """The terms of each line combined, in every lane of that line."""
        lanes, (*outer, size) = self.kernel.target.lanes, self.sizes
        additions = math.prod(outer) * -(-size // (_CHAINS if self.width else _CHAINS * lanes))
        if how != total(F32) or (not is_symbolic(additions) and additions <= _LONGEST_CHAIN):
            return self.folds([how], term)[0]
        wide = Variable(self.kernel.number(0, F64, lanes))
        for blocks in self.groups():
            terms = (self._masked(how, block, term(block)) for block in blocks)
            wide.value += reduce(how.combine, terms).to(F64)
        return self._across_lanes(how, wide.value.to(F32))

    def folds(self, hows: Sequence[Fold], term: Callable[[Block], Value]) -> list[Value]:
        """Several in one pass. Unlike `fold`, it lets a long sum drift."""
        kernel, used = self.kernel, 0
        starts = [kernel.number(how.start, how.dtype, kernel.target.lanes) for how in hows]
        chains = [[Variable(start) for start in starts] for _ in range(_CHAINS)]
        for blocks in self.groups():
            used = max(used, len(blocks))
            for totals, block in zip(chains, blocks, strict=False):
                value = term(block)
                for how, so_far in zip(hows, totals, strict=True):
                    so_far.value = how.combine(so_far.value, self._masked(how, block, value))
        return [
            self._across_lanes(how, reduce(how.combine, (part.value for part in parts)))
            for how, *parts in zip(hows, *chains[:used], strict=True)
        ]

    def sum(self, term: Callable[[Block], Value]) -> Value:
        return self.fold(total(F32), term)

    def scratch(self, dtype: DType) -> Callable[[Block], Pointer]:
        """Room for a register of each block, from one pass to the next. Lines have one axis."""
        (size,), lanes = self.sizes, self.kernel.target.lanes
        stride = lanes if self.width else 1
        room = self.kernel.scratch(size * stride + lanes, dtype)
        return lambda block: room + (block.origin[-1] + (block.offsets((1,))[0] or 0)) * stride

    def write(self, result: Callable[[Block], Value]) -> None:
        """One result for each element."""
        for blocks in self.groups():
            self.epilogue.finish(self.kernel, blocks, map(result, blocks))

    def write_one(self, value: Value) -> None:
        """One result for each line."""
        zeros = (0,) * len(self.sizes)
        cells = [(lane, *zeros) for lane in range(self.width or 1)]
        blocks = in_registers((*self.origin, *zeros), cells, self.kernel.target.lanes)
        self.epilogue.finish(self.kernel, blocks, [value])

    def _masked(self, how: Fold, block: Block, value: Value) -> Value:
        if self.width or None not in block.cells:
            return value
        return self.kernel.numbers(list(map(bool, block.cells)), BOOL).select(value, how.start)

    def _across_lanes(self, how: Fold, value: Value) -> Value:
        lanes = value.lanes
        for distance in (1 << bit for bit in range(0 if self.width else lanes.bit_length() - 1)):
            value = how.combine(value, value.pick([lane ^ distance for lane in range(lanes)]))
        return value


def lines(
    steps: Steps, x: TensorView, axes: Iterable[int], epilogue: Epilogue, cycles_each: float
) -> Iterator[Lines]:
    """The output has the input's shape, or one element for each line."""
    shape, axes = x.shape, sorted(axes)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    if not same_shape(epilogue.shape, shape):
        ones = [1 if axis in axes else size for axis, size in enumerate(shape)]
        output, *operands = (view.reshape(ones).broadcast(shape) for view in epilogue.views)
        epilogue = Epilogue(output, operands, epilogue.stages)

    def lines_last(array: Array) -> Array:
        return array.transpose(others + axes)

    x, epilogue = x.map(lines_last), epilogue.map(lines_last)
    *outer, rows = merged([x, *epilogue.views], range(len(others)))
    sizes = merged([x, *epilogue.views], range(len(others), len(shape)))
    x, epilogue = x.reshape((*outer, rows, *sizes)), epilogue.map(reshaping((*outer, rows, *sizes)))
    kernel, lanes = steps.kernel(), steps.target.lanes
    runs_along = same(rows, 1) or (x.has_dense_rows and typical(sizes[-1]) > lanes // 2)
    widths = [1] if runs_along else [lanes, 1] if is_symbolic(rows) else [min(rows, lanes)]
    for position in kernel.positions(outer, kernel.parts):
        for row, width in kernel.shrinking_tiles(*kernel.rows, widths):
            yield Lines(kernel, x, epilogue, (*position, row), sizes, 0 if runs_along else width)
    cycles = math.prod(shape) / lanes * cycles_each
    steps.add(kernel, Extent(rows, cycles, widths[0], math.prod(outer)))
