"""Follows shape arithmetic through a graph whose input shapes are not bound yet."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from shoal.graph.errors import MISFITS
from shoal.graph.ir import Known, Node, Shape, Tensor
from shoal.graph.ops.control import Control
from shoal.graph.ops.conversion import Cast
from shoal.graph.ops.deferred import Deferred
from shoal.graph.ops.layout import ShapeOf
from shoal.graph.ops.slicing import Concat, Pad
from shoal.graph.shapes.arithmetic import computed_entries, is_short_list

Entry = TypeVar("Entry")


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
    if lists := moved_lists(node):
        return moved_entries(node, lists, [entry for sizes in lists for entry in sizes.entries])
    return computed_entries(node)


def moved_entries(
    node: Node, lists: Sequence[Tensor], entries: Sequence[Entry]
) -> tuple[Entry, ...] | None:
    """Runs the node on the positions of its lists' entries."""
    parts = np.split(np.arange(len(entries)), np.cumsum([sizes.size for sizes in lists]))
    arrays = [part.reshape(sizes.dims) for part, sizes in zip(parts, lists, strict=False)]
    try:
        (moved,) = node.evaluate(*arrays, *(t.constant for t in node.inputs[len(lists) :]))
    except MISFITS:
        return None  # the run reports it
    return tuple(entries[position] for position in moved.ravel().tolist())


def moved_lists(node: Node) -> tuple[Tensor, ...]:
    """The leading inputs, if they are lists of sizes that the node only picks from or joins."""
    keeps_entries = node.op.moves_data or isinstance(node.op, Cast)
    if not keeps_entries or len(node.outputs) != 1:
        return ()
    # A pad also moves its fill, which would be taken for a position.
    if isinstance(node.op, Pad) or not all(map(is_size_list, node.inputs + node.outputs)):
        return ()
    lists = node.inputs if isinstance(node.op, Concat) else node.inputs[:1]
    return () if any(indices.value is None for indices in node.inputs[len(lists) :]) else lists


def is_size_list(tensor: Tensor) -> bool:
    return tensor.dtype in (np.int32, np.int64) and is_short_list(tensor)
