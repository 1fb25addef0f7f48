"""Matrix products, and what they share with convolutions."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.graph.ir import Array, DType, KnownSymbols, Node, Spec, Symbols, Tensor
from shoal.graph.ops.numeric import Clamped
from shoal.graph.ops.rules import broadcast_symbols, products
from shoal.graph.ops.shapes import broadcast, common_dim
from shoal.graph.quantization import rescale
from shoal.graph.work import ASSUMED_SIZE, elements

__all__ = ["Dense", "MatMul", "Product"]

DEEPEST_SUM = 2**15  # of products of bytes, that 32 bits are sure to hold


class Product(Clamped):
    """Sums of products of two inputs, plus a bias for each output channel if there is a third.

    Quantised, the sums are exact, the bias is in their units, and one `rescale` follows. If the
    bias is float32, so is the result: the exact sums are scaled, and then the bias is added.
    """

    def contract(self, x: Array, weights: Array) -> Array:
        """The sums, with output channels last."""
        raise NotImplementedError

    def depth(self, weights: tuple[int, ...]) -> int:
        """The most products in one sum, for weights of this shape."""
        return math.prod(weights[1:])

    def real(self, x: Array, weights: Array, *bias: Array) -> Array:
        return self.clamped(sum(bias, self.contract(x, weights)))

    def scales(self, node: Node) -> NDArray[np.floating[Any]]:
        """From the units of the sums to those of the output: one, or one for each channel."""
        x, weights = (tensor.quantized for tensor in node.inputs[:2])
        precision: Any = np.float32 if self.rounding == "float" else np.float64
        products = precision(x.scale) * np.array(weights.scales, precision)
        units = node.output.quantization
        return np.asarray(products / precision(units.scale) if units else products)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        if not node.inputs[0].quantization:
            return self.through_floats(node, *arrays)
        # Floats hold these sums exactly, and multiply far faster than integers.
        largest = math.prod(256**array.itemsize for array in arrays[:2])
        exact = np.float32 if largest * self.depth(arrays[1].shape) <= 2**24 else np.float64
        x, weights = (
            np.subtract(array, tensor.quantized.broadcast(array.ndim)[1], dtype=exact)
            for tensor, array in zip(node.inputs[:2], arrays, strict=False)
        )
        sums, scales = self.contract(x, weights), self.scales(node)
        if not node.output.quantization:
            return self.clamped(sums.astype(np.float32) * scales.astype(np.float32) + arrays[2])
        sums = sum(arrays[2:], sums.astype(np.int64))
        return self.stored(rescale(sums, scales, self.rounding), node.output)


def layer_type(x: Tensor, bias: Tensor) -> DType:
    """The type of the result of a product with a bias."""
    return bias.dtype if x.quantization and bias.dtype == np.float32 else x.dtype


class Dense(Product):
    """A fully connected layer: `x [..., I]`, `weights [O, I]` and `bias [O]` give `[..., O]`."""

    def infer(self, x: Tensor, weights: Tensor, bias: Tensor) -> Spec:
        outputs, depth = weights.shape
        common_dim(x.shape[-1], depth)
        return Spec((*x.shape[:-1], common_dim(outputs, *bias.shape)), layer_type(x, bias))

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return known.of(node.inputs[0])[:-1]

    def operations(self, node: Node) -> int:
        return products(node.output, node.inputs[1])

    def contract(self, x: Array, weights: Array) -> Array:
        return np.asarray(x @ weights.T)


class MatMul(Product):
    """`a [..., M, K]` times `b [..., K, N]`. The leading axes broadcast."""

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        common_dim(a.shape[-1], b.shape[-2])
        return Spec((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        a, b = map(known.of, node.inputs)
        return (*broadcast_symbols([a[:-2], b[:-2]]), a[-2], b[-1])

    def operations(self, node: Node) -> int:
        return 2 * elements(node.output) * (node.inputs[0].shape[-1] or ASSUMED_SIZE)

    def contract(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def depth(self, weights: tuple[int, ...]) -> int:
        return weights[-2]
