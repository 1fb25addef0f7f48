"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shoal.graph import limits, ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.converters.elementwise import activation as activation_op
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, choice, converts, ints
from shoal.graph.ir import Tensor
from shoal.graph.ops.window import Padding, Pads, Window

Sizes = tuple[int, ...]

_AUTO_PADS: dict[str, Padding] = {
    "VALID": "valid",
    "SAME_UPPER": "same",
    "SAME_LOWER": "same_lower",
}


def _padding(auto_pad: str, pads: Sequence[int], axes: int) -> Padding:
    if choice(auto_pad or "NOTSET", "NOTSET", *_AUTO_PADS) != "NOTSET":
        return _AUTO_PADS[auto_pad]
    return _pairs(pads, axes) if any(pads) else "valid"


def _pairs(pads: Sequence[int], axes: int) -> Pads:
    pads = pads or (0,) * 2 * axes
    if len(pads) != 2 * axes or min(pads) < 0:
        raise ValueError(f"{list(pads)} is no padding of {axes} axes")
    return tuple(zip(pads[:axes], pads[axes:], strict=True))


def _steps(given: Sizes, axes: int) -> Sizes:
    if given and len(given) != axes:
        raise ValueError(f"{list(given)} does not fit {axes} spatial axes")
    return given or (1,) * axes


def _check_kernel(weights: Tensor, kernel_shape: Sizes) -> None:
    if kernel_shape and None not in weights.shape[2:] and kernel_shape != weights.shape[2:]:
        raise ValueError(f"its weights have no kernel of {list(kernel_shape)}")


@converts("Conv")
@converts("FusedConv", domain=MICROSOFT)
def conv(
    o: Operation,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    auto_pad: str = "",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
    activation: str = "",
    activation_params: tuple[float, ...] = (),
) -> Tensor:
    _check_kernel(weights, kernel_shape)
    axes = x.rank - 2
    op = ops.Conv(
        _steps(strides, axes), _steps(dilations, axes), _padding(auto_pad, pads, axes), group
    )
    bias = bias or o.full(0, x.dtype, o.size(weights, 0))
    y = o.channels_last(op, x, o.move_axis(weights, 1, -1), bias)
    y = o.apply(ops.Add(), y, residual) if residual else y
    return o.apply(activation_op(activation, *activation_params), y) if activation else y


@converts("ConvTranspose")
def conv_transpose(
    o: Operation,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    _check_kernel(weights, kernel_shape)
    inputs, outputs, *kernel = weights.dims
    axes = len(kernel)
    window = Window(tuple(kernel), _steps(strides, axes), _steps(dilations, axes))
    extras = output_padding or (0,) * axes
    padding = _padding(auto_pad, pads, axes)
    if output_shape or padding in ("same", "same_lower"):
        cuts = _cuts_to_size(x, window, extras, output_shape[-axes:], padding == "same")
    else:
        cuts = _pairs(() if padding == "valid" else pads, axes)
    cuts = tuple((before, after - n) for (before, after), n in zip(cuts, extras, strict=True))
    # From [C, O / groups, *kernel] to [O, *kernel, C / groups].
    if group == 1:
        weights = o.move_axis(weights, 0, -1)
    else:
        grouped = o.move_axis(o.reshape(weights, group, inputs // group, outputs, *kernel), 1, -1)
        weights = o.reshape(grouped, group * outputs, *kernel, inputs // group)
    op = ops.ConvTranspose(window.strides, window.dilations, cuts, group)
    return o.channels_last(op, x, weights, bias or o.full(0, x.dtype, group * outputs))


def _cuts_to_size(x: Tensor, window: Window, extras: Sizes, sizes: Sizes, odd_after: bool) -> Pads:
    """What to cut to reach these sizes or, with none, `stride` times the input's."""
    cuts = []
    for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
        excess = span + extras[axis] - stride
        if sizes:
            size = x.shape[2 + axis]
            if size is None:
                raise ValueError("an output shape needs an input of fixed size")
            excess += size * stride - sizes[axis]
        before = max(excess // 2 if odd_after else excess - excess // 2, 0)
        cuts.append((before, excess - before))
    return tuple(cuts)


@converts("MaxPool", "AveragePool", "LpPool")
def pool(
    o: Operation,
    x: Tensor,
    kernel_shape: Sizes,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    p: int = 2,
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> list[Tensor]:
    axes = x.rank - 2
    padding = _padding(auto_pad, pads, axes)
    window = kernel_shape, _steps(strides, axes), _steps(dilations, axes), padding, bool(ceil_mode)
    if o.call.kind == "LpPool":
        return [o.channels_last(ops.LpPool(*window, p=p), x)]
    if o.call.kind != "MaxPool":
        if ceil_mode and count_include_pad and _is_dilated_and_partial(Window(*window), x):
            raise UnsupportedUse("runtimes disagree on the count of a dilated, partial window")
        counts_padding = bool(count_include_pad) and padding != "valid"
        return [o.channels_last(ops.AveragePool(*window, count_padding=counts_padding), x)]
    largest = o.channels_last(ops.MaxPool(*window), x)
    if not o.wants(1):
        return [largest]
    pixels = o.channels_last(ops.ArgMaxPool(ops.MaxPool(*window), bool(storage_order)), x)
    planes = o.reshape(o.count_up_to(o.size(x, 0, 1)), o.shape(x, [0, 1]), *[1] * axes)
    starts = o.apply(ops.Mul(), planes, o.size(x, *range(2, x.rank)))
    return [largest, o.apply(ops.Add(), pixels, starts)]


def _is_dilated_and_partial(window: Window, x: Tensor) -> bool:
    sizes, whole = x.shape[2:], replace(window, ceil_mode=False)
    may_be_partial = any(
        n is None and step > 1 for n, step in zip(sizes, window.strides, strict=True)
    )
    is_partial = may_be_partial or window.output(sizes) != whole.output(sizes)
    return window.spans != window.kernel and is_partial


@converts("MaxUnpool")
def max_unpool(
    o: Operation,
    x: Tensor,
    indices: Tensor,
    shape: Tensor | None = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    axes = x.rank - 2
    if not shape:
        steps = np.array(_steps(strides, axes))
        margins = kernel_shape - steps - np.sum(_pairs(pads, axes), 1)
        stretched = o.apply(ops.Mul(), o.shape(x), o.sizes(1, 1, *steps))
        shape = o.apply(ops.Add(), stretched, o.sizes(0, 0, *margins))
    zeros = o.reshape(o.full(0, x.dtype, o.reshape(shape, x.rank)), -1)
    placed = o.apply(ops.ScatterElements(), zeros, o.reshape(indices, -1), o.reshape(x, -1))
    return o.reshape(placed, o.reshape(shape, x.rank))


@converts("Col2Im")
def col_to_im(
    o: Operation,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    """A transposed convolution whose kernel sends each channel to its own place in the block."""
    sizes, block = ints(image_shape), ints(block_shape)
    axes, area = len(block), math.prod(block)
    window = Window(block, _steps(strides, axes), _steps(dilations, axes), _pairs(pads, axes))
    counts = [count or 0 for count in window.output(sizes)]
    sides = zip(window.pads(sizes), counts, window.strides, window.spans, sizes, strict=True)
    cuts = tuple((a, (n - 1) * step + span - a - size) for (a, _), n, step, span, size in sides)
    limits.TENSOR_BYTES.check(area * area * x.dtype.itemsize)
    kernel = o.constant(np.eye(area, dtype=x.dtype).reshape(1, *block, area))
    op = ops.ConvTranspose(window.strides, window.dilations, cuts)
    planes = o.channels_last(op, o.reshape(x, -1, area, *counts), kernel, o.full(0, x.dtype, 1))
    return o.reshape(planes, o.size(x, 0), -1, *sizes)
