"""SVDF: each filter weighs its last few values, and `rank` filters add up to one unit."""

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.importers.tflite.converters.layers import dequantized, rounded_rows
from shoal.graph.importers.tflite.converters.recurrent import activation_of
from shoal.graph.importers.tflite.operation import Operation, converts, expect_alike, expect_floats
from shoal.graph.ir import Tensor
from shoal.graph.quantization import Quantization


@converts("SVDF")
def svdf(
    op: Operation, x: Tensor, features: Tensor, times: Tensor, *slots: Tensor | None
) -> Tensor:
    b, options, (bias, state) = op.builder, op.options("SVDFOptions"), slots
    if state is None:
        raise ModelError("it lacks a state")
    if x.quantization:
        return _in_integers(op, x, features, times, bias, state)
    expect_floats(x, state)
    rows, zeros = rounded_rows(op, options, x, features), b.full(0, x.dtype, times.dims[0])
    recent = _remembered(op, b.apply(ops.Dense(), rows, dequantized(op, features), zeros), state)
    return b.apply(activation_of(options), _units(op, recent, dequantized(op, times), bias))


def _in_integers(
    op: Operation, x: Tensor, features: Tensor, times: Tensor, bias: Tensor | None, state: Tensor
) -> Tensor:
    """LiteRT works out both rescalings in float32, and does not apply the activation."""
    b, output, whole = op.builder, op.output, Quantization.per_tensor(1)
    if [t.dtype for t in (x, features, times, state)] != [np.int8, np.int8, np.int16, np.int16]:
        raise UnsupportedUse("in integers it needs int8 inputs and an int16 state")
    expect_alike(x, features, times, state, output)
    assert output.quantization

    def ratio(first: Tensor, second: Tensor, result: Quantization) -> Quantization:
        scale = np.float32(first.quantized.scale) * second.quantized.scale / result.scale
        return Quantization.per_tensor(float(scale))

    steps = b.relabel(x, Quantization.per_tensor(1, x.quantized.zero_point))
    words = b.apply(ops.Quantize(state.dtype), steps, quantization=whole)
    weights = b.relabel(features, ratio(x, features, state.quantized))
    news = b.apply(
        ops.Dense(), words, weights, b.full(0, np.int32, times.dims[0]), quantization=whole
    )
    recent = _remembered(op, b.relabel(news, state.quantization), state)
    recent, factors = (b.cast(b.relabel(tensor, None), np.int32) for tensor in (recent, times))
    sums = _units(op, recent, factors, bias and b.relabel(bias, None))
    sums = b.relabel(sums, ratio(state, times, output.quantization))
    stored = Quantization.per_tensor(1, output.quantization.zero_point)
    return b.relabel(b.apply(ops.Quantize(x.dtype), sums, quantization=stored), output.quantization)


def _remembered(op: Operation, news: Tensor, state: Tensor) -> Tensor:
    """`[B, filters, memory]`: the state without its oldest values, and then the new ones."""
    b, (filters, memory) = op.builder, op.stored_shape(2)
    kept = b.cut(b.reshape(state, -1, filters, memory), 2, 1)
    recent = b.apply(ops.Concat(2), kept, b.apply(ops.Unsqueeze((2,)), news))
    op.context.update(state, b.reshape(recent, -1, filters * memory))
    return recent


def _units(op: Operation, recent: Tensor, times: Tensor, bias: Tensor | None) -> Tensor:
    b, rank, (filters, memory) = op.builder, op.options("SVDFOptions").rank, times.dims
    terms = b.reshape(b.apply(ops.Mul(), recent, times), -1, filters // rank, rank * memory)
    sums = b.apply(ops.Sum((2,)), terms)
    return b.apply(ops.Add(), sums, bias) if bias else sums
