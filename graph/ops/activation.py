"""Activation functions."""

import math
from typing import Any

import numpy as np

from shoal.graph.ir import Array, Node
from shoal.graph.ops.fixed_math import shift_left, times
from shoal.graph.ops.functions import erf
from shoal.graph.ops.numeric import Tabulated, Unary, clip, scale_ratio, store
from shoal.graph.ops.tables import c_function, sigmoid_positions, upper_sigmoid
from shoal.graph.quantization import fixed_point, rescale, rounding_shift, short_multipliers

__all__ = [
    "Clip",
    "Elu",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Sigmoid",
    "Silu",
    "Softplus",
    "Tanh",
]


class Clip(Unary):
    """ReLU is `Clip(0, inf)` and ReLU6 is `Clip(0, 6)`."""

    low: float = -math.inf
    high: float = math.inf

    def real(self, x: Array) -> Any:
        return clip(x, self.low, self.high)

    def fixed_point(self, node: Node, x: Array) -> Array:
        output = node.output
        centred = rescale(node.inputs[0].quantized.centre(x), scale_ratio(node), self.rounding)
        bounds = output.quantized.quantize(np.array([self.low, self.high]), output.dtype)
        return np.asarray(np.clip(store(centred, output), *bounds))


class LeakyRelu(Unary):
    alpha: float = 0.01

    def real(self, x: Array) -> Any:
        return np.where(x > 0, x, x * self.alpha)

    def fixed_point(self, node: Node, x: Array) -> Array:
        centred = node.inputs[0].quantized.centre(x)
        above, below = (
            rescale(centred, scale_ratio(node, slope), self.rounding) for slope in (1, self.alpha)
        )
        return store(np.where(centred >= 0, above, below), node.output)


class Elu(Tabulated):
    alpha: float = 1.0

    def real(self, x: Array) -> Any:
        return np.where(x > 0, x, self.alpha * np.expm1(x))

    def sampled(self, node: Node, x: Array) -> Array:
        return np.where(x > 0, x, self.alpha * c_function("expm1f", x))


class Sigmoid(Tabulated):
    def real(self, x: Array) -> Any:
        return 1 / (1 + np.exp(-x))

    def sampled(self, node: Node, x: Array) -> Any:
        return 1 / (1 + c_function("expf", -x))

    def fixed_point(self, node: Node, x: Array) -> Array:
        if x.dtype != np.int16:
            return super().fixed_point(node, x)
        positions = sigmoid_positions(x, node.inputs[0].quantized.scale, (0,))
        upper = upper_sigmoid(positions, 9, 0xFFFE)
        return np.asarray((np.where(positions >= 0, upper, 2**25 - 1 - upper) + 2**9) >> 10)


class Tanh(Tabulated):
    def real(self, x: Array) -> Any:
        return np.tanh(x)

    def sampled(self, node: Node, x: Array) -> Array:
        return c_function("tanhf", x)

    def fixed_point(self, node: Node, x: Array) -> Array:
        if x.dtype != np.int16:
            return super().fixed_point(node, x)
        positions = sigmoid_positions(x, node.inputs[0].quantized.scale, (0, 1))
        above_half = upper_sigmoid(positions, 8, 0xFFFF) - 2**23  # tanh(x) = 2 * sigmoid(2 * x) - 1
        return np.asarray((np.where(positions >= 0, above_half, -above_half - 1) + 2**7) >> 8)


class Silu(Unary):
    def real(self, x: Array) -> Any:
        return x / (1 + np.exp(-x))


class Softplus(Unary):
    def real(self, x: Array) -> Any:
        return np.logaddexp(x, 0)


class HardSigmoid(Unary):
    alpha: float = 0.2
    beta: float = 0.5

    def real(self, x: Array) -> Any:
        return np.clip(x * self.alpha + self.beta, 0, 1)


class HardSwish(Unary):
    def real(self, x: Array) -> Any:
        return x * (np.clip(x + 3, 0, 6) / 6)

    def fixed_point(self, node: Node, x: Array) -> Array:
        source = node.inputs[0].quantized
        multiplier, exponent = fixed_point(float(np.float32(scale_ratio(node, 2**-7))))
        if x.dtype == np.int16 or exponent > 0:  # TFLite has no rule for these
            return self.through_floats(node, x)
        fine = source.centre(x) << 7  # all that follows is in 16 bits
        slope, shift = fixed_point(float(np.float32(source.scale / 128) / np.float32(3 / 2**15)))
        ramp = times(shift_left(fine, max(shift - 1, 0), 16), short_multipliers(slope), 16)
        ramp = shift_left(ramp, 1, 16) if shift > 0 else rounding_shift(ramp, -shift)  # x / 3
        product = ((ramp + 2**15) >> 1) * times(fine, short_multipliers(multiplier), 16)
        truncated = np.sign(product) * (np.abs(product) >> 15)
        return store(rounding_shift(truncated, -exponent), node.output)


class Gelu(Tabulated):
    """`approximate` chooses the form with tanh."""

    approximate: bool = False

    def real(self, x: Array) -> Any:
        if self.approximate:
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + erf(x / math.sqrt(2)))

    def sampled(self, node: Node, x: Array) -> Any:
        if self.approximate:
            inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
            return x / 2 * (1 + c_function("tanhf", inner))
        return x / 2 * c_function("erfcf", x * -math.sqrt(0.5))
