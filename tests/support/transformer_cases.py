"""Attention and packed layers in random forms and sizes."""

from functools import partial

import numpy as np

from shoal import ops
from shoal.backends.conformance.blockwise import block_dense
from shoal.backends.conformance.case import Case


def attention_cases(count, first=0):
    return [
        Case(f"attention/random{n}", "float32", _attention) for n in range(first, first + count)
    ]


def block_cases(count, first=0):
    return [Case(f"block_dense/random{n}", "float32", _blocks) for n in range(first, first + count)]


def _pick(b, *choices):
    return choices[b.random.integers(len(choices))]


def _blocks(b):
    pick = partial(_pick, b)
    op = ops.BlockDense(pick(2, 4, 4, 8), pick(16, 32, 128), pick(5, 64, 150), pick(False, True))
    x = b.data((pick(1, 2), pick(1, 1, 2, 3, 7, 17), op.depth))
    y = block_dense(b, op, x, pick(1, 9, 32, 75), pick(None, np.uint8, np.float32))
    y = b.apply(ops.Add(), y, b.data(y.shape[pick(0, 2) :]))
    return b.apply(ops.Concat(1), y, b.data(y.shape)) if pick(False, True) else y


def _attention(b):
    pick = partial(_pick, b)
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
