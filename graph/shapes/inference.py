"""What can be told of a node's outputs before it runs: their shapes, and sometimes their values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.ir import Array, Known, Node, Op, Shape, Spec, Tensor
from shoal.graph.limits import RANK
from shoal.graph.ops.control import Control
from shoal.graph.shapes.inner_graphs import fitted
from shoal.graph.shapes.sizes import known_when_bound, partial_entries
from shoal.graph.shapes.symbolic import is_symbolic, same_shape
from shoal.graph.weights import evict, spilled

# Past these bytes a fold may not add elements, or a few bytes of constants could fill the memory.
FOLD_GROWTH_LIMIT = 64 << 20


def infer(name: str, op: Op, inputs: Sequence[Tensor]) -> list[Spec]:
    try:
        result = op.infer(*inputs)
    except MISFITS as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
        raise ModelError(f"node {name!r} cannot take shapes {shapes}: {error}") from error
    specs = [result] if isinstance(result, Spec) else result
    if any(len(spec.shape) > RANK.value for spec in specs):
        raise ModelError(f"node {name!r} is {RANK.refusal(RANK.value)}")
    return specs


def rebuilt(node: Node, inputs: Sequence[Tensor]) -> Node:
    """The node on other inputs. Its outputs keep their names and quantisation."""
    if isinstance(node.op, Control):
        node = replace(node, op=fitted(node.op, inputs, rebuilt))
    specs = zip(node.outputs, infer(node.name, node.op, inputs), strict=True)
    # Tensors that stay the same stay the same objects, so that their readers need no rebuilding.
    outputs = tuple(
        old
        if same_shape(spec.shape, old.shape) and spec.dtype == old.dtype
        else Tensor(old.name, *spec, old.quantization)
        for old, spec in specs
    )
    return analysed(Node(node.name, node.op, tuple(inputs), outputs, node.origins))


def is_folded(node: Node) -> bool:
    return any(tensor.value is not None for tensor in node.outputs)


def analysed(node: Node) -> Node:
    """The node with all that is known of its outputs: their values, if it folds."""
    if _is_foldable(node):
        outputs = list(map(_with_value, node.outputs, _evaluated(node)))
    elif (entries := partial_entries(node)) is not None and _are_numbers(entries):
        value = np.array(entries, node.output.dtype).reshape(node.output.dims)
        outputs = [_with_value(node.output, value)]
    else:
        outputs = [_with_knowledge(t, known_when_bound(node, t), entries) for t in node.outputs]
    return Node(node.name, node.op, node.inputs, tuple(outputs), node.origins)


def _are_numbers(entries: Shape) -> bool:
    return None not in entries and not is_symbolic(*entries)


def _is_foldable(node: Node) -> bool:
    if not node.op.foldable or any(tensor.value is None for tensor in node.inputs):
        return False
    if sum(tensor.least_bytes for tensor in node.outputs) <= FOLD_GROWTH_LIMIT:
        return True
    made = sum(tensor.least_bytes // tensor.dtype.itemsize for tensor in node.outputs)
    return made <= max((tensor.size for tensor in node.inputs), default=0)


def _evaluated(node: Node) -> list[Array]:
    try:
        values = list(map(spilled, node.evaluate(*(t.constant for t in node.inputs))))
    except MISFITS as error:
        raise ModelError(f"node {node.name!r} ({node.op.kind}): {error}") from error
    evict(*(tensor.value for tensor in node.inputs))
    return values


def _with_value(tensor: Tensor, value: Array) -> Tensor:
    return Tensor(tensor.name, value.shape, tensor.dtype, tensor.quantization, value, Known.VALUE)


def _with_knowledge(tensor: Tensor, known: Known, partial: Shape | None) -> Tensor:
    if tensor.known is known and same_shape(tensor.partial or (), partial or ()):
        return tensor
    return Tensor(
        tensor.name, tensor.shape, tensor.dtype, tensor.quantization, None, known, partial
    )
