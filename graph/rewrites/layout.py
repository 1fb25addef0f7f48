"""Cancels transposes, by moving each one down the graph until it meets its inverse.

ONNX's importer wraps every convolution in two. Once they have cancelled, all that lies between the
convolutions is channels-last too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shoal.graph import ops
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops.normalization import AlongAxis
from shoal.graph.ops.reduction import ArgExtreme
from shoal.graph.ops.spatial import BlockShuffle
from shoal.graph.rewriter import Replacement, Rewriter, rule
from shoal.graph.rewrites.axis_groups import axis_groups
from shoal.graph.rewrites.matching import is_fixed

Order = Sequence[int]

_SPATIAL = (ops.Conv, ops.ConvTranspose, ops.Pool, BlockShuffle, ops.LocalResponseNorm)
_KEEPING_LAYOUT = (ops.Unary, ops.Binary, ops.Concat, ops.Split, ops.Slice, ops.Pad, ops.Resize)
_MOVING_ALONG_AXES = (ops.Split, ops.Slice, ops.Resize, ops.Gather, ops.Squeeze)
_REDUCING = (ops.Total, ops.ReduceMax, ops.ReduceMin, ArgExtreme)
_LISTING_EVERY_AXIS = (ops.Pad, ops.Tile, ops.BroadcastTo)


def transposed(r: Rewriter, x: Tensor, order: Order) -> Tensor:
    """`transpose`, merged with any that made `x`."""
    if earlier := r.made_by(x, ops.Transpose):
        x, order = earlier.inputs[0], [earlier.op.permutation[axis] for axis in order]
    return r.transpose(x, order)


@rule(ops.Transpose)
def merge_transposes(r: Rewriter, node: Node, op: ops.Transpose) -> Replacement:
    (x,), order = node.inputs, op.permutation
    is_idle = list(order) == sorted(order)
    return transposed(r, x, order) if is_idle or r.made_by(x, ops.Transpose) else None


@rule(ops.Transpose)
def reshape_for_transpose(r: Rewriter, node: Node, op: ops.Transpose) -> Replacement:
    (x,), order = node.inputs, op.permutation
    return _reshaped(r, x, order) if _moves_nothing(x, order) else None


@rule(ops.Unary, ops.Binary, ops.Select, ops.Concat, ops.LayerNorm)
def sink_through_elementwise(r: Rewriter, node: Node, op: Any) -> Replacement:
    turns = [r.made_by(x, ops.Transpose) for x in node.inputs if x.rank == node.output.rank]
    lead = min(
        filter(None, turns),
        key=lambda t: _moves_nothing(t.inputs[0], t.op.permutation),
        default=None,
    )
    if not lead:
        return None
    order, back = lead.op.permutation, _inverse(lead.op.permutation)
    is_anchored = _is_channels_last(r, lead.inputs[0])
    # Other operands are worth a new transpose only if that keeps a convolution's layout going.
    costly = [x for x in node.inputs if not _is_free_to_turn(r, x, back)]
    if costly and (not is_anchored or any(_is_channels_last(r, x) for x in costly)):
        return None
    if isinstance(op, ops.LayerNorm):
        op = replace(op, axes=tuple(sorted(order[axis] for axis in op.axes)))
        is_trailing = op.axes == tuple(range(len(order) - len(op.axes), len(order)))
        if not is_trailing and not (is_anchored and node.inputs[1].shape[-1:] == (1,)):
            return None  # only instance normalisation is better off so
        x, *operands = node.inputs
        if all(order[axis] == axis for t in operands for axis in range(x.rank)[-t.rank :]):
            return r.transpose(r.redo(node, op, _turned(r, x, back), *operands)[0], order)
    if isinstance(op, ops.Concat):
        op = ops.Concat(order[op.axis])
    (y,) = r.redo(node, op, *(_turned(r, x, back) for x in node.inputs))
    return r.transpose(y, order)


@rule(*_MOVING_ALONG_AXES, *_REDUCING, *_LISTING_EVERY_AXIS, AlongAxis, ops.Identity)
def sink_through_axes(r: Rewriter, node: Node, op: Any) -> Replacement:
    """The operator takes the source, with the axes that it names or lists renumbered."""
    x, *others = node.inputs
    turn = r.made_by(x, ops.Transpose)
    if not turn or node.outputs[0].rank > x.rank:
        return None
    order = turn.op.permutation
    named = getattr(op, "axes", ()) or ((op.axis,) if hasattr(op, "axis") else ())
    if isinstance(op, ops.Gather) and (op.batch_dims or others[0].rank > 1):
        return None
    if isinstance(op, AlongAxis) and op.axis == x.rank - 1 != order[op.axis]:
        return None  # it is fastest along the last axis
    if isinstance(op, _LISTING_EVERY_AXIS):
        if others[0].shape[:1] != (x.rank,):
            return None
        others[0] = r.apply(ops.Gather(), others[0], r.sizes(*_inverse(order)))
    elif hasattr(op, "axis"):
        op = replace(op, axis=order[op.axis])
    elif named:
        axes = [order[axis] for axis in named]
        op = replace(op, axes=tuple(axes if others else sorted(axes)))
    if node.outputs[0].rank < x.rank:
        order = _ranked([source for axis, source in enumerate(order) if axis not in named])
    return [r.transpose(y, order) for y in r.redo(node, op, turn.inputs[0], *others)]


@rule(ops.DynamicQuantize)
def sink_through_dynamic_quantize(r: Rewriter, node: Node, op: ops.DynamicQuantize) -> Replacement:
    turn = r.made_by(node.inputs[0], ops.Transpose)
    if not turn or not _is_channels_last(r, turn.inputs[0]):
        return None
    stored, *parameters = r.apply_many(op, *turn.inputs)
    return [r.apply(turn.op, stored), *parameters]


@rule(ops.Unsqueeze)
def sink_through_unsqueeze(r: Rewriter, node: Node, op: ops.Unsqueeze) -> Replacement:
    """New axes go before the source's last, where a convolution has its spatial ones."""
    turn = r.made_by(node.inputs[0], ops.Transpose)
    if not turn:
        return None
    last, added = turn.output.rank - 1, len(op.axes)
    order = [source + added * (source == last) for source in turn.op.permutation]
    for at, axis in enumerate(sorted(op.axes)):
        order.insert(axis, last + at)
    return r.transpose(
        r.apply(ops.Unsqueeze(tuple(range(last, last + added))), *turn.inputs), order
    )


@rule(ops.Reshape)
def sink_through_reshape(r: Rewriter, node: Node, op: ops.Reshape) -> Replacement:
    """Possible if the axes that it joins or splits are neighbours in the source as well."""
    (x, shape), y = node.inputs, node.output
    turn = r.made_by(x, ops.Transpose)
    groups = turn and axis_groups(r.symbols.of(x), r.symbols.of(y))
    entries = r.symbols.entries(shape)
    if not turn or not groups or (op.zero_copies and None in entries):
        return None
    sources = turn.op.permutation
    long = sorted(sources[axis] for old, _ in groups for axis in old)
    places = [[long.index(sources[axis]) for axis in old] for old, _ in groups]
    if any(place != list(range(place[0], place[0] + len(place))) for place in places):
        return None
    order = [axis for _, (_, new) in sorted(zip(places, groups, strict=True)) for axis in new]
    for axis in range(y.rank):  # one of size 1 follows its neighbour
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)

    def size(axis: int) -> int | Tensor:
        if op.zero_copies and entries[axis] == 0:
            return r.size(turn.inputs[0], sources[axis])
        return y.shape[axis] or r.apply(ops.Gather(), r.sizes(shape), r.sizes(axis))

    return r.transpose(r.reshape(turn.inputs[0], *map(size, order)), _inverse(order))


@rule(ops.MatMul)
def stack_vectors(r: Rewriter, node: Node, op: ops.MatMul) -> Replacement:
    """A batch of vectors that all meet one matrix is a matrix itself, so one product serves.

    Converters from ONNX to TFLite write attention so.
    """
    rank = node.output.rank
    shapes = [(1,) * (rank - x.rank) + x.shape for x in node.inputs]
    for side, single in (0, rank - 2), (1, rank - 1):
        vectors, matrix = shapes[side], shapes[1 - side]
        shared = [axis for axis in range(rank - 2) if matrix[axis] == 1 != vectors[axis]]
        if vectors[single] == 1 and shared and all(x.rank > 2 for x in node.inputs):
            order, inputs = list(range(rank)), list(node.inputs)
            order[single], order[shared[-1]] = shared[-1], single
            inputs[side] = transposed(r, r.with_rank(inputs[side], rank), order)
            return r.transpose(r.redo(node, op, *inputs)[0], order)
    return None


def _inverse(order: Order) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _ranked(axes: Order) -> list[int]:
    return _inverse(_inverse(axes))


def _moves_nothing(x: Tensor, order: Order) -> bool:
    """Whether only axes of size 1 change places. `x` may lack leading ones."""
    shape = (1,) * (len(order) - x.rank) + x.shape
    long = [axis for axis in order if shape[axis] != 1]
    return long == sorted(long)


def _reshaped(r: Rewriter, x: Tensor, order: Order) -> Tensor:
    """A transpose that moves nothing, said without one."""
    shape = (1,) * (len(order) - x.rank) + x.shape
    bare = r.apply(ops.Squeeze(tuple(axis for axis, dim in enumerate(x.shape) if dim == 1)), x)
    return r.apply(
        ops.Unsqueeze(tuple(at for at, axis in enumerate(order) if shape[axis] == 1)), bare
    )


def _is_free_to_turn(r: Rewriter, x: Tensor, order: Order) -> bool:
    is_merged = x.rank == len(order) and r.made_by(x, ops.Transpose)
    return bool(is_merged) or is_fixed(r, x) or _moves_nothing(x, order)


def _turned(r: Rewriter, x: Tensor, order: Order) -> Tensor:
    """An operand in another order of axes, after broadcasting has given it them all."""
    if x.rank < len(order) and set(x.shape) <= {1}:
        return x
    if x.value is None and not r.made_by(x, ops.Transpose) and _moves_nothing(x, order):
        return _reshaped(r, x, order)
    return transposed(r, r.with_rank(x, len(order)), order)


def _is_channels_last(r: Rewriter, x: Tensor, depth: int = 8) -> bool:
    """Whether a spatial operator made it, a few steps back."""
    node = r.made_by(x, *_SPATIAL, *_KEEPING_LAYOUT, ops.LayerNorm, ops.Identity)
    if not node or isinstance(node.op, _SPATIAL):
        return bool(node)
    sources = [source for source in node.inputs if source.rank == x.rank and source.value is None]
    return depth > 0 and any(_is_channels_last(r, source, depth - 1) for source in sources[:2])


RULES = (
    merge_transposes,
    sink_through_elementwise,
    sink_through_axes,
    sink_through_dynamic_quantize,
    sink_through_unsqueeze,
    sink_through_reshape,
    stack_vectors,
)
