"""Operators that only move elements."""

import math
from itertools import accumulate

import numpy as np

from shoal.backends.compiler.operands import are_constant_when_bound
from shoal.backends.gpu_acc.kernels.code import (
    ClCode,
    ClPointer,
    literal,
    register_type,
    vector_type,
)
from shoal.backends.gpu_acc.kernels.elementwise import channels_of, per_element
from shoal.backends.gpu_acc.kernels.indexing import coordinate, lanes_for, offset, strides_of
from shoal.backends.gpu_acc.kernels.kernel import ClKernel
from shoal.backends.gpu_acc.storage import INDEX_ERROR
from shoal.backends.gpu_acc.strided import moved_indices
from shoal.graph import ops
from shoal.graph.ir import Array, Node

KINDS = (
    *(ops.Transpose, ops.Slice, ops.Split, ops.Pad, ops.Tile, ops.BroadcastTo),
    *(ops.DepthToSpace, ops.SpaceToDepth),
)
GATHERS = (ops.Gather, ops.GatherNd)

MAX_INPUTS = 64  # OpenCL promises a kernel only 1024 bytes of parameters
_FILL = -1


def refusal(node: Node) -> str | None:
    is_known = are_constant_when_bound(*node.inputs[1:])
    return None if is_known else f"its {node.op.kind} needs constants after the first input"


def generate(code: ClCode) -> ClKernel:
    node = code.node
    operands = [tensor.constant for tensor in node.inputs[1:]]
    fill = 0
    if isinstance(node.op, ops.Pad):
        fill, operands[-1] = operands[-1].item(), np.array(_FILL)
    return per_element(code, rearranged(code, moved_indices(node, code.result, *operands), fill))


def rearranged(code: ClCode, sources: Array, fill: float = 0) -> list[str]:
    """Reads the elements of the first input at these flat indices. `_FILL` marks padding."""
    x, sources = code.node.inputs[0], np.atleast_1d(sources)
    pointer, kind, dims = code.pointer(x), register_type(x.dtype), sources.shape
    width = 4 if dims[-1] % 4 == x.size % 4 == 0 and _is_vectorizable(sources) else 1
    outside = f"({vector_type(kind, width)}){literal(fill, x.dtype)}"
    if sources.max() == _FILL:
        return code.split(kind, outside, width)
    first, last = (
        np.unravel_index(position, dims) for position in np.flatnonzero(sources != _FILL)[[0, -1]]
    )
    box = [slice(int(low), int(high) + 1) for low, high in zip(first, last, strict=True)]
    value = pointer.load(_source_index(code, pointer, sources, box), width)
    tests = [
        f"{coordinate('at', dims, axis)} - {span.start} < {span.stop - span.start}"
        for axis, span in enumerate(box)
        if span != slice(0, dims[axis])
    ]
    return code.split(
        kind, f"{' && '.join(tests)} ? {value} : {outside}" if tests else value, width
    )


def _is_vectorizable(sources: Array) -> bool:
    fours = sources.reshape(-1, 4)
    aligned = fours[:, :1] // 4 * 4 + np.arange(4)
    return bool((fours == np.where(fours[:, :1] == _FILL, _FILL, aligned)).all())


def _source_index(code: ClCode, pointer: ClPointer, sources: Array, box: list[slice]) -> str:
    """A sum with a stride or a small table for each axis. Failing that, one table of it all."""
    dims, inner = sources.shape, sources[*box]
    origin = int(inner.flat[0])
    steps = [
        np.moveaxis(inner, axis, -1)[(0,) * (len(dims) - 1)] - origin for axis in range(len(dims))
    ]
    if not np.array_equal(sum(np.ix_(*steps), start=origin), inner):
        item = offset("at", dims, [0] * len(dims), pointer.item_stride)
        return f"{item} + {code.table(sources).load(f'at % {sources.size}')}"
    strides, tables = [], []
    for axis, (along, span) in enumerate(zip(steps, box, strict=True)):
        stride = int(along[1]) if len(along) > 1 else 0
        if not np.array_equal(along, np.arange(len(along)) * stride):
            tables.append(code.table(along).load(f"{coordinate('at', dims, axis)} - {span.start}"))
            stride = 0
        strides.append(stride)
        origin -= span.start * stride
    return " + ".join([offset("at", dims, strides, pointer.item_stride), str(origin), *tables])


def concat_refusal(node: Node) -> str | None:
    return f"it joins at most {MAX_INPUTS} tensors" if len(node.inputs) > MAX_INPUTS else None


def concat(code: ClCode) -> ClKernel:
    assert isinstance(code.node.op, ops.Concat)
    axis, kind = code.node.op.axis, register_type(code.node.output.dtype)
    parts = [tensor for tensor in code.node.inputs if tensor.size]
    width = min(lanes_for(channels_of(part)) for part in parts)
    lengths = [math.prod(part.dims[axis:]) for part in parts]
    dims = (code.result.size // sum(lengths), sum(lengths))
    place = code.let("uint", coordinate("at", dims, 1))
    choices = []
    for part, length, end in zip(parts, lengths, accumulate(lengths), strict=True):
        pointer = code.pointer(part)
        index = f"{offset('at', dims, (length, 0), pointer.item_stride)} + {place} - {end - length}"
        test = f"{place} < {end} ? " if end < dims[1] else ""
        choices.append(test + pointer.load(index, width))
    return per_element(code, code.split(kind, " : ".join(choices), width))


def gather_refusal(node: Node) -> str | None:
    return None if node.inputs[1].dtype.kind in "iu" else "its indices must be integers"


def gather(code: ClCode) -> ClKernel:
    op, (x, indices) = code.node.op, code.node.inputs
    assert isinstance(op, GATHERS)
    if indices.value is not None:
        return generate(code)
    axis, depth = (op.axis, 1) if isinstance(op, ops.Gather) else (op.batch_dims, indices.dims[-1])
    indexed, inner = x.dims[axis : axis + depth], math.prod(x.dims[axis + depth :])
    batches, span = math.prod(x.dims[: op.batch_dims]), math.prod(indexed) * inner
    outer, picks = math.prod(x.dims[op.batch_dims : axis]), indices.size // batches // depth
    dims = (batches, outer, picks, inner)
    data, points = code.pointer(x), code.pointer(indices)
    point = offset("at", dims, (picks * depth, 0, depth, 0), points.item_stride)
    terms = [offset("at", dims, (outer * span, span, 0, 1), data.item_stride)]
    for position, (size, stride) in enumerate(zip(indexed, strides_of(indexed), strict=True)):
        index = _checked(code, points.load(f"{point} + {position}"), size)
        terms.append(f"{index} * {stride * inner}")
    width = min(lanes_for(inner), lanes_for(channels_of(code.result)))
    return per_element(code, code.load(data, " + ".join(terms), width))


def gather_elements(code: ClCode) -> ClKernel:
    op, (x, indices) = code.node.op, code.node.inputs
    assert isinstance(op, ops.GatherElements)
    data, strides = code.pointer(x), strides_of(x.dims)
    index = _checked(code, code.operand(indices, 1)[0], x.dims[op.axis])
    step, strides[op.axis] = strides[op.axis], 0
    start = offset("at", indices.dims, strides, data.item_stride)
    return per_element(code, code.load(data, f"{start} + {index} * {step}", 1))


def _checked(code: ClCode, given: str, size: int) -> str:
    """An index out of range reads the first element instead, and fails the batch."""
    index = code.let("long", given)
    fits = code.let("bool", f"{index} >= -{size} && {index} < {size}")
    code.add(f"if (!{fits}) atomic_or({code.pointer(INDEX_ERROR).name}, 1);")
    return f"(uint)({fits} ? {index} + ({index} < 0) * {size} : 0)"
