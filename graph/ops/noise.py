"""Random numbers, as speech synthesis draws them."""

import numpy as np

from shoal.graph.ir import Array, DType, Node, Op, Spec, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.ops.rules import new_symbols, per_output

__all__ = ["Noise"]


class Noise(Op):
    """Standard normal values in the given shape.

    Every item draws the same ones, so that a result does not depend on where or how often it ran.
    """

    shape_operands = (0,)
    symbols = new_symbols
    operations = per_output
    seed: int
    dtype: DType

    def infer(self, shape: Tensor) -> Spec:
        return Spec(shape.entries, self.dtype)

    def evaluate(self, node: Node, shape: Array) -> Array:
        TENSOR_BYTES.check(np.broadcast_to(0.0, shape.tolist()).nbytes)
        return np.asarray(np.random.default_rng(self.seed).normal(size=shape.tolist()))
