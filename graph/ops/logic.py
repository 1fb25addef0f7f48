"""Comparisons, Boolean logic and selection."""

from typing import Any

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.numeric import Binary, Unary
from shoal.graph.ops.rules import broadcast_inputs, per_output
from shoal.graph.ops.shapes import broadcast

__all__ = [
    "And",
    "Equal",
    "Greater",
    "GreaterEqual",
    "Less",
    "LessEqual",
    "Not",
    "NotEqual",
    "Or",
    "Predicate",
    "Select",
    "Xor",
]


class Predicate(Binary):
    """A test of two elements."""

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec(broadcast(a.shape, b.shape), np.dtype(bool))


class Equal(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.equal(a, b)


class NotEqual(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.not_equal(a, b)


class Less(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.less(a, b)


class LessEqual(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.less_equal(a, b)


class Greater(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.greater(a, b)


class GreaterEqual(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.greater_equal(a, b)


class And(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.logical_and(a, b)


class Or(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.logical_or(a, b)


class Xor(Predicate):
    def combine(self, a: Array, b: Array) -> Any:
        return np.logical_xor(a, b)


class Not(Unary):
    def real(self, x: Array) -> Any:
        return np.logical_not(x)


class Select(Op):
    """`a` where the condition holds, and `b` elsewhere. All three broadcast."""

    symbols = broadcast_inputs
    operations = per_output

    def infer(self, condition: Tensor, a: Tensor, b: Tensor) -> Spec:
        return Spec(broadcast(condition.shape, a.shape, b.shape), a.dtype)

    def evaluate(self, node: Node, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)
