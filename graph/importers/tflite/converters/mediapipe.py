"""MediaPipe's custom operators."""

import struct

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.tflite.converters.layers import layer, transposed
from shoal.graph.importers.tflite.operation import (
    Operation,
    clamp_of,
    converts,
    expect_floats,
    expect_rank,
)
from shoal.graph.importers.tflite.schema import SCHEMA
from shoal.graph.ir import Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.ops.window import Padding, Window

_PADDINGS: dict[int, Padding] = {1: "same", 2: "valid"}
_POOL = "3i16x"  # the window's width and height, the activation, and space for the kernel's own use


def _c_options(op: Operation, fields: str = "") -> tuple[Padding, tuple[int, ...], list[int]]:
    """The older operators store a C struct: the padding, two strides, then these fields."""
    layout, data = struct.Struct(f"<3i{fields}"), op.stored.custom_options
    padding, across, down, *others = layout.unpack_from(data.ljust(layout.size, b"\0"))
    if padding not in _PADDINGS or any(data[layout.size :]):
        raise UnsupportedUse("its options hold an unknown padding or field")
    return _PADDINGS[padding], (down, across), others


@converts("Convolution2DTransposeBias", options=None)
def convolution_transpose(op: Operation, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    expect_rank(4, x, weights)
    padding, strides, _ = _c_options(op)
    if len(op.output.shape) != 4 or None in x.shape[1:3]:
        return layer(op, ops.ConvTranspose(strides, (), padding), x, weights, bias)
    window, shape = (
        Window(weights.dims[1:3], strides, (), padding),
        op.builder.sizes(*op.output.shape),
    )
    return transposed(op, window, "NONE", shape, x, weights, bias)


@converts("MaxPoolingWithArgmax2D", options=None)
def max_pool_with_argmax(op: Operation, x: Tensor) -> list[Tensor]:
    """Positions come as floats, raised a little so that cutting off the fraction is safe."""
    expect_floats(x)
    padding, strides, (width, height, activation) = _c_options(op, _POOL)
    clamp = clamp_of(SCHEMA.enums["ActivationFunctionType"].get(activation, str(activation)))
    pool = ops.MaxPool((height, width), strides, (), padding, clamp=clamp)
    places = op.apply(ops.PlaceOfMax((height, width), strides, (), padding), x)
    return [op.apply(pool, x), op.builder.compute(ops.Add(), places, 0.1)]


@converts("MaxUnpooling2D", options=None)
def max_unpooling(op: Operation, x: Tensor, places: Tensor) -> Tensor:
    """Each value becomes a block of zeros, with the value in its place."""
    expect_rank(4, x, places)
    expect_floats(x, places)
    b, (_, strides, (width, height, activation)) = op.builder, _c_options(op, _POOL)
    if strides != (height, width) or activation:
        raise UnsupportedUse("its strides must equal its window, and it may have no activation")
    x, places = (b.apply(ops.Unsqueeze((2, 4)), part) for part in (x, b.cast(places, np.int32)))
    block = b.reshape(b.cast(b.count_up_to(height * width), np.int32), height, 1, width, 1)
    spread = b.apply(ops.Select(), b.apply(ops.Equal(), places, block), x, op.zero(x))
    sizes = b.size(spread, 0), b.size(spread, 1, 2), b.size(spread, 3, 4), b.size(spread, 5)
    return b.reshape(spread, *sizes)


@converts("Resampler")
def resampler(op: Operation, x: Tensor, points: Tensor) -> Tensor:
    """Reads `x` at points that are `(column, row)` in pixels. Around it lie zeros."""
    expect_floats(x, points)
    b = op.builder
    halves = b.compute(ops.Div(), b.cast(b.shape(x, (2, 1)), points.dtype), 2)
    shares = b.apply(ops.Div(), b.compute(ops.Add(), points, 0.5), halves)
    return b.apply(ops.GridSample(), x, b.compute(ops.Sub(), shares, 1))


@converts(
    "Landmarks2TransformMatrix",
    version=2,
    options="""subset_idxs left_rotation_idx right_rotation_idx target_rotation_radians scale_x
        scale_y output_width output_height""",
)
def landmarks_to_transform(op: Operation, landmarks: Tensor) -> Tensor:
    expect_floats(landmarks)
    option = op.custom_option
    crop = ops.CropAroundLandmarks(
        option("subset_idxs"),
        (int(option("left_rotation_idx")), int(option("right_rotation_idx"))),
        option("target_rotation_radians"),
        (option("scale_x"), option("scale_y")),
        (option("output_width"), option("output_height")),
    )
    return op.apply(crop, op.builder.reshape(landmarks, -1, 3))


@converts("TransformTensorBilinear", version=2, options="output_height output_width mode")
def transform_tensor(op: Operation, x: Tensor, matrix: Tensor) -> Tensor:
    """The matrix maps the centre of each output pixel into the input. Past its edge is zero."""
    expect_floats(x, matrix)
    if op.custom_option("mode", "bilinear") != "bilinear":
        raise UnsupportedUse("its mode must be bilinear")
    height, width = (int(op.custom_option(f"output_{side}")) for side in ("height", "width"))
    TENSOR_BYTES.check(8 * height * width)
    rows, columns = np.indices((height, width), np.float32) + 0.5
    centres = np.stack([columns, rows], -1)[None]
    b = op.builder
    points = b.compute(ops.Sub(), _transformed(op, b.constant(centres), matrix), 0.5)
    last = b.compute(ops.Sub(), b.cast(b.shape(x, (2, 1)), points.dtype), 1)
    is_within = b.apply(ops.Equal(), points, b.apply(ops.Minimum(clamp=(0, np.inf)), points, last))
    is_inside = b.apply(ops.ReduceMin((3,), keep_dims=True), is_within)
    return b.apply(ops.Select(), is_inside, resampler(op, x, points), op.zero(x))


@converts("TransformLandmarks", version=2)
def transform_landmarks(op: Operation, landmarks: Tensor, matrix: Tensor) -> Tensor:
    """Depths are left as they are."""
    expect_floats(landmarks, matrix)
    if landmarks.rank != 3:
        raise UnsupportedUse("only its second version is supported")
    planar, depths = op.builder.cut(landmarks, 2, 0, 2), op.builder.cut(landmarks, 2, 2)
    points = _transformed(op, planar, matrix)
    return points if depths.shape[2] == 0 else op.apply(ops.Concat(2), points, depths)


def _transformed(op: Operation, points: Tensor, matrix: Tensor) -> Tensor:
    """`points [..., 2]` under the planar part of a 4x4 matrix."""
    b = op.builder
    rows = b.cut(b.reshape(matrix, 4, 4), 0, 0, 2)
    return b.apply(ops.Dense(), points, b.cut(rows, 1, 0, 2), b.pick(rows, 1, 3))
