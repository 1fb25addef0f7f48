"""Mathematical functions of one element."""

import math
from typing import Any

import numpy as np

from shoal.graph.ir import Array, Node
from shoal.graph.ops.fixed_math import inverse_sqrt
from shoal.graph.ops.numeric import Tabulated, Unary, scale_ratio, store
from shoal.graph.ops.tables import c_function
from shoal.graph.quantization import fixed_point, multiply_fixed, rescale

__all__ = [
    "Abs",
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Log",
    "Neg",
    "Reciprocal",
    "Round",
    "Rsqrt",
    "Sign",
    "Sin",
    "Sqrt",
    "Square",
]


def erf(x: Array) -> Array:
    values = np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


class Abs(Unary):
    def real(self, x: Array) -> Any:
        return np.abs(x)

    def fixed_point(self, node: Node, x: Array) -> Array:
        magnitudes = np.abs(node.inputs[0].quantized.centre(x))
        return store(rescale(magnitudes, scale_ratio(node), self.rounding), node.output)


class Neg(Unary):
    def real(self, x: Array) -> Any:
        return np.negative(x)


class Sign(Unary):
    def real(self, x: Array) -> Any:
        return np.sign(x)


class Square(Unary):
    def real(self, x: Array) -> Any:
        return np.square(x)


class Sqrt(Unary):
    def real(self, x: Array) -> Any:
        return np.sqrt(x)

    def fixed_point(self, node: Node, x: Array) -> Array:
        """TFLite cuts the fraction off here."""
        roots = np.sqrt(node.inputs[0].quantized.dequantize(x))
        return store(np.trunc(roots / np.float32(node.output.quantized.scale)), node.output)


class Reciprocal(Unary):
    def real(self, x: Array) -> Any:
        return np.reciprocal(x)


class Exp(Tabulated):
    def real(self, x: Array) -> Any:
        return np.exp(x)

    def sampled(self, node: Node, x: Array) -> Array:
        return c_function("expf", x)


class Log(Tabulated):
    def real(self, x: Array) -> Any:
        return np.log(x)

    def sampled(self, node: Node, x: Array) -> Array:
        lowest = node.output.quantized.dequantize(np.array(np.iinfo(node.output.dtype).min))
        return np.where(x > 0, c_function("logf", x), lowest)


class Sin(Unary):
    def real(self, x: Array) -> Any:
        return np.sin(x)


class Cos(Unary):
    def real(self, x: Array) -> Any:
        return np.cos(x)


class Floor(Unary):
    def real(self, x: Array) -> Any:
        return np.floor(x)


class Ceil(Unary):
    def real(self, x: Array) -> Any:
        return np.ceil(x)


class Round(Unary):
    """To the nearest integer, ties to even."""

    def real(self, x: Array) -> Any:
        return np.rint(x)


class Rsqrt(Tabulated):
    def real(self, x: Array) -> Any:
        return 1 / np.sqrt(x)

    def sampled(self, node: Node, x: Array) -> Array:
        return np.where(x > 0, self.real(x), np.float32(node.output.quantized.scale) * (2**15 - 1))

    def fixed_point(self, node: Node, x: Array) -> Array:
        if x.dtype == np.int16:
            return super().fixed_point(node, x)
        source, target = node.inputs[0].quantized, node.output.quantized
        centred = source.centre(x)
        multipliers, exponents = inverse_sqrt(np.maximum(centred, 1))
        roots = multiply_fixed(1, multipliers, exponents + 20)  # with 20 fraction bits
        multiplier, exponent = fixed_point(1 / (math.sqrt(source.scale) * target.scale))
        scaled = multiply_fixed(roots, multiplier, exponent - 20)
        return store(np.where(centred > 0, scaled, 255), node.output)


class Erf(Unary):
    def real(self, x: Array) -> Any:
        return erf(x)
