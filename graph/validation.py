"""Checks a graph before any backend turns its numbers into native code."""

import math

import numpy as np

from shoal.graph import limits, ops
from shoal.graph.errors import ModelError
from shoal.graph.ir import Graph, Node, Spec, Tensor
from shoal.graph.ops.indexing import Scatter
from shoal.graph.quantization import Quantization
from shoal.graph.shapes.inference import infer


def validate(graph: Graph, depth: int = 0) -> None:
    """Raises ModelError unless the graph is consistent, in running order and within the limits."""
    limits.NESTING.check(depth)
    limits.NODES.check(len(graph.nodes))
    for tensor in graph.tensors.values():
        try:
            _check_tensor(tensor)
        except (ModelError, ValueError) as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from error
    made = {tensor.name for tensor in graph.inputs}
    for node in graph.nodes:
        _check_made(node.inputs, made)
        _check_node(node)
        for tensor in node.outputs:
            if tensor.name in made or tensor.value is not None:
                raise ModelError(f"tensor {tensor.name!r} is made twice")
            made.add(tensor.name)
        for inner in node.op.graphs.values():
            validate(inner, depth + 1)
    _check_made(graph.outputs, made)


def _check_made(tensors: tuple[Tensor, ...], made: set[str]) -> None:
    for tensor in tensors:
        if tensor.value is None and tensor.name not in made:
            raise ModelError(f"tensor {tensor.name!r} is read before it is made")


def _check_node(node: Node) -> None:
    if not isinstance(node.name, str):
        raise ModelError(f"the node name {node.name!r} is not text")
    declared = [Spec(tensor.shape, tensor.dtype) for tensor in node.outputs]
    if infer(node.name, node.op, node.inputs) != declared:
        raise ModelError(f"node {node.name!r} does not give the outputs that it declares")
    if problem := _operand_problem(node):
        raise ModelError(f"node {node.name!r} ({node.op.kind}): {problem}")


def _operand_problem(node: Node) -> str | None:
    """What shape rules let pass, but would send a kernel to the wrong bytes."""
    op, types = node.op, [tensor.dtype for tensor in node.inputs]
    match op:
        case ops.Concat() if len(set(types)) > 1:
            return "its parts differ in type"
        case ops.Select() | Scatter() | ops.Pad() if types[isinstance(op, ops.Select)] != types[-1]:
            return "its values differ in type"
        case ops.Gather() | ops.GatherNd() | ops.GatherElements() | Scatter() if (
            types[1].kind not in "iu"
        ):
            return "its indices are not integers"
        case ops.Conv() | ops.ConvTranspose() | ops.Dense() if node.inputs[2].rank != 1:
            return "its bias is not a list"
        case ops.Conv() | ops.Pool() if (
            not isinstance(op.padding, str) and np.min(op.padding, initial=0) < 0
        ):
            return "its padding is negative"
    return None


def _check_tensor(tensor: Tensor) -> None:
    if not isinstance(tensor.name, str):
        raise ValueError("its name is not text")
    limits.RANK.check(tensor.rank)
    if not all(dim is None or _is_size(dim) for dim in tensor.shape):
        raise ValueError(f"{list(tensor.shape)} is no shape")
    limits.TENSOR_BYTES.check(tensor.least_bytes)
    value = tensor.value
    if value is not None and (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise ValueError("its value has another shape or type")
    if tensor.quantization:
        _check_quantization(tensor, tensor.quantization)


def _is_size(dim: object) -> bool:
    return isinstance(dim, int | np.integer) and not isinstance(dim, bool) and int(dim) >= 0


def _check_quantization(tensor: Tensor, quantization: Quantization) -> None:
    scales, zero_points, axis = quantization.scales, quantization.zero_points, quantization.axis
    if axis is not None and not 0 <= axis < tensor.rank:
        raise ValueError(f"it is quantised along axis {axis}, which it lacks")
    channels = 1 if axis is None else tensor.shape[axis]
    if not scales or not {len(scales), len(zero_points)} <= {1, channels}:
        raise ValueError(f"it has {len(scales)} scales for {channels} channels")
    if not all(0 <= scale < math.inf for scale in scales):
        raise ValueError("a scale is negative or not finite")
    stored = np.iinfo(tensor.dtype)
    if not stored.min <= min(zero_points) <= max(zero_points) <= stored.max:
        raise ValueError(f"a zero point does not fit {tensor.dtype}")
