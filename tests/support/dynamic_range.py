"""Layers with int8 weights, whose float inputs are rounded as the network runs."""

from functools import partial

import numpy as np

from shoal.backends.conformance.case import Case
from shoal.graph import ops

LAYERS = {
    "1x1": (ops.Conv(), (1, 7, 9, 24), (20, 1, 1, 24)),
    "3x3": (ops.Conv(padding="same", clamp=(0, 6)), (2, 8, 7, 16), (9, 3, 3, 16)),
    "strided": (ops.Conv((2, 2), padding="same"), (3, 10, 9, 3), (16, 3, 3, 3)),
    "cut": (ops.Conv((3, 2)), (1, 9, 10, 5), (4, 2, 3, 5)),
    "dilated": (ops.Conv(dilations=(2, 3), padding="same"), (1, 1, 12, 8), (6, 2, 4, 8)),
    "dense_row": (ops.Dense(), (1, 70), (33, 70)),
    "dense_rows": (ops.Dense(clamp=(0, 6)), (2, 9, 5), (18, 5)),
}


def dynamic_range_cases():
    return [
        Case(f"dynamic_range/{name}/{asymmetric}", "float32", partial(_draw, asymmetric, *layer))
        for name, layer in LAYERS.items()
        for asymmetric in (False, True)
    ]


def _draw(asymmetric, op, dims, shape, s):
    integers = s.random.integers(-127, 128, shape)
    integers.reshape(shape[0], -1)[: None if asymmetric else 1, 0] = 127
    scales = s.random.uniform(0.002, 0.01, (shape[0] if asymmetric else 1, *[1] * len(shape[1:])))
    weights = s.constant(np.float32(integers) * np.float32(scales), np.float32)
    bias = s.constant(s.random.normal(size=shape[0]), np.float32)
    axes = (1, 2, 3) if isinstance(op, ops.Conv) else (len(dims) - 1,)
    x = s.apply(ops.RoundToInt8(axes, asymmetric), s.apply(ops.Silu(), s.data(dims)))
    return s.apply(op, x, weights, bias)
