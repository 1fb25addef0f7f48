"""Finds operands that can be read where they lay before they were sliced and transposed."""

from typing import NamedTuple

import numpy as np

from shoal.backends.gpu_acc.kernels.indexing import lanes_for, strides_of
from shoal.graph import ops
from shoal.graph.ir import Array, Graph, Node, Tensor

_MOVES = (ops.Transpose, ops.Slice, ops.Split, ops.Gather, ops.BroadcastTo)


class Strided(NamedTuple):
    """A tensor as elements of `source`. Those along its last axis are neighbours there."""

    source: Tensor
    origin: int
    strides: tuple[int, ...]  # zero along an axis of size 1

    def broadcast(self, rank: int) -> tuple[int, ...]:
        return (0,) * (rank - len(self.strides)) + self.strides


def strided(graph: Graph, tensor: Tensor) -> Strided:
    """In the earliest tensor in which it is evenly spaced, with its vectors aligned."""
    strides = (
        step * (dim > 1) for dim, step in zip(tensor.dims, strides_of(tensor.dims), strict=True)
    )
    found, places, dims = Strided(tensor, 0, tuple(strides)), None, tensor.dims
    while (node := graph.producers.get(tensor.name)) and _only_moves(node, tensor):
        if not isinstance(node.op, ops.View):
            sources = moved_indices(node, tensor)
            places = sources.reshape(dims) if places is None else sources.ravel()[places]
        tensor = node.inputs[0]
        if places is not None:
            found = _evenly_spaced(tensor, places) or found
    return found


def flat_indices(tensor: Tensor) -> Array:
    return np.arange(tensor.size, dtype=np.int32).reshape(tensor.dims)


def moved_indices(node: Node, output: Tensor, *operands: Array) -> Array:
    """The operator, applied in NumPy to the flat indices, gives the source of each element."""
    x, *constants = node.inputs
    moved = node.op.evaluate(node, flat_indices(x), *(operands or (t.constant for t in constants)))
    return np.reshape(
        moved[node.outputs.index(output)] if len(node.outputs) > 1 else moved, output.dims
    )


def _only_moves(node: Node, output: Tensor) -> bool:
    is_known = all(tensor.value is not None for tensor in node.inputs[1:])
    is_move = isinstance(node.op, ops.View) or (type(node.op) in _MOVES and is_known)
    return is_move and node.inputs[0].quantization == output.quantization


def _evenly_spaced(source: Tensor, places: Array) -> Strided | None:
    origin, dims = int(places.flat[0]), places.shape
    strides = tuple(
        int(places.flat[step]) - origin if dim > 1 else 0
        for dim, step in zip(dims, strides_of(dims), strict=True)
    )
    steps = np.ix_(*(np.arange(dim) * stride for dim, stride in zip(dims, strides, strict=True)))
    is_aligned = not any(n % lanes_for(dims[-1]) for n in (origin, source.size, *strides[:-1]))
    is_even = strides[-1] == 1 and is_aligned and np.array_equal(sum(steps, start=origin), places)
    return Strided(source, origin, strides) if is_even else None
