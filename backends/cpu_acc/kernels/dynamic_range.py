"""TFLite's dynamic-range layers: float inputs, rounded to the int8 grid that spans them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.instructions import saturate
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I8, I16, I32, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.axes import Axes, Axis, window_axes
from shoal.backends.cpu_acc.kernels.convolution import convolve, pointwise
from shoal.backends.cpu_acc.kernels.dynamic import dequantize_sums
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import clamp, round_ties_away
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.layer import Layer, float_layer
from shoal.backends.cpu_acc.kernels.lines import Lines, lines
from shoal.backends.cpu_acc.kernels.mapping import apply
from shoal.backends.cpu_acc.kernels.reductions import largest, range_with_zero
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, Graph, Node
from shoal.graph.ops import Conv, Dense, RoundToInt8
from shoal.graph.shapes.symbolic import is_symbolic, larger, same

_LONGEST_SUM = 1 << 16  # of products that cannot overflow 32 bits


class _Grid(NamedTuple):
    step: Value
    reciprocal: Value
    zero: Value

    @classmethod
    def spanning(cls, line: Lines, asymmetric: bool) -> "_Grid":
        if not asymmetric:
            # As integers, sizes keep their order, and NaN is the largest.
            bits = line.fold(largest(I32), lambda block: abs(line.load(block)).bits_as(I32))
            reach = (bits > 0).select(bits.bits_as(F32), 1)
            return cls(reach / 127, 127 / reach, reach.like(0))
        low, high = (end.to("f8") for end in range_with_zero(line))
        span = high - low
        step = span.equals(0).select(span.like(1), span) / 255
        return cls(step.to(F32), 1 / step.to(F32), round_ties_away(-128 - low / step).to(F32))

    def stored(self, x: Value) -> Value:
        return round_ties_away(self.zero + x * self.reciprocal)


def round_to_int8(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op = node.op
    assert isinstance(op, RoundToInt8)
    _round(steps, steps.read(node.inputs[0]), op, epilogue)


def _round(steps: Steps, x: TensorView, op: RoundToInt8, epilogue: Epilogue) -> None:
    def write(line: Lines, grid: _Grid) -> None:
        def rounded(x: Value) -> Value:
            return (saturate(grid.stored(x), I8).to(F32) - grid.zero) * grid.step

        line.write(lambda block: rounded(line.load(block)))

    for line in lines(steps, x, op.axes, epilogue, 8):
        write(line, _Grid.spanning(line, op.asymmetric))


def integer_layers(graph: Graph, target: Target) -> dict[Node, Node]:
    """The layers that multiply bytes, each with the rounding that it does for itself."""
    return {
        layer: node
        for node in graph.nodes
        if isinstance(node.op, RoundToInt8) and node.output.size
        for layer in graph.consumers.get(node.output.name, ())
        if _takes_bytes(layer, node.op, target)
    }


def _takes_bytes(node: Node, rounding: RoundToInt8, target: Target) -> bool:
    op = node.op
    if not isinstance(op, Conv | Dense) or not node.output.size:
        return False
    x, weights, bias = node.inputs
    if weights.dtype != F32 or weights.value is None or bias.value is None:
        return False
    if isinstance(op, Dense):
        return rounding.axes == (x.rank - 1,) and as_bytes(weights.constant) is not None
    if op.groups > 1 or x.rank != 4 or rounding.axes != (1, 2, 3):
        return False
    # Without dot products, Winograd's method in floats is as fast.
    suits_winograd = weights.dims[1:3] == (3, 3) and set(op.window(weights.shape).strides) == {1}
    is_faster = target.has_dot_products or not suits_winograd
    return is_faster and as_bytes(weights.constant.reshape(weights.dims[0], -1)) is not None


def as_bytes(weights: Array) -> tuple[Array, Array] | None:
    """From `[..., depth]`: the rows of integers that the importer made these floats of, and each
    one's scale. A scale may be shared along the last few axes."""
    if weights.shape[-1] >= _LONGEST_SUM:
        return None
    for first in reversed(range(weights.ndim)):
        reach = np.abs(weights).max(tuple(range(first, weights.ndim)), keepdims=True)
        scales = np.where(reach > 0, reach, 127) / np.float32(127)
        integers = np.rint(weights / scales)
        if np.allclose(integers * scales, weights, rtol=1e-6, atol=0):
            each = np.broadcast_to(scales, (*weights.shape[:-1], 1)).ravel()
            return integers.astype(I16).reshape(len(each), -1), each
    return None


def integer_layer(steps: Steps, node: Node, rounding: Node, epilogue: Epilogue) -> None:
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(rounding.op, RoundToInt8)
    source = steps.read(rounding.inputs[0])
    epilogue.begin_with(clamp(node))
    if not isinstance(op, Conv):
        offset = epilogue.operand(steps.read(bias))
        epilogue.begin_with(lambda at, sums: sums + offset(at))
        return rounded_product(steps, source, weights.constant, rounding.op.asymmetric, epilogue)
    axes = window_axes(op.window(weights.shape), x.dims[1:-1], node.output.dims[1:-1])
    down, across = axes
    grids = _grids(steps, rounding)
    padded = _padded_bytes(steps, source, (down, across), grids)
    found = as_bytes(weights.constant.reshape(weights.dims[0], -1))
    assert found
    integers, scales = found
    dequantize_sums(steps, epilogue, (grids.step, grids.zero), integers, scales, steps.read(bias))
    down, across = (
        Axis(size, axis.outputs, axis.taps, axis.stride, axis.dilation)
        for axis, size in zip(axes, padded.shape[1:3], strict=True)
    )
    layer = Layer(integers.reshape(weights.dims), np.zeros(len(integers), I32))
    return convolve(steps, padded, (down, across), layer, epilogue)


def rounded_product(
    steps: Steps, x: TensorView, weights: Array, asymmetric: bool, epilogue: Epilogue
) -> None:
    """Rounds each row of `x [..., I]` on its own grid, and multiplies it by `weights [..., I]`."""
    last = len(x.shape) - 1
    if (found := as_bytes(weights)) is None:
        rounded = steps.temporary(x.shape, F32)
        _round(steps, x, RoundToInt8((last,), asymmetric), Epilogue(rounded))
        return pointwise(steps, rounded, float_layer(weights), epilogue)
    (integers, scales), stored = found, steps.temporary(x.shape, I8)
    sizes, zeros = (steps.temporary((*x.shape[:-1], 1), dtype) for dtype in (F32, I32))

    def write(line: Lines, grid: _Grid) -> None:
        line.write(lambda block: grid.stored(line.load(block)))
        step = grid.step.fma(0, grid.step)  # an infinity makes NaN of all its row's results
        for view, value in zip(line.epilogue.operands, (step, grid.zero.to(I32)), strict=True):
            line._replace(epilogue=Epilogue(view)).write_one(value)

    results = Epilogue(stored, [view.broadcast(x.shape) for view in (sizes, zeros)])
    for line in lines(steps, x, [last], results, 8):
        write(line, _Grid.spanning(line, asymmetric))
    step, scale = epilogue.operand(sizes), epilogue.constant(scales, F32)
    epilogue.begin_with(lambda at, sums: sums.to(F32) * (step(at) * scale(at)))
    if asymmetric:
        zero, total = epilogue.operand(zeros), epilogue.constant(integers.sum(1), I32)
        epilogue.begin_with(lambda at, sums: sums - zero(at) * total(at))
    return pointwise(steps, stored, Layer(integers, np.zeros(len(integers), I32)), epilogue)


class _Grids(NamedTuple):
    """Each is `[N, 1, 1, 1]`."""

    step: TensorView
    reciprocal: TensorView
    zero: TensorView


def _grids(steps: Steps, rounding: Node) -> _Grids:
    op, x = rounding.op, steps.read(rounding.inputs[0])
    assert isinstance(op, RoundToInt8)
    grids = _Grids(*(steps.temporary((x.shape[0], 1, 1, 1), F32) for _ in _Grids._fields))
    if is_symbolic(x.shape[0]):
        for line in lines(steps, x, range(1, 4), Epilogue(grids[0], list(grids[1:])), 2):
            for view, value in zip(
                line.epilogue.views, _Grid.spanning(line, op.asymmetric), strict=True
            ):
                line._replace(epilogue=Epilogue(view)).write_one(value)
        return grids
    for image in (slice(n, n + 1) for n in range(x.shape[0])):
        for line in lines(steps, x[image,], range(4), Epilogue(grids.step[image,]), 2):
            for view, value in zip(grids, _Grid.spanning(line, op.asymmetric), strict=True):
                line.kernel.pointer(view[image,]).store(value.lane(0))
    return grids


def _padded_bytes(steps: Steps, x: TensorView, axes: Axes, grids: _Grids) -> TensorView:
    """The padding is stored too, since its value is known only as the network runs."""
    inside = [slice(axis.before, axis.before + axis.inputs) for axis in axes]
    sizes = [larger(a.reach(a.outputs), part.stop) for a, part in zip(axes, inside, strict=True)]
    padded = steps.temporary((x.shape[0], *sizes, x.shape[-1]), I8)
    for border in _borders(padded, *inside):
        filling = Epilogue(border)
        filling.begin_with(lambda _, zero: zero.to(I32))
        apply(steps, grids.zero, filling)
    epilogue = Epilogue(padded[(slice(None), *inside)])
    reciprocal, zero = epilogue.operand(grids.reciprocal), epilogue.operand(grids.zero)
    epilogue.begin_with(lambda at, value: round_ties_away(zero(at) + value * reciprocal(at)))
    apply(steps, x, epilogue)
    return padded


def _borders(padded: TensorView, lines: slice, pixels: slice) -> Iterator[TensorView]:
    every = slice(None)
    above, below = padded[every, : lines.start], padded[every, lines.stop :]
    left, right = padded[every, lines, : pixels.start], padded[every, lines, pixels.stop :]
    return (border for border in (above, below, left, right) if not same(border.array.size, 0))
