"""Replaces fused operators by their parts."""

from collections.abc import Iterable

from shoal.graph.composer import Composer
from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.ops.composite import Composite
from shoal.graph.rewriter import Rewriter, rule


def parts(node: Node) -> tuple[Node, ...]:
    """The nodes that a fused one stands for. Any other has none."""
    if not isinstance(node.op, Composite):
        return ()
    composer = Composer(tensor.name for tensor in node.inputs + node.outputs)
    with composer.scope(node.name, node.origins):
        result = node.op.decompose(composer, *node.inputs)
    return composer.finish({node.output.name: result}).nodes


def decompose(graph: Graph, nodes: Iterable[Node]) -> Graph:
    """The graph with these fused nodes in parts. The last part takes the node's name."""
    chosen = {node.name for node in nodes}

    @rule(Composite)
    def spell_out(r: Rewriter, node: Node, op: Composite) -> Tensor | None:
        return op.decompose(r, *node.inputs) if node.name in chosen else None

    return Rewriter(graph, [spell_out]).rebuild(graph.inputs) if chosen else graph
