"""Operators on quantised tensors, spelled as dequantise, compute and quantise.

The rewrites then make integer operators of these and of QDQ models alike.
"""

from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.importers.onnx.converters.convolution import conv, pool
from shoal.graph.importers.onnx.converters.linear import gemm, mat_mul
from shoal.graph.importers.onnx.converters.normalization import over_trailing_axes
from shoal.graph.importers.onnx.converters.quantization import dequantize, quantize
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, axis_of, converts
from shoal.graph.ir import Tensor


def _reals(o: Operation, inputs: tuple[Any, ...], *axes: int) -> list[Tensor]:
    """From tensors that are each followed by a scale and a zero point, and the axes of those."""
    triples = zip(inputs[::3], inputs[1::3], (*inputs[2::3], None), axes, strict=False)
    return [o.cast(dequantize(o, *triple), np.float32) for triple in triples]


def _stored(
    o: Operation, y: Tensor, like: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    return quantize(o, y, scale, zero or o.constant(0, like.dtype))


def _real_bias(o: Operation, inputs: tuple[Any, ...], at: int) -> Tensor | None:
    """A bias is in the units of the products of the first two tensors."""
    if not any(inputs[at : at + 1]):
        return None
    return dequantize(o, inputs[at], o.apply(ops.Mul(), inputs[1], inputs[4]), axis=-1)


@converts("QLinearConv")
def qlinear_conv(o: Operation, *inputs: Tensor, **attributes: Any) -> Tensor:
    x, weights = _reals(o, inputs, 1, 0)
    y = conv(o, x, weights, _real_bias(o, inputs, 8), **attributes)
    return _stored(o, y, inputs[0], *inputs[6:8])


@converts("QLinearMatMul")
def qlinear_mat_mul(o: Operation, *inputs: Tensor) -> Tensor:
    return _stored(o, mat_mul(o, *_reals(o, inputs, -2, -1)), inputs[0], *inputs[6:])


@converts("QGemm", domain=MICROSOFT)
def quantized_gemm(
    o: Operation, *inputs: Any, alpha: float = 1.0, transa: int = 0, transb: int = 0
) -> Tensor:
    a, b = _reals(o, inputs, 0, 0 if transb else 1)
    y = gemm(o, a, b, _real_bias(o, inputs, 6), alpha, alpha, transa, transb)
    return _stored(o, y, inputs[0], *inputs[7:]) if inputs[7:] else y


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(o: Operation, *inputs: Tensor) -> Tensor:
    op = ops.Add() if o.call.kind == "QLinearAdd" else ops.Mul()
    return _stored(o, o.apply(op, *_reals(o, inputs, 0, 0)), inputs[0], *inputs[6:])


@converts("QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_activation(o: Operation, *inputs: Tensor, alpha: float = 0.01) -> Tensor:
    op = ops.Sigmoid() if o.call.kind == "QLinearSigmoid" else ops.LeakyRelu(alpha)
    return _stored(o, o.apply(op, *_reals(o, inputs, 0)), inputs[0], *inputs[3:])


@converts("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(o: Operation, *inputs: Tensor, opset: int, axis: int = -1) -> Tensor:
    def along(x: Tensor, axis: int) -> Tensor:
        return o.apply(ops.Softmax(axis_of(axis, x.rank)), x)

    (x,) = _reals(o, inputs, 0)
    y = along(x, axis) if opset >= 13 else over_trailing_axes(o, x, axis, along)
    return _stored(o, y, inputs[0], *inputs[3:])


@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_pool(o: Operation, *inputs: Tensor, channels_last: int = 0, **window: Any) -> Tensor:
    (x,) = _reals(o, inputs, 0)
    x = o.move_axis(x, -1, 1) if channels_last else x
    if o.call.kind == "QLinearAveragePool":
        (y,) = pool(o, x, **window)
    else:
        y = o.apply(ops.Mean(tuple(range(2, x.rank)), keep_dims=True), x)
    return _stored(o, o.move_axis(y, 1, -1) if channels_last else y, inputs[0], *inputs[3:])


@converts("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(o: Operation, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = _reals(o, inputs, *[0] * (len(inputs) // 3))
    return quantize(o, o.apply(ops.Concat(axis_of(axis, parts[0].rank)), *parts), scale, zero)


@converts("QLinearWhere", domain=MICROSOFT)
def qlinear_where(o: Operation, condition: Tensor, *inputs: Tensor) -> Tensor:
    y = o.apply(ops.Select(), condition, *_reals(o, inputs, 0, 0))
    return _stored(o, y, inputs[0], *inputs[6:])


def _centred(o: Operation, x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    wide = o.cast(x, np.int32)
    if not zero:
        return wide
    if zero.rank == 1:
        zero = (
            o.scalar(zero) if zero.shape == (1,) else o.along(zero, axis_of(axis, x.rank), x.rank)
        )
    return o.apply(ops.Sub(), wide, o.cast(zero, np.int32))


@converts("MatMulInteger")
def mat_mul_integer(
    o: Operation, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return mat_mul(o, _centred(o, a, a_zero, -2), _centred(o, b, b_zero, -1))


@converts("ConvInteger")
def conv_integer(
    o: Operation,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return conv(o, _centred(o, x, x_zero, 1), _centred(o, weights, weight_zero, 0), **attributes)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def mat_mul_integer_to_float(
    o: Operation,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = o.cast(mat_mul_integer(o, a, b, a_zero, b_zero), np.float32)
    y = o.apply(ops.Mul(), sums, o.apply(ops.Mul(), a_scale, b_scale))
    return o.apply(ops.Add(), y, bias) if bias else y


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_mat_mul(
    o: Operation,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    stored, scale, zero = o.apply_many(ops.DynamicQuantize(), a)
    return mat_mul_integer_to_float(o, stored, b, scale, b_scale, zero, b_zero, bias)
