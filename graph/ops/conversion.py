"""Changes of type and of quantisation. The parameters are those of the node's tensors."""

import numpy as np

from shoal.graph.ir import Array, DType, Node, Op, Spec, Tensor
from shoal.graph.ops.numeric import Unary, store
from shoal.graph.ops.rules import like_input, per_output
from shoal.graph.quantization import rescale, round_ties_away

__all__ = ["Cast", "Dequantize", "Lookup", "Quantize", "RoundToInt8"]


class Conversion(Unary):
    dtype: DType

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, self.dtype)

    def real(self, x: Array) -> Array:
        return x


class Cast(Conversion):
    """Converts stored values as C does, whatever their quantisation."""

    def evaluate(self, node: Node, x: Array) -> Array:
        drops_imaginary = x.dtype.kind == "c" and self.dtype.kind not in "cb"
        return (x.real if drops_imaginary else x).astype(self.dtype)


class Quantize(Conversion):
    """From floats, or from another quantisation."""

    def scale(self, node: Node) -> float:
        """From a quantised input's units to the output's."""
        return node.inputs[0].quantized.scale / node.output.quantized.scale

    def fixed_point(self, node: Node, x: Array) -> Array:
        source = node.inputs[0].quantization
        if source is None:
            return self.through_floats(node, x)
        return store(rescale(source.centre(x), self.scale(node), self.rounding), node.output)


class Dequantize(Conversion):
    dtype: DType = np.dtype(np.float32)


class Lookup(Conversion):
    """Replaces each 8-bit value by its entry in a table, which starts at the type's lowest."""

    table: tuple[int, ...]

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.asarray(
            np.array(self.table, self.dtype)[x.astype(np.intp) - np.iinfo(x.dtype).min]
        )


class RoundToInt8(Op):
    """Rounds floats to the int8 grid that spans their range along `axes`, and gives floats.

    TFLite's hybrid layers do this to their input. What follows is then a float layer.
    """

    symbols = like_input
    operations = per_output
    axes: tuple[int, ...]
    asymmetric: bool = False

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def evaluate(self, node: Node, x: Array) -> Array:
        return round_to_int8(x, self.axes, self.asymmetric)


def round_to_int8(x: Array, axes: tuple[int, ...], asymmetric: bool) -> Array:
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    if not asymmetric:
        reach = np.where(low == high, np.float32(1), np.maximum(-low, high))
        return np.asarray(round_ties_away(x * (127 / reach)).astype(x.dtype) * (reach / 127))
    step = np.where(low == high, 1, high.astype(np.float64) - low) / 255
    zero, step = round_ties_away(-128 - low / step).astype(x.dtype), step.astype(x.dtype)
    stored = np.clip(round_ties_away(zero + x * (1 / step)), -128, 127).astype(x.dtype)
    return np.asarray((stored - zero) * step)
