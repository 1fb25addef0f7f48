"""MediaPipe's custom operators: against XNNPACK where it has them, else against geometry."""

import struct

import numpy as np
from flatbuffers import flexbuffers
from pytest import mark

from support.litert import xnnpack
from support.tflite_models import Net, nets

SAME, VALID = 1, 2


@mark.parametrize("padding", [SAME, VALID])
def test_convolution_2d_transpose_bias(padding):
    for net in nets(count=8):
        net.dynamic = False
        sizes, strides = net.shape(2, 2), net.shape(2, 2, most=2)
        kernel = [stride + net.between(0, 2) for stride in strides]
        axes = zip(sizes, strides, kernel, strict=True)
        result = [n * s + (k - s) * (padding == VALID) for n, s, k in axes]
        operands = net.constant(net.values([2, *kernel, 3])), net.constant(net.values([2]))
        x, to = net.input([1, *sizes, 3]), net.output(shape=[1, *result, 2])
        custom = struct.pack("<3i", padding, *strides[::-1])
        net.check(net.op("Convolution2DTransposeBias", x, *operands, to=to, custom=custom), xnnpack)


@mark.parametrize("height, width", [(2, 2), (3, 2)])
def test_pooling_and_unpooling(height, width):
    net = Net()
    custom = struct.pack("<10i", VALID, width, height, width, height, *[0] * 5)
    x, small = net.input([1, 4 * height, 3 * width, 5]), [1, 4, 3, 5]
    to = [net.output(shape=small), net.output(shape=small)]
    pooled, places = net.op("MaxPoolingWithArgmax2D", x, to=to, custom=custom)
    spread = net.op("MaxUnpooling2D", pooled, places, to=net.output(shape=x.shape), custom=custom)
    largest, where, sparse = net.run([pooled, places, spread])
    blocks = (
        net.arrays[0].reshape(4, height, 3, width, 5).transpose(0, 2, 4, 1, 3).reshape(*small, -1)
    )
    np.testing.assert_array_equal(largest, blocks.max(-1))
    np.testing.assert_array_equal(where.astype(int), blocks.argmax(-1))
    is_largest = net.arrays[0] == largest.repeat(height, 1).repeat(width, 2)
    np.testing.assert_array_equal(sparse, net.arrays[0] * is_largest)


def ramp(height, width):
    """An image whose pixels hold their own column and row."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)[None].astype("f4")


def test_resampler():
    net = Net()
    points = np.float32([[[[0.5, 1.25], [2, 0], [2.5, 1]], [[-1, 1], [9, 9], [1.75, 0.5]]]])
    image = net.given(ramp(3, 3)[:, :2])
    (result,) = net.run(net.op("Resampler", image, net.given(points)))
    faded = [[[[0.375, 0.75], [2, 0], [1, 0.5]], [[0, 0], [0, 0], [1.75, 0.5]]]]
    np.testing.assert_allclose(result, faded)


def test_a_crop_around_landmarks_and_back():
    """A 4 by 2 box at (10, 20) whose long side points down, with a margin, onto 8 by 4 pixels."""
    net = Net()
    corners = np.float32([[[11, 18, 5], [11, 22, 6], [9, 22, 7], [9, 18, 8]]])
    size = {"output_width": 8, "output_height": 4}
    options = {"subset_idxs": [0, 1, 2, 3], "left_rotation_idx": 0, "right_rotation_idx": 1}
    options |= {"target_rotation_radians": 0.0, "scale_x": 2.0, "scale_y": 2.0, **size}
    matrix = net.op(
        "Landmarks2TransformMatrix", net.given(corners), custom=flexbuffers.Dumps(options)
    )
    image, custom = net.given(ramp(23, 30)), flexbuffers.Dumps(size)
    crop = net.op("TransformTensorBilinear", image, matrix, custom=custom)
    in_crop = net.given(np.float32([[[2, 1, 5], [6, 1, 6], [6, 3, 7], [2, 3, 8]]]))
    pixels, restored = net.run([crop, net.op("TransformLandmarks", in_crop, matrix)])
    np.testing.assert_allclose(restored, corners, atol=1e-5)
    across, down = np.moveaxis(ramp(4, 8), -1, 0)
    np.testing.assert_allclose(
        pixels[..., :6, :], np.stack([11 - down, 16 + across], -1)[..., :6, :], atol=1e-4
    )
    assert not pixels[:, :, 7].any()  # below the image
