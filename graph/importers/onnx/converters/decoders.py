"""ONNX Runtime's operators for language models: rotary embeddings, and attention with a cache."""

import math

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.converters.normalization import rms_norm
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, converts
from shoal.graph.importers.onnx.tensors import NeedsSizes
from shoal.graph.ir import Tensor


@converts("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    o: Operation,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """`x` is `[B, S, heads * size]` or `[B, heads, S, size]`. A single position is the first."""
    if is_packed_batching or scale != 1:
        raise UnsupportedUse("packed batches and a scale are not supported")
    turned = rotary_embedding_dim or 2 * _width(cos)
    cos, sin = (o.cut(table, 1, 0, turned // 2) for table in (cos, sin))
    if x.rank == 3:
        heads = _split_heads(o, x, _width(x) // num_heads if rotary_embedding_dim else turned)
    else:
        heads = o.move_axis(x, 1, 2)
    if positions.rank < 2:
        positions = o.with_rank(o.apply(ops.Add(), o.count_up_to(o.size(heads, 1)), positions), 2)
    y = _rotated(o, heads, positions, cos, sin, interleaved)
    return o.reshape_tail(y, 2, _width(x)) if x.rank == 3 else o.move_axis(y, 2, 1)


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    o: Operation,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> list[Tensor]:
    """`last` is each sequence's last place in the cache, and `total` the longest one's length."""
    if sink or smooth_softmax > 0 or k_scale or v_scale or qk_output:
        raise UnsupportedUse("attention sinks, quantised caches and scores are not supported")
    size = _width(q) // (num_heads if k else num_heads + 2 * kv_num_heads)
    if not k or not v:
        widths = o.sizes(*(heads * size for heads in (num_heads, kv_num_heads, kv_num_heads)))
        q, k, v = o.apply_many(ops.Split(2), q, widths)
    q, k, v = (_split_heads(o, x, size) for x in (q, k, v))
    if q_norm and k_norm:
        pairs = (q, q_norm), (k, k_norm)
        q, k = (rms_norm(o, *pair, epsilon=qk_norm_epsilon)[0] for pair in pairs)

    # These are `[B, 1]`, and `places` is `[B, S]`. A first prompt may be padded at its end.
    ends = o.compute(ops.Add(), o.reshape(o.cast(last, np.int64), -1, 1), 1)
    starts = o.compute(ops.Maximum(), o.apply(ops.Sub(), ends, o.size(q, 1)), 0)
    places = o.apply(ops.Add(), starts, o.count_up_to(o.size(q, 1)))
    if do_rotary:
        if not cos or not sin:
            raise ValueError("rotation needs the cosines and the sines")
        is_real = o.apply(ops.Less(), places, ends)
        positions = positions or o.apply(ops.Select(), is_real, places, o.constant(1, np.int64))
        q, k = (_rotated(o, x, positions, cos, sin, rotary_interleaved) for x in (q, k))

    def cached(new: Tensor, past: Tensor | None) -> Tensor:
        new = o.move_axis(new, 2, 1)
        past = past or o.cut(new, 2, 0, 0)
        length = o.apply(ops.Maximum(), o.sizes(total), o.size(past, 2))
        return o.apply(ops.UpdateCache(), past, new, o.reshape(starts, -1), length)

    keys, values = cached(k, past_keys), cached(v, past_values)
    # Every layer's cache has one length, so one mask serves them all.
    slots = o.count_up_to(o.sizes(total))
    limits = o.compute(ops.Add(), places, 1) if causal else ends
    limits = o.apply(ops.Unsqueeze((1, 3)), limits)
    is_seen = o.apply(ops.Less(), slots, limits)
    if local_window_size >= 0:
        oldest = o.compute(ops.Sub(), limits, local_window_size)
        is_seen = o.apply(ops.And(), is_seen, o.apply(ops.GreaterEqual(), slots, oldest))
    filled = (o.cut(cache, 2, 0, total) for cache in (keys, values))
    op = ops.Attention(scale or 1 / math.sqrt(size), softcap)
    y = o.apply(op, o.move_axis(q, 2, 1), *filled, *filter(None, [bias, is_seen]))
    return [o.reshape_tail(o.move_axis(y, 1, 2), 2, num_heads * size), keys, values]


def _width(x: Tensor) -> int:
    if (width := x.shape[-1]) is None:
        raise NeedsSizes("the size of a head is not known before it runs")
    return width


def _split_heads(o: Operation, x: Tensor, size: int) -> Tensor:
    return o.reshape_tail(x, 2, _width(x) // size, size)


def _rotated(
    o: Operation, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int
) -> Tensor:
    """`x [B, S, heads, size]`, with pairs of its first elements turned by `positions [B, S]`."""
    pairs = _width(cos)
    cos, sin = (
        o.apply(ops.Unsqueeze((2,)), o.apply(ops.Gather(), table, positions))
        for table in (cos, sin)
    )
    cuts = (
        [(0, 2 * pairs, 2), (1, 2 * pairs, 2)] if interleaved else [(0, pairs), (pairs, 2 * pairs)]
    )
    first, second = (o.cut(x, 3, *cut) for cut in cuts)
    parts = [
        o.apply(ops.Sub(), o.apply(ops.Mul(), first, cos), o.apply(ops.Mul(), second, sin)),
        o.apply(ops.Add(), o.apply(ops.Mul(), second, cos), o.apply(ops.Mul(), first, sin)),
    ]
    if interleaved:
        parts = [o.reshape_tail(o.stack(parts, 4), 3, 2 * pairs)]
    return o.apply(ops.Concat(3), *parts, o.cut(x, 3, 2 * pairs))
