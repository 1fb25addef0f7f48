"""Operators on the bits of integers."""

from typing import Any

from shoal.graph.ir import Array, DType, Node, Op, Spec, Tensor
from shoal.graph.ops.numeric import Binary
from shoal.graph.ops.rules import like_input, per_output

__all__ = ["BitAnd", "BitCast", "BitOr", "BitXor", "ShiftLeft", "ShiftRight"]


class BitAnd(Binary):
    def combine(self, a: Array, b: Array) -> Any:
        return a & b


class BitOr(Binary):
    def combine(self, a: Array, b: Array) -> Any:
        return a | b


class BitXor(Binary):
    def combine(self, a: Array, b: Array) -> Any:
        return a ^ b


class ShiftLeft(Binary):
    """A count that is negative, or the type's width or more, shifts every bit out."""

    def combine(self, a: Array, b: Array) -> Any:
        return a << b


class ShiftRight(Binary):
    """The sign bit fills in. Counts out of range do as in `ShiftLeft`."""

    def combine(self, a: Array, b: Array) -> Any:
        return a >> b


class BitCast(Op):
    """The same bits, read as another type of the same width."""

    symbols = like_input
    operations = per_output
    dtype: DType

    def infer(self, x: Tensor) -> Spec:
        if x.dtype.itemsize != self.dtype.itemsize:
            raise ValueError(f"{x.dtype} and {self.dtype} differ in width")
        return Spec(x.shape, self.dtype)

    def evaluate(self, node: Node, x: Array) -> Array:
        return x.view(self.dtype)
