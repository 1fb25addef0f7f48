"""Scaled dot-product attention."""

import math
from typing import TYPE_CHECKING, Literal

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Shape, Spec, Symbols, Tensor
from shoal.graph.ops.activation import Tanh
from shoal.graph.ops.arithmetic import Add, Mul
from shoal.graph.ops.composite import Composite
from shoal.graph.ops.indexing import Gather
from shoal.graph.ops.linear import MatMul
from shoal.graph.ops.logic import Equal, NotEqual, Select
from shoal.graph.ops.normalization import Softmax
from shoal.graph.ops.reduction import ReduceMax
from shoal.graph.ops.rules import broadcast_symbols
from shoal.graph.ops.shapes import broadcast, common_dim
from shoal.graph.work import ASSUMED_SIZE, elements

if TYPE_CHECKING:
    from shoal.graph.composer import Composer

__all__ = ["Attention"]

ZeroRows = Literal["none", "masked", "nan"]


class Attention(Composite):
    """`softmax(scale * q @ k.T) @ v`, for `q [..., S, D]`, `k [..., T, D]` and `v [..., T, E]`.

    The three have one rank, and their leading axes broadcast. The last of those holds the heads:
    where `k` or `v` has fewer than `q`, each serves a group of neighbouring heads of `q`.

    A `softcap` makes the scores `softcap * tanh(scores / softcap)`. Then the masks, which broadcast
    to `[..., S, T]`, apply in turn. One of floats is added. One of booleans puts `fill` where it is
    false. A row's softmax may be NaN: `zero_rows` gives weights of zero to all such rows ("nan"),
    or to those whose scores are all minus infinity ("masked").
    """

    scale: float = 1.0
    softcap: float = 0.0
    fill: float = -math.inf
    zero_rows: ZeroRows = "none"

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Spec:
        if not 2 <= q.rank == k.rank == v.rank or any(mask.rank > q.rank for mask in masks):
            raise ValueError("queries, keys and values need one rank, and no mask a higher one")
        common_dim(q.shape[-1], k.shape[-1])
        keys = common_dim(k.shape[-2], v.shape[-2])
        leading = broadcast(*(_leading(q.shape, x.shape) for x in (q, k, v)))
        scores = broadcast((*leading, q.shape[-2], keys), *(mask.shape for mask in masks))
        common_dim(scores[-1], keys)
        return Spec((*scores[:-2], common_dim(scores[-2], q.shape[-2]), v.shape[-1]), q.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        q, k, v, *masks = map(known.of, node.inputs)
        return (*broadcast_symbols(x[:-2] for x in (q, k, v, *masks)), q[-2], v[-1])

    def operations(self, node: Node) -> int:
        q, k, v = (x.shape for x in node.inputs[:3])
        depth, keys, width = (size or ASSUMED_SIZE for size in (q[-1], k[-2], v[-1]))
        return 2 * elements(node.output) // width * keys * (depth + width)

    def evaluate(self, node: Node, q: Array, k: Array, v: Array, *masks: Array) -> Array:
        k, v = (x.repeat(n, -3) if (n := group_size(q.shape, x.shape)) > 1 else x for x in (k, v))
        scores = q @ k.swapaxes(-1, -2) * self.scale
        if self.softcap:
            scores = np.tanh(scores / self.softcap) * self.softcap
        for mask in masks:
            scores = np.where(mask, scores, self.fill) if mask.dtype == bool else scores + mask
        weights = Softmax(q.ndim - 1).real(scores)
        if self.zero_rows == "nan":
            weights = np.where(np.isnan(weights), 0, weights)
        elif self.zero_rows == "masked":
            weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights)
        return np.asarray(weights @ v)

    def decompose(self, c: "Composer", q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
        k, v = (_repeated(c, x, group_size(q.shape, x.shape)) for x in (k, v))
        last, zero = q.rank - 1, c.constant(0, q.dtype)
        scores = c.apply(MatMul(), q, c.move_axis(k, -1, -2))
        if (scale := self.scale / (self.softcap or 1)) != 1:
            scores = c.compute(Mul(), scores, scale)
        if self.softcap:
            scores = c.compute(Mul(), c.apply(Tanh(), scores), self.softcap)
        for mask in masks:
            if mask.dtype == bool:
                scores = c.apply(Select(), mask, scores, c.constant(self.fill, q.dtype))
            else:
                scores = c.apply(Add(), scores, mask)
        weights = c.apply(Softmax(last), scores)
        if self.zero_rows == "nan":
            weights = c.apply(Select(), c.apply(NotEqual(), weights, weights), zero, weights)
        elif self.zero_rows == "masked":
            top = c.apply(ReduceMax((last,), keep_dims=True), scores)
            weights = c.apply(Select(), c.compute(Equal(), top, -math.inf), zero, weights)
        return c.apply(MatMul(), weights, v)


def group_size(q: Shape, shared: Shape) -> int:
    """How many heads of the queries read each head of the keys or values. 1 if they broadcast."""
    heads, fewer = (shape[-3] if len(shape) > 2 else 1 for shape in (q, shared))
    if not (isinstance(heads, int) and isinstance(fewer, int)):
        return 1
    return heads // fewer if 1 < fewer < heads and heads % fewer == 0 else 1


def _leading(q: Shape, shape: Shape) -> Shape:
    return (*shape[:-3], q[-3]) if group_size(q, shape) > 1 else shape[:-2]


def _repeated(c: "Composer", x: Tensor, times: int) -> Tensor:
    if times == 1:
        return x
    heads = np.arange(x.shape[-3] or 0).repeat(times)
    return c.apply(Gather(x.rank - 3), x, c.constant(heads, np.int64))
