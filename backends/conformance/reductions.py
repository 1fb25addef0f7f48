"""Examples of reductions and normalisations."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.conformance.case import (
    COMMON,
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
from shoal.graph.ir import Tensor
from shoal.graph.quantization import Quantization

IMAGE = (1, 7, 5, 24)
ODD = (3, 4, 37)


def examples() -> Iterator[Case]:
    yield from each("mean/pixels", (*COMMON, "uint8-float"), on_data(ops.Mean((1, 2)), IMAGE))
    yield from each("mean/last_axis", PAIR, on_data(ops.Mean((2,), keep_dims=True), ODD))
    yield from each("sum/scattered_axes", FLOAT, on_data(ops.Sum((0, 2)), ODD))
    yield from each("sum/everything", FLOAT, on_data(ops.Sum((0, 1)), (20, 65)))
    yield from each("prod/middle_axis", FLOAT, on_data(ops.Prod((1,)), ODD))
    yield from each("reduce_max/pixels", PAIR, on_data(ops.ReduceMax((1, 2), True), IMAGE))
    yield from each("reduce_min/last_axis", FLOAT, on_data(ops.ReduceMin((2,)), ODD))
    yield from each("cum_sum/every_way", FLOAT, _running_sums)
    yield from each("cum_prod/exclusive", FLOAT, on_data(ops.CumProd(1, exclusive=True), ODD))
    yield from each("arg/extremes", FLOAT, _arg_extremes)
    yield from each("softmax/classes", COMMON, _softmax((2, 1001), ops.Softmax(1)))
    yield from each("softmax/beta", PAIR, _softmax(ODD, ops.Softmax(2, beta=0.6)))
    yield from each("softmax/middle_axis", FLOAT, _softmax(ODD, ops.Softmax(1)))
    yield from each("softmax/large_values", FLOAT, on_data(ops.Softmax(2, 90.0), ODD))
    yield from each("softmax/masked", FLOAT, _masked_softmax)
    yield from each("widening_softmax/to_int16", ("int8",), _widening_softmax)
    yield from each("l2_norm/any_axis", FLOAT, all_of([ops.L2Norm(1), ops.L2Norm(2)], ODD))
    yield from each("local_response_norm/5", FLOAT, on_data(ops.LocalResponseNorm(5), IMAGE))
    yield from each("log_softmax/last_axis", FLOAT, on_data(ops.LogSoftmax(2), ODD))
    yield from each("layer_norm/last_axis", FLOAT, _layer_norm((1, 5, 96), (2,), (96,)))
    yield from each("layer_norm/odd", FLOAT, _layer_norm(ODD, (1, 2), (4, 37)))
    yield from each("layer_norm/pixels", FLOAT, _layer_norm(IMAGE, (1, 2), (24,)))


def probabilities(s: CaseBuilder) -> Quantization | None:
    """The quantisation that TFLite fixes for the output of a softmax."""
    return Quantization.per_tensor(1 / 256, np.iinfo(s.dtype).min) if s.is_quantized else None


def _softmax(dims: Dims, op: ops.Softmax) -> Drawing:
    return lambda s: s.op(op, s.data(dims, -40, 25), quantization=probabilities(s))


def _masked_softmax(s: CaseBuilder) -> list[Tensor]:
    mask = np.resize([0, -np.inf, 0, np.finfo(np.float32).min], ODD[-1])
    return [s.op(ops.Softmax(2, 2.0), s.op(ops.Add(), s.data(ODD), s.constant(mask, np.float32)))]


def _widening_softmax(s: CaseBuilder) -> Tensor:
    units = Quantization.per_tensor(2**-16, -(2**15))
    return s.op(ops.WideningSoftmax(2), s.data(ODD), quantization=units)


def _running_sums(s: CaseBuilder) -> list[Tensor]:
    return [
        s.op(ops.CumSum(1, reverse=True), s.data(ODD)),
        s.op(ops.CumSum(0, exclusive=True), s.integers((21,), -9, 9, np.int64)),
    ]


def _arg_extremes(s: CaseBuilder) -> list[Tensor]:
    ties = s.integers(ODD, 0, 9)
    return [
        s.op(ops.ArgMax(2), s.data(ODD)),
        s.op(ops.ArgMax(2, last=True), ties),
        s.op(ops.ArgMin(1, keep_dims=True, dtype=np.dtype(np.int32)), ties),
    ]


def _layer_norm(dims: Dims, axes: tuple[int, ...], scale: Dims) -> Drawing:
    return lambda s: s.op(ops.LayerNorm(axes), s.data(dims, 4, 9), s.fixed(scale), s.fixed(scale))
