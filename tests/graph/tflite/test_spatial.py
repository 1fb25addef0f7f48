"""Pooling, resizing and block shuffles, against LiteRT's reference kernels."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from numpy.lib.stride_tricks import sliding_window_view
from pytest import mark

from support.litert import xnnpack
from support.tflite_models import REAL, Net, nets

POOLS = [(kind, dtype) for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D") for dtype in REAL]


@mark.parametrize("kind, dtype", [*POOLS, ("L2_POOL_2D", "float32")])
def test_pool_2d(kind, dtype):
    for net in nets(dtype, 8):
        padding, sizes = net.between(0, 1), net.shape(2, 2, most=9)
        # With SAME padding a window may be far larger than the image.
        height, width = (net.between(1, size if padding else net.choice(4, 25)) for size in sizes)
        strides = net.shape(2, 2, most=3)
        options = schema.Pool2DOptionsT(padding, *strides, width, height, net.between(0, 3))
        net.check(net.op(kind, net.input([2, *sizes, 3], free=(0, 1, 2)), options=options))


@mark.parametrize("kind, combine", [("AveragePool3D", np.nanmean), ("MaxPool3D", np.nanmax)])
@mark.parametrize("padding", ["SAME", "VALID"])
def test_pool_3d(kind, combine, padding):
    """LiteRT's Python package lacks these two, so they are spelled out."""
    net = Net()
    options = {"ksize": [1, 2, 3, 3, 1], "strides": [1, 1, 2, 3, 1], "padding": padding}
    custom = flexbuffers.Dumps(options | {"data_format": "NDHWC"})
    (result,) = net.run(net.op(kind, net.input([2, 4, 6, 7, 3]), custom=custom))
    pads = [(0, 0), (0, 1), (0, 1), (1, 1), (0, 0)] if padding == "SAME" else 0
    windows = sliding_window_view(
        np.pad(net.arrays[0], pads, constant_values=np.nan), (2, 3, 3), (1, 2, 3)
    )
    np.testing.assert_allclose(result, combine(windows[:, :, ::2, ::3], (5, 6, 7)), atol=1e-6)


@mark.parametrize("dtype", REAL)
@mark.parametrize("aligned, halved", [(False, False), (True, False), (False, True)])
@mark.parametrize("kind", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_resize(kind, aligned, halved, dtype):
    table = getattr(schema, kind.title().replace("_", "") + "OptionsT")
    for net in nets(dtype, 4):
        x = net.input([2, *net.shape(2, 2, most=14), 3], free=(0, 1, 2))
        options = table(alignCorners=aligned, halfPixelCenters=halved)
        net.check(net.op(kind, x, net.operand(net.shape(2, 2, most=30)), options=options))


def test_local_response_normalization():
    """LiteRT's reference kernel drops each window's last channel. Its default one does not."""
    for net in nets():
        numbers = net.random.uniform(0.2, 1.5, 3)
        options = schema.LocalResponseNormalizationOptionsT(net.between(0, 6), *numbers)
        net.check(
            net.op("LOCAL_RESPONSE_NORMALIZATION", net.input(net.shape(4, 4)), options=options),
            xnnpack,
        )


@mark.parametrize("dtype", ["float32", "int8"])
def test_between_space_and_depth(dtype):
    for net in nets(dtype, 4):
        block, (batch, height, width, depth) = net.between(1, 3), net.shape(4, 4)
        x = net.input([batch, height, width, depth * block**2], free=(0, 1, 2))
        spread = net.op("DEPTH_TO_SPACE", x, options=schema.DepthToSpaceOptionsT(block))
        y = net.input([batch, height * block, width * block, depth])
        net.check([spread, net.op("SPACE_TO_DEPTH", y, options=schema.SpaceToDepthOptionsT(block))])


@mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_between_space_and_batch(dtype):
    for net in nets(dtype):
        block = net.shape(1, 2, most=3)
        pads = [net.shape(2, 2, least=0, most=2) for _ in block]
        sizes = [n * net.between(5, 7) - sum(pad) for n, pad in zip(block, pads, strict=True)]
        x = net.input([2, *sizes, 3], free=(0, 1))
        batched = net.op("SPACE_TO_BATCH_ND", x, net.ints(block), net.operand(pads))
        crops = net.operand([net.shape(2, 2, least=0, most=2) for _ in block])
        net.check([batched, net.op("BATCH_TO_SPACE_ND", batched, net.ints(block), crops)])
