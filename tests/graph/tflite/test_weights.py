"""Weights in the forms that ai-edge-quantizer writes."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import shoal

from support.litert import assert_matches, optimized
from support.tflite_models import Net, Units, blockwise_weights, packed, units, weights_for


def dense(net, x, weights, bias=None):
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    return net.op("FULLY_CONNECTED", x, weights, bias, to=net.output(), options=options)


@pytest.mark.parametrize("block", [32, 64])
def test_a_layer_with_blockwise_weights(block):
    net = Net()
    x, weights = net.input([2, 3, 128]), blockwise_weights(net, [8, 128], 4, block)
    net.check(dense(net, x, weights, net.constant(net.values([8]))), optimized)


@pytest.mark.parametrize("bits", [2, 4])
def test_a_blockwise_embedding(bits):
    net = Net()
    rows, table = net.given(np.int32([5, 0, 2])), blockwise_weights(net, [6, 64], bits, 32)
    net.check(net.op("EMBEDDING_LOOKUP", rows, table, to=net.output()))


def test_blocks_of_any_shape_with_zero_points():
    net = Net()
    x, table = net.input([4, 8]), blockwise_weights(net, [4, 8], 8, 4)
    details = net.graph.tensors[table.index].quantization.details
    scales, zeros = net.random.uniform(0.5, 1, (2, 2)), np.int8([[1, -2], [3, 0]])
    details.blockShape = [2, 4]
    details.scales, details.zeroPoints = net.constant(scales, "f4").index, net.constant(zeros).index
    stored = net.model.buffers[net.graph.tensors[table.index].buffer].data.view(np.int8)
    real = (stored.reshape(2, 2, 2, 4) - zeros[:, None, :, None].astype(int)) * scales[
        :, None, :, None
    ]
    y = net.op("ADD", x, net.op("DEQUANTIZE", table, to=net.output()))
    assert_matches(net.run(y), [net.arrays[0] + real.reshape(4, 8).astype("f4")])


@pytest.mark.parametrize("size", [1, 8, 256])
def test_hadamard_rotation(size):
    net = Net()
    custom = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1] * size})
    x, y = net.input([2, 3, 512]), net.output(shape=[2, 3, 512])
    net.check(net.op("aeq.hadamard_rotation", x, to=y, custom=custom), optimized)


def test_two_bit_convolution_equals_that_with_the_same_weights_in_bytes():
    """LiteRT reads this layer's packed weights as bytes."""
    net, options = Net(), schema.Conv2DOptionsT(0, 1, 1)
    x, values = net.input([1, 3, 3, 4]), net.random.integers(-2, 2, (2, 1, 1, 4))
    scales, bias = Units((0.5, 0.25), (0, 0)), net.constant([1, 2], "f4")
    narrow = net.tensor(
        values.shape, "int8", scales, packed(values, 2), type=schema.TensorType.INT2
    )
    wide = net.op("CONV_2D", x, net.constant(values, "int8", scales), bias, options=options)
    net.check(wide)
    y = net.op("CONV_2D", x, narrow, bias, options=options)
    np.testing.assert_array_equal(*net.run([wide, y]))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_batch_matmul_with_a_scale_for_each_column(dtype):
    """LiteRT takes such weights for zeros."""
    net = Net(dtype)
    a, b, y = net.input([4, 16]), weights_for(net, [16, 8], 1), net.output(units=net.units(16))
    (result,) = net.run(net.op("BATCH_MATMUL", a, b, to=y, options=schema.BatchMatMulOptionsT()))
    stored = net.model.buffers[net.graph.tensors[b.index].buffer].data.view(np.int8)
    centred = net.arrays[0].astype(int) - a.units.zero_points[0]
    real = centred * a.units.scale @ (stored.reshape(16, 8) * b.units.scales)
    np.testing.assert_allclose(
        result, real / y.units.scale + y.units.zero_points[0], atol=1, rtol=0
    )


@pytest.mark.parametrize("sums", ["FLOAT32", "INT32", "INT64"])
def test_the_declared_type_of_a_missing_bias(sums):
    net = Net("int16")
    options = schema.TransposeConvOptionsT(0, 1, 1, 0, getattr(schema.TensorType, sums))
    inputs = net.ints([1, 9, 9, 8]), weights_for(net, [8, 1, 1, 8], 0), net.input([1, 9, 9, 8])
    net.check(net.op("TRANSPOSE_CONV", *inputs, to=net.output(), options=options))


def test_a_zero_point_of_hybrid_weights_is_refused():
    net = Net()
    weights = net.constant(np.ones((2, 3)), "int8", units(0.1, 5))
    lookup = net.op("EMBEDDING_LOOKUP", net.given(np.int32([1])), weights, to=net.output())
    for y in lookup, dense(net, net.input([1, 3]), weights):
        with pytest.raises(shoal.PlacementError, match="zero point"):
            shoal.compile(net.file(y), ["CpuRef"])


def test_a_bias_in_units_of_its_own_is_refused():
    net = Net("int8")
    weights, bias = (net.constant(np.ones(n), "int8", units(0.1)) for n in ((2, 3), 2))
    with pytest.raises(shoal.PlacementError, match="its bias is int8"):
        shoal.compile(net.file(dense(net, net.input([1, 3]), weights, bias)), ["CpuRef"])
