"""Operators that read, write or search by index, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

from shoal.graph.errors import InputError

from support.litert import random_array
from support.tflite_models import Net, Units, nets

some_types = mark.parametrize("dtype", ["float32", "int8", "int32"])


def indices(net, limits, shape=None):
    return net.operand(net.random.integers(0, limits, shape), net.choice("int32", "int64"))


@some_types
def test_gather(dtype):
    for net in nets(dtype, 10):
        shape = net.shape()
        axis = net.axis(len(shape))
        batch_dims = net.between(0, axis % len(shape))
        picked = indices(net, shape[axis], shape[:batch_dims] + net.shape(0, 2))
        options = schema.GatherOptionsT(axis, batch_dims)
        net.check(net.op("GATHER", net.input(shape), picked, options=options))


def test_an_index_out_of_range_is_an_input_error():
    net = Net()
    y = net.op(
        "GATHER", net.input([3, 2]), net.given(np.int32([3])), options=schema.GatherOptionsT()
    )
    with pytest.raises(InputError, match="out of bounds"):
        net.run(y)


@mark.parametrize("dtype", ["float32", "int32"])
def test_gather_nd_and_scatter_nd(dtype):
    for net in nets(dtype):
        shape = net.shape()
        depth = net.between(1, len(shape))
        points = net.operand(net.random.integers(0, shape[:depth], [*net.shape(1, 2), depth]))
        gathered = net.op("GATHER_ND", net.input(shape), points)
        scattered = net.op("SCATTER_ND", points, gathered, net.operand(shape), to=net.output())
        net.check([gathered, scattered])


@mark.parametrize("table", ["float32", "int8", "per tensor", "per row"])
def test_embedding_lookup(table):
    net = Net("int8" if table == "int8" else "float32")
    if table.startswith("per"):
        scales = tuple(net.random.uniform(0.01, 0.1, 7 if table == "per row" else 1))
        values, units = random_array(net.random, [7, 6], np.int8), Units(scales, (0,) * len(scales))
    else:
        values, units = net.values([7, 6]), net.units()
    rows, to = (
        net.given(np.int32([6, 0, 3, 3])),
        net.output(units=units if table == "int8" else None),
    )
    net.check(net.op("EMBEDDING_LOOKUP", rows, net.constant(values, None, units), to=to))


def test_sparse_to_dense():
    for net in nets():
        shape = net.shape(1, 3, least=2)
        points = np.argwhere(net.random.random(shape) < 0.6)
        points = points.ravel() if len(shape) == 1 else points
        values = net.input(net.choice([len(points)], []))
        operands = net.operand(points), net.operand(shape), values, net.input([])
        options = schema.SparseToDenseOptionsT()
        net.check(net.op("SPARSE_TO_DENSE", *operands, to=net.output(), options=options))


def test_dynamic_update_slice():
    for net in nets():
        shape = net.shape()
        x, update = net.input(shape), net.input([net.between(1, size) for size in shape])
        starts = net.operand([net.between(-2, 6) for _ in shape])
        net.check(net.op("DYNAMIC_UPDATE_SLICE", x, update, starts))


@mark.parametrize("dtype", ["float32", "int32"])
def test_segments(dtype):
    for net in nets(dtype, 4):
        x = net.input([6, *net.shape(0, 2)])
        in_order = net.operand(np.cumsum([0, *net.random.integers(0, 2, 5)]))
        shuffled, count = net.operand(net.random.integers(-2, 4, 6)), net.operand([5])
        kinds = (f"UNSORTED_SEGMENT_{name}" for name in ("MAX", "MIN", "PROD", "SUM"))
        results = [net.op(kind, x, shuffled, count) for kind in kinds]
        net.check([net.op("SEGMENT_SUM", x, in_order), *results])


@mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_one_hot(dtype):
    for net in nets(dtype, 4):
        shape = net.shape(0, 3)
        operands = net.given(net.random.integers(-2, 6, shape).astype("i4")), net.operand(4)
        options = schema.OneHotOptionsT(net.between(-1, len(shape)))
        on, off = net.constant(1, dtype), net.input([])
        net.check(net.op("ONE_HOT", *operands, on, off, to=net.output(), options=options))


def test_diagonals():
    for net in nets():
        *batch, rows, columns = net.shape(2, 4)
        x, diagonal = net.input([*batch, rows, columns]), net.input([*batch, min(rows, columns)])
        net.check([net.op("MATRIX_DIAG", diagonal), net.op("MATRIX_SET_DIAG", x, diagonal)])


@mark.parametrize("dtype", ["float32", "uint8", "int32"])
def test_top_k(dtype):
    for net in nets(dtype):
        x = net.input([*net.shape(0, 2), 40])
        to = [net.like(x), net.output("int32")]
        net.check(net.op("TOPK_V2", x, net.operand(net.between(1, 40)), to=to))


@mark.parametrize("dtype", ["bool", "int32"])
def test_where(dtype):
    for net in nets(dtype):
        net.check(net.op("WHERE", net.input(net.shape()), to=net.output("int64")))


@mark.parametrize("index", ["int32", "int64"])
def test_unique(index):
    net = Net("int32")
    options = schema.UniqueOptionsT(getattr(schema.TensorType, index.upper()))
    net.check(
        net.op("UNIQUE", net.input([60]), to=[net.output(), net.output(index)], options=options)
    )
