"""Does a 1x1 convolution before the upsampling that it follows, on fewer pixels.

A resize takes weighted means of pixels, and the convolution mixes channels, so the two commute.
"""

import math
from dataclasses import replace

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops.numeric import NO_CLAMP
from shoal.graph.rewriter import Match, Replacement, Rewriter, rule
from shoal.graph.rewrites.matching import is_float, is_moderate

_FEWEST_CHANNELS = 16  # with fewer, resizing the result costs more than the products that it saves
_LEAST_GROWTH = 2  # of the number of pixels


@rule(ops.Conv)
def convolve_before_upsampling(r: Rewriter, node: Node, op: ops.Conv) -> Replacement:
    """Of a concatenation, an upsampled part is convolved on its own, and added to the rest's."""
    x, weights, bias = node.inputs
    if not _is_pointwise(node, op):
        return None
    concat = r.made_by(x, ops.Concat)
    parts = concat.inputs if concat and concat.op.axis == x.rank - 1 else (x,)
    widths = [part.shape[-1] for part in parts]
    # Of sizes that differ, a concatenation is an error, but a sum may be a broadcast.
    if None in widths or (parts[1:] and any(None in part.shape for part in parts)):
        return None
    plain = replace(op, clamp=NO_CLAMP)
    for at, part in enumerate(parts):
        if not (resize := _upsampling(r, part)) or not is_moderate(bias.constant):
            continue
        source, *sizes = resize.inputs
        own = np.repeat(np.arange(len(parts)), np.array(widths)) == at
        small = r.apply(plain, source, r.constant(weights.constant[..., own]), bias)
        if not (others := parts[:at] + parts[at + 1 :]):
            large = r.apply(resize.op, small, *sizes)
            return large if op == plain else r.apply(ops.Clip(*op.clamp), large)
        is_one_pixel = set(source.shape[1:-1]) == {1}
        large = small if is_one_pixel else r.apply(resize.op, small, *sizes)
        rest = r.apply(ops.Concat(x.rank - 1), *others) if others[1:] else others[0]
        numbers = weights.constant[..., ~own], np.zeros_like(bias.constant)
        return r.apply(
            ops.Add(clamp=op.clamp), r.apply(plain, rest, *map(r.constant, numbers)), large
        )
    return None


def _is_pointwise(node: Node, op: ops.Conv) -> bool:
    _, weights, bias = node.inputs
    return (
        is_float(node)
        and all(t.value is not None and t.dtype == np.float32 for t in (weights, bias))
        and set(weights.shape[1:-1]) | set(op.strides) | {op.groups} == {1}
        and (isinstance(op.padding, str) or not np.any(op.padding))
    )


def _upsampling(r: Rewriter, x: Tensor) -> Match | None:
    resize = r.made_by(x, ops.Resize)
    if not resize or {0, x.rank - 1} & set(resize.op.axes) or (x.shape[-1] or 0) < _FEWEST_CHANNELS:
        return None
    pairs = [(resize.inputs[0].shape[axis], x.shape[axis]) for axis in resize.op.axes]
    factors = resize.op.scales or [new / old if old and new else 0 for old, new in pairs]
    return resize if math.prod(factors) >= _LEAST_GROWTH else None
