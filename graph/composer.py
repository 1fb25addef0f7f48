"""Helpers for the small subgraphs that importers and rewrites often build."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.ir import Op, Tensor

Size = int | Tensor  # a tensor holds sizes that are known only at run time

END = np.iinfo(np.int64).max  # of a slice that runs to the end


class Composer(Builder):
    """A builder whose idioms work on dynamic shapes, and fold to constants on static ones."""

    def compute(self, op: Op, x: Tensor, *others: Tensor | float) -> Tensor:
        """`apply`, where a plain number takes the type of `x`."""
        operands = (o if isinstance(o, Tensor) else self.constant(o, x.dtype) for o in others)
        return self.apply(op, x, *operands)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return x if x.dtype == dtype else self.apply(ops.Cast(np.dtype(dtype)), x)

    def sizes(self, *parts: Size) -> Tensor:
        """One int64 list, from numbers and from tensors of any rank."""
        if not any(isinstance(part, Tensor) for part in parts):
            return self.constant(np.array(parts, np.int64))
        lists = [
            self.cast(part if part.rank == 1 else self.reshape(part, -1), np.int64)
            if isinstance(part, Tensor)
            else self.sizes(part)
            for part in parts
        ]
        return lists[0] if len(lists) == 1 else self.apply(ops.Concat(0), *lists)

    def shape(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        """The sizes of some axes, or of all."""
        whole = self.apply(ops.ShapeOf(), x)
        return whole if axes is None else self.apply(ops.Gather(), whole, self.sizes(*axes))

    def size(self, x: Tensor, *axes: int) -> Tensor:
        """The product of some axes' sizes, as a list of one."""
        factors = [self.shape(x, [axis]) for axis in axes] or [self.sizes(1)]
        return reduce(lambda a, b: self.apply(ops.Mul(), a, b), factors)

    def reshape(self, x: Tensor, *parts: Size) -> Tensor:
        return self.apply(ops.Reshape(), x, self.sizes(*parts))

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Adds leading axes of size one, as broadcasting would."""
        return self.apply(ops.Unsqueeze(tuple(range(rank - x.rank))), x) if rank > x.rank else x

    def along(self, x: Tensor, axis: int, rank: int) -> Tensor:
        """A list shaped to broadcast along one axis of a tensor of this rank."""
        return self.reshape(x, -1, *[1] * (rank - axis - 1))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Any axis of quantisation moves along."""
        if list(order) == list(range(x.rank)):
            return x
        quantization = x.quantization
        if quantization and quantization.axis is not None:
            quantization = replace(quantization, axis=list(order).index(quantization.axis))
        return self.apply(ops.Transpose(tuple(order)), x, quantization=quantization)

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        order = list(range(x.rank))
        moved = order.pop(source)
        order.insert(target % x.rank, moved)
        return self.transpose(x, order)

    def cut(self, x: Tensor, axis: int, start: Size = 0, end: Size = END, step: int = 1) -> Tensor:
        return self.apply(ops.Slice((axis,)), x, *map(self.sizes, (start, end, step)))

    def pick(self, x: Tensor, axis: int, index: int) -> Tensor:
        """One slice, without its axis."""
        return self.apply(ops.Gather(axis), x, self.constant(index, np.int64))

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Joins along a new axis."""
        return self.apply(ops.Concat(axis), *(self.apply(ops.Unsqueeze((axis,)), p) for p in parts))

    def full(self, value: float, dtype: DTypeLike, *parts: Size) -> Tensor:
        return self.apply(ops.BroadcastTo(), self.constant(value, dtype), self.sizes(*parts))

    def count_up_to(self, limit: Size) -> Tensor:
        start, delta = (self.constant(n, np.int64) for n in (0, 1))
        return self.apply(ops.Range(), start, self.sizes(limit), delta)
