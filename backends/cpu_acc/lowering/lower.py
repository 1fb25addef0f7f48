"""From a graph of fixed shapes to the steps that compute it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shoal.backends.compiler.fusion import Fused, fuse
from shoal.backends.cpu_acc.codegen.instructions import saturate
from shoal.backends.cpu_acc.codegen.kernel import Step
from shoal.backends.cpu_acc.codegen.values import F16, F32
from shoal.backends.cpu_acc.codegen.views import Allocation, constant_view
from shoal.backends.cpu_acc.kernels.epilogue import elementwise
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import apply, copy
from shoal.backends.cpu_acc.kernels.movement import wanted_places
from shoal.backends.cpu_acc.lowering.steps import Steps
from shoal.backends.cpu_acc.lowering.support import RULES, Computes, Moves
from shoal.graph.ir import Graph, Node, Tensor

_LONGEST_EPILOGUE = 6  # each node is generated once for every register of a tile


class Lowered(NamedTuple):
    steps: list[Step]
    arguments: list[Allocation]  # the graph's inputs, and then its outputs
    flushes: bool  # whether subnormal results may become zero
    has_winograd: bool


def lower(graph: Graph, schedule: Steps) -> Lowered:
    inputs, outputs = (
        [Allocation("argument", np.empty(tensor.dims, tensor.dtype)) for tensor in tensors]
        for tensors in (graph.inputs, graph.outputs)
    )
    schedule.views |= {t.name: buffer.whole for t, buffer in zip(graph.inputs, inputs, strict=True)}
    schedule.homes |= {t.name: b.whole for t, b in zip(graph.outputs, outputs, strict=True)}
    for node in reversed(graph.nodes):
        if isinstance(RULES.get(type(node.op)), Moves):
            for tensor, place in wanted_places(schedule, node):
                schedule.homes.setdefault(tensor.name, place)
    for group in fuse(graph, _joins):
        schedule.nodes = tuple(node.name for node in group.nodes)
        _lower_group(schedule, group)
    for tensor, buffer in zip(graph.outputs, outputs, strict=True):
        producer = graph.producers.get(tensor.name)
        schedule.nodes = (producer.name,) if producer else ()
        copy(schedule, schedule.read(tensor), buffer.whole)
    flushes = not any(map(_has_subnormal_number, graph.nodes))
    return Lowered(schedule.steps, inputs + outputs, flushes, schedule.has_winograd)


def _has_subnormal_number(node: Node) -> bool:
    """Such as the epsilon in `log(x + 1e-40)`. Among many weights, one is of no consequence."""
    scalars = [t.value.item() for t in node.inputs if t.value is not None and t.size == 1]
    numbers = (n for n in (*scalars, *vars(node.op).values()) if isinstance(n, float))
    return any(0 < abs(number) < 2.0**-126 for number in numbers)


def _joins(group: Sequence[Node], node: Node) -> bool:
    return (
        type(node.op) not in RULES
        and not isinstance(RULES.get(type(group[0].op)), Moves)
        and len(group) <= _LONGEST_EPILOGUE
        and not _is_empty(group[0])
    )


def _is_empty(node: Node) -> bool:
    return any(not tensor.size for tensor in node.inputs + node.outputs)


def _lower_group(schedule: Steps, group: Fused) -> None:
    head, rule = group.head, RULES.get(type(group.head.op))
    if not any(t.size for t in head.outputs) or (_is_empty(head) and not isinstance(rule, Moves)):
        # Nothing, or a sum or the like of nothing: no value of an input can matter.
        results = head.evaluate(*(_any_value(tensor) for tensor in head.inputs))
        schedule.views |= {
            t.name: constant_view(r) for t, r in zip(head.outputs, results, strict=True)
        }
    elif isinstance(rule, Moves):
        rule.lower(schedule, head)
    elif isinstance(rule, Computes):
        rule.lower(schedule, head, _epilogue(schedule, group.epilogue, head.output))
    elif not group.epilogue and elementwise.only_flips(head):
        x = schedule.read(head.inputs[0])
        retyped = x.map(lambda array: array.view(head.output.dtype))
        schedule.views[head.output.name] = replace(retyped, flipped=not x.flipped)
    else:
        first = max(head.inputs, key=lambda tensor: tensor.size)
        apply(
            schedule, schedule.read(first), _epilogue(schedule, group.nodes, first, is_stored=True)
        )


def _any_value(tensor: Tensor) -> np.ndarray:
    return np.zeros(tensor.dims, tensor.dtype) if tensor.value is None else tensor.value


def _epilogue(
    schedule: Steps, nodes: Sequence[Node], carried: Tensor, is_stored: bool = False
) -> Epilogue:
    epilogue = Epilogue(schedule.write(nodes[-1].output if nodes else carried))
    for node in nodes:
        # A value that skips memory must still become what memory would have made of it.
        if not is_stored and carried.dtype == F16:
            epilogue.stages.append(lambda _, value: value.to(F16).to(F32))
        elif not is_stored and carried.quantization and (dtype := carried.dtype).itemsize < 4:
            epilogue.stages.append(lambda _, value, dtype=dtype: saturate(value, dtype))  # type: ignore[misc]
        elementwise.append(schedule, epilogue, node, carried)
        carried, is_stored = node.output, False
    return epilogue
