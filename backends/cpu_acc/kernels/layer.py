"""The numbers of a layer with constant weights, freed of how the model stored them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from weakref import finalize

import numpy as np

from shoal.backends.cpu_acc.codegen.values import F32, I16, I32
from shoal.backends.cpu_acc.kernels.accumulation import pack
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import clamp, requantize
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.tiling import RegisterTile
from shoal.backends.cpu_acc.targets import Target
from shoal.backends.weight_store import weight_store
from shoal.graph.ir import Array, Node
from shoal.graph.ops import Product
from shoal.graph.ops.numeric import real_values
from shoal.graph.weights import CHUNK, LARGE, chunks

_packed: dict[Hashable, str] = {}  # digests, by the identity of the weights and their layout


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
    if node.output.dtype == I32:  # the sums themselves, which may come as floats
        return epilogue.begin_with(lambda _, sums: sums.to(I32))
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
    stage = requantize(target, epilogue, node, scales, op.rounding, sums, is_first=True)
    return epilogue.begin_with(stage)


def packed_once(weights: Array, layout: Hashable, runs: Array, tile: RegisterTile) -> Array:
    """`pack` into the weight store, piece by piece, unless that was done for another shape."""
    if runs.nbytes < LARGE:
        return pack(runs, tile)
    *outer, columns, count, run = runs.shape
    shape = (
        *outer,
        -(-columns // tile.columns),
        count * -(-run // tile.unit) * tile.unit * tile.columns,
    )
    key, store, dtype = (id(weights), layout), weight_store(), tile.madd.weights
    if not (blob := store.find(_packed[key]) if key in _packed else None):
        step = max(CHUNK // (shape[-1] * dtype.itemsize), 1) * tile.columns
        spans = product(np.ndindex(*outer), range(0, columns, step))
        pieces = (pack(runs[group][first : first + step], tile) for group, first in spans)
        content = (chunk for piece in pieces for chunk in chunks(piece))
        blob = store.add(content, math.prod(shape) * dtype.itemsize)
        _packed[key] = blob.digest
        finalize(weights, _packed.pop, key, None)
    return np.ndarray(shape, dtype, np.asarray(blob))


def _normal(values: Array) -> Array:
    """Without subnormal numbers, which make x86 a hundred times slower."""
    pieces = (
        np.frombuffer(chunk, values.dtype)
        for chunk in chunks(values.T if values.flags.f_contiguous else values)
    )
    if not any(_is_subnormal(piece).any() for piece in pieces):
        return values
    return np.where(_is_subnormal(values), 0, values)


def _is_subnormal(values: Array) -> Array:
    return np.asarray((np.abs(values) < np.finfo(F32).tiny) & (values != 0))
