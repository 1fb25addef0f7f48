"""Attention in random forms and sizes."""

import numpy as np

from shoal import ops
from shoal.backends.conformance.case import Case


def attention_cases(count, first=0):
    return [
        Case(f"attention/random{n}", "float32", _attention) for n in range(first, first + count)
    ]


def _attention(b):
    def pick(*choices):
        return choices[b.random.integers(len(choices))]

    batch, heads, group = pick(1, 2), pick(1, 2), pick(1, 3)
    queries, keys = pick(1, 2, 3, 9, 17, 50, 131), pick(1, 5, 16, 63, 65, 140)
    depth, width = pick(1, 7, 16, 40), pick(1, 6, 16, 35)

    def operand(heads, length, size):
        order = pick((0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2))
        shape = np.array([batch, heads, length, size])[list(order)].tolist()
        return b.apply(ops.Transpose(order), b.data(shape, -1.5, 1.5))

    def mask():
        shape = [pick(1, size) for size in (batch, heads * group, queries, keys)][pick(0, 2) :]
        return b.data(shape) if pick(False, True) else b.integers(shape, 0, 3, np.bool_)

    op = ops.Attention(0.3, pick(0.0, 0.0, 2.0), pick(-np.inf, -1e4), pick("none", "masked", "nan"))
    q = operand(heads * group, queries, depth)
    k, v = operand(heads, keys, depth), operand(heads, keys, width)
    y = b.apply(op, q, k, v, *(mask() for _ in range(pick(0, 1, 1, 2))))
    return b.apply(ops.Transpose(pick((0, 2, 1, 3), (0, 1, 3, 2))), y)
