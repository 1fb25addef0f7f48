"""Removes work that does nothing or is done twice, and gives small things one spelling."""

import math
from collections.abc import Hashable

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Node, Op, Tensor
from shoal.graph.ops.numeric import NO_CLAMP
from shoal.graph.rewriter import Replacement, Rewriter, rule
from shoal.graph.rewrites.matching import (
    either_order,
    is_float,
    is_moderate,
    is_unclamped,
    number,
    plain,
)

_FAR_END = 10**9  # the least that exporters write for "to the end" of a dynamic axis
_SMALL = 64  # constants of up to this many elements are compared by value


@rule(Op)
def share_duplicates(r: Rewriter, node: Node, op: Op) -> Replacement:
    if not op.foldable or all(tensor.value is not None for tensor in node.inputs):
        return None
    key = op, *map(_identity, node.inputs), *(tensor.quantization for tensor in node.outputs)
    first = r.first_like(node, key)
    return None if first is node else first.outputs


def _identity(tensor: Tensor) -> Hashable:
    if tensor.value is None or tensor.value.size > _SMALL:
        return tensor.name
    return tensor.shape, tensor.dtype, tensor.quantization, tensor.value.tobytes()


@rule(ops.Identity)
def drop_identity(r: Rewriter, node: Node, op: ops.Identity) -> Replacement:
    (x,) = node.inputs
    if r.is_copy(node):
        return None
    if earlier := r.made_by(x, ops.Identity):
        return earlier.inputs[0]
    return x if x.quantization == node.output.quantization else None


@rule(ops.Split, ops.Pad, ops.Tile, ops.BroadcastTo, ops.Clip, ops.Resize)
def drop_idle_operator(r: Rewriter, node: Node, op: Op) -> Replacement:
    x = node.inputs[0]
    match op:
        case ops.Split():
            is_idle = len(node.outputs) == 1
        case ops.Pad():
            is_idle = set(node.inputs[1].entries) <= {0}
        case ops.Clip(low, high):
            is_idle = (low, high) == NO_CLAMP and is_float(node)
        case ops.Resize(axes):
            is_idle = not axes and x.quantization == node.output.quantization
        case _:
            is_idle = r.symbols.of(x) == r.symbols.of(node.output)
    return x if is_idle else None


@rule(ops.Concat)
def drop_empty_parts(r: Rewriter, node: Node, op: ops.Concat) -> Replacement:
    filled = [part for part in node.inputs if part.shape[op.axis] != 0] or node.inputs[:1]
    if len(filled) == 1:
        return filled[0]
    return r.apply(op, *filled) if len(filled) < len(node.inputs) else None


@rule(ops.Binary, ops.Select)
def drop_broadcast(r: Rewriter, node: Node, op: Op) -> Replacement:
    """The operator broadcasts by itself, where its other operands have the full shape."""
    for at, x in enumerate(node.inputs):
        spread = r.made_by(x, ops.BroadcastTo)
        others = [*node.inputs[:at], *node.inputs[at + 1 :]]
        if spread and r.symbols.of(node.output) in map(r.symbols.of, others):
            return r.redo(node, op, *others[:at], spread.inputs[0], *others[at:])
    return None


@rule(ops.Slice)
def drop_uncut_axes(r: Rewriter, node: Node, op: ops.Slice) -> Replacement:
    x, *bounds = node.inputs
    cuts = zip(op.axes, *(bound.entries for bound in bounds), strict=True)
    kept = [
        at
        for at, (axis, start, end, step) in enumerate(cuts)
        if (start, step) != (0, 1) or (end or 0) < (x.shape[axis] or _FAR_END)
    ]
    if len(kept) == len(op.axes) or not kept:
        return None if kept else x
    bounds = [r.apply(ops.Gather(), bound, r.sizes(*kept)) for bound in bounds]
    return r.apply(ops.Slice(tuple(op.axes[at] for at in kept)), x, *bounds)


@rule(ops.Slice)
def merge_slices(r: Rewriter, node: Node, op: ops.Slice) -> Replacement:
    earlier = r.made_by(node.inputs[0], ops.Slice)
    if not earlier or set(op.axes) & set(earlier.op.axes):
        return None
    bounds = map(r.sizes, earlier.inputs[1:], node.inputs[1:])
    return r.apply(ops.Slice(earlier.op.axes + op.axes), earlier.inputs[0], *bounds)


@rule(ops.Concat)
def join_parts(r: Rewriter, node: Node, op: ops.Concat) -> Replacement:
    """Takes a tensor whole in place of all its parts in order, so it can be written in place."""
    cuts = [_cut_from(r, part, op.axis) for part in node.inputs]
    for first, (whole, start, end) in enumerate(cuts):
        last = first
        while last + 1 < len(cuts) and cuts[last + 1][0] is whole and cuts[last + 1][1] == end:
            last, end = last + 1, cuts[last + 1][2]
        if whole and last > first and (start, end) == (0, whole.shape[op.axis]):
            return r.redo(node, op, *node.inputs[:first], whole, *node.inputs[last + 1 :])
    return None


def _cut_from(r: Rewriter, part: Tensor, axis: int) -> tuple[Tensor | None, int, int]:
    """The tensor that this is a run of along the axis, if any, and the run's start and end."""
    node = r.made_by(part, ops.Slice, ops.Split)
    size = node and node.inputs[0].shape[axis]
    if not node or not size or node.inputs[0].quantization != part.quantization:
        return None, 0, 0
    whole, *bounds = node.inputs
    if isinstance(node.op, ops.Split):
        sizes = [output.shape[axis] or 0 for output in node.outputs]
        at = [output.name for output in node.outputs].index(part.name)
        if node.op.axis == axis and sum(sizes) == size:
            return whole, sum(sizes[:at]), sum(sizes[: at + 1])
    elif node.op.axes == (axis,) and all(bound.value is not None for bound in bounds):
        start, end, step = slice(*(bound.constant.item() for bound in bounds)).indices(size)
        if step == 1 and start < end:
            return whole, start, end
    return None, 0, 0


@rule(ops.Cast)
def merge_casts(r: Rewriter, node: Node, op: ops.Cast) -> Replacement:
    """Skips a cast that loses nothing, and cannot change how the next one rounds or wraps."""
    (x,) = node.inputs
    if x.dtype == op.dtype and x.quantization == node.output.quantization:
        return x
    if earlier := r.made_by(x, ops.Cast):
        (source,) = earlier.inputs
        is_kin = source.dtype.kind in (x.dtype.kind, "b") and not source.quantization
        if is_kin and source.dtype.kind != "V" and np.can_cast(source.dtype, x.dtype):
            return r.cast(source, op.dtype)
    return None


@rule(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Pow)
def drop_neutral_operand(r: Rewriter, node: Node, op: ops.Binary) -> Replacement:
    if not is_unclamped(op) or node.output.quantization:
        return None
    neutral = 0 if isinstance(op, ops.Add | ops.Sub) else 1
    for x, other in either_order(node):
        if number(other, x) == neutral and not x.quantization:
            return x
    return None


@rule(ops.Mul, ops.Div)
def cancel_scales(r: Rewriter, node: Node, op: ops.Binary) -> Replacement:
    for scaled, second in either_order(node):
        earlier, factor = plain(r, scaled, ops.Mul), number(second, scaled)
        if earlier and factor and is_moderate(factor, 1 / factor) and is_unclamped(op):
            undone = factor if isinstance(op, ops.Div) else 1 / factor
            for x, first in either_order(earlier):
                if math.isclose(number(first, x) or 0, undone, rel_tol=1e-6):
                    return x
    return None


@rule(ops.Pow, ops.Mul, ops.Div, ops.Maximum, ops.Minimum)
def unary_for_binary(r: Rewriter, node: Node, op: ops.Binary) -> Replacement:
    if not is_float(node) or not is_unclamped(op):
        return None
    for x, other in either_order(node):
        match op, number(other, x):
            case (ops.Pow(), 2) | (ops.Mul(), _) if isinstance(op, ops.Pow) or x is other:
                return r.apply(ops.Square(), x)
            case ops.Pow(), 3:
                return r.apply(ops.Mul(), r.apply(ops.Square(), x), x)
            case ops.Pow(), 0.5:
                return r.apply(ops.Sqrt(), x)
            case ops.Div(), _ if number(x, other) == 1:
                return r.apply(ops.Reciprocal(), other)
            case ops.Maximum(), float(low) if not math.isnan(low):
                return r.apply(ops.Clip(low), x)
            case ops.Minimum(), float(high) if not math.isnan(high):
                return r.apply(ops.Clip(high=high), x)
    return None


@rule(ops.Reciprocal)
def fuse_rsqrt(r: Rewriter, node: Node, op: ops.Reciprocal) -> Replacement:
    root = plain(r, node.inputs[0], ops.Sqrt)
    return r.apply(ops.Rsqrt(), *root.inputs) if root else None


RULES = (
    drop_identity,
    drop_idle_operator,
    drop_empty_parts,
    drop_broadcast,
    drop_uncut_axes,
    merge_slices,
    join_parts,
    merge_casts,
    drop_neutral_operand,
    cancel_scales,
    unary_for_binary,
    fuse_rsqrt,
    share_duplicates,
)
