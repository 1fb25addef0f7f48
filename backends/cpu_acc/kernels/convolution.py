"""Lowers layers with constant weights: convolutions of every kind, and dense layers."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from operator import itemgetter, methodcaller

import numpy as np

from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import I16
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view, merged, reshaping
from shoal.backends.cpu_acc.kernels import multiply_add
from shoal.backends.cpu_acc.kernels.accumulation import pack_bias
from shoal.backends.cpu_acc.kernels.axes import Axes, Axis, as_image, as_plane, window_axes
from shoal.backends.cpu_acc.kernels.depthwise import MOST_TAPS, depthwise
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.gemm import Gemm
from shoal.backends.cpu_acc.kernels.layer import Layer, begin_epilogue, packed_once, read_layer
from shoal.backends.cpu_acc.kernels.mapping import copy, fill
from shoal.backends.cpu_acc.kernels.winograd import LARGEST_VALUE, best_side, winograd
from shoal.graph.ir import Array, Node
from shoal.graph.ops import Conv, ConvTranspose
from shoal.graph.shapes.symbolic import typical

MOST_PHASES = 256  # of a transposed convolution, as each is generated on its own


def conv(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, (x, weights, _) = node.op, node.inputs
    assert isinstance(op, Conv)
    layer = read_layer(node)
    begin_epilogue(steps.target, epilogue, node, layer)
    axes = window_axes(op.window(weights.shape), x.dims[1:-1], node.output.dims[1:-1])
    _by_planes(steps, steps.read(x), axes, layer, epilogue)


def conv_transpose(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    """Outputs that are a stride apart meet the same taps, so each such phase is a convolution."""
    op, (x, weights, _) = node.op, node.inputs
    assert isinstance(op, ConvTranspose)
    layer, window = read_layer(node), op.window(weights.shape)
    begin_epilogue(steps.target, epilogue, node, layer)
    cuts = [before for before, _ in op.cuts(window)]
    sizes = x.dims[1:-1], node.output.dims[1:-1]
    columns = *sizes, window.kernel, window.strides, window.dilations, cuts
    spreads = [Axis(*numbers) for numbers in zip(*columns, strict=True)]
    if x.dims[-1] == layer.weights.shape[-1] and (joined := _joined(spreads[-1], layer, epilogue)):
        spreads[-1], layer, epilogue = joined
    for phase in product(*map(_phases, spreads)):
        axes, outputs, taps = zip(*phase, strict=True)
        part = epilogue.map(itemgetter((slice(None), *outputs)))
        source = steps.read(x)
        if layer.is_float and not all(taps):  # its weights are zeros, which must meet no infinity
            source = constant_view(np.zeros(x.dims[-1], x.dtype)).broadcast(x.dims)
        _by_planes(steps, source, axes, layer.map(partial(_taps, taps=taps)), part)


def dense(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    layer = read_layer(node)
    begin_epilogue(steps.target, epilogue, node, layer)
    pointwise(steps, steps.read(node.inputs[0]), layer, epilogue)


def _by_planes(
    steps: Steps, x: TensorView, axes: Sequence[Axis], layer: Layer, epilogue: Epilogue
) -> None:
    """A convolution over one, two or three axes, as convolutions over two."""
    if len(axes) < 3:
        image = as_image(len(x.shape))
        convolve(steps, x.map(image), as_plane(axes), layer.map(image), epilogue.map(image))
        return
    x, layer = _stack_depths(steps, x, axes[0], layer)
    for volume in map(itemgetter, range(x.shape[0])):
        convolve(steps, x.map(volume), as_plane(axes[1:]), layer, epilogue.map(volume))


def convolve(steps: Steps, x: TensorView, axes: Axes, layer: Layer, epilogue: Epilogue) -> None:
    """`x [N, H, W, C]` and `weights [O, *taps, C / groups]`."""
    if (
        typical(axes[0].outputs) == 1 < typical(axes[1].outputs)
    ):  # as `as_plane` has it, a long axis runs down
        swap = methodcaller("swapaxes", 1, 2)
        x, axes, layer, epilogue = x.map(swap), axes[::-1], layer.map(swap), epilogue.map(swap)
    depth = layer.weights.shape[-1]
    groups, taps = x.shape[-1] // depth, math.prod(axis.taps for axis in axes)
    if depth == 1 and groups > 1 and taps <= MOST_TAPS:
        return depthwise(steps, x, axes, layer, epilogue)
    if groups == 1 and taps == 1 and not any(axis.is_padded for axis in axes):
        met = (slice(-a.before, a.reach(a.outputs) - a.before, a.stride) for a in axes)
        return pointwise(steps, x[(slice(None), *met)], layer, epilogue)

    if layer.is_float and groups == 1 and steps.may_use_winograd:
        side = best_side(steps.float_lanes, axes, depth, epilogue.shape[-1], steps.floats)
        if side and np.abs(layer.weights).max() < LARGEST_VALUE[steps.floats]:
            return winograd(steps, x, axes, layer, epilogue, side, partial(_by_groups, steps))

    def by_group(array: Array) -> Array:
        return np.moveaxis(array.reshape(*array.shape[:-1], groups, -1, copy=False), -2, 1)

    return _multiply(steps, x.map(by_group), axes, layer, epilogue.map(by_group), groups)


def pointwise(steps: Steps, x: TensorView, layer: Layer, epilogue: Epilogue) -> None:
    """`x [..., C]` and `weights [O, C]`. All pixels form one column where the views allow."""
    sizes = merged([x, *epilogue.views], range(len(x.shape) - 1))
    sizes = sizes if len(sizes) > 1 else [*sizes, 1]
    axes = Axis(sizes[-2], sizes[-2]), Axis(sizes[-1], sizes[-1])
    epilogue = epilogue.map(reshaping((*sizes, epilogue.shape[-1])))
    _multiply(steps, x.reshape((*sizes, x.shape[-1])), axes, layer, epilogue)


def _by_groups(steps: Steps, x: TensorView, layer: Layer, epilogue: Epilogue) -> None:
    groups, rows, _, _ = x.shape
    _multiply(steps, x, (Axis(rows, rows), Axis(1, 1)), layer, epilogue, groups)


def _multiply(
    steps: Steps, x: TensorView, axes: Axes, layer: Layer, epilogue: Epilogue, groups: int = 1
) -> None:
    target, weights, shift, offset = steps.target, layer.weights, 0, 0
    if layer.is_float:
        madd = multiply_add.for_floats(target, steps.floats)
    else:
        madd = multiply_add.for_weights(
            target, typical(axes[0].outputs) * typical(axes[1].outputs), weights
        )
        if madd.data == I16:
            shift = x.flip
        else:
            shift = int(np.iinfo(madd.data).min - np.iinfo(x.dtype).min)
            offset = multiply_add.byte_offset(weights)
    pad_value = layer.zero_point + shift
    gemm = Gemm(target, madd, x, axes, epilogue, shift, pad_value)
    outer = (groups,) if groups > 1 else ()
    runs = (weights - offset if offset else weights).reshape(
        *outer, -1, gemm.sizes.runs, gemm.sizes.run
    )
    bias = pack_bias(layer.bias_for(pad_value).reshape(*outer, -1), gemm.tile)
    layout = runs.shape, offset, madd, gemm.tile.columns, gemm.tile.unit
    panels = packed_once(weights, layout, runs, gemm.tile)
    gemm.generate(steps, constant_view(panels), constant_view(bias), offset)


def _joined(spread: Axis, layer: Layer, epilogue: Epilogue) -> tuple[Axis, Layer, Epilogue] | None:
    """Where the last axis's windows lie side by side, its taps can be more channels of output."""
    size, taps = spread.inputs, spread.taps
    if spread != Axis(size, size * taps, taps, taps):
        return None
    try:
        epilogue = epilogue.map(reshaping((*epilogue.shape[:-2], size, taps * epilogue.shape[-1])))
    except ValueError:  # an operand has one number for each channel, or the output has gaps
        return None
    weights = np.moveaxis(layer.weights, -2, 0)
    weights = weights.reshape(-1, *weights.shape[2:-1], 1, weights.shape[-1])
    return Axis(size, size), Layer(weights, np.tile(layer.bias, taps), layer.zero_point), epilogue


def _phases(spread: Axis) -> Iterator[tuple[Axis, slice, list[int]]]:
    """Along one axis: each phase's convolution, its outputs, and its taps in their new order."""
    stride, dilation = spread.stride, spread.dilation
    for phase in range(min(stride, spread.outputs)):
        position = phase + spread.before
        taps = [k for k in reversed(range(spread.taps)) if (position - k * dilation) % stride == 0]
        before = (taps[0] * dilation - position) // stride if taps else 0
        outputs = -((phase - spread.outputs) // stride)
        spacing = dilation // math.gcd(stride, dilation)
        axis = Axis(spread.inputs, outputs, max(len(taps), 1), 1, spacing, before)
        yield axis, slice(phase, None, stride), taps


def _taps(weights: Array, taps: tuple[list[int], ...]) -> Array:
    """A phase that meets no tap gets one of zeros."""
    for axis, chosen in enumerate(taps, 1):
        weights = weights.take(chosen, axis) if chosen else np.zeros_like(weights.take([0], axis))
    return weights


def _stack_depths(
    steps: Steps, x: TensorView, depth: Axis, layer: Layer
) -> tuple[TensorView, Layer]:
    """Makes channels of the first axis's taps: `[N, D, H, W, C]` to `[N, D', H, W, taps * C]`."""
    (batch, _, *plane, channels), run = x.shape, layer.weights.shape[-1]
    outer = batch, depth.outputs, *plane
    stacked = steps.temporary((*outer, channels // run, depth.taps, run), x.dtype)
    grouped, every = x.reshape((*x.shape[:-1], -1, 1, run)), slice(None)
    for tap in range(depth.taps):
        inside = [at for at in range(depth.outputs) if 0 <= depth.input(at, tap) < depth.inputs]
        first, end = (inside[0], inside[-1] + 1) if inside else (0, 0)
        part = stacked[*[every] * 5, slice(tap, tap + 1)]
        met = grouped[every, slice(depth.input(first, tap), None, depth.stride)]
        copy(steps, met[every, slice(end - first)], part[every, slice(first, end)])
        for border in slice(first), slice(end, None):
            fill(steps, layer.zero_point, part[every, border])
    weights = np.moveaxis(layer.weights, 1, -2)
    weights = weights.reshape(*weights.shape[:3], -1)
    return stacked.reshape((*outer, -1)), Layer(weights, layer.bias, layer.zero_point)
