"""The numbers of a layer with constant weights, freed of how the model stored them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakValueDictionary, finalize

import numpy as np

from shoal.backends.cpu_acc.codegen.values import F32, I16
from shoal.backends.cpu_acc.codegen.views import aligned_array
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import clamp, requantize
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, Node
from shoal.graph.ops import Product
from shoal.graph.ops.numeric import real_values

_packed: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


@dataclass(frozen=True)
class Layer:
    """`weights [O, ...]` are floats, or integers less their zero points, as is the input."""

    weights: Array
    bias: Array
    zero_point: int = 0  # of the input

    @property
    def is_float(self) -> bool:
        return bool(self.weights.dtype == F32)

    def map(self, function: Callable[[Array], Array]) -> "Layer":
        return replace(self, weights=function(self.weights))

    def bias_for(self, pad_value: int) -> Array:
        """The bias for data that was not centred, but has `pad_value` for its zero."""
        if not pad_value:
            return self.bias
        return np.asarray(self.bias - pad_value * self.totals)

    @cached_property
    def totals(self) -> Array:
        return np.asarray(self.weights.reshape(len(self.bias), -1).sum(1))


def read_layer(node: Node, arrange: Callable[[Array], Array] = np.asarray) -> Layer:
    """`arrange` puts the weights' output channels first."""
    x, weights, *biases = node.inputs
    if x.quantization:
        _, zero_points = weights.quantized.broadcast(len(weights.shape))
        values = arrange(weights.constant.astype(I16) - zero_points.astype(I16))
        is_summed = biases and biases[0].dtype != F32  # a float bias is the epilogue's
        bias = biases[0].constant.astype(np.int64) if is_summed else np.zeros(len(values), np.int64)
        return Layer(values, bias, x.quantized.zero_point)
    values = arrange(_normal(real_values(weights, weights.constant)))
    bias = real_values(biases[0], biases[0].constant) if biases else np.zeros(len(values), F32)
    return Layer(values, _normal(bias))


def float_layer(weights: Array) -> Layer:
    """With no bias. All axes but the last count outputs."""
    rows = _normal(weights.astype(F32, copy=False)).reshape(-1, weights.shape[-1])
    return Layer(rows, np.zeros(len(rows), F32))


def begin_epilogue(target: Target, epilogue: Epilogue, node: Node, layer: Layer | None) -> None:
    """Puts first what makes the node's own result of its sums."""
    op = node.op
    assert isinstance(op, Product)
    if not node.output.quantization:
        epilogue.begin_with(clamp(node))
        if node.inputs[0].quantization:
            scale, bias = (
                epilogue.constant(n, F32) for n in (op.scales(node), node.inputs[2].constant)
            )
            epilogue.begin_with(lambda at, sums: sums.to(F32) * scale(at) + bias(at))
        return None
    if layer is None:
        return epilogue.begin_with(requantize(target, epilogue, node, op.scales(node), op.rounding))
    limits, rows = np.iinfo(node.inputs[0].dtype), layer.weights.reshape(len(layer.bias), -1)
    ups = np.maximum(rows, 0).sum(1)
    downs = layer.totals - ups
    low, high = limits.min - layer.zero_point, limits.max - layer.zero_point
    sums = layer.bias + ups * low + downs * high, layer.bias + ups * high + downs * low
    scales = np.broadcast_to(op.scales(node), layer.bias.shape)
    return epilogue.begin_with(requantize(target, epilogue, node, scales, op.rounding, sums))


def packed_once(weights: Array, layout: Hashable, pack: Callable[[], Array]) -> Array:
    """What another shape's program has already made of these very weights, while that lives."""
    key = id(weights), layout
    if (packed := _packed.get(key)) is None:
        packed = _packed[key] = aligned_array(pack())
        finalize(weights, _packed.pop, key, None)
    return packed


def _normal(values: Array) -> Array:
    """Without subnormal numbers, which make x86 a hundred times slower."""
    is_subnormal = (np.abs(values) < np.finfo(F32).tiny) & (values != 0)
    return np.where(is_subnormal, 0, values) if is_subnormal.any() else values
