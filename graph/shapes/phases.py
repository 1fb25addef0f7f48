"""Cuts a graph where data decides a size, so that the shapes in a phase follow from its inputs."""

from collections import defaultdict
from dataclasses import replace

from shoal.graph.ir import Graph, Known, Node, Tensor
from shoal.graph.ops import ShapeOf
from shoal.graph.rewriter import Rewriter
from shoal.graph.shapes.arithmetic import is_short_list
from shoal.graph.shapes.sizes import is_shape_arithmetic, is_size_list


def has_data_dependent_shape(node: Node) -> bool:
    return any(tensor.known >= Known.NOTHING for tensor in node.inputs + node.outputs)


def fits_a_phase(node: Node) -> bool:
    """Whether its shapes would follow from those of its inputs, and from lists of integers."""
    return all(tensor.known is not Known.NO_RANK for tensor in node.inputs + node.outputs) and all(
        tensor.value is not None or is_size_list(tensor) for tensor in _shape_operands(node)
    )


def phases(graph: Graph) -> list[Graph]:
    """In running order. A list of sizes that data gives is an input of the phases that use it."""
    deciding, measured = _deciding(graph)
    first_use: dict[str, int] = {}
    nodes = defaultdict[int, list[Node]](list)
    for node in graph.nodes:
        phase = max((first_use.get(tensor.name, 0) for tensor in node.inputs), default=0)
        nodes[phase].append(node)
        first_use |= {t.name: phase + (t.name in measured) for t in node.outputs}

    def as_input(tensor: Tensor) -> Tensor:
        known = Known.VALUE if tensor.name in deciding else min(tensor.known, Known.SHAPE)
        return replace(tensor, known=known)

    parts = (graph.subgraph(nodes[phase]) for phase in sorted(nodes))
    return [Rewriter(part, ()).rebuild(list(map(as_input, part.inputs))) for part in parts]


def _deciding(graph: Graph) -> tuple[set[str], set[str]]:
    """The tensors whose values decide shapes, and those of them that are computed from data."""
    lists: set[str] = set()

    def is_arithmetic(node: Node) -> bool:
        operands = (
            t.value is not None or t.known is Known.VALUE or is_size_list(t) or t.name in lists
            for t in node.inputs
        )
        is_short = all(map(is_short_list, node.outputs)) and not node.op.graphs
        return is_shape_arithmetic(node) or (node.op.foldable and is_short and all(operands))

    for node in filter(is_arithmetic, graph.nodes):
        lists.update(tensor.name for tensor in node.outputs)
    deciding, measured = set[str](), set[str]()
    for node in reversed(graph.nodes):
        deciding.update(tensor.name for tensor in _shape_operands(node))
        wanted = deciding.intersection(tensor.name for tensor in node.outputs)
        if wanted and not isinstance(node.op, ShapeOf):
            if wanted <= lists:
                deciding.update(tensor.name for tensor in node.inputs)
            else:
                measured |= wanted
    return deciding, measured


def _shape_operands(node: Node) -> list[Tensor]:
    return [tensor for at, tensor in enumerate(node.inputs) if at in node.op.shape_operands]
