"""From a graph of fixed or symbolic shapes to the steps that compute it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shoal.backends.compiler.fusion import Fused, fuse
from shoal.backends.cpu_acc.codegen.kernel import Step
from shoal.backends.cpu_acc.codegen.layout import empty
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F16, F32
from shoal.backends.cpu_acc.codegen.views import Allocation, TensorView, constant_view
from shoal.backends.cpu_acc.kernels.dynamic_range import integer_layer, integer_layers
from shoal.backends.cpu_acc.kernels.epilogue import elementwise
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import apply, copy
from shoal.backends.cpu_acc.kernels.movement import input_destinations
from shoal.backends.cpu_acc.lowering.halves import halved_tensors
from shoal.backends.cpu_acc.lowering.support import RULES, Computes, Moves, Nests
from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.shapes.symbolic import example, same
from shoal.graph.weights import evict

_LONGEST_EPILOGUE = 6  # each node is generated once for every register of a tile


class Lowered(NamedTuple):
    steps: list[Step]
    arguments: list[Allocation]  # the graph's inputs, then its tables, and then its outputs
    flushes: bool  # whether subnormal results may become zero
    may_overflow: bool  # with Winograd or halves, a step may fail with OUT_OF_RANGE


def lower(graph: Graph, steps: Steps, halves: Collection[Node] = ()) -> Lowered:
    """`halves` are the nodes that work in half precision."""
    steps.halved = halved_tensors(graph, halves)
    inputs, outputs = (
        [Allocation("argument", empty(tensor.dims, tensor.dtype)) for tensor in tensors]
        for tensors in (graph.inputs, graph.outputs)
    )
    _lower_graph(steps, graph, [b.whole for b in inputs], [b.whole for b in outputs], halves)
    flushes = not any(map(_has_subnormal_number, graph.walk()))
    arguments = [*inputs, *(table.buffer for table in steps.tables), *outputs]
    return Lowered(steps.in_order, arguments, flushes, steps.may_overflow or bool(halves))


def _lower_graph(
    steps: Steps,
    graph: Graph,
    inputs: Sequence[TensorView],
    outputs: Sequence[TensorView],
    halves: Collection[Node] = (),
) -> None:
    steps.views |= {t.name: view for t, view in zip(graph.inputs, inputs, strict=True)}
    steps.destinations |= {t.name: view for t, view in zip(graph.outputs, outputs, strict=True)}
    for node in reversed(graph.nodes):
        if isinstance(RULES.get(type(node.op)), Moves):
            for tensor, place in input_destinations(steps, node):
                if place.dtype == steps.dtype(tensor):
                    steps.destinations.setdefault(tensor.name, place)
    roundings = integer_layers(graph, steps.target)
    reads = [t for node in graph.nodes if node not in roundings for t in node.inputs]
    wanted = {tensor.name for tensor in (*reads, *graph.outputs)}
    for group in fuse(graph, partial(_joins, halves)):
        head, steps.nodes = group.head, tuple(node.name for node in group.nodes)
        steps.floats = F16 if head in halves else F32
        if rounding := roundings.get(head):
            steps.nodes = (rounding.name, *steps.nodes)
            integer_layer(steps, head, rounding, _epilogue(steps, group.epilogue, head.output))
        elif head not in roundings.values() or head.output.name in wanted:
            _lower_group(steps, group)
        evict(*(tensor.value for node in group.nodes for tensor in node.inputs))
    steps.floats = F32
    for tensor, view in zip(graph.outputs, outputs, strict=True):
        producer = graph.producers.get(tensor.name)
        steps.nodes = (producer.name,) if producer else ()
        copy(steps, steps.read(tensor), view)


def _has_subnormal_number(node: Node) -> bool:
    """Such as the epsilon in `log(x + 1e-40)`. Among many weights, one is of no consequence."""
    scalars = [t.value.item() for t in node.inputs if t.value is not None and t.size == 1]
    numbers = (n for n in (*scalars, *vars(node.op).values()) if isinstance(n, float))
    return any(0 < abs(number) < 2.0**-126 for number in numbers)


def _joins(halves: Collection[Node], group: Sequence[Node], node: Node) -> bool:
    return (
        type(node.op) not in RULES
        and not isinstance(RULES.get(type(group[0].op)), Moves | Nests)
        and len(group) <= _LONGEST_EPILOGUE
        and not _is_empty(group[0])
        and (node in halves) == (group[0] in halves)
    )


def _is_empty(node: Node) -> bool:
    return any(not tensor.size for tensor in node.inputs + node.outputs)


def _has_no_work(node: Node) -> bool:
    if node.op.moves_data:  # its loops take sizes that turn out to be zero
        return all(same(tensor.size, 0) for tensor in node.outputs)
    if isinstance(RULES.get(type(node.op)), Moves):
        return not any(tensor.size for tensor in node.outputs)
    return _is_empty(node)


def _lower_group(steps: Steps, group: Fused) -> None:
    head, rule = group.head, RULES.get(type(group.head.op))
    if isinstance(rule, Nests):
        rule.lower(steps, head, _lower_graph)
    elif _has_no_work(head) and not any(tensor.size for tensor in head.outputs):
        nothing = (constant_view(0, t.dtype).broadcast(t.dims) for t in head.outputs)
        steps.views |= zip((tensor.name for tensor in head.outputs), nothing, strict=True)
    elif _has_no_work(head):
        # A sum or the like of nothing: no value of an input can matter.
        results = head.evaluate(*(_any_value(tensor) for tensor in head.inputs))
        steps.views |= {
            t.name: constant_view(r) for t, r in zip(head.outputs, results, strict=True)
        }
    elif isinstance(rule, Moves):
        rule.lower(steps, head)
    elif isinstance(rule, Computes):
        rule.lower(steps, head, _epilogue(steps, group.epilogue, head.output))
    elif not group.epilogue and elementwise.only_flips(head):
        x = steps.read(head.inputs[0])
        retyped = x.map(lambda array: array.view(head.output.dtype))
        steps.views[head.output.name] = replace(retyped, flipped=not x.flipped)
    else:
        first = max(
            elementwise.varying(head) or head.inputs, key=lambda tensor: example(tensor.size)
        )
        apply(steps, steps.read(first), _epilogue(steps, group.nodes, first, is_stored=True))


def _any_value(tensor: Tensor) -> np.ndarray:
    if tensor.partial:
        return np.array(tensor.partial, tensor.dtype).reshape(tensor.dims)
    return np.zeros(tensor.dims, tensor.dtype) if tensor.value is None else tensor.value


def _epilogue(
    steps: Steps, nodes: Sequence[Node], carried: Tensor, is_stored: bool = False
) -> Epilogue:
    epilogue = Epilogue(steps.write(nodes[-1].output if nodes else carried))
    for node in nodes:
        elementwise.append(steps, epilogue, node, carried, is_stored)
        carried, is_stored = node.output, False
    return epilogue
