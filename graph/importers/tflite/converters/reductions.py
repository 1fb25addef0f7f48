"""Operators along axes."""

from shoal.graph import ops
from shoal.graph.importers.tflite.operation import (
    Operation,
    clamp_of,
    constant_axis,
    constant_integers,
    converts,
    resolve_axis,
)
from shoal.graph.ir import Tensor

_TOTALS: dict[str, type[ops.Reduction]] = {
    "MEAN": ops.Mean,
    "REDUCE_PROD": ops.Prod,
    "SUM": ops.Sum,
}
_EXTREMES: dict[str, type[ops.Reduction]] = {
    "REDUCE_ALL": ops.ReduceMin,
    "REDUCE_ANY": ops.ReduceMax,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
}


@converts(*_TOTALS, *_EXTREMES)
def reduction(op: Operation, x: Tensor, axes: Tensor) -> Tensor:
    given = constant_integers(axes, "axes") if x.rank else ()
    along = tuple(sorted({resolve_axis(axis, x.rank) for axis in given}))
    keep_dims = op.options("ReducerOptions").keep_dims
    if op.kind in _EXTREMES:
        return op.compute(_EXTREMES[op.kind](along, keep_dims), op.raw(x))
    return op.compute(_TOTALS[op.kind](along, keep_dims), x)


@converts("ARG_MAX", "ARG_MIN")
def arg_extreme(op: Operation, x: Tensor, axis: Tensor) -> Tensor:
    search = ops.ArgMax if op.kind == "ARG_MAX" else ops.ArgMin
    return op.apply(search(constant_axis(axis, x.rank), dtype=op.output.dtype), x)


@converts("CUMSUM")
def cumsum(op: Operation, x: Tensor, axis: Tensor) -> Tensor:
    options = op.options("CumsumOptions")
    along = constant_axis(axis, x.rank)
    return op.compute(ops.CumSum(along, options.exclusive, options.reverse), x)


@converts("SOFTMAX")
def softmax(op: Operation, x: Tensor) -> Tensor:
    widens = x.dtype.itemsize == 1 and op.output.dtype == "int16"
    kind = ops.WideningSoftmax if widens else ops.Softmax
    return op.compute(kind(x.rank - 1, op.options("SoftmaxOptions").beta), x)


@converts("LOG_SOFTMAX")
def log_softmax(op: Operation, x: Tensor) -> Tensor:
    return op.compute(ops.LogSoftmax(x.rank - 1), x)


@converts("L2_NORMALIZATION")
def l2_normalization(op: Operation, x: Tensor) -> Tensor:
    unit = op.compute(ops.L2Norm(x.rank - 1), x)
    activation = op.options("L2NormOptions").fused_activation_function
    return op.compute(ops.Clip(*clamp_of(activation)), unit) if activation != "NONE" else unit
