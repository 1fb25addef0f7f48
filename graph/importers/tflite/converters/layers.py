"""Convolutions and matrix products, with float, quantised or hybrid weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.tflite.flatbuffer import Table
from shoal.graph.importers.tflite.operation import (
    Operation,
    clamp_of,
    converts,
    expect_integers,
    expect_rank,
    expect_same_type,
    expect_symmetric,
    padding_of,
)
from shoal.graph.ir import Tensor
from shoal.graph.ops.window import Window


@converts("CONV_2D")
def conv_2d(op: Operation, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    expect_rank(4, x, weights)
    groups = (x.shape[-1] or op.stored_shape(0)[-1]) // weights.dims[-1]
    if is_hybrid(x, weights):
        asymmetric = len(set(weights.quantized.scales)) > 1 or groups > 1
        x = op.apply(ops.RoundToInt8((1, 2, 3), asymmetric), x)
    options = op.options("Conv2DOptions")
    bias = bias or _declared_bias(op, options, x, weights)
    return layer(op, _conv(options, "hw", groups), x, weights, bias)


@converts("DEPTHWISE_CONV_2D")
def depthwise(op: Operation, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    expect_rank(4, x, weights)
    groups = x.shape[-1] or op.stored_shape(0)[-1]
    if is_hybrid(x, weights):
        x = op.apply(ops.RoundToInt8((1, 2, 3), asymmetric=True), x)
    conv = _conv(op.options("DepthwiseConv2DOptions"), "hw", groups)
    return layer(op, conv, x, op.builder.transpose(weights, (3, 1, 2, 0)), bias)


@converts("CONV_3D")
def conv_3d(op: Operation, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    conv = _conv(op.options("Conv3DOptions"), "dhw")
    return layer(op, conv, x, op.builder.transpose(weights, (4, 0, 1, 2, 3)), bias)


def _conv(options: Table, axes: str, groups: int = 1) -> ops.Conv:
    return ops.Conv(
        _each(options, "stride_{}", axes),
        _each(options, "dilation_{}_factor", axes),
        padding_of(options),
        groups,
        clamp=clamp_of(options.fused_activation_function),
    )


def _declared_bias(op: Operation, options: Table, x: Tensor, weights: Tensor) -> Tensor | None:
    """For a layer with no bias: zeros, if its options ask for 32-bit sums of int16 values."""
    if x.dtype == np.int16 and options.quantized_bias_type == "INT32":
        return op.builder.full(0, np.int32, op.builder.size(weights, 0))
    return None


@converts("TRANSPOSE_CONV")
def transpose_conv(
    op: Operation, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    expect_rank(4, x, weights)
    options = op.options("TransposeConvOptions")
    if is_hybrid(x, weights):
        x = op.apply(ops.RoundToInt8((1, 2, 3), asymmetric=True), x)
    bias = bias or _declared_bias(op, options, x, weights)
    window = Window(weights.dims[1:3], _each(options, "stride_{}", "hw"), (), padding_of(options))
    return transposed(op, window, options.fused_activation_function, shape, x, weights, bias)


@converts("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    op: Operation, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    expect_rank(5, x, weights)
    options = op.options("Conv3DOptions")
    conv = _conv(options, "dhw")
    window = Window(weights.dims[:3], conv.strides, conv.dilations, conv.padding)
    weights = op.builder.transpose(weights, (3, 0, 1, 2, 4))
    return transposed(op, window, options.fused_activation_function, shape, x, weights, bias)


def transposed(
    op: Operation,
    window: Window,
    activation: str,
    shape: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """The gradient of the convolution by `window` of a tensor of this shape."""
    expect_integers(shape)
    conv = ops.ConvTranspose(window.strides, window.dilations, clamp=clamp_of(activation))
    old = [size for size in x.shape[1:-1] if size is not None]
    new = [size for size in shape.entries[1:-1] if size is not None]
    if len(old) == len(new) == len(window.kernel):
        axes = zip(window.pads(new), old, new, window.strides, window.spans, strict=True)
        cuts = tuple(
            (before, (count - 1) * stride + span - before - size)
            for (before, _), count, size, stride, span in axes
        )
        return layer(op, replace(conv, padding=cuts), x, weights, bias)
    # What to cut is known only at run time. The result may pass the kernel's reach by a stride.
    spare = tuple((0, -stride) for stride in window.strides)
    return _cut_to(op, layer(op, replace(conv, padding=spare), x, weights, bias), window, shape)


def _cut_to(op: Operation, full: Tensor, window: Window, shape: Tensor) -> Tensor:
    b = op.builder
    sizes, strides = b.sizes(b.cut(shape, 0, 1, -1)), b.sizes(*window.strides)
    starts = b.sizes(*[0] * len(window.kernel))
    if window.padding == "same":
        past_last_step = b.apply(ops.Mod(), b.compute(ops.Sub(), sizes, 1), strides)
        reaches = b.sizes(*(span - 1 for span in window.spans))
        padding = b.apply(ops.Sub(clamp=(0, np.inf)), reaches, past_last_step)
        starts = b.compute(ops.Div(), padding, 2)
    ends, steps = b.apply(ops.Add(), starts, sizes), b.sizes(*[1] * len(window.kernel))
    return b.apply(ops.Slice(tuple(range(1, full.rank - 1))), full, starts, ends, steps)


@converts("FULLY_CONNECTED")
def fully_connected(
    op: Operation, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    expect_rank(2, weights)
    options = op.options("FullyConnectedOptions")
    if options.weights_format != "DEFAULT":
        raise UnsupportedUse("its weights are shuffled")
    if options.quant_spec.size:
        raise UnsupportedUse("its option quant_spec is not supported")
    if not options.keep_num_dims and x.shape[1:] != weights.shape[1:]:
        x = op.builder.reshape(x, -1, op.builder.size(weights, 1))
    dense = ops.Dense(clamp=clamp_of(options.fused_activation_function), rounding="single")
    if x.dtype == np.float32 and (stored := op.stored.inputs[1]) and stored.is_blockwise:
        x = op.apply(ops.RoundToInt8((x.rank - 1,), asymmetric=True), x)
    return layer(op, dense, rounded_rows(op, options, x, weights), weights, bias)


@converts("BATCH_MATMUL")
def batch_matmul(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    options = op.options("BatchMatMulOptions")
    a = op.builder.move_axis(a, -1, -2) if options.adj_x else a
    b = op.builder.move_axis(b, -1, -2) if options.adj_y else b
    a = rounded_rows(op, options, a, b)
    product = ops.MatMul(rounding="wide" if a.dtype == np.int16 else "double")
    return op.compute(product, a, _weights(op, a, b, b.rank - 1))


def layer(
    op: Operation, product: ops.Product, x: Tensor, weights: Tensor, bias: Tensor | None
) -> Tensor:
    """Adds a product whose weights have their output channels first."""
    has_wide_sums = x.dtype == np.int16 and (bias is None or bias.dtype == np.int64)
    if has_wide_sums and product.rounding == "double":
        product = replace(product, rounding="wide")
    if bias is None:
        sums = np.int32 if x.quantization else x.dtype
        bias = op.builder.full(0, sums, op.builder.size(weights, 0))
    elif x.quantization:
        if bias.dtype not in (np.int32, np.int64):
            raise UnsupportedUse(f"its bias is {bias.dtype}, and so not in the units of its sums")
    else:
        bias = dequantized(op, bias) if bias.dtype != x.dtype == np.float32 else bias
        expect_same_type(x, bias)
    bias = bias if bias.rank == 1 else op.builder.reshape(bias, -1)
    return op.compute(product, x, _weights(op, x, weights, 0), bias)


def is_hybrid(x: Tensor, weights: Tensor) -> bool:
    return x.dtype == np.float32 and weights.quantization is not None


def rounded_rows(op: Operation, options: Table, x: Tensor, weights: Tensor) -> Tensor:
    """What a matrix multiplies: a hybrid layer first rounds each row of its input to int8."""
    if not is_hybrid(x, weights):
        return x
    return op.apply(ops.RoundToInt8((x.rank - 1,), options.asymmetric_quantize_inputs), x)


def dequantized(op: Operation, weights: Tensor) -> Tensor:
    """A hybrid layer's weights are symmetric int8, although old converters called them uint8."""
    if weights.dtype == np.float32:
        return weights
    if units := weights.quantization:
        expect_symmetric(units)
        signed = op.builder.cast(weights, np.int8) if weights.dtype == np.uint8 else weights
        weights = op.builder.relabel(signed, units)
    return op.apply(ops.Dequantize(), weights)


def _weights(op: Operation, x: Tensor, weights: Tensor, channel_axis: int) -> Tensor:
    if x.dtype == np.float32 and (weights.quantization or weights.dtype == np.float16):
        return dequantized(op, weights)
    if not (x.quantization and weights.quantization):
        expect_same_type(x, weights)
        if x.quantization or weights.quantization:
            raise UnsupportedUse("only some of its tensors are quantised")
    elif weights.quantized.axis not in (None, channel_axis):
        raise UnsupportedUse("its weights are quantised along another axis than their outputs")
    return weights


def _each(options: Table, pattern: str, axes: Sequence[str]) -> tuple[int, ...]:
    return tuple(getattr(options, pattern.format(axis)) for axis in axes)
