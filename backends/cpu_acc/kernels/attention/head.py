"""One head's operands, and the arithmetic on scores that both loop nests share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen import functions
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.lanes import load_first
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import F32, U8, Index, Value
from shoal.backends.cpu_acc.kernels.epilogue import activations
from shoal.graph.ir import DType
from shoal.graph.ops import Attention

# The largest score of a row starts here. From minus infinity, masked scores would give NaN.
LOWEST = float(np.finfo(F32).min)


class Matrix(NamedTuple):
    """Neighbours in a row are neighbours in memory, unless a mask repeats one along it."""

    start: Pointer
    pitch: Index
    has_columns: bool = True

    @property
    def has_rows(self) -> bool:
        return not (isinstance(self.pitch, int) and self.pitch == 0)

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.start + row * self.pitch + (column if self.has_columns else 0)

    def load_before(self, row: Index, column: Index, end: Value, lanes: int) -> Value:
        """Of a mask: the columns before `end`, and then zeros."""
        if not self.has_columns:
            return self.at(row).load().to(F32).splat(lanes)
        return load_first(self.at(row, column), end - column, lanes).to(F32)


@dataclass(frozen=True)
class Head:
    """`q [queries, depth]`, `k [keys, depth]` and `v [keys, width]` give `y [queries, width]`."""

    kernel: Kernel
    op: Attention
    floats: DType  # in which products may be summed
    q: Matrix
    k: Matrix
    v: Matrix
    y: Matrix
    masks: Sequence[Matrix]
    keys: int
    depth: int
    width: int

    @property
    def scale(self) -> float:
        """Of the queries."""
        return self.op.scale / (self.op.softcap or 1)

    def masked(self, products: Value, masks: Sequence[Value]) -> Value:
        """The scores. Booleans come as floats too."""
        scores = functions.tanh(products) * self.op.softcap if self.op.softcap else products
        for matrix, mask in zip(self.masks, masks, strict=True):
            is_boolean = matrix.start.dtype == U8
            scores = (mask > 0).select(scores, self.op.fill) if is_boolean else scores + mask
        return scores

    def power(self, x: Value) -> Value:
        """Among halves it must not overflow on masked scores, as that would fail the item."""
        return activations.decay(x) if self.floats == F32 else functions.bounded_exp(x)

    def weight(self, power: Value) -> Value:
        """A row that will be made zero must stay finite until then. Its total is still NaN."""
        return (power > 0).select(power, 0) if self.op.zero_rows == "nan" else power

    def inverse(self, total: Value) -> Value:
        """What a row's sums are multiplied by, given the total of its powers."""
        match self.op.zero_rows:
            case "nan":
                otherwise = total.like(0)
            case "masked":
                otherwise = total
            case _:
                has_keys = self.kernel.index(self.keys) > 0
                otherwise = has_keys.select(total.like(math.nan), 0)
        return (total > 0).select(1 / total, otherwise)
