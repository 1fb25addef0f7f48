"""Resizing, and sampling at given points."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from shoal.graph import ops
from shoal.graph.importers.onnx.operation import (
    MICROSOFT,
    Operation,
    axes_of,
    choice,
    converts,
)
from shoal.graph.importers.onnx.tensors import NeedsSizes
from shoal.graph.ir import Tensor
from shoal.graph.ops.resize import Coordinates


@converts("Upsample")
def upsample(
    o: Operation, x: Tensor, scales: Tensor | Sequence[float], mode: str = "nearest"
) -> Tensor:
    op = ops.Resize(tuple(range(x.rank)), _mode(mode), "asymmetric")
    if o.call.kind == "Resize":  # opset 10 does not say how it rounds, so as in ONNX Runtime
        op = replace(op, nearest="ceil_if_shrinking")
    return _scaled(o, x, op, o.tensor(scales, np.float32))


@converts("Resize")
def resize(
    o: Operation,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if o.call.opset == 10 and roi:  # the scales come second, and it is `Upsample` renamed
        return upsample(o, x, roi, mode)
    op = ops.Resize(
        axes_of(axes or range(x.rank), x.rank),
        _mode(mode),
        choice(coordinate_transformation_mode, *get_args(Coordinates)),
        choice(nearest_mode, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        cubic_a=cubic_coeff_a,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
    )
    if not sizes or sizes.shape == (0,):
        return _scaled(o, x, op, o.tensor(scales or (), np.float32))
    if scales and scales.shape not in ((0,), (None,)):
        raise ValueError("it has both scales and sizes")
    sizes = o.reshape(sizes, len(op.axes))
    policy = choice(keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return o.apply(op, x, sizes)
    old = o.cast(o.shape(x, op.axes), np.float32)
    extreme = ops.ReduceMin if policy == "not_larger" else ops.ReduceMax
    ratio = o.apply(extreme((0,)), o.apply(ops.Div(), o.cast(sizes, np.float32), old))
    sizes = o.sizes(o.compute(ops.Add(), o.apply(ops.Mul(), old, ratio), 0.5))
    return _resized(o, x, op, sizes, o.apply(ops.BroadcastTo(), ratio, o.sizes(len(op.axes))))


def _scaled(o: Operation, x: Tensor, op: ops.Resize, factors: Tensor) -> Tensor:
    """Axis by axis, so that a fixed size stays known beside a dynamic one."""
    sizes, scales = {}, []
    for axis, scale in zip(op.axes, _elements(o, factors, len(op.axes)), strict=True):
        known = None if scale.value is None else scale.value.item()
        if known is not None and not 0 < known < np.inf:
            raise ValueError(f"{known} is no scale")
        if known != 1:
            dtype = np.int64 if known and known % 1 == 0 else np.float32
            sizes[axis] = o.apply(ops.Mul(), o.cast(o.size(x, axis), dtype), o.cast(scale, dtype))
            scales.append(scale)
    if not sizes:
        return x
    op = replace(op, axes=tuple(sizes))
    return _resized(o, x, op, o.sizes(*sizes.values()), o.apply(ops.Concat(0), *scales))


def _elements(o: Operation, factors: Tensor, count: int) -> list[Tensor]:
    """Lists of one. Exporters join constant ones, for batch and channels, to computed scales."""
    joined = o.producer(factors)
    parts = joined.inputs if joined and isinstance(joined.op, ops.Concat) else (factors,)
    if not all(part.is_static and part.rank == 1 for part in parts):
        parts = (o.reshape(factors, count),)
    return [o.cut(part, 0, at, at + 1) for part in parts for at in range(min(part.size, count + 1))]


def _resized(o: Operation, x: Tensor, op: ops.Resize, sizes: Tensor, scales: Tensor) -> Tensor:
    if scales.value is None:
        return o.apply(op, x, sizes, scales)
    return o.apply(replace(op, scales=tuple(scales.value.tolist())), x, sizes)


def _mode(name: str) -> Any:
    """Early opsets say "bilinear" and "bicubic"."""
    return choice(name.removeprefix("bi"), "nearest", "linear", "cubic")


@converts("GridSample")
@converts("GridSample", domain=MICROSOFT)
def grid_sample(
    o: Operation,
    x: Tensor,
    grid: Tensor,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    padding = choice(padding_mode, "zeros", "border", "reflection")
    op = ops.GridSample(_mode(mode), padding, bool(align_corners))
    return o.channels_last(op, x, grid)


@converts("AffineGrid")
def affine_grid(o: Operation, theta: Tensor, size: Tensor, align_corners: int = 0) -> Tensor:
    """Multiplies each point `(x, y[, z], 1)` by the matrices. The standard's body mixes ranks."""
    rank = size.shape[0] or (theta.shape[1] or 0) + 2
    if rank not in (4, 5):
        raise NeedsSizes("it must be known to have two or three spatial axes")
    size = o.reshape(size, rank)

    def coordinates(axis: int) -> Tensor:
        """From -1 to 1, between the outer pixels' edges or, with `align_corners`, their centres."""
        count = o.cut(size, 0, axis, axis + 1)
        last = o.compute(ops.Sub(), count, 1)
        doubled = o.apply(ops.Sub(), o.compute(ops.Mul(), o.count_up_to(count), 2), last)
        span = o.compute(ops.Maximum(), last, 1) if align_corners else count
        line = o.apply(ops.Div(), o.cast(doubled, theta.dtype), o.cast(span, theta.dtype))
        return o.along(line, axis, rank)

    pixels = o.cut(size, 0, 2)
    columns = [*map(coordinates, range(rank - 1, 1, -1)), o.constant(1, theta.dtype)]
    points = o.stack([o.apply(ops.BroadcastTo(), column, pixels) for column in columns], rank - 2)
    moved = o.apply(ops.MatMul(), o.reshape(points, -1, rank - 1), o.move_axis(theta, 1, 2))
    return o.reshape(moved, o.cut(size, 0, 0, 1), pixels, rank - 2)


@converts("RoiAlign")
def roi_align(
    o: Operation,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    coordinates = choice(coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    op = ops.RoiAlign(
        (output_height, output_width),
        sampling_ratio,
        spatial_scale,
        half_pixel=o.call.opset >= 16 and coordinates == "half_pixel",
        largest=choice(mode, "avg", "max") == "max",
    )
    return o.channels_last(op, x, boxes, images)
