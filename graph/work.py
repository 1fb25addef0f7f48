"""How much work a node is, in one unit that is about an arithmetic operation."""

import math
from collections.abc import Callable

from shoal.graph.ir import Known, Node, Tensor

# A processor does about this many operations in the time that it takes to move one element.
ELEMENT_WORK = 8
NODE_WORK = 2000  # starting a node costs something, however small it is
ASSUMED_SIZE = 128  # of a dynamic dimension, unless it is the leading one; and of a loop's trips


def elements(tensor: Tensor) -> int:
    """The tensor's size, with a guess for each dynamic dimension."""
    return math.prod(
        (ASSUMED_SIZE if axis else 1) if dim is None else dim
        for axis, dim in enumerate(tensor.shape)
    )


def nbytes(tensor: Tensor) -> int:
    return elements(tensor) * tensor.dtype.itemsize


def operations(node: Node) -> int:
    return node.op.operations(node) + _inside(node, operations)


def work(node: Node) -> int:
    if all(tensor.known is Known.VALUE for tensor in node.outputs):
        return 1  # shape arithmetic folds away
    moved = sum(elements(t) for t in node.inputs + node.outputs if t.value is None)
    return NODE_WORK + node.op.operations(node) + ELEMENT_WORK * moved + _inside(node, work)


def _inside(node: Node, cost: Callable[[Node], int]) -> int:
    runs = node.op.inner_runs(node)
    return round(sum(times * sum(map(cost, graph.nodes)) for graph, times in runs))
