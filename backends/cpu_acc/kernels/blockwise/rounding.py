"""Makes bytes of a layer's input, with a scale for each block of a row.

One byte for each element is `RoundToInt8`. Three are as good as a float: they are its digits, and
each holds what the one before left over.
"""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.blocks import address
from shoal.backends.cpu_acc.codegen.instructions import narrow
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.lanes import across_lanes
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I8, I32, Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import round_ties_away
from shoal.graph.ops import BlockDense

BASE = 254  # a remainder is at most a half, and a digit at most 127
_LEAST_REACH = 1e-30  # whose inverse is finite


class RoundedInput(NamedTuple):
    """`digits [rows, blocks, digits, block]` are in the order in which words of codes unpack.

    `totals [rows, blocks, 2]` has each block's scale, which is NaN unless all of the block is
    finite, and its sum in units of that.
    """

    digits: TensorView
    totals: TensorView

    @property
    def length(self) -> int:
        """In digits, of each element."""
        return self.digits.shape[2]

    def digits_at(self, kernel: Kernel, row: Index, block: Index, digit: int) -> Pointer:
        _, blocks, count, size = self.digits.shape
        return kernel.pointer(self.digits) + ((row * blocks + block) * count + digit) * size

    def totals_at(self, kernel: Kernel, row: Index, block: Index) -> Pointer:
        return kernel.pointer(self.totals) + (row * self.totals.shape[1] + block) * 2


def round_input(steps: Steps, x: TensorView, op: BlockDense, rows: int) -> RoundedInput:
    """Of the first rows of `x [rows, depth]`."""
    blocks, count = -(-op.depth // op.block), 1 if op.rounds_input else 3
    digits = steps.temporary((rows, blocks, count, op.block), I8)
    rounded = RoundedInput(replace(digits, flipped=False), steps.temporary((rows, blocks, 2), F32))
    kernel, lanes = steps.kernel(), steps.target.lanes
    for row in kernel.range(*kernel.rows):
        for first, size in kernel.spans(op.depth, op.block):
            start = address(kernel, x, (row, first))
            values = [
                (start + at).load(min(lanes, size - at), lanes).to(F32)
                if at < size
                else kernel.number(0, F32, lanes)
                for at in range(0, op.block, lanes)
            ]
            _round_block(kernel, values, op, rounded, row, first // op.block)
    steps.add(kernel, Extent(rows, rows * blocks * (20 + 3 * count * op.block / lanes)))
    return rounded


def _round_block(
    kernel: Kernel,
    values: list[Value],
    op: BlockDense,
    rounded: RoundedInput,
    row: Index,
    block: Index,
) -> None:
    # As integers, sizes keep their order, and NaN is the largest.
    sizes = reduce(Value.at_least, (abs(value).bits_as(I32) for value in values))
    reach = across_lanes(sizes, Value.at_least).bits_as(F32).at_least(_LEAST_REACH)
    values = [value * (127 / reach) for value in values]
    total = reduce(Value.__add__, values)
    for digit in range(rounded.length):
        integers = [round_ties_away(value).frozen() for value in values]
        _store(rounded.digits_at(kernel, row, block, digit), integers, 8 // op.bits)
        values = [(v - n.to(F32)) * BASE for v, n in zip(values, integers, strict=True)]
        if op.rounds_input:
            total = reduce(Value.__add__, integers).to(F32)
    totals = rounded.totals_at(kernel, row, block)
    totals.store((reach / 127 + reach * 0).lane(0))
    (totals + 1).store(across_lanes(total, Value.__add__).lane(0))


def _store(place: Pointer, integers: list[Value], fields: int) -> None:
    """The four elements that meet one field of a word's bytes come together."""
    lanes = integers[0].lanes
    for first in range(0, len(integers), 4):
        group = integers[first : first + 4]
        words = range(0, len(group) * lanes, 4 * fields)
        order = [word + n * fields + f for word in words for f in range(fields) for n in range(4)]
        (place + first * lanes).store(narrow(group, I8).pick(order))
