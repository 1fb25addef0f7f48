"""Branches and loops. What an inner graph reads from outside becomes its last inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.importers.onnx.converters.sequences import Growing, Stacked
from shoal.graph.importers.onnx.operation import Operation, axis_of, converts
from shoal.graph.ir import Graph, Spec, Tensor
from shoal.graph.ops.control import either

Body = Callable[..., list[Any]]  # adds an inner graph's nodes to an operation, on given inputs


@converts("If")
def branch(o: Operation, condition: Tensor, then_branch: Body, else_branch: Body) -> list[Any]:
    if condition.value is not None:
        return (then_branch if condition.value.item() else else_branch)(o)
    sides = [_attempt(o, body) for body in (then_branch, else_branch)]
    working = [side for side in sides if isinstance(side, Graph)]
    if not working:
        raise ModelError(str(sides[0]))
    # Where the branches differ in rank, the node is deferred. Inside another branch or a loop,
    # that would defer all of it, so there the file's word or the first branch holds.
    o.notes.rank_may_vary |= not o.is_nested and _ranks(working[0]) != _ranks(working[-1])
    declared = [spec and len(spec.shape) for spec in o.call.declared]
    chosen = next((side for side in working if _ranks(side) == declared), working[0])
    graphs = [
        side
        if isinstance(side, Graph) and _ranks(side) == _ranks(chosen)
        else _failing(o, side, chosen)
        for side in sides
    ]
    closed, outer = _closed(*graphs)
    return o.apply_many(ops.If(*closed), condition, *outer)


def _attempt(o: Operation, body: Body) -> Graph | ModelError:
    """A branch that the shapes rule out is no fault until it is taken."""
    inner = o.nested()
    try:
        return _finished(inner, body(inner))
    except ModelError as error:
        return error


def _failing(o: Operation, side: Graph | ModelError, like: Graph) -> Graph:
    reason = "this branch gives results of another rank" if isinstance(side, Graph) else str(side)
    inner, specs = o.nested(), tuple(Spec(t.shape, t.dtype) for t in like.outputs)
    return _finished(inner, inner.apply_many(ops.Fail(reason, specs)))


def _ranks(graph: Graph) -> list[int]:
    return [tensor.rank for tensor in graph.outputs]


@converts("Loop")
def loop(
    o: Operation, trips: Tensor | None = None, going: Tensor | None = None, *state: Any, body: Body
) -> list[Any]:
    """A sequence that starts empty, and gains one item each time, becomes a stacked output."""
    tensors = [value for value in state if isinstance(value, Tensor)]
    lists = {
        at: Growing(object()) for at, value in enumerate(state) if not isinstance(value, Tensor)
    }
    if any(len(state[at]) for at in lists):
        raise UnsupportedUse("a sequence in its state must start empty")

    def step(inner: Operation, count: Tensor, still: Tensor, *current: Tensor) -> list[Tensor]:
        given = iter(current)
        values = [lists[at] if at in lists else next(given) for at in range(len(state))]
        onward, *results = body(inner, count, still, *values)
        kept = [value for at, value in enumerate(results) if at not in lists]
        return [
            onward if going else still,
            *kept,
            *(_appended(lists[at], results[at]) for at in lists),
        ]

    trips = trips or o.constant(np.iinfo(np.int64).max)
    results: list[Any] = _looped(o, trips, going or o.constant(True), tensors, step)
    stacks = [Stacked(results.pop()) for _ in lists]
    for at in lists:
        results.insert(at, stacks.pop())
    return results


def _appended(old: Growing, items: object) -> Tensor:
    if not (isinstance(items, Growing) and items.start is old.start and len(items.added) == 1):
        raise UnsupportedUse("a sequence in its state must gain one item each time")
    return items.added[0]


@converts("Scan")
def scan(
    o: Operation,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if o.call.opset < 9:
        raise UnsupportedUse("the form with a batch axis is not supported")
    if not {*scan_input_directions, *scan_output_directions} <= {0, 1}:
        raise UnsupportedUse("a direction is neither 0 nor 1")

    def turned(x: Tensor, directions: Sequence[int], at: int) -> Tensor:
        return o.cut(x, 0, -1, np.iinfo(np.int64).min, -1) if directions and directions[at] else x

    def axis(x: Tensor, axes: Sequence[int], at: int) -> int:
        return axis_of(axes[at] if axes else 0, x.rank)

    state = inputs[:-num_scan_inputs]
    scanned = [
        turned(o.move_axis(x, axis(x, scan_input_axes, at), 0), scan_input_directions, at)
        for at, x in enumerate(inputs[-num_scan_inputs:])
    ]

    def step(inner: Operation, count: Tensor, still: Tensor, *current: Tensor) -> list[Tensor]:
        return [
            still,
            *body(inner, *current, *(inner.apply(ops.Gather(), x, count) for x in scanned)),
        ]

    results = _looped(o, o.size(scanned[0], 0), o.constant(True), state, step)
    return results[: len(state)] + [
        o.move_axis(turned(y, scan_output_directions, at), 0, axis(y, scan_output_axes, at))
        for at, y in enumerate(results[len(state) :])
    ]


def _looped(
    o: Operation, trips: Tensor, going: Tensor, state: Sequence[Tensor], step: Body
) -> list[Tensor]:
    """The body is converted again, on looser shapes, until it keeps the shapes of the state."""
    specs = [Spec(tensor.shape, tensor.dtype) for tensor in state]
    while True:
        inner = o.nested(is_repeated=True)
        count = inner.input(inner.fresh_name("iteration"), (), np.int64)
        still = inner.input(inner.fresh_name("condition"), (), bool)
        current = [inner.input(inner.fresh_name("state"), *spec) for spec in specs]
        given = zip(current, state, strict=True)
        o.notes.halves.update([new.name for new, old in given if old.name in o.notes.halves])
        graph = _finished(inner, step(inner, count, still, *current))
        pairs = list(zip(current, graph.outputs[1 : 1 + len(state)], strict=True))
        if any(old.rank != new.rank for old, new in pairs):
            raise UnsupportedUse("the rank of its state changes")
        settled, specs = specs, [either(*pair) for pair in pairs]
        if specs == settled:
            (closed,), outer = _closed(graph)
            return o.apply_many(ops.Loop(closed, len(state)), trips, going, *state, *outer)


def _finished(inner: Operation, results: Sequence[Any]) -> Graph:
    if not all(isinstance(result, Tensor) for result in results):
        raise UnsupportedUse("an inner graph gives something other than tensors")
    return inner.finish({inner.fresh_name("result"): result for result in results})


def _closed(*graphs: Graph) -> tuple[list[Graph], tuple[Tensor, ...]]:
    """The graphs, all with the same further inputs: every outer tensor that one of them reads."""
    outer = {
        name: tensor
        for graph in graphs
        for name, tensor in graph.tensors.items()
        if tensor.value is None and name not in graph.producers and tensor not in graph.inputs
    }
    return [replace(g, inputs=(*g.inputs, *outer.values())) for g in graphs], tuple(outer.values())
