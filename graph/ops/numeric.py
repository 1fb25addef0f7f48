"""The base of operators that compute on real numbers, however those are stored."""

from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.rules import broadcast_inputs, like_input, per_output
from shoal.graph.ops.shapes import broadcast
from shoal.graph.ops.tables import interpolate, tabulate
from shoal.graph.quantization import Rounding, round_ties_away, saturate

NO_CLAMP = (-np.inf, np.inf)


class Numeric(Op):
    """Subclasses give `real`, and `fixed_point` where TFLite has integer arithmetic of its own."""

    rounding: Rounding = field(default="double", kw_only=True)

    def real(self, *arrays: Any, **_: Any) -> Array:
        """The result on floats of at least 32 bits, or on plain integers."""
        raise NotImplementedError

    def fixed_point(self, node: Node, *arrays: Any, **_: Any) -> Array:
        """The stored result from stored inputs, by TFLite's rules."""
        return self.through_floats(node, *arrays)

    def through_floats(self, node: Node, *arrays: Array) -> Array:
        """Dequantises, computes in float32, and quantises."""
        result = np.asarray(self.real(*map(real_values, node.inputs, arrays)))
        quantization = node.output.quantization
        if quantization is None:
            return result
        return quantization.quantize(result, node.output.dtype, self.rounding)

    def evaluate(self, node: Node, *arrays: Any, **_: Any) -> Array:
        if node.output.quantization and self.rounding != "float":
            return self.fixed_point(node, *arrays)
        return self.through_floats(node, *arrays)


class Clamped(Numeric):
    """A numeric operator with a fused clamp, such as ReLU6, in real units."""

    clamp: tuple[float, float] = field(default=NO_CLAMP, kw_only=True)

    def clamped(self, values: Array) -> Array:
        return values if self.clamp == NO_CLAMP else clip(values, *self.clamp)

    def stored_bounds(self, output: Tensor) -> tuple[int, int]:
        """The clamp in the stored units of a quantised output."""
        with np.errstate(over="ignore"):  # a bound such as the lowest float saturates
            low, high = output.quantized.quantize(np.array(self.clamp), output.dtype, self.rounding)
        return int(low), int(high)

    def stored(self, centred: Array, output: Tensor) -> Array:
        """Adds the output's zero point, and clamps."""
        return np.asarray(
            np.clip(centred + output.quantized.zero_point, *self.stored_bounds(output))
        )


class Unary(Numeric):
    """A function of each element. On 8 bits, backends tabulate it by evaluating all 256 values."""

    symbols = like_input
    operations = per_output

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)


class Tabulated(Unary):
    """A function that TFLite tabulates: each 8-bit value, or 513 points between 16-bit ones."""

    def sampled(self, node: Node, x: Array) -> Array:
        """What goes into the table: the function, computed step by step as TFLite does."""
        raise NotImplementedError

    def fixed_point(self, node: Node, x: Array) -> Array:
        source, target = node.inputs[0].quantized, node.output.quantized
        if x.dtype != np.int16:
            reals = source.dequantize(np.arange(256, dtype=np.uint8).view(x.dtype))
            steps = self.sampled(node, reals) * (1 / np.float32(target.scale))
            table = saturate(round_ties_away(steps) + target.zero_point, x.dtype)
            return np.asarray(table[x.view(np.uint8)])
        ends = np.array([-(2**15), 2**15 - 1])
        (low, high), (bottom, top) = source.dequantize(ends), target.dequantize(ends)
        table = tabulate(partial(self.sampled, node), low, high, 2**16 / (top - bottom))
        return interpolate(table, x)


class Binary(Clamped):
    """A function of two elements, with NumPy's broadcasting. Subclasses give `combine`."""

    symbols = broadcast_inputs
    operations = per_output

    def combine(self, a: Array, b: Array) -> Any:
        raise NotImplementedError

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec(broadcast(a.shape, b.shape), a.dtype)

    def real(self, a: Array, b: Array) -> Array:
        return self.clamped(np.asarray(self.combine(a, b)))


def real_values(tensor: Tensor, array: Array) -> Array:
    """Dequantises a quantised tensor's values, and widens floats of under 32 bits."""
    if tensor.quantization:
        return tensor.quantization.dequantize(array)
    is_narrow_float = array.dtype.kind in "fV" and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_narrow_float else array


def sum_along(x: Array, axes: int | tuple[int, ...], keepdims: bool = True) -> Array:
    """Floats are added in float64: along all but the last axis, NumPy keeps one running sum."""
    if x.dtype.kind != "f":
        return np.asarray(x.sum(axes, keepdims=keepdims))
    return np.asarray(x.sum(axes, np.float64, keepdims=keepdims), x.dtype)


def scale_ratio(node: Node, factor: float = 1.0) -> float:
    """The first input's scale times a factor, over the output's."""
    return node.inputs[0].quantized.scale * factor / node.output.quantized.scale


def store(centred: Array, output: Tensor) -> Array:
    """Adds the output's zero point, and saturates."""
    return saturate(centred + output.quantized.zero_point, output.dtype)


def clip(values: Array, low: float, high: float) -> Array:
    """Clamps without changing the type. If the bounds cross, `high` wins."""
    bounds = np.array([low, high])
    bounds = bounds.astype(values.dtype) if values.dtype.kind == "f" else _within(bounds, values)
    return np.asarray(np.minimum(np.maximum(values, bounds[0]), bounds[1]))


def _within(bounds: Array, integers: Array) -> Array:
    # float64 cannot hold the largest 64-bit integers, so the top bound is set apart.
    largest = np.iinfo(integers.dtype).max
    return np.where(bounds >= largest, largest, saturate(bounds, integers.dtype))
