"""Operators that cut tensors apart, join them, or add borders."""

import numpy as np

from shoal.graph import ops
from shoal.graph.composer import END, Composer, Size
from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.converters.elementwise import every_value
from shoal.graph.importers.tflite.operation import (
    Operation,
    clamp_of,
    constant_axis,
    constant_integers,
    converts,
    expect_integers,
    expect_same_type,
    resolve_axis,
)
from shoal.graph.ir import Tensor
from shoal.graph.quantization import round_ties_away, saturate


@converts("CONCATENATION")
def concatenation(op: Operation, first: Tensor, *others: Tensor) -> Tensor:
    options = op.options("ConcatenationOptions")
    parts = [_in_output_units(op, part) for part in (first, *others)]
    if first.rank == 0:
        parts = [op.builder.reshape(part, 1) for part in parts]
    whole = op.apply(ops.Concat(resolve_axis(options.axis, parts[0].rank)), *parts)
    activation = options.fused_activation_function
    return op.compute(ops.Clip(*clamp_of(activation)), whole) if activation != "NONE" else whole


def _in_output_units(op: Operation, x: Tensor) -> Tensor:
    source, target = x.quantization, op.output.quantization
    if not source or not target or source == target:
        return op.raw(x)
    if x.dtype != np.uint8:
        return op.compute(ops.Quantize(x.dtype), x)
    # Not QUANTIZE's rule: this one works in float32.
    scale = np.float32(source.scale) * (1 / np.float32(target.scale))
    steps = every_value(x.dtype).astype(np.float32) * scale - source.zero_point * scale
    table = saturate(round_ties_away(steps) + target.zero_point, x.dtype)
    return op.compute(ops.Lookup(x.dtype, tuple(table.tolist())), x)


@converts("PACK")
def pack(op: Operation, first: Tensor, *others: Tensor) -> Tensor:
    axis = resolve_axis(op.options("PackOptions").axis, first.rank + 1)
    parts = [op.apply(ops.Unsqueeze((axis,)), op.raw(part)) for part in (first, *others)]
    return op.apply(ops.Concat(axis), *parts)


@converts("UNPACK")
def unpack(op: Operation, x: Tensor) -> list[Tensor]:
    axis = resolve_axis(op.options("UnpackOptions").axis, x.rank)
    parts = op.builder.apply_many(
        ops.Split(axis), x, op.builder.sizes(*[1] * len(op.stored.outputs))
    )
    return [op.apply(ops.Squeeze((axis,)), part) for part in parts]


@converts("SPLIT")
def split(op: Operation, axis: Tensor, x: Tensor) -> list[Tensor]:
    b, along, count = op.builder, constant_axis(axis, x.rank), len(op.stored.outputs)
    if count == 1:
        return [x]
    size = b.compute(ops.Div(), b.size(x, along), count)
    return b.apply_many(ops.Split(along), x, b.sizes(*[size] * count))


@converts("SPLIT_V")
def split_v(op: Operation, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    """One size may be -1, for what is left."""
    b, along, sizes = op.builder, constant_axis(axis, x.rank), op.builder.sizes(sizes)
    if sizes.value is None or (sizes.value < 0).any():
        given = b.apply(ops.Sum((0,)), b.compute(ops.Maximum(), sizes, 0))
        rest = b.apply(ops.Sub(), b.size(x, along), given)
        sizes = b.apply(ops.Select(), b.compute(ops.Equal(), sizes, -1), rest, sizes)
    return b.apply_many(ops.Split(along), x, sizes)


@converts("SLICE")
def slice_(op: Operation, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """A size of -1 runs to the end."""
    b = op.builder
    starts, sizes = b.sizes(begin), b.sizes(size)
    is_open = b.compute(ops.Equal(), sizes, -1)
    ends = b.apply(ops.Select(), is_open, b.sizes(END), b.apply(ops.Add(), starts, sizes))
    return b.apply(ops.Slice(tuple(range(x.rank))), x, starts, ends, b.sizes(*[1] * x.rank))


@converts("STRIDED_SLICE")
def strided_slice(op: Operation, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    """Python's indexing. Bit `i` of a mask says that entry `i` is open, `...`, None or an index."""
    b, options = op.builder, op.options("StridedSliceOptions")
    expect_integers(begin, end)
    if options.offset:
        end = b.apply(ops.Add(), begin, end)
    steps = constant_integers(strides, "strides")
    ellipsis, new = options.ellipsis_mask, options.new_axis_mask & ~options.ellipsis_mask
    named = sum(not (ellipsis | new) >> entry & 1 for entry in range(len(steps)))
    if named > x.rank:
        raise ModelError(f"{named} indices do not fit {x.rank} axes")

    cuts: dict[int, tuple[Size, Size, int]] = {}
    picks: dict[int, Size] = {}
    added: list[int] = []
    axis = 0
    for entry, step in enumerate(steps):
        if ellipsis >> entry & 1:
            axis += x.rank - named
        elif new >> entry & 1:
            added.append(axis - len(picks) + len(added))
        elif options.shrink_axis_mask >> entry & 1:
            picks[axis] = 0 if options.begin_mask >> entry & 1 else _entry(b, begin, entry)
            axis += 1
        else:
            first, last = (0, END) if step > 0 else (END, -END)
            start = first if options.begin_mask >> entry & 1 else _entry(b, begin, entry)
            stop = last if options.end_mask >> entry & 1 else _entry(b, end, entry)
            if (start, stop, step) != (0, END, 1):
                cuts[axis] = start, stop, step
            axis += 1

    if cuts:
        lists = (b.sizes(*column) for column in zip(*cuts.values(), strict=True))
        x = b.apply(ops.Slice(tuple(cuts)), x, *lists)
    for axis, index in reversed(picks.items()):
        x = _pick(b, x, axis, index)
    return b.apply(ops.Unsqueeze(tuple(added)), x) if added else x


def _entry(b: Composer, sizes: Tensor, position: int) -> Size:
    known = sizes.entries[position]
    return b.pick(sizes, 0, position) if known is None else known


def _pick(b: Composer, x: Tensor, axis: int, index: Size) -> Tensor:
    if isinstance(index, Tensor):  # unlike a slice, this keeps the shape static
        return b.apply(ops.Gather(axis), x, index)
    return b.apply(ops.Squeeze((axis,)), b.cut(x, axis, index, index + 1 or END))


@converts("REVERSE_V2")
def reverse(op: Operation, x: Tensor, axes: Tensor) -> Tensor:
    for axis in constant_integers(axes, "axes"):
        x = op.builder.cut(x, resolve_axis(axis, x.rank), END, -END, -1)
    return x


@converts("PAD", "PADV2")
def pad(op: Operation, x: Tensor, pads: Tensor, fill: Tensor | None = None) -> Tensor:
    expect_integers(pads)
    x = op.raw(x)
    expect_same_type(x, fill := op.builder.reshape(fill) if fill else op.zero(x))
    return op.apply(ops.Pad(), x, pads, fill)


@converts("MIRROR_PAD")
def mirror_pad(op: Operation, x: Tensor, pads: Tensor) -> Tensor:
    expect_integers(pads)
    repeats_edge = op.options("MirrorPadOptions").mode == "SYMMETRIC"
    return op.apply(ops.Pad("symmetric" if repeats_edge else "reflect"), x, pads, op.zero(x))


@converts("DILATE")
def dilate(op: Operation, x: Tensor, dilations: Tensor, fill: Tensor) -> Tensor:
    """Puts `dilation - 1` fillers between neighbours."""
    b = op.builder
    for axis, dilation in enumerate(constant_integers(dilations, "dilations")):
        pads = np.zeros((x.rank + 1, 2), np.int64)
        pads[axis + 1, 1] = dilation - 1
        spread = pad(op, b.apply(ops.Unsqueeze((axis + 1,)), x), b.constant(pads), fill)
        merged = b.reshape(spread, *(-1 if n == axis else b.size(x, n) for n in range(x.rank)))
        x = b.cut(merged, axis, 0, 1 - dilation or END)
    return x
