"""Frees dynamic graphs of shape arithmetic, which would be folded anew for every input shape."""

from dataclasses import replace

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Node, Tensor
from shoal.graph.rewriter import Replacement, Rewriter, rule

RESHAPES = (ops.Reshape, ops.Squeeze, ops.Unsqueeze)


@rule(*RESHAPES)
def simplify_reshape(r: Rewriter, node: Node, op: ops.View) -> Replacement:
    """A run of reshapes becomes one with a constant shape, or none."""
    x, wanted = node.inputs[0], r.symbols.of(node.output)
    earlier = r.made_by(x, *RESHAPES)
    is_computed = isinstance(op, ops.Reshape) and node.inputs[1].value is None
    for source in (earlier.inputs[0], x) if earlier else (x,):
        given = r.symbols.of(source)
        if given == wanted:
            return source
        sizes = [
            size if isinstance(size, int) else 0 if given[axis : axis + 1] == (size,) else -1
            for axis, size in enumerate(wanted)
        ]
        if (source is not x or is_computed) and sizes.count(-1) < 2 and 0 not in wanted:
            return r.apply(ops.Reshape(zero_copies=0 in sizes), source, r.sizes(*sizes))
    return None


@rule(ops.Reshape)
def gather_for_shuffle(r: Rewriter, node: Node, op: ops.Reshape) -> Replacement:
    """A channel shuffle splits one axis in two, swaps them, and joins them again."""
    swap = r.solely_from(node.inputs[0], ops.Transpose)
    split = swap and r.made_by(swap.inputs[0], ops.Reshape)
    if not swap or not split:
        return None
    moved = [axis for axis, source in enumerate(swap.op.permutation) if axis != source]
    x = split.inputs[0]
    old, middle, new = map(r.symbols.of, (x, split.output, node.output))
    if len(moved) != 2 or moved[1] != moved[0] + 1 or old != new:
        return None
    axis = moved[0]
    groups, size = split.output.shape[axis : axis + 2]
    if not groups or not size or old[: axis + 1] != (*middle[:axis], groups * size):
        return None
    order = np.arange(groups * size).reshape(groups, size).T.ravel()
    return r.apply(ops.Gather(axis), x, r.constant(order))


@rule(ops.Resize)
def drop_unresized_axes(r: Rewriter, node: Node, op: ops.Resize) -> Replacement:
    """ONNX lists the batch and the channels among the sizes."""
    x, sizes, *scales = node.inputs
    if len(op.axes) <= 2 or op.scales or scales:
        return None
    old, new = r.symbols.of(x), r.symbols.entries(sizes)
    changed = [at for at, axis in enumerate(op.axes) if old[axis] != new[at]]
    if len(changed) == len(op.axes):
        return None
    kept = r.apply(ops.Gather(), sizes, r.sizes(*changed))
    return r.redo(node, replace(op, axes=tuple(op.axes[at] for at in changed)), x, kept)


@rule(ops.ShapeOf)
def shape_of_source(r: Rewriter, node: Node, op: ops.ShapeOf) -> Tensor | None:
    """Then no transpose or conversion is kept only to be measured."""
    earlier = r.made_by(node.inputs[0], ops.Transpose, ops.Dequantize, ops.Identity)
    if not earlier:
        return None
    shape = r.apply(op, earlier.inputs[0])
    if isinstance(earlier.op, ops.Transpose):
        return r.apply(ops.Gather(), shape, r.sizes(*earlier.op.permutation))
    return shape


RULES = (gather_for_shuffle, simplify_reshape, drop_unresized_axes, shape_of_source)
