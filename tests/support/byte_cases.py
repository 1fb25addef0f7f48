"""Layers on bytes whose epilogues have tables, or whose results lie far outside 16 bits."""

from functools import partial

import numpy as np

from shoal.backends.conformance.case import Case
from shoal.graph import ops
from shoal.graph.quantization import Quantization


def byte_cases():
    drawings = {f"tables/{n}": partial(_tables, n) for n in (3, 12, 21)}
    drawings |= {"one_element": _one_element, "far_outside": _far_outside}
    formats = "int8", "uint8", "int8-float"
    return [Case(name, kind, drawing) for name, drawing in drawings.items() for kind in formats]


def _tables(channels, s):
    """After a layer, after each other, before a sum, and on their own."""
    x = s.data((1, 5, 7, channels))

    def layer():
        return s.layer(ops.Conv(), x, (channels, 1, 1, channels))

    return [
        s.op(ops.HardSwish(), layer()),
        s.op(ops.Sub(), s.fixed(()), s.op(ops.Sigmoid(), s.op(ops.HardSwish(), layer()))),
        s.op(ops.Add(), s.op(ops.Sigmoid(), layer()), x),
        s.op(ops.Tanh(), s.op(ops.Mul(), x, s.fixed(()))),
    ]


def _one_element(s):
    return s.op(ops.Sub(), s.fixed((1,)), s.data((1,)))


def _far_outside(s):
    """Most results saturate: the output's steps are a thousand times too small."""
    y = s.layer(ops.Conv(), s.data((1, 9, 9, 24)), (16, 1, 1, 24))
    node, zero = s.producer(y), y.quantization.zero_point
    units = Quantization.per_tensor(float(np.float32(y.quantization.scale / 1000)), zero)
    return s.op(node.op, *node.inputs, quantization=units)
