"""Puts nodes in running order. The format demands it, but some tools that edit models forget."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import NodeProto

from shoal.graph.errors import ModelError


def running_order(nodes: Sequence[NodeProto]) -> Sequence[int]:
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: {makers[name] for name in reads(node) if name in makers}
        for index, node in enumerate(nodes)
    }
    if all(needed < index for index in needs for needed in needs[index]):
        return range(len(nodes))
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise ModelError("the graph has a cycle") from error


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and the outer values that its inner graphs read."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in reads(inner)]
        yield from sorted({*read, *(value.name for value in graph.output)} - own)
