"""Operators on tensors of complex numbers."""

from typing import Literal

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.rules import like_input, n_log_n, new_symbols, per_output
from shoal.graph.ops.shapes import product

__all__ = ["ComplexPart", "RealFft2d"]


class RealFft2d(Op):
    """Half the spectrum of the last two axes, which are first cut or padded to `lengths`."""

    shape_operands = (1,)
    symbols = new_symbols

    def infer(self, x: Tensor, lengths: Tensor) -> Spec:
        *batch, _, _ = x.shape
        rows, columns = lengths.entries
        if any(length is not None and length < 1 for length in (rows, columns)):
            raise ValueError("a transform's length must be positive")
        return Spec((*batch, rows, columns and columns // 2 + 1), np.dtype(np.complex64))

    def operations(self, node: Node) -> int:
        return 5 * n_log_n(node.output, product(node.output.shape[-2:]))

    def evaluate(self, node: Node, x: Array, lengths: Array) -> Array:
        return np.fft.rfft2(x.astype(np.float64), lengths.tolist())


class ComplexPart(Op):
    symbols = like_input
    operations = per_output
    part: Literal["real", "imaginary", "magnitude"]

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, np.empty(0, x.dtype).real.dtype)

    def evaluate(self, node: Node, x: Array) -> Array:
        if self.part == "magnitude":
            return np.asarray(np.abs(x))
        return x.real if self.part == "real" else x.imag
