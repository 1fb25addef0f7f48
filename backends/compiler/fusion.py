"""Groups each node with the elementwise nodes after it that can be done in its registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.shapes.symbolic import same_shape


@dataclass(frozen=True)
class Fused:
    """A node and its epilogue: activations, residual adds and the like, in order.

    Each epilogue node reads the result before it; its other inputs exist before the group runs.
    """

    head: Node
    epilogue: tuple[Node, ...] = ()

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.head, *self.epilogue)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.nodes[-1].outputs


def fuse(graph: Graph, joins: Callable[[Sequence[Node], Node], bool]) -> list[Fused]:
    """The graph as groups, in running order. `joins(group, node)` is the backend's consent."""
    results = {tensor.name for tensor in graph.outputs}
    positions = {node: position for position, node in enumerate(graph.nodes)}
    groups: dict[Node, list[Node]] = {}  # by last node: a group runs where that one stood
    for node in graph.nodes:
        group = [node]
        feeders = {graph.producers[t.name] for t in node.inputs if t.name in graph.producers}
        # The latest producer comes first: then a residual is read, not kept waiting in a group.
        for last in sorted(feeders & groups.keys(), key=lambda feeder: -positions[feeder]):
            passed = last.outputs[0]
            if (
                len(last.outputs) == len(node.outputs) == 1
                and passed.name not in results
                and same_shape(passed.shape, node.output.shape)
                and set(graph.consumers[passed.name]) == {node}
                and joins(groups[last], node)
            ):
                group = [*groups.pop(last), node]
                break
        groups[node] = group
    return [Fused(head, tuple(epilogue)) for head, *epilogue in groups.values()]
