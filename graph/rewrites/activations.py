"""Recognises the activations that exporters spell out as an input times a gate."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.polynomial import polynomial

from shoal.graph import ops
from shoal.graph.ir import Array, Node, Tensor
from shoal.graph.rewriter import Replacement, Rewriter, rule
from shoal.graph.rewrites.matching import (
    either_order,
    is_float,
    is_moderate,
    is_unclamped,
    number,
    plain,
)

_DEEPEST = 6  # more steps of arithmetic than any of these formulas has
_TANH_GELU = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])


@rule(ops.Mul)
def fuse_gated_activation(r: Rewriter, node: Node, op: ops.Mul) -> Replacement:
    """SiLU, hard swish and GELU. A factor left over meets its inverse in `cancel_scales`."""
    if not is_float(node) or not is_unclamped(op):
        return None
    for scaled, gated in either_order(node):
        for gate, slope, offset in _affine_sources(r, gated):
            for x, factor, shift in _affine_sources(r, scaled):
                producer = r.producer(gate)
                found = producer and not shift and _activation(r, x, producer, slope, offset)
                if found:
                    activation, gain = found
                    y = r.apply(activation, x)
                    return (
                        y if _is_near(gain * factor, 1) else r.compute(ops.Mul(), y, gain * factor)
                    )
    return None


@rule(ops.Mul)
def tabulate_gated_activation(r: Rewriter, node: Node, op: ops.Mul) -> Replacement:
    """On 8 bits, an input times its own gate is one table, with both roundings in it."""
    for x, gated in either_order(node):
        gate, y = r.solely_from(gated, ops.Unary), node.output
        if not gate or gate.inputs[0] is not x or x.dtype != y.dtype or x.dtype.itemsize != 1:
            continue
        if all(t.quantization and t.quantization.axis is None for t in (x, gated, y)):
            values = (np.arange(256) + np.iinfo(x.dtype).min).astype(x.dtype)
            (gates,) = gate.evaluate(values)
            (table,) = node.evaluate(*(values if t is x else gates for t in node.inputs))
            return r.redo(node, ops.Lookup(y.dtype, tuple(table.tolist())), x)
    return None


def _activation(
    r: Rewriter, x: Tensor, gate: Node, slope: float, offset: float
) -> tuple[ops.Unary, float] | None:
    """The activation and the gain that equal `x * (slope * gate + offset)`."""

    def takes(*coefficients: float) -> bool:
        return _is_near(_polynomial(r, gate.inputs[0], x), coefficients)

    if not gate.inputs or not is_float(gate):
        return None
    sign = math.copysign(1, slope * offset)  # erf and tanh are odd
    match gate.op:
        case ops.Sigmoid() if not offset and takes(0, 1):
            return ops.Silu(), slope
        case ops.HardSigmoid(alpha, 0.5) if not offset and alpha and takes(0, 1 / (6 * alpha)):
            return ops.HardSwish(), slope
        case ops.Clip(0, high) if not offset and 0 < high < math.inf and takes(high / 2, high / 6):
            return ops.HardSwish(), slope * high
        case ops.Add(clamp=(0, 6)) if not offset and takes(0, 1) and number(gate.inputs[1], x) == 3:
            return ops.HardSwish(), slope * 6
        case ops.Erf() if slope * sign == offset and takes(0, sign / math.sqrt(2)):
            return ops.Gelu(), 2 * offset
        case ops.Tanh() if slope * sign == offset and takes(*sign * _TANH_GELU):
            return ops.Gelu(approximate=True), 2 * offset
    return None


def _affine_sources(r: Rewriter, y: Tensor) -> Iterator[tuple[Tensor, float, float]]:
    """Each `(x, slope, offset)` such that `y = slope * x + offset`, nearest first."""
    x, slope, offset = y, 1.0, 0.0
    for _ in range(_DEEPEST):
        yield x, slope, offset
        node = plain(r, x, ops.Add, ops.Sub, ops.Mul, ops.Div)
        variables = [tensor for tensor in node.inputs if tensor.value is None] if node else []
        if len(variables) != 1 or len(line := _polynomial(r, y, variables[0])) != 2:
            return
        x, (offset, slope) = variables[0], line.tolist()


def _polynomial(r: Rewriter, y: Tensor, x: Tensor, depth: int = _DEEPEST) -> Array:
    """The coefficients of `y` in `x`, lowest first. Empty if it is no polynomial of that alone."""
    if y is x:
        return np.array([0.0, 1.0])
    if (constant := number(y, x)) is not None:
        return np.array([constant] if is_moderate(constant) else [])
    node = depth and plain(r, y, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Square, ops.Neg)
    terms = []
    for tensor in node.inputs if node else ():
        terms.append(_polynomial(r, tensor, x, depth - 1))
        if not len(terms[-1]):
            return terms[-1]
    match node and node.op, terms:
        case ops.Add(), (a, b):
            return np.asarray(polynomial.polyadd(a, b))
        case ops.Sub(), (a, b):
            return np.asarray(polynomial.polysub(a, b))
        case ops.Mul() | ops.Square(), _:
            return np.convolve(terms[0], terms[-1])
        case ops.Div(), (a, b) if len(b) == 1 and b.all() and is_moderate(1 / b):
            return np.asarray(a / b)
        case ops.Neg(), (a,):
            return -a
    return np.array([])


def _is_near(found: object, wanted: object) -> bool:
    """Near enough for constants that were stored as float16."""
    a, b = np.asarray(found), np.asarray(wanted)
    return a.shape == b.shape and bool(np.allclose(a, b, rtol=3e-4, atol=0))


RULES = (fuse_gated_activation, tabulate_gated_activation)
