"""The functions that a model defines for itself."""

from collections.abc import Iterable, Mapping

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from shoal.graph import limits

_Key = tuple[str, str, str]
_LOOPS = ("Loop", "Scan")  # a body that changes a size is converted twice


class LocalFunctions:
    """Refuses at once a model that would be too large or too deep with its calls expanded."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._sizes: dict[_Key, int] = {}
        limits.NODES.check(len(model.graph.node))
        limits.NODES.check(self._size(model.graph.node, 0))

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get(_key(node))

    def _size(self, nodes: Iterable[NodeProto], depth: int) -> int:
        limits.NESTING.check(depth)
        size = 0
        for node in nodes:
            if (function := self.called_by(node)) and _key(node) not in self._sizes:
                self._sizes[_key(node)] = self._size(function.node, depth + 1)
            graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
            size += 1 + self._sizes.get(_key(node), 0)
            passes = 2 if node.op_type in _LOOPS else 1
            size += passes * sum(self._size(graph.node, depth + 1) for graph in graphs)
        return size


def with_arguments(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function, with the attributes that it takes from the caller."""
    if not any(attribute.ref_attr_name or attribute.HasField("g") for attribute in node.attribute):
        return node
    resolved = NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        source = attribute.ref_attr_name
        if given := arguments.get(source) if source else attribute:
            resolved.attribute.append(given)
            resolved.attribute[-1].name = attribute.name
            for inner, copy in zip(attribute.g.node, resolved.attribute[-1].g.node, strict=False):
                copy.CopyFrom(with_arguments(inner, arguments))
    return resolved


def _key(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload
