"""Operators along axes, against LiteRT's reference kernels."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

from support.tflite_models import REAL, Net, nets, units

REDUCTIONS = {
    "MEAN": (*REAL, "int32"),
    "SUM": (*REAL, "int32", "int64"),
    "REDUCE_PROD": ("float32", "int8", "int16", "int64"),
    "REDUCE_MAX": (*REAL, "int32"),
    "REDUCE_MIN": (*REAL, "int32"),
    "REDUCE_ANY": ("bool",),
    "REDUCE_ALL": ("bool",),
}


@mark.parametrize("kind, dtype", [(k, d) for k, dtypes in REDUCTIONS.items() for d in dtypes])
def test_reductions(kind, dtype):
    for net in nets(dtype, 8):
        shape = net.shape(most=2 if kind == "REDUCE_PROD" else 7)
        axes = [net.axis(len(shape)) for _ in range(net.choice(0, 1, 1, 2, 2, 3))]
        x = net.input(shape, free=range(4))
        to = net.like(x) if kind in ("REDUCE_MAX", "REDUCE_MIN") or net.flag() else net.output()
        net.check(
            net.op(kind, x, net.ints(axes), to=to, options=schema.ReducerOptionsT(net.flag()))
        )


@mark.parametrize("dtype", REAL)
def test_mean_over_an_image(dtype):
    for net in nets(dtype):
        x, options = (
            net.input([2, *net.shape(2, 2, most=9), 50]),
            schema.ReducerOptionsT(net.flag()),
        )
        to = net.choice(net.like(x), net.output(units=net.units(1)))
        net.check(net.op("MEAN", x, net.ints([1, 2]), to=to, options=options))


@mark.parametrize("kind", ["SUM", "REDUCE_PROD", "REDUCE_MAX"])
def test_reductions_of_nothing(kind):
    net = Net()
    net.check(net.op(kind, net.input([0, 3]), net.ints([1]), options=schema.ReducerOptionsT()))


@mark.parametrize("kind", ["ARG_MAX", "ARG_MIN"])
@mark.parametrize("dtype", ["float32", "int8", "uint8", "int32"])
def test_arg_extremes(kind, dtype):
    for net in nets(dtype, 3):
        shape, index = net.shape(most=9), net.choice("int32", "int64")
        table = schema.ArgMaxOptionsT if kind == "ARG_MAX" else schema.ArgMinOptionsT
        options, axis = table(getattr(schema.TensorType, index.upper())), net.axis(len(shape))
        to = net.output(index)
        net.check(net.op(kind, net.input(shape), net.ints(axis), to=to, options=options))


@mark.parametrize("dtype", ["float32", "int32"])
def test_cumsum(dtype):
    for net in nets(dtype):
        shape, options = net.shape(), schema.CumsumOptionsT(net.flag(), net.flag())
        net.check(
            net.op("CUMSUM", net.input(shape), net.ints(net.axis(len(shape))), options=options)
        )


@mark.parametrize("dtype, result", [*zip(REAL, REAL, strict=True), ("int8", "int16")])
def test_softmax(dtype, result):
    shares = {"int8": units(2**-8, -128), "uint8": units(2**-8), "int16": units(2**-15)}.get(result)
    shares = units(2**-16, -(2**15)) if dtype != result else shares
    for net in nets(dtype, 8):
        x = net.input([*net.shape(0, 3), net.between(1, 60)], net.units(net.choice(1, 4, 20)))
        options = schema.SoftmaxOptionsT(net.choice(1.0, 0.4, 2.5))
        net.check(net.op("SOFTMAX", x, to=net.output(result, shares), options=options))


@mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_log_softmax(dtype):
    for net in nets(dtype, 8):
        x = net.input([*net.shape(0, 3), net.between(1, 60)], net.units(net.choice(1, 4, 20)))
        to = net.output(units=units(1 / 16, np.iinfo(dtype).max) if net.is_quantized else None)
        net.check(net.op("LOG_SOFTMAX", x, to=to))


@mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_l2_normalization(dtype):
    for net in nets(dtype):
        x = net.input([*net.shape(0, 3), net.between(1, 60)])
        to = net.output(units=units(2**-7, 128 * (dtype == "uint8")) if net.is_quantized else None)
        net.check(net.op("L2_NORMALIZATION", x, to=to, options=schema.L2NormOptionsT()))
