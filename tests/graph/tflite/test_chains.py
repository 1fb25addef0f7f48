"""Random chains of operators, which invite the rewrites to fuse them, against LiteRT."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

from support.tflite_models import REAL, bias_for, nets, weights_for

SIDE = 4  # of every axis but the batch, so that any step may follow any other


def result(net, x):
    """Converters often give a result its input's quantisation, and as often do not."""
    return net.choice(net.like(x), net.output())


def convolution(net, x):
    padded = net.flag()
    if padded:
        x = net.op("PAD", x, net.ints([[0, 0], [2, 0], [1, 1], [0, 0]]))
    if net.flag():
        kind, weights = "CONV_2D", weights_for(net, [SIDE, 3, 3, SIDE], 0)
        options = schema.Conv2DOptionsT(padded, 1, 1, net.choice(0, 0, 3))
    else:
        kind, weights = "DEPTHWISE_CONV_2D", weights_for(net, [1, 3, 3, SIDE], 3)
        options = schema.DepthwiseConv2DOptionsT(padded, 1, 1, 1)
    bias = bias_for(net, x, weights, SIDE, np.int64)
    return net.op(kind, x, weights, bias, to=net.output(), options=options)


def dense(net, x):
    weights, options = weights_for(net, [SIDE, SIDE], 0), schema.FullyConnectedOptionsT()
    rows = net.op("FULLY_CONNECTED", x, weights, None, to=net.output(), options=options)
    return net.op("RESHAPE", rows, net.ints([-1, SIDE, SIDE, SIDE]))


def pool(net, x):
    x = net.op("PAD", x, net.ints([[0, 0], [1, 0], [0, 1], [0, 0]]))
    options = schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, 2, 2)
    return net.op(net.choice("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, options=options)


def excitation(net, x):
    options = schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, SIDE, SIDE)
    return net.op("MUL", x, net.op("AVERAGE_POOL_2D", x, options=options), to=net.output())


def activation(net, x):
    return net.op(net.choice("RELU", "RELU6"), x, to=result(net, x))


def arithmetic(net, x):
    kind, shape = net.choice("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"), net.choice([], [SIDE])
    values = net.choice(net.values(shape), np.zeros(shape), np.ones(shape))
    other = net.choice(x, net.constant(values, net.dtype, net.choice(x.units, net.units())))
    return net.op(kind, *net.choice((x, other), (other, x)), to=result(net, x))


def requantisation(net, x):
    if not net.is_quantized:
        return x
    source = net.op("DEQUANTIZE", x, to=net.output("float32")) if net.flag() else x
    return net.op("QUANTIZE", source, to=result(net, x))


def transpose(net, x):
    return net.op("TRANSPOSE", x, net.ints([0, *net.random.permutation([1, 2, 3])]))


STEPS = convolution, dense, pool, excitation, activation, arithmetic, requantisation, transpose


@mark.parametrize("dtype", REAL)
def test_chains(dtype):
    for net in nets(dtype, 16):
        tensors = [net.input([2, SIDE, SIDE, SIDE])]
        for _ in range(5):
            tensors.append(net.choice(*STEPS, activation, arithmetic)(net, tensors[-1]))
        net.check([tensors[-1], net.choice(*tensors)])
