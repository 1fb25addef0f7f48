"""Convolutions and matrix products in every number format, against LiteRT's reference kernels."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

import shoal

from support.litert import random_array
from support.tflite_models import REAL, Net, bias_for, nets, units, weights_for

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
FORMATS = [*((dtype, False) for dtype in REAL), ("float32", True)]
every_format = mark.parametrize("dtype, hybrid", FORMATS, ids=[*REAL, "hybrid"])


def window(net, rank=2):
    """A kernel, strides, dilations, and an input size that they fit."""
    kernel, strides, dilations = ([net.between(1, 3) for _ in range(rank)] for _ in range(3))
    sizes = [(k - 1) * d + net.between(1, 6) for k, d in zip(kernel, dilations, strict=True)]
    return kernel, strides, dilations, sizes


def conv_options(net, table, strides, dilations):
    options = table(padding=net.choice(SAME, VALID), fusedActivationFunction=net.between(0, 3))
    for axis, stride, dilation in zip("DHW"[-len(strides) :], strides, dilations, strict=True):
        setattr(options, f"stride{axis}", stride)
        setattr(options, f"dilation{axis}Factor", dilation)
    return options


@every_format
def test_conv_2d(dtype, hybrid):
    for net in nets(dtype, 12):
        kernel, strides, dilations, sizes = window(net)
        groups = 1 if dtype == "uint8" else net.choice(1, 1, 2, 3)
        depth, channels = net.between(1, 5), groups * net.between(2, 5)
        x = net.input([net.between(1, 2), *sizes, groups * depth], free=(0, 1, 2))
        per_channel = groups > 1 or net.flag()
        weights = weights_for(net, [channels, *kernel, depth], 0, hybrid, per_channel)
        options = conv_options(net, schema.Conv2DOptionsT, strides, dilations)
        bias = bias_for(net, x, weights, channels)
        net.check(net.op("CONV_2D", x, weights, bias, to=net.output(), options=options))


@every_format
def test_depthwise_conv_2d(dtype, hybrid):
    for net in nets(dtype, 10):
        kernel, strides, dilations, sizes = window(net)
        depth, multiplier = net.between(2, 5), net.between(1, 3)
        x = net.input([net.between(1, 2), *sizes, depth], free=(0, 1, 2))
        shape = [1, *kernel, depth * multiplier]
        weights = weights_for(net, shape, 3, hybrid, hybrid or net.flag())
        options = conv_options(net, schema.DepthwiseConv2DOptionsT, strides, dilations)
        options.depthMultiplier = multiplier
        bias = bias_for(net, x, weights, shape[3], np.int64)
        net.check(net.op("DEPTHWISE_CONV_2D", x, weights, bias, to=net.output(), options=options))


def test_conv_3d():
    for net in nets():
        kernel, strides, dilations, sizes = window(net, 3)
        x, weights = net.input([2, *sizes, 3]), weights_for(net, [*kernel, 3, 4], 4)
        options = conv_options(net, schema.Conv3DOptionsT, strides, dilations)
        bias = [bias_for(net, x, weights, 4)] * net.flag()
        net.check(net.op("CONV_3D", x, weights, *bias, options=options))


def convolved(sizes, kernel, strides, dilations, padding):
    """The sizes that a convolution gives."""
    axes = zip(sizes, kernel, strides, dilations, strict=True)
    return [-(-(n - (k - 1) * d * (padding == VALID)) // s) for n, k, s, d in axes]


@every_format
def test_transpose_conv(dtype, hybrid):
    for net in nets(dtype, 10):
        kernel, strides, _, sizes = window(net)
        padding, depth, channels = net.choice(SAME, VALID), net.between(1, 5), net.between(2, 5)
        x = net.input([2, *convolved(sizes, kernel, strides, (1, 1), padding), depth], free=(1, 2))
        weights = weights_for(net, [channels, *kernel, depth], 0, hybrid, hybrid or net.flag())
        options = schema.TransposeConvOptionsT(padding, *strides[::-1], net.between(0, 3))
        inputs = [net.operand([2, *sizes, channels]), weights, x]
        inputs += [bias_for(net, x, weights, channels)] * (hybrid or net.flag())
        net.check(net.op("TRANSPOSE_CONV", *inputs, to=net.output(), options=options))


def test_conv_3d_transpose():
    for net in nets():
        kernel, strides, dilations, sizes = window(net, 3)
        options = conv_options(net, schema.Conv3DOptionsT, strides, dilations)
        x = net.input([1, *convolved(sizes, kernel, strides, dilations, options.padding), 3])
        weights = weights_for(net, [*kernel, 2, 3], 3)
        inputs = net.operand([1, *sizes, 2]), weights, x, bias_for(net, x, weights, 2)
        net.check(net.op("CONV_3D_TRANSPOSE", *inputs, to=net.output(), options=options))


@every_format
def test_fully_connected(dtype, hybrid):
    for net in nets(dtype, 12):
        depth, channels, keeps_axes = 2 * net.between(1, 20), net.between(1, 90), net.flag()
        rows = [depth] if keeps_axes or net.flag() else [2, depth // 2]
        x = net.input([*net.shape(1, 2), *rows])
        weights = weights_for(net, [channels, depth], 0, hybrid, net.flag())
        options = schema.FullyConnectedOptionsT(net.between(0, 3), 0, keeps_axes, net.flag())
        bias = net.choice(bias_for(net, x, weights, channels), None)
        net.check(net.op("FULLY_CONNECTED", x, weights, bias, to=net.output(), options=options))


@mark.parametrize("dtype", ["float32", "int8"])
def test_fully_connected_with_weights_that_are_an_input_is_a_mat_mul(dtype):
    for net in nets(dtype, 4):
        x = net.input([3, 8])
        weights = net.input([5, 8], units(0.004) if net.is_quantized else None, free=())
        options = schema.FullyConnectedOptionsT(net.between(0, 3))
        y = net.op("FULLY_CONNECTED", x, weights, None, to=net.output(), options=options)
        net.check(y)
        assert "Dense" not in [node.op.kind for node in shoal.load(net.file(y)).graph.nodes]


@mark.parametrize("dtype", ["float32", "int8"])
def test_four_bit_weights(dtype):
    net = Net(dtype)
    nibbles = net.random.integers(-7, 8, 6 * 10) & 15
    packed = (nibbles[::2] | nibbles[1::2] << 4).astype(np.uint8)
    weights = net.tensor([6, 10], "int8", units(0.05), packed, type=schema.TensorType.INT4)
    x, options = net.input([3, 10]), schema.FullyConnectedOptionsT()
    net.check(net.op("FULLY_CONNECTED", x, weights, None, to=net.output(), options=options))


def test_hybrid_weights_that_an_old_converter_called_uint8():
    net = Net()
    weights = net.constant(random_array(net.random, [6, 10], np.uint8), None, units(0.01))
    options = schema.FullyConnectedOptionsT()
    net.check(net.op("FULLY_CONNECTED", net.input([3, 10]), weights, None, options=options))


@mark.parametrize("dtype", ["float32", "int8", "int16", "hybrid"])
def test_batch_matmul(dtype):
    for net in nets(dtype.replace("hybrid", "float32"), 10):
        # LiteRT's hybrid kernel mixes up the rows' scales past one batch axis.
        batch = net.shape(0, 1 if dtype == "hybrid" else 3, most=3)
        rows, depth, columns = net.shape(3, 3, most=12)
        options = schema.BatchMatMulOptionsT(net.flag(), net.flag(), net.flag())
        a = net.input([*batch, *[rows, depth][:: -1 if options.adjX else 1]], free=())
        shape = [net.choice(n, 1) for n in batch[1:]] + [depth, columns][
            :: -1 if options.adjY else 1
        ]
        if dtype == "hybrid":
            b = weights_for(net, shape, 0, hybrid=True, per_channel=False)
        else:
            b = net.input(shape, net.units(1), free=())
        net.check(net.op("BATCH_MATMUL", a, b, to=net.output(), options=options))


def test_sparse_weights_in_blocks():
    net = Net()
    blocks = net.values([3, 2, 4])  # of a 4x8 matrix, in 2x4 blocks, whose last one is absent
    dense, csr = schema.DimensionType.DENSE, schema.DimensionType.SPARSE_CSR
    kind = schema.SparseIndexVector.Int32Vector
    segments, columns = schema.Int32VectorT([0, 2, 3]), schema.Int32VectorT([0, 1, 0])
    levels = [schema.DimensionMetadataT(dense, size) for size in (2, 2, 4)]
    levels.insert(1, schema.DimensionMetadataT(csr, 0, kind, segments, kind, columns))
    sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)
    weights = net.op("DENSIFY", net.tensor([4, 8], "float32", None, blocks, sparsity=sparsity))
    options = schema.FullyConnectedOptionsT()
    net.check(net.op("FULLY_CONNECTED", net.input([2, 8]), weights, None, options=options))
