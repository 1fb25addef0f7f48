"""Operators that reshape, cut, join and pad."""

from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.importers.onnx.converters.generators import listed
from shoal.graph.importers.onnx.operation import (
    Ints,
    Operation,
    axes_of,
    axis_of,
    choice,
    converts,
)
from shoal.graph.ir import Tensor


@converts("Shape")
def shape_of(o: Operation, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    axes = range(x.rank)[start:end]
    return o.shape(x, None if len(axes) == x.rank else axes)


@converts("Size")
def size(o: Operation, x: Tensor) -> Tensor:
    return o.scalar(o.size(x, *range(x.rank)))


@converts("Reshape")
def reshape(o: Operation, x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    may_copy = not allowzero and not {0, None}.isdisjoint(listed(shape).entries)
    return o.apply(ops.Reshape(may_copy), x, listed(shape))


@converts("Flatten")
def flatten(o: Operation, x: Tensor, axis: int = 1) -> Tensor:
    return o.flattened(x, axis if axis == x.rank else axis_of(axis, x.rank))


@converts("Squeeze")
def squeeze(o: Operation, x: Tensor, axes: Ints | None = None) -> Tensor:
    chosen = axes_of(axes, x.rank)
    if not chosen:
        chosen = tuple(axis for axis, dim in enumerate(x.shape) if dim == 1)
        o.notes.rank_may_vary |= not x.is_static
    return o.apply(ops.Squeeze(tuple(sorted(chosen))), x)


@converts("Unsqueeze")
def unsqueeze(o: Operation, x: Tensor, axes: Ints) -> Tensor:
    rank = x.rank + o.tensor(axes).size
    return o.apply(ops.Unsqueeze(tuple(sorted(axes_of(axes, rank)))), x)


@converts("Transpose")
def transpose(o: Operation, x: Tensor, perm: Ints | None = None) -> Tensor:
    return o.transpose(x, range(x.rank)[::-1] if perm is None else axes_of(perm, x.rank))


@converts("Expand")
def expand(o: Operation, x: Tensor, shape: Tensor) -> Tensor:
    return o.apply(ops.BroadcastTo(), x, listed(shape))


@converts("Tile")
def tile(o: Operation, x: Tensor, repeats: Tensor) -> Tensor:
    return o.apply(ops.Tile(), x, o.reshape(repeats, x.rank))


@converts("Concat")
def concat(o: Operation, *parts: Tensor, axis: int) -> Tensor:
    filled = [part for part in parts if part.shape != (0,)] or parts  # PyTorch's empty tensor
    return o.apply(ops.Concat(axis_of(axis, filled[0].rank)), *filled)


@converts("Split")
def split_axis(
    o: Operation, x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    axis, parts = axis_of(axis, x.rank), len(o.call.wanted)
    if num_outputs not in (0, parts):
        raise ValueError(f"it has {parts} outputs, not {num_outputs}")
    if split is None:
        whole = o.size(x, axis)
        each = o.compute(ops.Div(), o.compute(ops.Add(), whole, parts - 1), parts)
        last = o.apply(ops.Sub(), whole, o.compute(ops.Mul(), each, parts - 1))
        split = o.sizes(*[each] * (parts - 1), last)
    return o.apply_many(ops.Split(axis), x, o.reshape(o.tensor(split), parts))


@converts("Slice")
def slice_axes(
    o: Operation,
    x: Tensor,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    chosen = axes_of(range(o.tensor(starts).size) if axes is None else axes, x.rank)
    bounds = (starts, ends, steps or [1] * len(chosen))
    return o.apply(ops.Slice(chosen), x, *(o.sizes(o.tensor(bound)) for bound in bounds))


@converts("Pad")
def pad(
    o: Operation,
    x: Tensor,
    pads: Ints,
    value: Any = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    chosen = axes_of(axes or range(x.rank), x.rank)
    # ONNX lists all that go before, then all that go after. A zero is appended for other axes.
    amounts = o.sizes(o.reshape(o.tensor(pads), 2 * len(chosen)), 0)
    places = [
        [chosen.index(axis), chosen.index(axis) + len(chosen)] if axis in chosen else [-1, -1]
        for axis in range(x.rank)
    ]
    pairs = o.apply(ops.Gather(), amounts, o.constant(np.reshape(places, (-1, 2)), np.int64))
    is_given = value is not None and o.tensor(value, x.dtype).size
    fill = o.scalar(o.tensor(value if is_given else 0, x.dtype))
    return o.apply(ops.Pad(choice(mode, "constant", "reflect", "edge", "wrap")), x, pairs, fill)


@converts("DepthToSpace", "SpaceToDepth")
def block_shuffle(o: Operation, x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    kind = ops.DepthToSpace if o.call.kind == "DepthToSpace" else ops.SpaceToDepth
    return o.channels_last(kind(blocksize, choice(mode, "DCR", "CRD") == "CRD"), x)


@converts("ReverseSequence")
def reverse_sequence(
    o: Operation, x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch, time = axes_of((batch_axis, time_axis), x.rank)
    return o.apply(ops.ReverseSequence(batch, time), x, lengths)
