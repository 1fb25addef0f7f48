"""Finds a short formula that gives an 8-bit addition's exact result for every pair of inputs."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from shoal.graph.ir import Node
from shoal.graph.ops import Add, Sub


class LinearFit(NamedTuple):
    """`(a * slope_a + b * slope_b + offset) >> shift` on stored values, before clamping."""

    slope_a: int
    slope_b: int
    offset: int
    shift: int


def fit_plane(node: Node) -> LinearFit | None:
    """Three roundings rarely differ from one with 22 bits to spare, and 65,536 cases tell."""
    op, output = node.op, node.output
    assert isinstance(op, Add | Sub)
    a, b = (np.arange(256) + np.iinfo(tensor.dtype).min for tensor in node.inputs)
    stored = (v.astype(t.dtype) for v, t in zip((a[:, None], b[None]), node.inputs, strict=True))
    results = node.evaluate(*stored)[0].astype(np.int64)
    slopes = [tensor.quantized.scale / output.quantized.scale for tensor in node.inputs]
    shift = math.floor(31 - math.log2(255 * sum(slopes) + 257))
    if shift < 8:
        return None
    # What is clamped need only stay beyond the bound.
    bottom, top = op.stored_bounds(output)
    lows = np.where(results > bottom, results << shift, -(2**40))
    highs = np.where(results < top, (results + 1 << shift) - 1, 2**40)
    nearest = round(slopes[0] * 2**shift), op.sign * round(slopes[1] * 2**shift)
    for nudges in product((0, -1, 1), repeat=2):
        slope_a, slope_b = map(sum, zip(nearest, nudges, strict=True))
        sums = a[:, None] * slope_a + b * slope_b
        offset = int((lows - sums).max())
        if offset <= (highs - sums).min() and np.abs(sums + offset).max() < 2**31:
            return LinearFit(slope_a, slope_b, offset, shift)
    return None
