"""Moves constants into the inner graphs that read them, where layers can take them as weights."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from shoal.graph import ops
from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.ops.control import passes_on
from shoal.graph.rewriter import Replacement, Rewriter, rewrite, rule
from shoal.graph.rewrites.tensor_lists import set_item
from shoal.graph.shapes.inference import rebuilt


@rule(ops.If)
def fit_branches(r: Rewriter, node: Node, _: ops.If) -> Replacement:
    (condition, *arguments), graphs = node.inputs, rebuilt(node, node.inputs).op.graphs.values()
    gone = _absorbed(arguments, *graphs)
    op = ops.If(*(replace(graph, inputs=_without(graph.inputs, gone)) for graph in graphs))
    return r.redo(node, op, condition, *_without(arguments, gone))


@rule(ops.Loop)
def fit_loop(r: Rewriter, node: Node, _: ops.Loop) -> Replacement:
    op = rebuilt(node, node.inputs).op
    assert isinstance(op, ops.Loop)
    gone = {at for at in _absorbed(node.inputs, op.body) if at >= 2 + op.states}
    body = replace(op.body, inputs=_without(op.body.inputs, gone))
    return r.redo(node, replace(op, body=body), *_without(node.inputs, gone))


@rule(ops.While)
def fit_while(r: Rewriter, node: Node, op: ops.While) -> Replacement:
    """TFLite hands weights round as state."""
    op = replace(op, body=rewrite(op.body, [set_item]))
    condition, body = rebuilt(replace(node, op=op), node.inputs).op.graphs.values()
    pairs = enumerate(zip(op.body.inputs, op.body.outputs, strict=True))
    fixed = {at for at, pair in pairs if passes_on(op.body, *pair)}
    gone = _absorbed(node.inputs, condition, body) & fixed
    if len(gone) == len(node.inputs):
        return None
    condition = replace(condition, inputs=_without(condition.inputs, gone))
    body = Graph(_without(body.inputs, gone), _without(body.outputs, gone), body.nodes)
    kept = replace(node, outputs=_without(node.outputs, gone))
    results = iter(r.redo(kept, ops.While(condition, body), *_without(node.inputs, gone)))
    return [tensor if at in gone else next(results) for at, tensor in enumerate(node.inputs)]


RULES = fit_branches, fit_loop, fit_while  # they always fire, and so are for a single pass


def _absorbed(arguments: Sequence[Tensor], *graphs: Graph) -> set[int]:
    """The places of the constants that no graph reads as an input any longer."""
    return {
        at
        for at, tensor in enumerate(arguments)
        if tensor.value is not None
        if not any(g.inputs[at].name in g.consumers or g.inputs[at] in g.outputs for g in graphs)
    }


def _without(tensors: Sequence[Tensor], places: Collection[int]) -> tuple[Tensor, ...]:
    return tuple(tensor for at, tensor in enumerate(tensors) if at not in places)
