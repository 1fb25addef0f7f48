"""Follows shape arithmetic through a graph whose input shapes are not bound yet."""

import numpy as np

from shoal.graph.errors import MISFITS
from shoal.graph.ir import Array, Known, Node, Shape, Tensor
from shoal.graph.ops.control import Control
from shoal.graph.ops.conversion import Cast
from shoal.graph.ops.deferred import Deferred
from shoal.graph.ops.layout import ShapeOf
from shoal.graph.ops.slicing import Concat

# Stands for an unknown size while a list of sizes is moved about. No real size is near it.
_UNKNOWN = -(2**31) + 12345
_LONGEST_LIST = 64


def is_shape_arithmetic(node: Node) -> bool:
    """Whether the node folds away once the input shapes are bound."""
    return all(tensor.known is Known.VALUE for tensor in node.outputs)


def known_when_bound(node: Node, output: Tensor) -> Known:
    inputs = [Known.VALUE if tensor.value is not None else tensor.known for tensor in node.inputs]
    worst = max(inputs, default=Known.VALUE)
    if isinstance(node.op, Deferred):
        return Known.SHAPE if node.op.is_ranked else Known.NO_RANK
    if worst is Known.NO_RANK:
        return worst
    if isinstance(node.op, ShapeOf):
        return Known.SHAPE if worst is Known.NOTHING else Known.VALUE
    if output.is_static and all(tensor.value is not None for tensor in node.inputs):
        return Known.SHAPE  # too large to fold, or not foldable
    if worst is Known.VALUE and node.op.foldable:
        return Known.VALUE
    if isinstance(node.op, Control) and worst is not Known.NOTHING and node.op.binds(node):
        return Known.SHAPE
    deciding = (known for index, known in enumerate(inputs) if index in node.op.shape_operands)
    if output.is_static or (worst is not Known.NOTHING and all(k is Known.VALUE for k in deciding)):
        return Known.SHAPE
    return Known.NOTHING


def partial_entries(node: Node) -> Shape | None:
    """What is known of the list of sizes that this node makes, if it makes one."""
    if isinstance(node.op, ShapeOf):
        return node.inputs[0].shape
    if not moved_lists(node):
        return None
    try:
        (moved,) = node.evaluate(*map(_with_placeholders, node.inputs))
    except MISFITS:
        return None  # the run reports it
    return tuple(None if entry == _UNKNOWN else entry for entry in moved.ravel().tolist())


def moved_lists(node: Node) -> tuple[Tensor, ...]:
    """The leading inputs, if they are lists of sizes that the node only picks from or joins."""
    keeps_entries = node.op.moves_data or isinstance(node.op, Cast)
    if not keeps_entries or len(node.outputs) != 1:
        return ()
    if not all(map(_is_size_list, node.inputs + node.outputs)):
        return ()
    lists = node.inputs if isinstance(node.op, Concat) else node.inputs[:1]
    return () if any(indices.value is None for indices in node.inputs[len(lists) :]) else lists


def _is_size_list(tensor: Tensor) -> bool:
    return (
        tensor.dtype in (np.int32, np.int64) and tensor.is_static and tensor.size <= _LONGEST_LIST
    )


def _with_placeholders(tensor: Tensor) -> Array:
    if tensor.value is not None:
        return tensor.value
    entries = [_UNKNOWN if entry is None else entry for entry in tensor.entries]
    return np.array(entries, tensor.dtype).reshape(tensor.dims)
