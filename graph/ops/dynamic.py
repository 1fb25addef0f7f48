"""ONNX's quantisation, where it does not fit a tensor's own fixed parameters."""

from collections.abc import Sequence

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Op, Spec, Symbols, Tensor
from shoal.graph.ops.conversion import Dequantize
from shoal.graph.ops.linear import Dense
from shoal.graph.ops.recurrent import Lstm
from shoal.graph.ops.rules import like_input, per_output, products
from shoal.graph.quantization import saturate

__all__ = ["DynamicDense", "DynamicLstm", "DynamicQuantize"]

_FLOAT, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)


class DynamicQuantize(Op):
    """Gives uint8 values that span the input's range and zero, their scale and their zero point."""

    symbols = like_input
    operations = per_output

    def infer(self, x: Tensor) -> list[Spec]:
        return [Spec(x.shape, _BYTE), Spec((), _FLOAT), Spec((), _BYTE)]

    def evaluate(self, node: Node, x: Array) -> list[Array]:
        return _quantized(x)


class DynamicDense(Op):
    """`Dense` from the results of `DynamicQuantize` and quantised `weights [O, I]` to floats.

    The sums are exact. They are scaled in float32, and then `bias [O]` is added.
    """

    def infer(self, x: Tensor, scale: Tensor, zero: Tensor, weights: Tensor, bias: Tensor) -> Spec:
        if (scale.size, zero.size) != (1, 1) or weights.quantized.axis:
            raise ValueError("it takes one input scale, and weights with one for each output")
        return Spec(Dense().infer(x, weights, bias).shape, _FLOAT)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return known.of(node.inputs[0])[:-1]

    def operations(self, node: Node) -> int:
        return products(node.output, node.inputs[3])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        (x, scale, zero, weights, bias), quantization = arrays, node.inputs[3].quantized
        centred = x.astype(np.float64) - zero.item()  # float64 holds the sums exactly
        sums = centred @ quantization.centre(weights).astype(np.float64).T
        scales = scale.reshape(()) * np.array(quantization.scales, _FLOAT)
        return np.asarray(sums.astype(_FLOAT) * scales + bias)


class DynamicLstm(Lstm):
    """Rounds the hidden state as `DynamicQuantize` does, before it meets the weights."""

    def step(self, x: Array, weights: Array, extra: Array, *state: Array) -> Sequence[Array]:
        stored, scale, zero_point = _quantized(state[0])
        hidden = (stored.astype(_FLOAT) - zero_point) * scale
        return super().step(x, weights, extra, hidden, state[1])


class DequantizeWeights(Dequantize):
    """Keeps a constant's integers until the rewrites have seen its readers. No backend meets it."""

    foldable = False


def _quantized(x: Array) -> list[Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high > low else 1, _FLOAT)
    zero_point = saturate(np.rint(-low / scale), _BYTE)
    return [saturate(np.rint(x / scale) + zero_point, _BYTE), scale, zero_point]
