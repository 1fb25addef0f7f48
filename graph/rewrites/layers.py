"""Folds what surrounds a convolution or a dense layer into it: padding, batch norm, bias, ReLU."""

from dataclasses import replace
from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Node, Op, Tensor
from shoal.graph.rewriter import Replacement, Rewriter, rule
from shoal.graph.rewrites.layout import transposed
from shoal.graph.rewrites.matching import (
    either_order,
    is_fixed,
    is_float,
    is_moderate,
    is_unclamped,
    per_channel,
    real_constant,
)

_LAYERS = (ops.Conv, ops.ConvTranspose, ops.Dense)


@rule(ops.MatMul)
def dense_for_mat_mul(r: Rewriter, node: Node, op: ops.MatMul) -> Replacement:
    x, weights = node.inputs
    if not is_float(node) or weights.rank != 2 or not is_fixed(r, weights) or weights.quantization:
        return None
    bias = r.constant(np.zeros(weights.dims[1], x.dtype))
    return r.apply(ops.Dense(clamp=op.clamp), x, r.transpose(weights, (1, 0)), bias)


@rule(ops.Dense)
def mat_mul_for_dense(r: Rewriter, node: Node, op: ops.Dense) -> Replacement:
    """Backends pack a layer's weights once, so those that are computed need a `MatMul`."""
    x, weights, bias = node.inputs
    if is_fixed(r, weights) or x.rank < 2:
        return None
    if is_float(node):
        product = r.apply(ops.MatMul(), x, r.transpose(weights, (1, 0)))
        return r.apply(ops.Add(clamp=op.clamp), product, bias)
    # Under the other rules, the two operators round their scales differently.
    if op.rounding != "single" or bias.value is None or bias.value.any():
        return None
    mat_mul = ops.MatMul(rounding=op.rounding, clamp=op.clamp)
    return r.redo(node, mat_mul, x, r.transpose(weights, (1, 0)))


@rule(ops.Add, ops.Sub, ops.Mul, ops.Div)
def fold_channel_arithmetic(r: Rewriter, node: Node, op: ops.Binary) -> Replacement:
    """A constant for each channel goes into the bias and, if it scales, into the weights."""
    for y, other in either_order(node):
        layer = r.solely_from(y, *_LAYERS, ops.DynamicDense)
        if not layer or not is_float(node) or not is_unclamped(layer.op):
            continue
        *inputs, weights, bias = layer.inputs
        constant, offsets = per_channel(r, other, y), real_constant(r, bias)
        is_dynamic = isinstance(layer.op, ops.DynamicDense)
        if constant is None or offsets is None or (is_dynamic and not is_unclamped(op)):
            continue
        if not constant.all() and isinstance(op, ops.Mul | ops.Div):
            continue
        if not is_moderate(offsets, constant, op.combine(np.ones(()), constant)):
            continue
        if isinstance(op, ops.Mul | ops.Div):
            if weights.value is None or weights.quantization or not is_moderate(weights.value):
                continue
            scaled = op.combine(weights.value.T, constant.astype(np.float32)).T
            weights = r.constant(scaled, weights.dtype)
        bias = r.constant(op.combine(offsets, constant), y.dtype)
        fused = layer.op if is_dynamic else replace(layer.op, clamp=op.clamp)
        return r.revise(layer, fused, *inputs, weights, bias)
    return None


@rule(ops.Clip)
def fuse_clamp(r: Rewriter, node: Node, op: ops.Clip) -> Replacement:
    earlier = r.solely_from(node.inputs[0], ops.Product, ops.Add, ops.Sub, ops.Mul, ops.Clip)
    if not earlier or not is_float(node) or not is_float(earlier):
        return None
    first = earlier.op
    bounds = (first.low, first.high) if isinstance(first, ops.Clip) else first.clamp
    if not bounds[0] <= bounds[1]:
        return None
    low, high = op.real(np.array(bounds)).tolist()
    fused = (
        ops.Clip(low, high) if isinstance(first, ops.Clip) else replace(first, clamp=(low, high))
    )
    return r.revise(earlier, fused, *earlier.inputs)


@rule(ops.Conv)
def fold_rounded_padding(r: Rewriter, node: Node, op: ops.Conv) -> Replacement:
    """Zero is on the grid of every dynamic range, so padding with it may follow the rounding."""
    x, *others = node.inputs
    rounding = r.solely_from(x, ops.RoundToInt8)
    if not rounding or rounding.op.axes != tuple(range(1, x.rank)):
        return None
    if not (found := _without_padding(r, node, op, rounding.inputs[0])):
        return None
    padded, source = found
    return r.redo(node, padded, r.apply(rounding.op, source), *others)


@rule(ops.Conv, ops.MaxPool)
def fold_padding(r: Rewriter, node: Node, op: Any) -> Replacement:
    found = _without_padding(r, node, op, node.inputs[0])
    return found and r.redo(node, *found, *node.inputs[1:])


def _without_padding(r: Rewriter, node: Node, op: Any, x: Tensor) -> tuple[Op, Tensor] | None:
    """The operator with the padding that made `x` as its own, and its new input."""
    turn = r.solely_from(x, ops.Transpose)  # a model's first padding precedes its change of layout
    pad = r.solely_from(turn.inputs[0] if turn else x, ops.Pad)
    if not pad or pad.op.mode != "constant" or op.padding in ("same", "same_lower"):
        return None
    source, amounts, fill = pad.inputs
    if amounts.value is None or fill.value is None:
        return None
    order = turn.op.permutation if turn else tuple(range(x.rank))
    pads = amounts.value.reshape(-1, 2)[list(order)]
    if pads.min() < 0 or pads[[0, -1]].any() or source.quantization != x.quantization:
        return None
    total = pads[1:-1] + (0 if op.padding == "valid" else np.array(op.padding))
    if isinstance(op, ops.Conv):
        is_neutral = fill.value.item() == (x.quantization.zero_point if x.quantization else 0)
    else:  # every window must still meet a value, and one that is no less than the fill
        is_covered = (
            np.less(total.T, op.kernel).all() and op.window.spans == op.kernel and not op.ceil_mode
        )
        is_neutral = is_covered and is_float(node) and fill.value.item() <= _least(r, source)
    if not is_neutral:
        return None
    padded = replace(op, padding=tuple(map(tuple, total.tolist())))
    return padded, transposed(r, source, order)


def _least(r: Rewriter, x: Tensor) -> float:
    node = r.made_by(x, ops.Clamped)
    return node.op.clamp[0] if node else -np.inf


@rule(ops.Dense)
def fold_transpose_into_dense(r: Rewriter, node: Node, op: ops.Dense) -> Replacement:
    """Where channels-first features are flattened, the weights change their order instead."""
    flat, weights, bias = node.inputs
    flatten = r.solely_from(flat, ops.Reshape)
    turn = flatten and r.solely_from(flatten.inputs[0], ops.Transpose)
    if not turn or flat.rank != 2 or turn.op.permutation[0] or not is_fixed(r, weights):
        return None
    features = [size or 0 for size in turn.output.shape[1:]]
    if not all(features) or np.prod(features) != weights.dims[1]:
        return None
    columns = (
        np.arange(weights.dims[1]).reshape(1, *features).transpose(np.argsort(turn.op.permutation))
    )
    weights = r.apply(ops.Gather(1), weights, r.constant(columns.ravel()))
    return r.redo(node, op, r.reshape(turn.inputs[0], -1, columns.size), weights, bias)


RULES = (
    dense_for_mat_mul,
    mat_mul_for_dense,
    fold_channel_arithmetic,
    fuse_clamp,
    fold_padding,
    fold_rounded_padding,
    fold_transpose_into_dense,
)
