"""Operators that normalise along axes."""

from typing import Any

import numpy as np

from shoal.graph.ir import Array, Node, Spec, Tensor
from shoal.graph.ops.fixed_math import (
    bit_length,
    exp_of_negative,
    inverse_sqrt,
    logarithm,
    reciprocal,
    times,
)
from shoal.graph.ops.numeric import Numeric, store, sum_along
from shoal.graph.ops.reduction import Mean
from shoal.graph.ops.rules import broadcast_inputs, like_input, per_output
from shoal.graph.ops.shapes import broadcast, with_dim
from shoal.graph.ops.tables import interpolate, softmax_tables
from shoal.graph.quantization import fixed_point, multiply_fixed, rescale, rounding_shift, saturate

__all__ = ["L2Norm", "LayerNorm", "LogSoftmax", "Softmax", "WideningSoftmax"]


class AlongAxis(Numeric):
    symbols = like_input
    operations = per_output
    axis: int

    def infer(self, x: Tensor) -> Spec:
        with_dim(x.shape, self.axis, 1)
        return Spec(x.shape, x.dtype)

    def below_largest(self, x: Array) -> Any:
        return x - x.max(self.axis, keepdims=True, initial=-np.inf)

    def steps_below_largest(self, x: Array) -> Any:
        return x.max(self.axis, keepdims=True, initial=np.iinfo(x.dtype).min) - x.astype(np.int64)


class Softmax(AlongAxis):
    """The softmax of `beta * x`. In fixed point the output spans 0 to 1, whatever it declares."""

    beta: float = 1.0

    def real(self, x: Array) -> Any:
        powers = np.exp(self.below_largest(x * self.beta))
        return powers / sum_along(powers, self.axis)

    def powers(self, node: Node) -> Array:
        """For 8 bits: the exponential in Q0 of a value that is 0 to 255 steps below the largest."""
        return _exponentials(self.beta * node.inputs[0].quantized.scale)[1]

    def fixed_point(self, node: Node, x: Array) -> Array:
        if x.dtype == np.int16:
            return self._from_int16(node, x)
        powers, limits = self.powers(node)[self.steps_below_largest(x)], np.iinfo(node.output.dtype)
        inverse, bits = reciprocal(rounding_shift(powers, 12).sum(self.axis, keepdims=True))
        shares = rounding_shift(times(inverse, powers), bits + 12 - limits.bits)
        return saturate(shares + limits.min, node.output.dtype)

    def word_powers(self, node: Node, steps: Array) -> Array:
        """For int16: the exponentials in Q0 of values that are so many steps below the largest."""
        scale = node.inputs[0].quantized.scale * self.beta / (10 / 65535)
        positions = 32767 + rescale(-steps, scale, "double")
        return interpolate(softmax_tables()[0], saturate(positions, np.dtype(np.int16)))

    def _from_int16(self, node: Node, x: Array) -> Array:
        powers = self.word_powers(node, self.steps_below_largest(x))
        sums = powers.sum(self.axis, keepdims=True)
        bits = bit_length(sums)
        mantissas = ((sums << (31 - bits)) + 2**13) >> 14  # from 2**16 to 2**17
        inverse = interpolate(softmax_tables()[1], saturate(mantissas - 3 * 2**15, x.dtype))
        return saturate(rounding_shift(powers * inverse, bits - 1), x.dtype)


class WideningSoftmax(Softmax):
    """From 8 bits to int16."""

    def infer(self, x: Tensor) -> Spec:
        return Spec(super().infer(x).shape, np.dtype(np.int16))


class LogSoftmax(AlongAxis):
    def real(self, x: Array) -> Any:
        shifted = self.below_largest(x)
        # The largest power is 1, and would swallow the others if it were summed with them.
        others = sum_along(np.where(shifted == 0, 0, np.exp(shifted)), self.axis)
        ties = sum_along(shifted == 0, self.axis).astype(x.dtype) - 1
        return shifted - np.log1p(others + ties)

    def fixed_point(self, node: Node, x: Array) -> Array:
        if x.dtype == np.int16:
            return self.through_floats(node, x)
        below = self.steps_below_largest(x)
        exponents, powers = _exponentials(node.inputs[0].quantized.scale)
        sums = rounding_shift(powers[below], 12).sum(self.axis, keepdims=True)
        scale = 2**-26 / node.output.quantized.scale
        return store(rescale(exponents[below] - logarithm(sums), scale, "single"), node.output)


class L2Norm(AlongAxis):
    """Scales to unit length. In fixed point the output spans -1 to 1."""

    epsilon: float = 1e-6

    def real(self, x: Array) -> Any:
        return x / np.maximum(np.sqrt(sum_along(np.square(x), self.axis)), self.epsilon)

    def fixed_point(self, node: Node, x: Array) -> Array:
        centred = node.inputs[0].quantized.centre(x)
        multipliers, exponents = inverse_sqrt(np.square(centred).sum(self.axis, keepdims=True))
        if x.dtype == np.uint8:
            return store(multiply_fixed(centred << 7, multipliers, exponents), node.output)
        return store(multiply_fixed(centred, multipliers, exponents + 7), node.output)


class LayerNorm(Numeric):
    """Zero mean and unit variance over `axes`, then `* scale + bias`, which broadcast."""

    symbols = broadcast_inputs
    operations = per_output
    axes: tuple[int, ...]
    epsilon: float = 1e-5

    def infer(self, x: Tensor, scale: Tensor, bias: Tensor) -> Spec:
        return Spec(broadcast(x.shape, scale.shape, bias.shape), x.dtype)

    def real(self, x: Array, scale: Array, bias: Array) -> Any:
        mean = Mean(self.axes, keep_dims=True).real
        centred = x - mean(x)
        variance = mean(np.square(centred))
        return centred / np.sqrt(variance + self.epsilon) * scale + bias


def _exponentials(scale: float) -> tuple[Array, Array]:
    """For 0 to 255 steps of this size below zero: the value in Q5, and its exponential in Q0."""
    multiplier, exponent = fixed_point(min(scale * 2**26, 2**31 - 1))
    steps = np.arange(256)
    is_near = steps <= 31 * 2.0 ** (26 - exponent)
    values = np.where(is_near, multiply_fixed(-steps, multiplier, exponent), -(2**31))
    return values, np.where(is_near, exp_of_negative(values, 5), 0)
