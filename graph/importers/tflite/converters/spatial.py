"""Pooling, resizing, and moving pixels into channels or into the batch."""

from typing import Any

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.tflite.operation import (
    Operation,
    clamp_of,
    constant_integers,
    converts,
    expect_floats,
    expect_integers,
    expect_rank,
    padding_of,
)
from shoal.graph.ir import Tensor
from shoal.graph.ops.window import Padding


@converts("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
def pool_2d(op: Operation, x: Tensor) -> Tensor:
    options = op.options("Pool2DOptions")
    kernel = options.filter_height, options.filter_width
    strides = options.stride_h, options.stride_w
    return _pool(op, x, kernel, strides, padding_of(options), options.fused_activation_function)


@converts("AveragePool3D", "MaxPool3D", options="data_format ksize strides padding")
def pool_3d(op: Operation, x: Tensor) -> Tensor:
    if op.custom_option("data_format", "NDHWC") != "NDHWC":
        raise UnsupportedUse("its channels must come last")
    kernel, strides = (op.custom_option(name)[1:-1] for name in ("ksize", "strides"))
    if (padding := op.custom_option("padding")) not in ("SAME", "VALID"):
        raise UnsupportedUse(f"its padding {padding} is unknown")
    return _pool(op, x, kernel, strides, padding.lower(), "NONE")


def _pool(
    op: Operation,
    x: Tensor,
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    activation: str,
) -> Tensor:
    if padding == "same":  # twice the input's size already covers all of it, from anywhere
        kernel = tuple(min(k, 2 * (n or k)) for k, n in zip(kernel, x.shape[1:-1], strict=True))
    attributes: dict[str, Any] = {"padding": padding, "clamp": clamp_of(activation)}
    if op.kind == "L2_POOL_2D":
        return op.compute(ops.LpPool(kernel, strides, average=True, **attributes), x)
    pool = ops.MaxPool if op.kind in ("MAX_POOL_2D", "MaxPool3D") else ops.AveragePool
    return op.compute(pool(kernel, strides, **attributes), op.raw(x))


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(op: Operation, x: Tensor, sizes: Tensor) -> Tensor:
    expect_rank(4, x)
    expect_integers(sizes)
    linear = op.kind == "RESIZE_BILINEAR"
    options = op.options("ResizeBilinearOptions" if linear else "ResizeNearestNeighborOptions")
    aligned, halved = options.align_corners, options.half_pixel_centers
    if aligned and halved:
        raise UnsupportedUse("it both aligns corners and has half-pixel centres")
    centred: Any = "half_pixel" if linear else "tf_half_pixel_for_nn"
    resizing = ops.Resize(
        (1, 2),
        "linear" if linear else "nearest",
        "align_corners" if aligned else centred if halved else "asymmetric",
        "round_prefer_ceil" if aligned else "floor",
        single_precision=True,
    )
    return op.compute(resizing, op.raw(x), op.builder.sizes(sizes))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(op: Operation, x: Tensor) -> Tensor:
    expect_floats(x)
    options = op.options("LocalResponseNormalizationOptions")
    size = 2 * options.radius + 1
    return op.apply(ops.LocalResponseNorm(size, options.bias, options.alpha, options.beta), x)


@converts("DEPTH_TO_SPACE")
def depth_to_space(op: Operation, x: Tensor) -> Tensor:
    return op.apply(ops.DepthToSpace(op.options("DepthToSpaceOptions").block_size), x)


@converts("SPACE_TO_DEPTH")
def space_to_depth(op: Operation, x: Tensor) -> Tensor:
    return op.apply(ops.SpaceToDepth(op.options("SpaceToDepthOptions").block_size), x)


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(op: Operation, x: Tensor, block: Tensor, pads: Tensor) -> Tensor:
    """`[N, H * a, W * b, C]` becomes `[a * b * N, H, W, C]`."""
    b, blocks, x = op.builder, constant_integers(block, "block"), op.raw(x)
    count, others = len(blocks), range(len(blocks) + 1, x.rank)
    pads = b.reshape(b.sizes(0, 0, pads, *[0, 0] * len(others)), -1, 2)
    x = b.apply(ops.Pad(), x, pads, op.zero(x))
    sizes = [b.compute(ops.Div(), b.size(x, axis), n) for axis, n in enumerate(blocks, 1)]
    pairs = [part for pair in zip(sizes, blocks, strict=True) for part in pair]
    split = b.reshape(x, b.size(x, 0), *pairs, b.size(x, *others))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return b.reshape(b.transpose(split, order), -1, *sizes, *(b.size(x, axis) for axis in others))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(op: Operation, x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    """The inverse of `space_to_batch`."""
    b, blocks = op.builder, constant_integers(block, "block")
    count, others = len(blocks), range(len(blocks) + 1, x.rank)
    sizes = [b.size(x, axis) for axis in range(1, count + 1)]
    split = b.reshape(x, *blocks, -1, *sizes, b.size(x, *others))
    pairs = [axis for block in range(count) for axis in (count + 1 + block, block)]
    moved = b.transpose(split, (count, *pairs, 2 * count + 1))
    sizes = [b.compute(ops.Mul(), size, n) for size, n in zip(sizes, blocks, strict=True)]
    whole = b.reshape(moved, -1, *sizes, *(b.size(x, axis) for axis in others))
    starts, tails = (b.sizes(b.pick(crops, 1, side)) for side in (0, 1))
    ends = b.apply(ops.Sub(), b.sizes(*sizes), tails)
    return b.apply(
        ops.Slice(tuple(range(1, count + 1))), whole, starts, ends, b.sizes(*[1] * count)
    )
