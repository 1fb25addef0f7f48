"""Linear algebra beyond products."""

from typing import Any

import numpy as np

from shoal.graph.ir import Array, Node, Spec, Tensor
from shoal.graph.ops.numeric import Numeric
from shoal.graph.ops.rules import new_symbols
from shoal.graph.ops.shapes import common_dim
from shoal.graph.work import ASSUMED_SIZE, elements

__all__ = ["Determinant"]


class Determinant(Numeric):
    """Of each square matrix in the last two axes."""

    symbols = new_symbols

    def infer(self, x: Tensor) -> Spec:
        common_dim(x.shape[-2], x.shape[-1])
        return Spec(x.shape[:-2], x.dtype)

    def operations(self, node: Node) -> int:
        return elements(node.inputs[0]) * (node.inputs[0].shape[-1] or ASSUMED_SIZE)

    def real(self, x: Array) -> Any:
        return np.linalg.det(x)
