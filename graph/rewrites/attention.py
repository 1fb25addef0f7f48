"""Finds attention in the products, masks and softmax that exporters write for it."""

import math
from dataclasses import replace
from typing import NamedTuple

from shoal.graph import ops
from shoal.graph.ir import Node, Op, Tensor
from shoal.graph.ops.attention import ZeroRows
from shoal.graph.rewriter import Match, Replacement, Rewriter, rule
from shoal.graph.rewrites.layout import transposed
from shoal.graph.rewrites.matching import (
    either_order,
    is_fixed,
    is_float,
    is_moderate,
    is_unclamped,
    number,
    plain,
)
from shoal.graph.rewrites.reshapes import RESHAPES

_MOST_STEPS = 10  # between the first product and the softmax


class _Scores(NamedTuple):
    """How a tensor follows from `q @ keys`, where the keys are `[..., D, T]`."""

    q: Tensor
    keys: Tensor
    product: Tensor
    op: ops.Attention
    masks: tuple[Tensor, ...] = ()
    # The scores as they were last reshaped: at all, and before the masks. Then after the masks.
    reshaped: Tensor | None = None
    unmasked: Tensor | None = None
    masked: Tensor | None = None


@rule(ops.MatMul)
def fuse_attention(r: Rewriter, node: Node, op: ops.MatMul) -> Replacement:
    """`weights @ v`, or its transpose, as networks with channels first have it."""
    if not is_float(node) or not is_unclamped(op):
        return None
    first, second = node.inputs
    if y := _attention(r, first, second, node.output):
        return y
    turn = _swap_behind(r, second)
    y = _attention(r, turn.inputs[0], _swapped(r, first), node.output) if turn else None
    return y and _swapped(r, y)


def _attention(r: Rewriter, weights: Tensor, v: Tensor, output: Tensor) -> Tensor | None:
    reshape = _regrouping(r, weights)
    softmax, zero_rows = _softmax(r, reshape.inputs[0] if reshape else weights)
    if not softmax or softmax.op.axis != softmax.output.rank - 1:
        return None
    scores = _scores(r, softmax.inputs[0], _MOST_STEPS)
    if not scores or not (scores := _scaled(r, scores, softmax.op.beta)):
        return None
    if any(is_fixed(r, x) or x.quantization for x in (scores.keys, v)):
        return None  # such a product is a dense layer
    op, q, k = replace(scores.op, zero_rows=zero_rows), scores.q, _swapped(r, scores.keys)
    if frame := scores.unmasked:  # the masks are for other leading axes than the product has
        if not (_is_alike(r, q, scores.product) and _is_alike(r, k, q) and _has_known_axes(frame)):
            return None
        q, k = _regrouped(r, q, frame), _regrouped(r, k, frame)
    frame = scores.masked or scores.product
    if (not reshape and scores.reshaped is scores.unmasked) or _is_alike(r, frame, weights):
        return r.apply(op, *(r.with_rank(x, output.rank) for x in (q, k, v)), *scores.masks)
    if not (_is_alike(r, v, weights) and _has_known_axes(frame) and _has_known_axes(weights)):
        return None
    operands = (r.with_rank(x, frame.rank) for x in (q, k, _regrouped(r, v, frame)))
    return _regrouped(r, r.apply(op, *operands, *scores.masks), weights)


def _softmax(r: Rewriter, weights: Tensor) -> tuple[Match | None, ZeroRows]:
    """The softmax that gives these weights, and the rows that a guard after it makes zero."""
    guard = r.solely_from(weights, ops.Select)
    if not guard:
        return _step(r, weights, ops.Softmax), "none"
    condition, zero, kept = guard.inputs
    if number(zero, kept) != 0:
        return None, "none"
    test = r.solely_from(condition, ops.NotEqual)
    if test and test.inputs == (kept, kept) and r.reads(kept) == 3:
        return plain(r, kept, ops.Softmax), "nan"
    softmax = _step(r, kept, ops.Softmax)
    is_masked = softmax and _finds_masked_rows(r, condition, softmax.inputs[0])
    return softmax if is_masked else None, "masked"


def _finds_masked_rows(r: Rewriter, condition: Tensor, scores: Tensor) -> bool:
    """`max(mask) == -inf`, for a mask that was added to give the scores."""
    test, total = r.made_by(condition, ops.Equal), r.made_by(scores, ops.Add)
    top = test and r.made_by(test.inputs[0], ops.ReduceMax)
    if not (test and top and total) or number(test.inputs[1], scores) != -math.inf:
        return False
    (mask,) = top.inputs
    return mask in total.inputs and (top.op.axes, top.op.keep_dims) == ((mask.rank - 1,), True)


def _scores(r: Rewriter, x: Tensor, steps: int) -> _Scores | None:
    """Follows the scores back to their product. Nothing else may read them on the way."""
    if product := _step(r, x, ops.MatMul):
        q, keys = product.inputs
        return _Scores(q, keys, x, ops.Attention())
    if (turn := _swap_behind(r, x)) and (product := _step(r, turn.inputs[0], ops.MatMul)):
        k, queries = product.inputs
        return _Scores(_swapped(r, queries), _swapped(r, k), x, ops.Attention())
    if not steps:
        return None
    if reshape := _regrouping(r, x):
        found = _scores(r, reshape.inputs[0], steps - 1)
        return found and found._replace(reshaped=x)
    if choice := r.solely_from(x, ops.Select):
        return _selected(r, choice, steps - 1)
    if tanh := _step(r, x, ops.Tanh):
        found = _scores(r, tanh.inputs[0], steps - 1)
        is_bare = found and not found.masks and not found.op.softcap
        return found._replace(op=replace(found.op, softcap=1.0)) if found and is_bare else None
    node = _step(r, x, ops.Add, ops.Sub, ops.Mul, ops.Div)
    for earlier, other in either_order(node) if node else ():
        if node and (found := _scores(r, earlier, steps - 1)):
            if isinstance(node.op, ops.Add | ops.Sub):
                mask = other if isinstance(node.op, ops.Add) else r.apply(ops.Neg(), other)
                return _masked(found, mask, earlier, x)
            if factor := number(other, earlier):
                return _scaled(r, found, factor if isinstance(node.op, ops.Mul) else 1 / factor)
    return None


def _selected(r: Rewriter, choice: Node, steps: int) -> _Scores | None:
    condition, first, second = choice.inputs
    for kept, other in (first, second), (second, first):
        fill = number(other, kept)
        if fill is None or math.isnan(fill) or not (found := _scores(r, kept, steps)):
            continue
        if fill != found.op.fill and any(mask.dtype == bool for mask in found.masks):
            return None
        mask = condition if kept is first else r.apply(ops.Not(), condition)
        found = found._replace(op=replace(found.op, fill=fill))
        return _masked(found, mask, kept, choice.output)
    return None


def _masked(found: _Scores, mask: Tensor, before: Tensor, after: Tensor) -> _Scores | None:
    old, new = ((x.rank, x.shape[-2:].count(1)) for x in (before, after))
    if old != new or (found.masks and found.reshaped is not found.unmasked):
        return None
    return found._replace(masks=(*found.masks, mask), unmasked=found.reshaped, masked=after)


def _scaled(r: Rewriter, found: _Scores, factor: float) -> _Scores | None:
    if factor == 1:
        return found
    if not factor > 0 or not is_moderate(factor, 1 / factor):
        return None
    op = found.op
    op = replace(op, scale=op.scale * factor, softcap=op.softcap * factor, fill=op.fill * factor)
    masks = (m if m.dtype == bool else r.compute(ops.Mul(), m, factor) for m in found.masks)
    return found._replace(op=op, masks=tuple(masks))


@rule(ops.Attention)
def absorb_operands(r: Rewriter, node: Node, op: ops.Attention) -> Replacement:
    """Takes over the scaling of queries and keys, and the repetition of heads.

    Exporters compute the sizes of their reshapes in many ways. So a dynamic batch or length that
    is in the same place before and after one is taken to be the same.
    """
    q, k, v, *masks = node.inputs
    (q, first), (k, second) = _unscaled(r, q), _unscaled(r, k)
    k = _untwisted(r, k)
    inputs = q, _unrepeated(r, k, q), _unrepeated(r, v, q), *masks
    if inputs == node.inputs:
        return None
    return r.apply(replace(op, scale=op.scale * first * second), *inputs)


def _unscaled(r: Rewriter, x: Tensor) -> tuple[Tensor, float]:
    if turn := r.solely_from(x, ops.Transpose):
        source, factor = _unscaled(r, turn.inputs[0])
        return (x, 1) if factor == 1 else (transposed(r, source, turn.op.permutation), factor)
    node = _step(r, x, ops.Mul, ops.Div)
    for source, other in either_order(node) if node else ():
        if node and (scale := number(other, source)) and is_moderate(scale, 1 / scale):
            return source, scale if isinstance(node.op, ops.Mul) else 1 / scale
    return x, 1


def _untwisted(r: Rewriter, k: Tensor) -> Tensor:
    """PyTorch transposes keys between two reshapes, which the transpose back does not cancel."""
    back = _swap_behind(r, k)
    outer = back and r.made_by(back.inputs[0], ops.Reshape)
    turn = outer and _swap_behind(r, outer.inputs[0])
    inner = turn and r.made_by(turn.inputs[0], ops.Reshape)
    if not inner or inner.output.shape[-1] != k.shape[-1]:
        return k
    (source, _), length = inner.inputs, inner.output.shape[-2]
    return source if source.shape == k.shape and length == k.shape[-2] else k


def _unrepeated(r: Rewriter, x: Tensor, q: Tensor) -> Tensor:
    """The heads from which `x` was made by repeating each, if it has as many as `q`."""
    heads, axis = x.shape[-3] if x.rank > 2 else None, x.rank - 3
    if not isinstance(heads, int) or heads != q.shape[-3]:
        return x
    if pick := r.made_by(x, ops.Gather):
        source, indices = pick.inputs
        fewer = source.shape[axis] if (pick.op.axis, indices.rank) == (axis, 1) else None
        if isinstance(fewer, int) and 0 < fewer < heads and heads % fewer == 0:
            is_repeated = indices.entries == tuple(at * fewer // heads for at in range(heads))
            return source if is_repeated else x
    merge = r.made_by(x, ops.Reshape)
    spread = merge and r.made_by(merge.inputs[0], ops.BroadcastTo, ops.Tile, ops.Concat)
    if not spread or (isinstance(spread.op, ops.Concat) and len(set(spread.inputs)) > 1):
        return x
    source = spread.inputs[0]
    fewer = source.shape[axis] if source.rank == x.rank + 1 else None
    if not isinstance(fewer, int) or spread.output.shape[axis] != fewer:
        return x
    is_repeated = source.shape == (*x.shape[:axis], fewer, 1, *x.shape[-2:])
    return r.apply(ops.Squeeze((axis + 1,)), source) if is_repeated else x


def _step(r: Rewriter, x: Tensor, *kinds: type[Op]) -> Match | None:
    return r.solely_from(x, *kinds) and plain(r, x, *kinds)


def _swap_behind(r: Rewriter, x: Tensor) -> Match | None:
    """The transpose of just the last two axes that made it."""
    turn = r.solely_from(x, ops.Transpose)
    return turn if turn and list(turn.op.permutation) == _swap(x.rank) else None


def _swapped(r: Rewriter, x: Tensor) -> Tensor:
    return transposed(r, x, _swap(x.rank))


def _swap(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _regrouping(r: Rewriter, x: Tensor) -> Match | None:
    """The reshape that made it, if that changes only the axes before the matrices."""
    node = r.solely_from(x, *RESHAPES)
    keeps_matrices = node and r.symbols.of(node.inputs[0])[-2:] == r.symbols.of(x)[-2:]
    return node if keeps_matrices and x.rank > 1 else None


def _is_alike(r: Rewriter, a: Tensor, b: Tensor) -> bool:
    """Whether the axes before their matrices are the same."""
    return r.symbols.of(a)[:-2] == r.symbols.of(b)[:-2]


def _has_known_axes(x: Tensor) -> bool:
    return sum(not isinstance(size, int) for size in x.shape[:-2]) < 2


def _regrouped(r: Rewriter, x: Tensor, like: Tensor) -> Tensor:
    leading = (size if isinstance(size, int) else -1 for size in like.shape[:-2])
    return r.reshape(x, *leading, r.shape(x, [x.rank - 2, x.rank - 1]))


RULES = (fuse_attention, absorb_operands)
