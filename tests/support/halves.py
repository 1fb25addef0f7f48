"""Graphs that leave the range of half precision."""

import numpy as np

from shoal.backends.conformance.case import FORMATS, CaseBuilder
from shoal.graph.ops import Dense

SHAPE = 8, 32


def _dense(b, x, weights):
    bias = b.constant(np.zeros(len(weights), np.float32))
    return b.op(Dense(), x, b.constant(weights.astype(np.float32)), bias)


def layers(*gains):
    """Dense layers, each of which multiplies by one of these numbers."""
    b = CaseBuilder(FORMATS["float32"], seed=0)
    x = b.data(SHAPE)
    for gain in gains:
        x = _dense(b, x, np.eye(SHAPE[1]) * gain)
    return b.finish({"y": x})


def hidden_overflow(hider):
    """A graph, and an item whose sums pass 65,504 on their way to zero, where `hider` gets them."""
    b, width = CaseBuilder(FORMATS["float32"], seed=0), SHAPE[1]
    signs = np.tile(np.repeat([1, -1], width // 2), (width, 1))
    y = _dense(b, b.op(hider, _dense(b, b.data(SHAPE), signs)), np.eye(width))
    item = np.full(SHAPE, 40960, np.float32)
    item[0] = 0
    return b.finish({"y": y}), item
