"""Recognises softmax, and layer norm in the form that backends take: over fixed, trailing axes."""

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Node, Tensor
from shoal.graph.rewriter import Replacement, Rewriter, rule
from shoal.graph.rewrites.matching import (
    either_order,
    is_float,
    is_moderate,
    is_unclamped,
    number,
    plain,
)

_LARGEST = 1 << 16  # elements normalised together; scale and bias are constants of this size


@rule(ops.Div, ops.Mul)
def fuse_layer_norm(r: Rewriter, node: Node, op: ops.Binary) -> Replacement:
    """`(x - mean) / sqrt(variance + epsilon)`, or the same with a product."""
    for centred, spread in either_order(node):
        root = plain(r, spread, ops.Sqrt if isinstance(op, ops.Div) else ops.Rsqrt)
        difference = plain(r, centred, ops.Sub)
        if root and difference and is_unclamped(op):
            return _normalized(r, root, *difference.inputs)
    return None


@rule(ops.Add)
def fuse_distributed_layer_norm(r: Rewriter, node: Node, op: ops.Add) -> Replacement:
    """TensorFlow's `x * k + (bias - mean * k)`, where `k = rsqrt(variance + epsilon) * scale`."""
    for first, second in either_order(node):
        scaled, shift = plain(r, first, ops.Mul), plain(r, second, ops.Sub)
        scaled_mean = shift and plain(r, shift.inputs[1], ops.Mul)
        if not (scaled and shift and scaled_mean and is_unclamped(op)):
            continue
        for x, k in either_order(scaled):
            factor = plain(r, k, ops.Mul)
            means = [mean for mean, same in either_order(scaled_mean) if same is k]
            for inverse, scale in either_order(factor) if factor and means else ():
                root = plain(r, inverse, ops.Rsqrt)
                if root and (y := _normalized(r, root, x, means[0])):
                    return r.apply(ops.Add(), r.apply(ops.Mul(), y, scale), shift.inputs[0])
    return None


def _normalized(r: Rewriter, root: Node, x: Tensor, mean: Tensor) -> Tensor | None:
    """The layer norm of `x`, if `mean` is its mean and `root` takes its variance plus a number."""
    average, total = plain(r, mean, ops.Mean), plain(r, root.inputs[0], ops.Add)
    if not average or not total or average.inputs[0] is not x or not average.op.keep_dims:
        return None
    shape = _normalized_shape(x, average.op.axes)
    for variance, addend in either_order(total):
        epsilon, outer = number(addend, x), plain(r, variance, ops.Mean)
        is_variance = outer and outer.op == average.op and _squared(r, outer.inputs[0]) == {x, mean}
        if shape and is_variance and epsilon is not None:
            scale, bias = (r.constant(np.full(shape, value, x.dtype)) for value in (1, 0))
            return r.apply(ops.LayerNorm(tuple(sorted(average.op.axes)), epsilon), x, scale, bias)
    return None


def _squared(r: Rewriter, squares: Tensor) -> set[Tensor]:
    """The two tensors whose squared difference this is."""
    square = plain(r, squares, ops.Square)
    node = (
        plain(r, square.inputs[0], ops.Sub) if square else plain(r, squares, ops.SquaredDifference)
    )
    return set(node.inputs) if node else set()


def _normalized_shape(x: Tensor, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of the axes, if they are fixed and trailing. Otherwise empty."""
    sizes = tuple(size or 0 for size in x.shape[x.rank - len(axes) :])
    is_trailing = sorted(axes) == list(range(x.rank - len(axes), x.rank))
    return sizes if is_trailing and 0 < np.prod(sizes, dtype=float) <= _LARGEST else ()


@rule(ops.Mul, ops.Add)
def fold_into_layer_norm(r: Rewriter, node: Node, op: ops.Binary) -> Replacement:
    for y, constant in either_order(node):
        norm = r.solely_from(y, ops.LayerNorm)
        if not norm or not is_float(norm) or not is_unclamped(op):
            continue
        x, scale, bias = norm.inputs
        fits = (
            constant.shape[-scale.rank :] == scale.shape == bias.shape and constant.rank <= y.rank
        )
        is_fixed = all(
            t.value is not None and is_moderate(t.value) for t in (constant, scale, bias)
        )
        if is_fixed and fits and constant.size == scale.size:
            constant = r.reshape(constant, *scale.dims)
            scale = r.apply(op, scale, constant) if isinstance(op, ops.Mul) else scale
            return r.revise(norm, norm.op, x, scale, r.apply(op, bias, constant))
    return None


@rule(ops.LayerNorm)
def spell_out_layer_norm(r: Rewriter, node: Node, op: ops.LayerNorm) -> Replacement:
    """Other forms, such as instance normalisation, become reductions and elementwise work."""
    x, scale, bias = node.inputs
    shape = _normalized_shape(x, op.axes)
    if not is_float(node) or (shape and scale.shape == bias.shape == shape):
        return None
    mean = ops.Mean(op.axes, keep_dims=True)
    centred = r.apply(ops.Sub(), x, r.apply(mean, x))
    variance = r.apply(mean, r.apply(ops.Square(), centred))
    inverse = r.apply(ops.Rsqrt(), r.compute(ops.Add(), variance, op.epsilon))
    return r.apply(ops.Add(), r.apply(ops.Mul(), r.apply(ops.Mul(), centred, inverse), scale), bias)


@rule(ops.Div, ops.Sub)
def fuse_softmax(r: Rewriter, node: Node, op: ops.Binary) -> Replacement:
    """`exp(z) / sum(exp(z))` or `z - log(sum(exp(z)))`, where `z = x - max(x)`."""
    is_log, (first, second) = isinstance(op, ops.Sub), node.inputs
    kinds = (*[ops.Log] * is_log, ops.Sum, ops.Exp, ops.Sub)
    steps = []
    for kind in kinds:
        step = r.made_by(second, kind)
        if not step or not is_unclamped(step.op) or second.dtype.kind != "f":
            return None
        steps.append(step)
        second = step.inputs[0]
    total, powers, shifted = steps[-3:]
    x, largest = shifted.inputs[0], r.made_by(shifted.inputs[1], ops.ReduceMax)
    if not largest or largest.inputs[0] is not x or not is_unclamped(op):
        return None
    if first is not (shifted if is_log else powers).output or len(total.op.axes) != 1:
        return None
    if {(each.op.axes, each.op.keep_dims) for each in (total, largest)} != {(total.op.axes, True)}:
        return None
    return r.apply((ops.LogSoftmax if is_log else ops.Softmax)(*total.op.axes), x)


RULES = (fuse_softmax, fuse_layer_norm, fuse_distributed_layer_norm, fold_into_layer_norm)
