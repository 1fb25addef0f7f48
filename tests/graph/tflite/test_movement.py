"""Operators that reshape, cut, join and pad, against LiteRT's reference kernels."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

from support.tflite_models import REAL, Net, nets

some_types = mark.parametrize("dtype", ["float32", "int8", "int32"])


@some_types
def test_reshape(dtype):
    for net in nets(dtype):
        shape = net.shape(0)
        target = net.random.permutation([*shape, 1]).tolist()
        target[net.axis(len(target))] = -1
        x, options = net.input(shape), schema.ReshapeOptionsT(target)
        net.check(
            [net.op("RESHAPE", x, net.operand(target)), net.op("RESHAPE", x, options=options)]
        )


def test_reshape_to_a_scalar_as_the_first_converter_wrote_it():
    net = Net()
    net.check(net.op("RESHAPE", net.input([1, 1]), options=schema.ReshapeOptionsT([0])))


def test_a_shape_that_the_model_computes():
    for net in nets(count=2):
        x = net.input([3, 4, 5], free=(0, 1))
        shape = net.op("SHAPE", x, to=net.output("int32"), options=schema.ShapeOptionsT(2))
        first = schema.StridedSliceOptionsT(shrinkAxisMask=1)
        batch = net.op("STRIDED_SLICE", shape, *map(net.ints, ([0], [1], [1])), options=first)
        rank = net.op("RANK", x, to=net.output("int32"))
        sizes = net.op("PACK", batch, net.ints(-1), options=schema.PackOptionsT(2))
        net.check([net.op("RESHAPE", x, sizes), rank, net.op("ZEROS_LIKE", x)])


def test_squeeze_and_expand_dims():
    for net in nets(count=10):
        shape = net.shape(1, 5, most=2)
        ones = [axis - len(shape) * net.flag() for axis, size in enumerate(shape) if size == 1]
        axes = ones[: net.between(0, len(ones))]
        x, kept = net.input(shape), np.squeeze(np.empty(shape), tuple(axes) or None).shape
        squeezed = net.op(
            "SQUEEZE", x, to=net.output(shape=kept), options=schema.SqueezeOptionsT(axes)
        )
        net.check([squeezed, net.op("EXPAND_DIMS", x, net.ints(net.axis(len(shape) + 1)))])


@some_types
def test_transpose_reverse_and_tile(dtype):
    for net in nets(dtype):
        x = net.input(shape := net.shape(1, 5, most=4))
        first = net.between(0, len(shape) - 1)
        net.check(
            [
                net.op("TRANSPOSE", x, net.ints(net.random.permutation(len(shape)))),
                net.op("REVERSE_V2", x, net.ints(range(first, net.between(first + 1, len(shape))))),
                net.op("TILE", x, net.operand([net.between(1, 3) for _ in shape])),
            ]
        )


def test_reverse_sequence():
    for net in nets():
        time, batch = net.random.permutation(3)[:2].tolist()
        x, options = (
            net.input(shape := net.shape(3, 3)),
            schema.ReverseSequenceOptionsT(time, batch),
        )
        lengths = net.operand(net.random.integers(0, shape[time] + 1, shape[batch]))
        net.check(net.op("REVERSE_SEQUENCE", x, lengths, options=options))


@some_types
def test_broadcast_and_fill(dtype):
    for net in nets(dtype):
        shape = net.shape()
        x = net.input(smaller := [net.choice(n, 1) for n in shape[net.between(0, 1) :]] or [1])
        common = net.op("BROADCAST_ARGS", net.operand(smaller), net.operand(shape))
        scalar = net.input([])
        filled = net.op("FILL", net.operand(shape, np.int64), scalar, to=net.like(scalar))
        net.check([net.op("BROADCAST_TO", x, net.operand(shape)), common, filled])


@mark.parametrize("dtype", ["float32", "int32"])
def test_range(dtype):
    for net in nets(dtype):
        start, step = net.between(-9, 9), net.choice(1, 3, -2, 1.5)
        scalars = (
            net.operand(n, dtype) for n in (start, start + step * net.between(0, 9) * 1.1, step)
        )
        net.check(net.op("RANGE", *scalars))


@mark.parametrize("dtype", [*REAL, "int64", "bool"])
def test_concatenation(dtype):
    for net in nets(dtype):
        shape, shared = net.shape(1, 5), net.units()
        axis, parts = net.axis(len(shape)), []
        for _ in range(net.between(1, 4)):
            shape[axis] = net.between(0, 9)
            parts.append(net.input(shape, None if dtype == "uint8" else shared))
        net.check(net.op("CONCATENATION", *parts, options=schema.ConcatenationOptionsT(axis)))


@some_types
def test_pack_and_unpack(dtype):
    for net in nets(dtype):
        shape, shared, count = net.shape(0, 3), net.units(), net.between(1, 4)
        parts, axis = [net.input(shape, shared) for _ in range(count)], net.axis(len(shape) + 1)
        packed = net.op("PACK", *parts, options=schema.PackOptionsT(count, axis))
        options = schema.UnpackOptionsT(count, axis)
        net.check(
            [packed, *net.op("UNPACK", packed, to=list(map(net.like, parts)), options=options)]
        )


@some_types
def test_split(dtype):
    for net in nets(dtype):
        shape, count = net.shape(), net.between(1, 3)
        shape[axis := net.axis(len(shape))] *= count
        x, sizes = net.input(shape, free=range(4)), net.random.multinomial(shape[axis], [1 / 3] * 3)
        if net.flag():
            sizes[net.axis(3)] = -1
        equal, unequal = ([net.like(x) for _ in range(n)] for n in (count, 3))
        net.op("SPLIT", net.ints(axis), x, to=equal, options=schema.SplitOptionsT(count))
        options = schema.SplitVOptionsT(3)
        net.op("SPLIT_V", x, net.operand(sizes), net.ints(axis), to=unequal, options=options)
        net.check(equal + unequal)


@some_types
def test_slice(dtype):
    for net in nets(dtype, 8):
        shape, index = net.shape(1, 5), net.choice(np.int32, np.int64)
        begin = [net.between(0, size - 1) for size in shape]
        size = [net.between(-1, n - start) for n, start in zip(shape, begin, strict=True)]
        net.check(
            net.op("SLICE", net.input(shape), net.operand(begin, index), net.operand(size, index))
        )


def test_strided_slice():
    for net in nets(count=80):
        shape = net.shape(least=3, most=6)
        kinds = [net.choice("cut", "cut", "index") for _ in shape[net.between(0, 1) :]] or ["cut"]
        if net.flag():  # LiteRT mishandles one that stands for no axis
            kinds[net.axis(len(kinds))] = "..."
        if net.flag():
            kinds.insert(net.between(0, len(kinds)), "new")
        entries = [
            (net.between(-3, 2), 0, 1)
            if kind != "cut"
            else (net.between(-7, 7), net.between(-7, 7), net.choice(1, 1, 2, -1, -3))
            for kind in kinds
        ]
        cut, *masks = (
            sum(1 << n for n, kind in enumerate(kinds) if kind == wanted)
            for wanted in ("cut", "...", "new", "index")
        )
        options = schema.StridedSliceOptionsT(
            cut & net.between(0, 63), cut & net.between(0, 63), *masks
        )
        begin, end, strides = zip(*entries, strict=True)
        operands = net.input(shape), net.operand(begin), net.operand(end), net.ints(strides)
        net.check(net.op("STRIDED_SLICE", *operands, options=options))


def test_strided_slice_with_an_offset():
    net = Net()
    operands = map(net.ints, ([1, 2], [2, 3], [1, 2]))
    options = schema.StridedSliceOptionsT(offset=True)
    net.check(net.op("STRIDED_SLICE", net.input([5, 7]), *operands, options=options))


@mark.parametrize("dtype", [*REAL, "int32"])
def test_pad(dtype):
    for net in nets(dtype):
        x = net.input(shape := net.shape(1, 5))
        pads = net.operand(net.random.integers(0, 3, (len(shape), 2)), net.choice("i4", "i8"))
        fill = net.constant(net.values([1]), None, x.units)
        net.check([net.op("PAD", x, pads), net.op("PADV2", x, pads, fill)])


@some_types
def test_mirror_pad(dtype):
    for net in nets(dtype):
        shape, mode = net.shape(), net.between(0, 1)
        pads = net.operand([net.shape(2, 2, least=0, most=size - 1 + mode) for size in shape])
        net.check(
            net.op("MIRROR_PAD", net.input(shape), pads, options=schema.MirrorPadOptionsT(mode))
        )


def test_dilate():
    for net in nets(count=4):
        shape = net.shape()
        dilations = [net.between(1, 3) for _ in shape]
        net.check(net.op("DILATE", net.input(shape), net.ints(dilations), net.input([])))


def test_empty_tensors_pass_through():
    net = Net()
    x = net.input([2, 0, 3])
    moved = net.op("TRANSPOSE", net.op("ADD", x, net.input([3])), net.ints([1, 2, 0]))
    net.check([net.op("RESHAPE", moved, net.ints([0, 6])), net.op("TILE", x, net.ints([2, 2, 2]))])
