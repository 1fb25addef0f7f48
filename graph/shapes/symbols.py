"""Tells which dynamic sizes are equal, whatever they turn out to be."""

from collections.abc import Iterable

from shoal.graph import ops
from shoal.graph.ir import Node, Symbol, Symbols, Tensor
from shoal.graph.shapes.sizes import moved_entries, moved_lists


class SymbolTable:
    """Axes with one symbol have one size. Axes with different symbols may still happen to."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._dims: dict[str, Symbols] = {}
        self._lists: dict[str, Symbols] = {}  # the entries of lists of sizes
        self.follow(nodes)

    def follow(self, nodes: Iterable[Node]) -> None:
        """Learns from more nodes, in running order."""
        for node in nodes:
            if isinstance(node.op, ops.ShapeOf):
                self._lists[node.output.name] = self.of(node.inputs[0])
            elif lists := moved_lists(node):
                entries = [entry for sizes in lists for entry in self.entries(sizes)]
                self._lists[node.output.name] = moved_entries(node, lists, entries) or ()
            elif not all(tensor.is_static for tensor in node.outputs):
                self._dims[node.outputs[0].name] = node.op.symbols(node, self)

    def of(self, tensor: Tensor) -> tuple[Symbol, ...]:
        known = dict(enumerate(self._dims.get(tensor.name, ())))
        return tuple(
            known.get(axis) or (tensor.name, axis) if dim is None else dim
            for axis, dim in enumerate(tensor.shape)
        )

    def entries(self, sizes: Tensor) -> Symbols:
        """Of a list of sizes, with None for those that are not simply some axis's size."""
        return self._lists.get(sizes.name) or sizes.entries
