"""One example graph, and the builder that draws it in any number format."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shoal.graph.builder import Builder
from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import Array, DType, Graph, Op, Tensor
from shoal.graph.ops.linear import Product
from shoal.graph.ops.numeric import Numeric, real_values
from shoal.graph.quantization import Quantization, Rounding

Dims = Sequence[int]


class NumberFormat(NamedTuple):
    """A number format. Signed weights are quantised per channel; unsigned have a zero point."""

    dtype: DType
    rounding: Rounding


FORMATS = {
    "float32": NumberFormat(np.dtype(np.float32), "double"),
    "int8": NumberFormat(np.dtype(np.int8), "double"),
    "uint8": NumberFormat(np.dtype(np.uint8), "double"),
    "int8-single": NumberFormat(np.dtype(np.int8), "single"),
    "int8-float": NumberFormat(np.dtype(np.int8), "float"),
    "uint8-float": NumberFormat(np.dtype(np.uint8), "float"),
    "int16": NumberFormat(np.dtype(np.int16), "double"),  # with int8 weights, and 64-bit sums
}
EVERY = tuple(name for name in FORMATS if name != "int16")
COMMON = ("float32", "int8", "uint8")
PAIR = ("float32", "int8")
FLOAT = ("float32",)


class CaseBuilder(Builder):
    """Draws random data, and fits each tensor's quantisation to the values that reach it."""

    def __init__(self, number_format: NumberFormat, seed: int) -> None:
        super().__init__()
        self.dtype, self.rounding = number_format
        self.is_quantized = self.dtype.kind != "f"
        self.random = np.random.default_rng(seed)
        self._draws: list[Callable[[], Array]] = []

    def item(self) -> list[Array]:
        """New values for the inputs."""
        return [draw() for draw in self._draws]

    def data(self, dims: Dims, low: float = -2.0, high: float = 3.0) -> Tensor:
        """An input of real numbers in about this range."""
        stretch = self.random.uniform(0.8, 1.0)  # no two inputs share a scale
        low, high = low * stretch, high * stretch
        return self._drawn(dims, self.fitted(np.array([low, high])), low, high)

    def data_like(self, other: Tensor, dims: Dims) -> Tensor:
        """An input with another tensor's quantisation."""
        return self._drawn(dims, other.quantization, -2.0, 3.0)

    def integers(self, dims: Dims, low: int, high: int, dtype: DTypeLike = np.int32) -> Tensor:
        """An input of plain integers from `low` up to, but not including, `high`."""
        self._draws.append(lambda: self.random.integers(low, high, dims).astype(dtype))
        return self.input(f"x{len(self._draws)}", dims, dtype)

    def fixed(self, dims: Dims, low: float = -2.0, high: float = 3.0) -> Tensor:
        """A constant of real numbers in this range."""
        real = self.random.uniform(low, high, dims)
        quantization = self.fitted(real)
        return self.constant(self._stored(real, quantization), quantization=quantization)

    def sizes(self, *entries: Any) -> Tensor:
        return self.constant(entries, np.int64)

    def weights(self, dims: Dims, channel_axis: int = 0) -> Tensor:
        """Weights that keep the sums near the size of the inputs."""
        others = tuple(axis for axis in range(len(dims)) if axis != channel_axis)
        real = self.random.uniform(-1, 1, dims) * np.sqrt(3 * dims[channel_axis] / np.prod(dims))
        real *= self.random.uniform(0.3, 1.5, real.max(others, keepdims=True).shape)
        if self.dtype.kind == "i":
            scales = (np.abs(real).max(others) / 127).astype(np.float32).tolist()
            units = Quantization(tuple(scales), (0,) * len(scales), channel_axis)
            return self.constant(units.quantize(real, np.dtype(np.int8)), quantization=units)
        quantization = self.fitted(real + 0.2 * real.max())  # a zero point off the middle
        return self.constant(self._stored(real, quantization), quantization=quantization)

    def layer(self, op: Product, x: Tensor, dims: Dims) -> Tensor:
        """A convolution or a fully connected layer, with weights of this shape and a bias."""
        weights, real = self.weights(dims), self.random.uniform(-1, 1, dims[0])
        if weights.quantization is None:
            return self.op(op, x, weights, self.constant(real, np.float32))
        scales = tuple(x.quantized.scale * scale for scale in weights.quantized.scales)
        units = Quantization(scales, (0,) * len(scales), weights.quantized.axis)
        sums = np.int64 if self.dtype == np.int16 else np.int32
        return self.op(op, x, weights, self.constant(np.rint(real / scales), sums, units))

    def layer_to_floats(self, op: Product, x: Tensor, dims: Dims) -> Tensor:
        """`layer` with a float bias, which makes floats of a quantised layer's result."""
        bias = self.constant(self.random.uniform(-1, 1, dims[0]), np.float32)
        return self.apply(replace(op, rounding=self.rounding), x, self.weights(dims), bias)

    def op(self, op: Op, *inputs: Tensor, quantization: Quantization | None = None) -> Tensor:
        """Adds a node in this format. Unless given, its range is a little too narrow."""
        if not isinstance(op, Numeric) or not self.is_quantized:
            return self.apply(op, *inputs)
        is_wide = self.dtype == np.int16 and isinstance(op, Product)
        op = replace(op, rounding="wide" if is_wide else self.rounding)
        if quantization is None:
            real = np.asarray(op.real(*map(real_values, inputs, self._sample(inputs))))
            quantization = self.fitted(real * 0.9) if real.dtype.kind == "f" else None
        return self.apply(op, *inputs, quantization=quantization)

    def fitted(self, real: Array, dtype: DTypeLike | None = None) -> Quantization | None:
        """The quantisation that spans these values and zero, or None for floats."""
        stored: DType = np.dtype(dtype or self.dtype)
        if stored.kind == "f":
            return None
        low, high = min(float(real.min()), 0.0), max(float(real.max()), 1e-3)
        if stored == np.int16:
            return Quantization.per_tensor(max(-low, high) / 32767)
        limits = np.iinfo(stored)
        scale = (high - low) / (limits.max - limits.min)
        return Quantization.per_tensor(scale, limits.min + round(-low / scale))

    def _drawn(self, dims: Dims, units: Quantization | None, low: float, high: float) -> Tensor:
        self._draws.append(lambda: self._stored(self.random.uniform(low, high, dims), units))
        return self.input(f"x{len(self._draws)}", dims, self.dtype, units)

    def _stored(self, real: Array, quantization: Quantization | None) -> Array:
        real = np.asarray(real, np.float32)
        return quantization.quantize(real, self.dtype) if quantization else real

    def _sample(self, tensors: Sequence[Tensor]) -> list[Array]:
        graph = self.finish({f"sample{index}": tensor for index, tensor in enumerate(tensors)})
        return Interpreter(graph)(*self.item())


Drawing = Callable[[CaseBuilder], Tensor | Sequence[Tensor]]
"""Adds an example's nodes to a builder, and returns its outputs."""


@dataclass(frozen=True)
class Case:
    """A graph on inputs of fixed shapes, and items. Both follow from the name, their seed."""

    example: str
    number_format: str
    drawing: Drawing = field(repr=False)

    @property
    def name(self) -> str:
        return f"{self.example}/{self.number_format}"

    @cached_property
    def graph(self) -> Graph:
        return self._drawn()[0]

    def items(self, count: int) -> list[list[Array]]:
        builder = self._drawn()[1]
        return [builder.item() for _ in range(count)]

    def _drawn(self) -> tuple[Graph, CaseBuilder]:
        builder = CaseBuilder(FORMATS[self.number_format], zlib.crc32(self.name.encode()))
        results = self.drawing(builder)
        outputs = [results] if isinstance(results, Tensor) else results
        return builder.finish({f"y{index}": y for index, y in enumerate(outputs)}), builder


def each(example: str, formats: Iterable[str], drawing: Drawing) -> Iterator[Case]:
    return (Case(example, number_format, drawing) for number_format in formats)


def all_of(operators: Iterable[Op], *shapes: Dims, low: float = -2.0, high: float = 3.0) -> Drawing:
    """Each operator on the same inputs."""

    def draw(builder: CaseBuilder) -> list[Tensor]:
        inputs = [builder.data(dims, low, high) for dims in shapes]
        return [builder.op(op, *inputs) for op in operators]

    return draw


def on_data(op: Op, *shapes: Dims, low: float = -2.0) -> Drawing:
    """One operator on inputs of these shapes."""
    return lambda builder: builder.op(op, *(builder.data(dims, low) for dims in shapes))
