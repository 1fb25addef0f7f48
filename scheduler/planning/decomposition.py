"""Chooses the fused nodes that are planned as their parts."""

from collections.abc import Iterable
from dataclasses import replace

from shoal.backends.host.device import SOME_PARTS, Refusals
from shoal.graph.decomposition import decompose
from shoal.graph.ir import Graph
from shoal.graph.model import Model
from shoal.graph.ops import Composite


def fused_part(graph: Graph) -> Graph:
    """The nodes to ask backends about."""
    return graph.subgraph(node for node in graph.nodes if isinstance(node.op, Composite))


def for_backends(model: Model, answers: Iterable[Refusals]) -> Model:
    """`answers` are for the `fused_part`, in order of preference.

    A node stays whole unless the first backend that takes any of it takes only some of its parts.
    """
    nodes = fused_part(model.graph).nodes
    split = [
        node
        for node, *refusals in zip(nodes, *answers, strict=True)
        if next((r for r in refusals if r in (None, SOME_PARTS)), None)
    ]
    return replace(model, graph=decompose(model.graph, split)) if split else model
