"""The fused transformer operators that ONNX Runtime's optimiser writes, taken apart again."""

import math
from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.converters.linear import mat_mul
from shoal.graph.importers.onnx.converters.normalization import layer_norm
from shoal.graph.importers.onnx.converters.qlinear import mat_mul_integer_to_float
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, converts
from shoal.graph.importers.onnx.tensors import NeedsSizes
from shoal.graph.ir import Tensor


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    o: Operation,
    words: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Tensor]:
    positions = positions or o.count_up_to(o.size(words, 1))
    total = o.apply(ops.Gather(), word_table, words)
    for table, indices in (position_table, positions), (segment_table, segments):
        if table and indices:
            total = o.apply(ops.Add(), total, o.apply(ops.Gather(), table, indices))
    lengths = o.full(0, np.int32, o.size(words, 0))
    if mask:
        lengths = o.apply(ops.Sum((1,)), o.cast(o.compute(ops.Equal(), mask, 1), np.int32))
    return [layer_norm(o, total, scale, bias, epsilon=epsilon)[0], lengths, total]


@converts("Attention", domain=MICROSOFT)
def attention(
    o: Operation,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    qkv_hidden_sizes: tuple[int, ...] = (),
    **attributes: Any,
) -> list[Tensor]:
    if past_length:
        raise UnsupportedUse("a shared cache is not supported")
    sizes = o.sizes(*qkv_hidden_sizes or [weights.dims[1] // 3] * 3)
    parts = [mat_mul(o, x, part) for part in o.apply_many(ops.Split(1), weights, sizes)]
    return _self_attention(o, parts, bias, mask, score_bias, past, attributes)


@converts("QAttention", domain=MICROSOFT)
def quantized_attention(
    o: Operation,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    scales: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    zeros: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def third(whole: Any, which: int) -> Any:
        if not whole or whole.size == 1:
            return whole
        size = whole.dims[-1] // 3
        return o.cut(whole, whole.rank - 1, which * size, (which + 1) * size)

    parts = [
        mat_mul_integer_to_float(
            o, x, third(weights, n), x_scale, third(scales, n), x_zero, third(zeros, n)
        )
        for n in range(3)
    ]
    return _self_attention(o, parts, bias, mask, None, past, attributes)


def _self_attention(
    o: Operation,
    parts: list[Tensor],
    bias: Tensor | None,
    mask: Tensor | None,
    score_bias: Tensor | None,
    past: Tensor | None,
    attributes: dict[str, Any],
) -> list[Tensor]:
    """Here the past keys and values are one tensor, as are the present ones."""
    query, key, value = parts
    earlier = [o.pick(past, 0, 0), o.pick(past, 0, 1)] if past else []
    y, *present = multi_head_attention(
        o, query, key, value, bias, mask, score_bias, *earlier, **attributes
    )
    return [y, o.stack(present, 0)] if o.wants(1) else [y]


@converts("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    o: Operation,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    *past: Tensor,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor]:
    """Takes `[B, S, heads * size]`, or keys and values that are `[B, heads, S, size]` already."""
    if not key or not value or len(past) > 2 or do_rotary or past_present_share_buffer:
        raise UnsupportedUse("packed inputs, rotary embeddings and shared caches are not supported")
    if past and not (o.wants(1) and (o.wants(2) or o.call.kind != "MultiHeadAttention")):
        raise UnsupportedUse("past keys and values need outputs for the present ones")
    parts, start = [], 0
    for x in query, key, value:
        width = x.shape[-1]
        if width is None:
            raise NeedsSizes("the size of a head is not known before it runs")
        if x.rank == 3:
            x = o.apply(ops.Add(), x, o.cut(bias, 0, start, start + width)) if bias else x
            x = o.move_axis(o.reshape_tail(x, 2, num_heads, width // num_heads), 2, 1)
        parts.append(x)
        start += width
    query, key, value = parts
    if past:
        key, value = (o.apply(ops.Concat(2), *pair) for pair in zip(past, parts[1:], strict=True))
    scores = o.apply(ops.MatMul(), query, o.move_axis(key, 2, 3))
    scores = o.compute(ops.Mul(), scores, scale or 1 / math.sqrt(query.shape[-1] or 1))
    scores = o.apply(ops.Add(), scores, score_bias) if score_bias else scores
    places = o.count_up_to(o.size(key, 2))
    penalty = None
    if mask:
        hidden = o.cast(_hidden(o, mask, places, o.size(query, 0)), scores.dtype)
        penalty = o.compute(ops.Mul(), hidden, mask_filter_value)
    if unidirectional:
        ahead = _ahead(o, places, o.size(query, 2), o.size(past[0], 2) if past else o.sizes(0))
        lowest, rest = (o.constant(n, scores.dtype) for n in (np.finfo(scores.dtype).min, 0))
        penalty = o.apply(ops.Select(), ahead, lowest, penalty or rest)
    scores = o.apply(ops.Add(), scores, penalty) if penalty else scores
    mixed = o.move_axis(o.apply(ops.MatMul(), o.apply(ops.Softmax(3), scores), value), 1, 2)
    return [o.reshape_tail(mixed, 2, -1), key, value]


def _ahead(o: Operation, places: Tensor, queries: Tensor, earlier: Tensor) -> Tensor:
    """Which keys lie after each query, `[S, keys]`. ONNX Runtime lets the last one see them all."""
    own = o.along(o.count_up_to(queries), 0, 2)
    is_later = o.apply(ops.Greater(), places, o.apply(ops.Add(), own, earlier))
    return o.apply(ops.And(), is_later, o.apply(ops.Less(), own, o.compute(ops.Sub(), queries, 1)))


def _hidden(o: Operation, mask: Tensor, places: Tensor, batch: Tensor) -> Tensor:
    """Which keys are masked, shaped to broadcast against `[B, heads, S, keys]`."""
    if mask.rank in (2, 3):
        hidden = o.compute(ops.LessEqual(), mask, 0)
        if mask.rank == 2 and mask.shape[1] in (1, None):  # a mask of one column stands for none
            hidden = o.apply(ops.And(), hidden, o.compute(ops.Greater(), o.size(mask, 1), 1))
        return o.apply(ops.Unsqueeze((1, 2)[: 4 - mask.rank]), hidden)
    length, count = mask.shape[0] if mask.rank == 1 else 0, batch.entries[0]
    if mask.rank != 1 or (length and count and length not in (count, 2 * count)):
        raise UnsupportedUse(f"a mask of shape {list(mask.shape)} is not supported")
    # The end of each sequence, and then perhaps the start of each. Any other length fails here.
    given = o.reshape(o.cast(mask, np.int64), -1, batch)
    both = o.apply(ops.BroadcastTo(), given, o.sizes(2, 1))
    has_starts = o.compute(ops.Sub(), o.size(given, 0), 1)
    ends, starts = o.pick(both, 0, 0), o.apply(ops.Mul(), o.pick(both, 0, 1), has_starts)
    after = o.apply(ops.GreaterEqual(), places, o.along(ends, 0, 4))
    if given.shape[0] == 1:
        return after
    return o.apply(ops.Or(), after, o.apply(ops.Less(), places, o.along(starts, 0, 4)))
