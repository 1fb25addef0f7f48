"""Examples of operators that only move data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shoal.backends.conformance.case import (
    FLOAT,
    PAIR,
    Case,
    CaseBuilder,
    Dims,
    Drawing,
    all_of,
    each,
    on_data,
)
from shoal.graph import ops
from shoal.graph.ir import Op, Tensor

IMAGE = (1, 5, 6, 8)
ODD = (3, 4, 7)


def examples() -> Iterator[Case]:
    yield from each("view/reshape", PAIR, _with_sizes(ops.Reshape(), IMAGE, (-1, 12)))
    yield from each("view/squeeze", FLOAT, on_data(ops.Squeeze((0, 2)), (1, 5, 1, 3)))
    yield from each("view/shared_outputs", FLOAT, _shared_outputs)
    yield from each("transpose/channels_first", PAIR, on_data(ops.Transpose((0, 3, 1, 2)), IMAGE))
    yield from each("transpose/heads", FLOAT, on_data(ops.Transpose((0, 2, 1, 3)), (2, 5, 3, 8)))
    yield from each("transpose/5d", FLOAT, on_data(ops.Transpose((4, 0, 3, 1, 2)), (2, 3, 1, 4, 5)))
    yield from each("concat/channels", PAIR, _concat(3, IMAGE, (1, 5, 6, 4), (1, 5, 6, 12)))
    yield from each("concat/odd", PAIR, _concat(2, ODD, (3, 4, 2)))
    yield from each("concat/rows", FLOAT, _concat(1, ODD, (3, 0, 7), (3, 1, 7)))
    yield from each("split/channels", PAIR, _with_sizes(ops.Split(3), IMAGE, (4, 1, 3)))
    yield from each(
        "slice/crop", PAIR, _with_sizes(ops.Slice((1, 3)), IMAGE, (1, 4), (4, 8), (1, 1))
    )
    yield from each(
        "slice/steps", FLOAT, _with_sizes(ops.Slice((0, 2)), ODD, (-1, 1), (-9, 99), (-1, 2))
    )
    yield from each("pad/constant", PAIR, _pad(ops.Pad(), IMAGE, [(0, 0), (1, 2), (0, 1), (0, 4)]))
    yield from each("pad/crop", FLOAT, _pad(ops.Pad(), ODD, [(1, 0), (-1, 2), (3, -2)]))
    for pad in (ops.Pad("reflect"), ops.Pad("symmetric"), ops.Pad("edge"), ops.Pad("wrap")):
        yield from each(f"pad/{pad.mode}", FLOAT, _pad(pad, ODD, [(0, 0), (2, 3), (1, 0)]))
    yield from each("tile/repeats", FLOAT, _with_sizes(ops.Tile(), ODD, (2, 1, 3)))
    yield from each("broadcast/shape", FLOAT, _with_sizes(ops.BroadcastTo(), (4, 1), (2, 4, 5)))
    yield from each("gather/embedding", PAIR, _embedding)
    yield from each(
        "gather/constant_indices", FLOAT, _with_sizes(ops.Gather(2), ODD, (6, 0, -2, 0))
    )
    yield from each("gather/batched", FLOAT, _indexed(ops.Gather(1, batch_dims=1), (3, 5), 4))
    yield from each("gather_nd/points", FLOAT, _indexed(ops.GatherNd(), (5, 2), 3))
    yield from each("gather_elements/rows", PAIR, _indexed(ops.GatherElements(1), (2, 9, 7), 4))
    for name, kind, dims in (
        ("depth_to_space", ops.DepthToSpace, (2, 3, 5, 12)),
        ("space_to_depth", ops.SpaceToDepth, (2, 4, 6, 3)),
    ):
        yield from each(f"{name}/both_orders", PAIR, all_of([kind(2), kind(2, True)], dims))
    yield from each("scatter_nd/rows", FLOAT, _scatter_rows)
    yield from each("scatter_elements/reductions", FLOAT, _scatter_elements)
    yield from each("one_hot/middle_axis", FLOAT, _one_hot)
    yield from each("reverse_sequence/lengths", FLOAT, _reverse_sequence)


def _with_sizes(op: Op, dims: Dims, *operands: Dims) -> Drawing:
    return lambda s: s.apply_many(op, s.data(dims), *(s.sizes(*entries) for entries in operands))


def _shared_outputs(s: CaseBuilder) -> list[Tensor]:
    """Outputs that are an input, a constant, and two views of one result."""
    x = s.data(ODD)
    y = s.op(ops.Abs(), x)
    return [x, s.fixed((2, 3)), y, s.op(ops.Unsqueeze((1,)), y)]


def _concat(axis: int, first: Dims, *others: Dims) -> Drawing:
    def draw(s: CaseBuilder) -> Tensor:
        x = s.data(first)
        return s.op(ops.Concat(axis), x, *(s.data_like(x, dims) for dims in others))

    return draw


def _pad(op: ops.Pad, dims: Dims, pads: Any) -> Drawing:
    return lambda s: s.op(op, s.data(dims), s.sizes(*pads), s.constant(3, s.dtype))


def _embedding(s: CaseBuilder) -> Tensor:
    return s.op(ops.Gather(), s.fixed((30, 12)), s.integers((2, 9), -30, 30, np.int64))


def _indexed(op: Op, indices: Dims, limit: int) -> Drawing:
    return lambda s: s.op(op, s.data(ODD), s.integers(indices, -limit, limit))


def _scatter_rows(s: CaseBuilder) -> Tensor:
    return s.op(ops.ScatterNd(), s.data(ODD), s.sizes((2, 1), (0, 3), (1, 0)), s.data((3, 7)))


def _scatter_elements(s: CaseBuilder) -> list[Tensor]:
    inputs = s.data(ODD), s.integers((3, 6, 7), -4, 4), s.data((3, 6, 7))
    return [s.op(ops.ScatterElements(how, 1), *inputs) for how in ("add", "mul", "max", "min")]


def _one_hot(s: CaseBuilder) -> list[Tensor]:
    inputs = s.integers((3, 7), -7, 7), s.constant(5), s.fixed(()), s.fixed(())
    return [s.op(ops.OneHot(1, wraps), *inputs) for wraps in (False, True)]


def _reverse_sequence(s: CaseBuilder) -> Tensor:
    return s.op(ops.ReverseSequence(0, 2), s.data(ODD), s.integers((3,), 0, 8))
