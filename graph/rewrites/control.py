"""Tells inner graphs what is known outside them: the shapes of their inputs, and constants."""

from collections.abc import Sequence
from dataclasses import replace

from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.errors import ModelError
from shoal.graph.ir import Graph, Known, Node, Spec, Tensor
from shoal.graph.ops.control import either, passes_on
from shoal.graph.rewriter import Replacement, Rewriter, rule


@rule(ops.If)
def fit_branches(r: Rewriter, node: Node, op: ops.If) -> Replacement:
    """A branch that the shapes rule out is no fault until it is taken."""
    condition, *arguments = node.inputs
    sides = [_attempt(graph, arguments) for graph in (op.then_branch, op.else_branch)]
    taken = sides if condition.value is None else [sides[not condition.value.item()]]
    if not (working := [side for side in taken if isinstance(side, Graph)]):
        raise ModelError(str(taken[0]))
    if all(_only_fails(side) for side in working):
        return None
    like = next(side for side in working if not _only_fails(side))
    graphs = [_as_needed(side, like, side in taken) for side in sides]
    return r.redo(node, ops.If(*graphs), condition, *_varying(arguments))


@rule(ops.Loop)
def fit_loop(r: Rewriter, node: Node, op: ops.Loop) -> Replacement:
    (trips, going), arguments = node.inputs[:2], node.inputs[2:]
    state, fixed = arguments[: op.states], arguments[op.states :]
    if not (settled := _settled(op.body, op.body.inputs[:2], state, fixed)):
        return None
    body, current = settled
    kept = _varying_state(state, current)
    is_counted = going.value is not None and bool(going.value.item()) and _stays_true(body)
    loop = ops.Loop(body, len(kept), is_counted)
    results = r.apply_many(loop, trips, going, *kept, *_varying(fixed))
    return _with_constants(current, results)


@rule(ops.While)
def fit_while(r: Rewriter, node: Node, op: ops.While) -> Replacement:
    if not (settled := _settled(op.body, (), node.inputs, ())):
        return None
    body, current = settled
    condition, kept = _attempt(op.condition, current), _varying_state(node.inputs, current)
    if not kept or isinstance(condition, ModelError):
        return None
    units = [
        new.quantization for new, t in zip(node.outputs, current, strict=True) if t.value is None
    ]
    results = r.apply_many(ops.While(condition, body), *kept, quantizations=units)
    return _with_constants(current, results)


RULES = fit_branches, fit_loop, fit_while  # they always fire, and so are for a single pass


def _attempt(graph: Graph, arguments: Sequence[Tensor]) -> Graph | ModelError:
    pairs = zip(graph.inputs, arguments, strict=True)
    inputs = [replace(new, name=old.name, quantization=old.quantization) for old, new in pairs]
    try:
        return Rewriter(graph, RULES).rebuild(inputs)
    except ModelError as error:
        return error


def _stays_true(body: Graph) -> bool:
    """Whether a `Loop`'s body gives the condition that it got, or the constant true."""
    node = body.producers.get(body.outputs[0].name)
    value = node.inputs[0].value if node and isinstance(node.op, ops.Identity) else None
    return ops.Loop(body, 0).keeps_its_condition if value is None else bool(value.item())


def _only_fails(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.Fail) for node in graph.nodes)


def _as_needed(side: Graph | ModelError, like: Graph, may_run: bool) -> Graph:
    """A branch that gives no results leaves their shapes to the other."""
    if isinstance(side, ModelError):
        reason = str(side)
    else:
        reasons = [node.op.reason for node in side.nodes if isinstance(node.op, ops.Fail)]
        if may_run and not reasons:
            return side
        reason = next(iter(reasons), "the condition rules this branch out")
    builder, specs = Builder(), tuple(Spec(t.shape, t.dtype) for t in like.outputs)
    for tensor in like.inputs:
        builder.add_input(tensor)
    units = [tensor.quantization for tensor in like.outputs]
    results = builder.apply_many(ops.Fail(reason, specs), quantizations=units)
    return builder.finish({builder.fresh_name("result"): result for result in results})


def _settled(
    body: Graph, leading: Sequence[Tensor], state: Sequence[Tensor], fixed: Sequence[Tensor]
) -> tuple[Graph, list[Tensor]] | None:
    """The body on the tightest shapes that it keeps, and its state. Constants that it only passes
    on are state no longer."""
    first = 1 if leading else 0  # a `Loop` gives its condition before its state
    olds, news = body.inputs[len(leading) :], body.outputs[first:]
    is_fixed = [passes_on(body, *pair) for pair in zip(olds[: len(state)], news, strict=False)]
    current = [
        start if stays else Tensor(start.name, start.shape, start.dtype)
        for start, stays in zip(state, is_fixed, strict=True)
    ]
    while isinstance(fitted := _attempt(body, (*leading, *current, *fixed)), Graph):
        shapes = [
            either(*pair).shape for pair in zip(current, fitted.outputs[first:], strict=False)
        ]
        if all(t.shape.count(None) == s.count(None) for t, s in zip(current, shapes, strict=True)):
            gone = {new.name for t, new in zip(current, news, strict=False) if t.value is not None}
            outputs = tuple(tensor for tensor in fitted.outputs if tensor.name not in gone)
            nodes = tuple(node for node in fitted.nodes if node.outputs[0].name not in gone)
            return Graph(fitted.inputs, outputs, nodes), current
        current = [
            t if t.shape.count(None) == s.count(None) else replace(t, shape=s, known=Known.NOTHING)
            for t, s in zip(current, shapes, strict=True)
        ]
    return None  # it may never go round


def _varying(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.value is None]


def _varying_state(state: Sequence[Tensor], current: Sequence[Tensor]) -> list[Tensor]:
    return [start for start, now in zip(state, current, strict=True) if now.value is None]


def _with_constants(current: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    rest = iter(results)
    return [*(next(rest) if tensor.value is None else tensor for tensor in current), *rest]
