"""Reductions along axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shoal.graph.ir import Array, DType, KnownSymbols, Node, Op, Shape, Spec, Symbols, Tensor
from shoal.graph.ops.numeric import Numeric, store, sum_along
from shoal.graph.ops.rules import per_input, without
from shoal.graph.quantization import fixed_point, multiply_fixed, rescale

__all__ = [
    "ArgMax",
    "ArgMin",
    "Mean",
    "Prod",
    "ReduceMax",
    "ReduceMin",
    "Reduction",
    "Sum",
    "Total",
]

LONGEST_BYTE_SUM = 2**23  # that 32 bits are sure to hold


def longest_sum(x: Tensor) -> int:
    """Of a quantised tensor's elements, that 32 bits are sure to hold."""
    return LONGEST_BYTE_SUM >> 8 * (x.dtype.itemsize - 1)


def reduced_shape(shape: Shape, axes: tuple[int, ...], keep_dims: bool) -> Shape:
    if not all(0 <= axis < len(shape) for axis in axes):
        raise ValueError(f"axes {list(axes)} are out of range")
    return tuple(
        1 if a in axes else dim for a, dim in enumerate(shape) if keep_dims or a not in axes
    )


class Reduction(Numeric):
    """With no axes, nothing is reduced."""

    operations = per_input
    axes: tuple[int, ...]
    keep_dims: bool = False

    def infer(self, x: Tensor) -> Spec:
        return Spec(reduced_shape(x.shape, self.axes, self.keep_dims), x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), self.axes, self.keep_dims)

    def _reduced(self, function: Callable[..., Any], x: Array, **options: float) -> Any:
        return function(x, self.axes, keepdims=self.keep_dims, **options)


class Total(Reduction):
    """Quantised, the exact sum of the centred inputs is scaled once.

    ONNX's rounding rescales it by `scale`. TFLite's applies `multiplier` with `multiply_fixed`.
    """

    def count(self, shape: tuple[int, ...]) -> int:
        """The number of inputs behind each output."""
        return math.prod(shape[axis] for axis in self.axes)

    def is_long(self, x: Tensor) -> bool:
        """Whether a quantised sum may pass 32 bits. A dynamic size counts as 1."""
        count = math.prod(x.shape[axis] or 1 for axis in self.axes)
        return bool(x.quantization) and count > longest_sum(x)

    def divisor(self, count: int) -> int:
        return 1

    def scale(self, node: Node, count: int) -> float:
        x, output = (np.float32(t.quantized.scale) for t in node.inputs + node.outputs)
        return float(x / (output * np.float32(self.divisor(count))))

    def multiplier(self, node: Node, count: int) -> tuple[int, int]:
        ratio = node.inputs[0].quantized.scale / node.output.quantized.scale
        (multiplier, exponent), divisor = fixed_point(ratio), self.divisor(count)
        shift = min(divisor.bit_length() - 1, 32, 31 + exponent)
        return (multiplier << shift) // divisor, exponent - shift

    def evaluate(self, node: Node, x: Array) -> Array:
        if not (node.inputs[0].quantization and node.output.quantization):
            return self.through_floats(node, x)
        sums = self._reduced(np.sum, node.inputs[0].quantized.centre(x))
        centred = rescale(sums, self.scale(node, self.count(x.shape)), "float")
        if self.rounding != "float":
            fixed = multiply_fixed(sums, *self.multiplier(node, self.count(x.shape)))
            centred = np.where(np.abs(sums) < 2**31, fixed, centred)  # TFLite's sum would wrap
        return store(centred, node.output)


class Sum(Total):
    def real(self, x: Array) -> Any:
        return self._reduced(sum_along, x)


class Mean(Total):
    def real(self, x: Array) -> Any:
        return self._reduced(sum_along, x) / self.count(x.shape)

    def divisor(self, count: int) -> int:
        return max(count, 1)


class Prod(Reduction):
    def real(self, x: Array) -> Any:
        return self._reduced(np.prod, x)

    def fixed_point(self, node: Node, x: Array) -> Array:
        """Each factor brings an equal share of the scaling, which keeps the product small."""
        source, count = node.inputs[0].quantized, math.prod(x.shape[axis] for axis in self.axes)
        if not count:
            return self.through_floats(node, x)
        share = source.scale / node.output.quantized.scale ** (1 / count)
        shape = [dim or 0 for dim in reduced_shape(x.shape, self.axes, self.keep_dims)]
        factors = np.moveaxis(source.centre(x), self.axes, range(len(self.axes)))
        product, *others = factors.reshape(count, *shape)
        for factor in (*others, 1):
            product = rescale(np.asarray(product * factor), share, "wide")
        return store(product, node.output)


class ReduceMax(Reduction):
    """On Booleans this is "any"."""

    def real(self, x: Array) -> Any:
        return self._reduced(np.max, x, initial=extremes(x.dtype)[0])


class ReduceMin(Reduction):
    """On Booleans this is "all"."""

    def real(self, x: Array) -> Any:
        return self._reduced(np.min, x, initial=extremes(x.dtype)[1])


class ArgExtreme(Op):
    """Ties go to the first index, or to the last if `last` is set."""

    operations = per_input
    axis: int
    keep_dims: bool = False
    last: bool = False
    dtype: DType = np.dtype(np.int64)

    def first(self, x: Array) -> Any:
        raise NotImplementedError

    def infer(self, x: Tensor) -> Spec:
        return Spec(reduced_shape(x.shape, (self.axis,), self.keep_dims), self.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), [self.axis], self.keep_dims)

    def evaluate(self, node: Node, x: Array) -> Any:
        if self.last:
            indices = x.shape[self.axis] - 1 - self.first(np.flip(x, self.axis))
        else:
            indices = self.first(x)
        return np.expand_dims(indices, self.axis) if self.keep_dims else indices


class ArgMax(ArgExtreme):
    def first(self, x: Array) -> Any:
        return x.argmax(self.axis)


class ArgMin(ArgExtreme):
    def first(self, x: Array) -> Any:
        return x.argmin(self.axis)


def extremes(dtype: DType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
