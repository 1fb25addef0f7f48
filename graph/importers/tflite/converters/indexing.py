"""Operators that read, write or search by index."""

from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.composer import Composer
from shoal.graph.importers.tflite.operation import (
    Operation,
    converts,
    expect_integers,
    expect_same_type,
    expect_symmetric,
    resolve_axis,
)
from shoal.graph.ir import Tensor

_SEGMENT_REDUCTIONS: dict[str, Any] = {
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_SUM": "add",
}


@converts("GATHER")
def gather(op: Operation, x: Tensor, indices: Tensor) -> Tensor:
    expect_integers(indices)
    options = op.options("GatherOptions")
    batch_dims = options.batch_dims + indices.rank * (options.batch_dims < 0)
    return op.apply(ops.Gather(resolve_axis(options.axis, x.rank), batch_dims), x, indices)


@converts("GATHER_ND")
def gather_nd(op: Operation, x: Tensor, indices: Tensor) -> Tensor:
    expect_integers(indices)
    return op.apply(ops.GatherNd(), x, indices)


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(op: Operation, indices: Tensor, table: Tensor) -> Tensor:
    """A quantised table stays small: only the rows that are taken become floats."""
    expect_integers(indices)
    b, units = op.builder, table.quantization
    if not units or op.output.dtype == table.dtype:
        return b.apply(ops.Gather(), table, indices)
    expect_symmetric(units)
    rows = b.cast(b.apply(ops.Gather(), b.relabel(table, None), indices), np.int8)
    scales = b.constant(units.broadcast(table.rank)[0])
    if units.axis == 0:
        scales = b.apply(ops.Gather(), scales, indices)
    return b.apply(ops.Mul(), b.cast(rows, np.float32), scales)


@converts("SCATTER_ND")
def scatter_nd(op: Operation, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    expect_integers(indices)
    return op.apply(
        ops.ScatterNd("add"), op.builder.full(0, updates.dtype, shape), indices, updates
    )


@converts("SPARSE_TO_DENSE")
def sparse_to_dense(
    op: Operation, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor
) -> Tensor:
    expect_integers(indices)
    expect_same_type(values, default)
    b = op.builder
    points = indices if indices.rank == 2 else b.reshape(indices, -1, 1)
    values = b.apply(ops.BroadcastTo(), values, b.size(points, 0))
    dense = b.apply(ops.BroadcastTo(), b.reshape(default), b.sizes(shape))
    return b.apply(ops.ScatterNd(), dense, points, values)


@converts("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(op: Operation, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """The starts are moved as far as it takes for the update to fit."""
    expect_same_type(x, update)
    b = op.builder
    room = b.apply(ops.Sub(), b.shape(x), b.shape(update))
    starts = b.apply(ops.Minimum(clamp=(0, np.inf)), b.sizes(starts), room)
    offsets = b.apply(ops.NonZero(), b.full(True, bool, b.shape(update)))
    return b.apply(ops.ScatterNd(), x, b.apply(ops.Add(), offsets, starts), b.reshape(update, -1))


@converts("SEGMENT_SUM")
def segment_sum(op: Operation, x: Tensor, segments: Tensor) -> Tensor:
    b = op.builder
    last = b.apply(ops.ReduceMax((0,)), b.sizes(-1, segments))
    return _by_segment(b, "add", x, segments, b.compute(ops.Add(), last, 1))


@converts(*_SEGMENT_REDUCTIONS)
def unsorted_segments(op: Operation, x: Tensor, segments: Tensor, count: Tensor) -> Tensor:
    return _by_segment(op.builder, _SEGMENT_REDUCTIONS[op.kind], x, segments, count)


def _by_segment(b: Composer, reduction: Any, x: Tensor, segments: Tensor, count: Tensor) -> Tensor:
    """Negative segments are dropped: they go to a spare last row."""
    expect_integers(segments)
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    neutral: Any = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    rows = b.compute(ops.Add(), b.sizes(count), 1)
    start = b.full(neutral, x.dtype, rows, b.shape(x, range(segments.rank, x.rank)))
    points = b.apply(ops.Unsqueeze((segments.rank,)), b.compute(ops.Maximum(), segments, -1))
    return b.cut(b.apply(ops.ScatterNd(reduction), start, points, x), 0, 0, -1)


@converts("ONE_HOT")
def one_hot(op: Operation, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    expect_integers(indices, depth)
    expect_same_type(on, off)
    axis = resolve_axis(op.options("OneHotOptions").axis, indices.rank + 1)
    b = op.builder  # spelled out, it runs on every backend
    classes = b.along(b.cast(b.count_up_to(depth), indices.dtype), axis, indices.rank + 1)
    hits = b.apply(ops.Equal(), b.apply(ops.Unsqueeze((axis,)), indices), classes)
    return b.apply(ops.Select(), hits, *(b.reshape(b.relabel(x, None)) for x in (on, off)))


@converts("MATRIX_DIAG")
def matrix_diag(op: Operation, diagonal: Tensor) -> Tensor:
    size = op.builder.size(diagonal, diagonal.rank - 1)
    column = op.apply(ops.Unsqueeze((diagonal.rank,)), diagonal)
    zero = op.builder.constant(0, diagonal.dtype)
    return op.apply(ops.Select(), _eye(op.builder, size, size), column, zero)


@converts("MATRIX_SET_DIAG")
def matrix_set_diag(op: Operation, x: Tensor, diagonal: Tensor) -> Tensor:
    expect_same_type(x, diagonal)
    b = op.builder
    rows, columns = b.size(x, x.rank - 2), b.size(x, x.rank - 1)
    last = b.compute(ops.Sub(), b.size(diagonal, diagonal.rank - 1), 1)
    by_row = b.apply(ops.Unsqueeze((1,)), b.apply(ops.Minimum(), b.count_up_to(rows), last))
    column = b.apply(ops.Gather(diagonal.rank - 1), diagonal, by_row)
    return b.apply(ops.Select(), _eye(b, rows, columns), column, x)


def _eye(b: Composer, rows: Tensor, columns: Tensor) -> Tensor:
    return b.apply(ops.Equal(), b.reshape(b.count_up_to(rows), -1, 1), b.count_up_to(columns))


@converts("TOPK_V2")
def top_k(op: Operation, x: Tensor, k: Tensor) -> list[Tensor]:
    expect_integers(k)
    search = ops.TopK(x.rank - 1, index_dtype=op.stored.outputs[1].dtype)
    return op.builder.apply_many(search, x, k, quantizations=[x.quantization])


@converts("WHERE")
def where(op: Operation, condition: Tensor) -> Tensor:
    return op.apply(ops.NonZero(), condition)


@converts("UNIQUE")
def unique(op: Operation, x: Tensor) -> list[Tensor]:
    values, _, places, _ = op.builder.apply_many(ops.Unique(sort=False), x)
    return [values, op.builder.cast(places, op.stored.outputs[1].dtype)]
