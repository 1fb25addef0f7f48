"""The keys and values that a decoder keeps."""

from typing import TYPE_CHECKING

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Spec, Symbols, Tensor
from shoal.graph.ops.arithmetic import Add, Minimum, Sub
from shoal.graph.ops.composite import Composite
from shoal.graph.ops.indexing import Gather
from shoal.graph.ops.logic import Less, Select
from shoal.graph.ops.rules import per_output
from shoal.graph.ops.shapes import common_dim
from shoal.graph.ops.slicing import Concat, Pad

if TYPE_CHECKING:
    from shoal.graph.composer import Composer

__all__ = ["UpdateCache"]


class UpdateCache(Composite):
    """From `past [B, H, P, D]` and `new [B, H, S, D]`, a cache `[B, H, length, D]`.

    Sequence `b` has its first `starts[b]` rows of `past`, then those of `new`, and then zeros.
    """

    shape_operands = (3,)
    operations = per_output

    def infer(self, past: Tensor, new: Tensor, starts: Tensor, length: Tensor) -> Spec:
        batch, heads, width = (common_dim(new.shape[at], past.shape[at]) for at in (0, 1, 3))
        return Spec((common_dim(batch, *starts.shape), heads, *length.entries, width), new.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return known.of(node.inputs[1])[:2]

    def evaluate(self, node: Node, past: Array, new: Array, starts: Array, length: Array) -> Array:
        batch, heads, count, width = new.shape
        cache = np.zeros((batch, heads, length.item(), width), new.dtype)
        for rows, old, added, start in zip(cache, past, new, starts.tolist(), strict=True):
            if not 0 <= start <= min(past.shape[2], length.item() - count):
                raise IndexError(f"the place {start} in the cache is out of range")
            rows[:, :start], rows[:, start : start + count] = old[:, :start], added
        return cache

    def decompose(
        self, c: "Composer", past: Tensor, new: Tensor, starts: Tensor, length: Tensor
    ) -> Tensor:
        pads = c.constant([(0, 0), (0, 0), (0, 1), (0, 0)], np.int64)
        rows = c.apply(Concat(2), past, c.compute(Pad(), new, pads, 0))
        places, starts = c.count_up_to(length), c.along(c.cast(starts, np.int64), 0, 2)
        in_new = c.apply(Minimum(), c.apply(Sub(), places, starts), c.size(new, 2))
        later = c.apply(Add(), in_new, c.size(past, 2))
        sources = c.apply(Select(), c.apply(Less(), places, starts), places, later)
        return c.apply(Gather(2, batch_dims=1), rows, sources)
