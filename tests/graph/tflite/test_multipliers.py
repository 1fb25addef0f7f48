"""Every quantised operator's multiplier, to the last bit of its scales.

A multiplier that is computed in the wrong precision changes about one result in 50,000. These
tests go straight to such results: they bisect a scale for two neighbouring floats between which
LiteRT's result changes. With a wrong multiplier it changes elsewhere about one time in four.
"""

from contextlib import nullcontext
from functools import partial

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

import shoal

from support.litert import assert_matches, reference
from support.opencl import gpu_acc, unoptimised
from support.tflite_models import EFFORT, QUANTIZED, Net, bias_for, units, weights_for

BYTES, SIGNED = ("int8", "uint8"), ("int8", "int16")
TRIALS = 16

# Each of these adds an operator, and returns its output and the tensor whose scale is bisected.


def layer(kind, net, per_channel=False, bias=np.int64):
    x, y = net.input([1, 2, 2, 8]), net.output()
    shape, axis = {"FULLY_CONNECTED": ([8, 8], 0), "DEPTHWISE_CONV_2D": ([1, 1, 1, 8], 3)}.get(
        kind, ([8, 1, 1, 8], 0)
    )
    weights = weights_for(net, shape, axis, per_channel=per_channel)
    inputs = [x, weights, bias and bias_for(net, x, weights, 8, bias)]
    options = {
        "CONV_2D": schema.Conv2DOptionsT(0, 1, 1),
        "DEPTHWISE_CONV_2D": schema.DepthwiseConv2DOptionsT(0, 1, 1, 1),
        "FULLY_CONNECTED": schema.FullyConnectedOptionsT(),
        "TRANSPOSE_CONV": schema.TransposeConvOptionsT(0, 1, 1),
    }[kind]
    if kind == "TRANSPOSE_CONV":
        inputs = [net.ints(x.shape), weights, x, inputs[2]]
    return net.op(kind, *inputs, to=y, options=options), y


def batch_matmul(net):
    a, b, y = net.input([4, 8]), net.input([8, 8], net.units(1)), net.output()
    return net.op("BATCH_MATMUL", a, b, to=y, options=schema.BatchMatMulOptionsT()), y


def pair(kind, net):
    a, b, y = net.input([32]), net.input([32]), net.output(units=net.units(8))
    if kind == "DIV":  # LiteRT cannot divide by zero, and overflows on a tiny quotient
        for array in net.arrays[-2:]:
            array[:] = np.iinfo(net.dtype).max - np.abs(array.astype(int)) % 32
    return net.op(kind, a, b, to=y), y


def prelu(net):
    slopes, y = weights_for(net, [32], 0, per_channel=False), net.output(units=net.units(1))
    return net.op("PRELU", net.input([32]), slopes, to=y), y


def function(kind, net, options=None):
    x, y = net.input([32]), net.output()
    if kind in ("LOG", "RSQRT", "SQRT"):
        np.maximum(net.arrays[-1], x.units.zero_points[0] + 1, out=net.arrays[-1])
    return net.op(kind, x, to=y, options=options), y


def quantize(net, source):
    other, y = Net(source, net.between(0, 2**30)), net.output()
    return net.op("QUANTIZE", net.given(other.values([32]), other.units()), to=y), y


def concatenation(net):
    parts, y = (net.input([16]), net.input([16])), net.output()
    return net.op("CONCATENATION", *parts, to=y, options=schema.ConcatenationOptionsT()), y


def reduction(kind, net):
    x, y = net.input([8, 1, 3, 4]), net.output(units=net.units(8))
    return net.op(kind, x, net.ints([1, 2]), to=y, options=schema.ReducerOptionsT(True)), y


def with_fixed_output(kind, net, options=None):
    limits, x = np.iinfo(net.dtype), net.input([4, 8])
    fixed = {"LOG_SOFTMAX": units(1 / 16, limits.max), "TANH": units(2**-7, limits.min + 128)}
    target = units(2**-15) if limits.bits == 16 else fixed.get(kind, units(2**-8, limits.min))
    return net.op(kind, x, to=net.output(units=target), options=options), x


def comparison(net):
    a, b = net.input([4096]), net.input([4096])
    return net.op("LESS", a, b, to=net.output("bool")), a


LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
OPERATORS = {
    **{kind: (partial(layer, kind), QUANTIZED) for kind in LAYERS},
    **{f"{k} per channel": (partial(layer, k, per_channel=True), SIGNED) for k in LAYERS},
    **{
        f"{kind} with an int32 bias": (partial(layer, kind, bias=np.int32), ["int16"])
        for kind in ("CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
    },
    "FULLY_CONNECTED without a bias": (partial(layer, "FULLY_CONNECTED", bias=None), QUANTIZED),
    "BATCH_MATMUL": (batch_matmul, SIGNED),
    **{kind: (partial(pair, kind), QUANTIZED) for kind in ("ADD", "SUB", "MUL", "DIV")},
    "SQUARED_DIFFERENCE": (partial(pair, "SQUARED_DIFFERENCE"), ["int8"]),
    "PRELU": (prelu, QUANTIZED),
    **{kind: (partial(function, kind), QUANTIZED) for kind in ("RELU", "RELU6")},
    **{k: (partial(function, k), BYTES) for k in ("HARD_SWISH", "RELU_0_TO_1", "RELU_N1_TO_1")},
    **{k: (partial(function, k), SIGNED) for k in ("ABS", "EXP", "LOG", "RSQRT", "SQRT")},
    "ELU": (partial(function, "ELU"), ["int8"]),
    "GELU": (partial(function, "GELU", options=schema.GeluOptionsT()), QUANTIZED),
    "GELU by tanh": (partial(function, "GELU", options=schema.GeluOptionsT(True)), QUANTIZED),
    "LEAKY_RELU": (
        partial(function, "LEAKY_RELU", options=schema.LeakyReluOptionsT(0.7)),
        QUANTIZED,
    ),
    **{f"QUANTIZE {s}": (partial(quantize, source=s), QUANTIZED) for s in ("float32", *BYTES)},
    "QUANTIZE int16": (partial(quantize, source="int16"), SIGNED),
    "CONCATENATION": (concatenation, ["uint8"]),
    **{kind: (partial(reduction, kind), QUANTIZED) for kind in ("MEAN", "SUM")},
    "REDUCE_PROD": (partial(reduction, "REDUCE_PROD"), SIGNED),
    **{kind: (partial(with_fixed_output, kind), QUANTIZED) for kind in ("LOGISTIC", "TANH")},
    "SOFTMAX": (
        partial(with_fixed_output, "SOFTMAX", options=schema.SoftmaxOptionsT(0.7)),
        QUANTIZED,
    ),
    "LOG_SOFTMAX": (partial(with_fixed_output, "LOG_SOFTMAX"), BYTES),
    "LESS": (comparison, BYTES),
}
CASES = [(name, dtype) for name, (_, dtypes) in OPERATORS.items() for dtype in dtypes]


def files_around_a_change(net, added):
    """Two files. Between them each bisected scale moves by one float, and its result changes."""
    outputs, bisected = zip(*added, strict=True)
    data = bytearray(net.file(outputs))
    graph = schema.Model.GetRootAs(data).Subgraphs(0)
    scales = [graph.Tensors(t.index).Quantization().ScaleAsNumpy().view("i4") for t in bisected]

    def file(bits):
        for scale, value in zip(scales, bits, strict=True):
            scale[0] = value
        return bytes(data)

    low = np.concatenate(scales)
    first = reference(file(low), *net.arrays)

    def is_same(bits):
        return np.array(list(map(np.array_equal, first, reference(file(bits), *net.arrays))))

    for bit in reversed(range(20)):
        low += is_same(low + (1 << bit)) << bit
    assert is_same(low + 1).mean() < 0.5
    return file(low), file(low + 1)


def check(net, added, backend):
    for data in files_around_a_change(net, added):
        with shoal.compile(data, [backend]) as network:
            assert {name for _, name in network.placement} == {backend}
            assert_matches(list(network.run(net.arrays).values()), reference(data, *net.arrays))


@mark.parametrize("name, dtype", CASES)
def test_on_cpu_ref(name, dtype):
    for seed in range(EFFORT):
        net = Net(dtype, seed)
        check(net, [OPERATORS[name][0](net) for _ in range(TRIALS)], "CpuRef")


@mark.parametrize("backend", ["CpuAcc", "GpuAcc"])
def test_on_the_compiling_backends(backend):
    """These operators have arithmetic of their own there. The rest look up CpuRef's results."""
    names = {
        "uint8": ("CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MEAN"),
        "int8": ("CONV_2D per channel", "FULLY_CONNECTED", "BATCH_MATMUL", "MUL"),
    }
    with unoptimised(gpu_acc()) if backend == "GpuAcc" else nullcontext():
        for seed in range(EFFORT):
            net, added = Net(seed=seed), []
            for dtype in BYTES:
                net.dtype, net.is_quantized = np.dtype(dtype), True
                added += [OPERATORS[name][0](net) for name in names[dtype] * 2]
            check(net, added, backend)
