"""Expands sparse weights.

A sparse tensor is a tree with one level for each axis, and one more for each axis that is cut
into blocks. A level is dense, or lists the children of each parent as in a CSR matrix.
"""

import math

import numpy as np

from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.flatbuffer import Table, integers
from shoal.graph.ir import Array
from shoal.graph.limits import TENSOR_BYTES


def densify(values: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    order = integers(sparsity.traversal_order)
    blocked = integers(sparsity.block_map)
    levels = list(sparsity.dim_metadata)
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise ModelError("its sparse levels do not fit its shape")

    # Of each axis, then of each block: its size, and the dense distance between its entries.
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(blocked, rank):
        size = levels[order.index(block)].dense_size
        if not 0 <= axis < rank or size < 1 or sizes[axis] % size:
            raise ModelError("its sparse blocks do not fit its shape")
        sizes.append(size)
        strides.append(strides[axis])
        sizes[axis] //= size
        strides[axis] *= size

    TENSOR_BYTES.check(math.prod(shape) * values.itemsize)
    listed = [_listed(level) for level in levels]
    # Dense levels end in the values or in a level's list, so the file bounds them too.
    most = max([values.size, *(counts.size for counts, _ in filter(None, listed))])
    positions = np.zeros(1, np.int64)
    for level, axis, lists in zip(levels, order, listed, strict=True):
        parents, size = len(positions), sizes[axis]
        if not lists and (level.dense_size != size or parents * size > most):
            raise ModelError("a sparse level does not fit its shape")
        counts, children = lists or (np.full(parents, size), np.tile(np.arange(size), parents))
        if counts.size != parents or ((children < 0) | (children >= size)).any():
            raise ModelError("its sparse indices do not fit its shape")
        positions = np.repeat(positions, counts) + children * strides[axis]
    if values.size < positions.size:
        raise ModelError(f"it has {values.size} values for {positions.size} sparse positions")
    dense = np.zeros(shape, values.dtype)
    dense.flat[positions] = values[: positions.size]
    return dense


def _listed(level: Table) -> tuple[Array, Array] | None:
    """How many children each parent has, and the index of each child. None for a dense level."""
    if level.format == "DENSE":
        return None
    counts = np.diff(_indices(level.array_segments))
    children = _indices(level.array_indices)
    if (counts < 0).any() or counts.sum() != children.size:
        raise ModelError("its sparse segments do not fit its indices")
    return counts, children


def _indices(table: Table | None) -> Array:
    if table is None or table.is_empty:
        raise ModelError("its sparse indices are missing")
    return np.asarray(table.values, np.int64)
