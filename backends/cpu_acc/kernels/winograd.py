"""Float 3x3 convolution with a half to a quarter of the multiplications, by Winograd's method.

Each square of input is transformed, so that convolution becomes one matrix product for each of the
square's positions. The results are transformed back into a smaller square of output.

The transforms mix a whole square, so an infinite, NaN or huge input would corrupt outputs whose
windows do not hold it. The kernel reports such an input, and the item is run again without them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from shoal.backends.cpu_acc.codegen.blocks import Position, cover, in_registers, load_stored, store
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import OUT_OF_RANGE, Extent, Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.row_access import row_access
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F16, F32, Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.axes import Axes, Axis
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.layer import Layer
from shoal.backends.cpu_acc.kernels.mapping import forward
from shoal.backends.cpu_acc.kernels.sliding import (
    is_padding,
    line_pointers,
    padding_line,
    tiles_across,
    window_lines,
    with_fixed_pitch,
)
from shoal.graph.ir import Array, DType
from shoal.graph.shapes.symbolic import is_symbolic, typical

# Where the polynomials are evaluated, by the side of a square of output. Points near 1 round less.
_POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5)}
_COLD_BYTES_A_CYCLE = 3  # at which weights arrive from memory
# Of weights, which the transform makes a few times larger, and in float32 of data too.
LARGEST_VALUE = {F32: 2.0**32, F16: 2.0**10}

# Where a square's line, column and channel lie, or None for padding.
_Place = Callable[[int, int, Index], Pointer | None]
Multiply = Callable[[TensorView, Layer, Epilogue], None]


class _Transforms(NamedTuple):
    data: Array
    weights: Array
    results: Array


def best_side(lanes: int, axes: Axes, channels: int, columns: int, dtype: DType) -> int | None:
    """The side of the squares of output that is estimated to be quickest, if any beats 1."""
    if any((axis.taps, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes) or channels < 8:
        return None
    wide_in, wide_out = -(-channels // lanes), -(-columns // lanes)

    def cycles(side: int) -> float:
        squares, points = (
            math.prod(-(-typical(axis.outputs) // side) for axis in axes),
            (side + 2) ** 2,
        )
        computing = squares * points * channels * (wide_out if side > 1 else columns / lanes) / 1.7
        loading = points * channels * columns * dtype.itemsize / _COLD_BYTES_A_CYCLE
        transforming = squares * points * (wide_in + wide_out) * (side + 1) * (side > 1)
        return max(computing, loading) + 0.3 * min(computing, loading) + transforming

    side = min(_POINTS, key=cycles)
    return side if cycles(side) < 0.85 * cycles(1) else None


def winograd(
    steps: Steps,
    x: TensorView,
    axes: Axes,
    layer: Layer,
    epilogue: Epilogue,
    side: int,
    multiply: Multiply,
) -> None:
    """`multiply` lowers a grouped 1x1 convolution of `[groups, rows, 1, C]`."""
    steps.may_overflow = True
    transforms, points = _transforms(side), (side + 2) ** 2
    down, across = (
        Axis(a.inputs, -(-a.outputs // side), side + 2, side, 1, a.before) for a in axes
    )
    squares = x.shape[0], down.outputs, across.outputs
    data, results = (_by_square(steps, squares, points, v.shape[-1]) for v in (x, epilogue))
    _transform_data(
        steps,
        with_fixed_pitch(steps, forward(steps, x), axes),
        (down, across),
        transforms.data,
        data,
    )

    def by_point(array: Array) -> Array:
        return array.reshape(-1, points, 1, array.shape[-1], copy=False).swapaxes(0, 1)

    both = np.kron(transforms.weights, transforms.weights).astype(F32)
    weights = np.tensordot(both, layer.weights.reshape(len(layer.bias), 9, -1), (1, 1))
    unbiased = Layer(weights.reshape(-1, x.shape[-1]), np.zeros(points * len(layer.bias), F32))
    multiply(data.map(by_point), unbiased, Epilogue(results.map(by_point)))
    bias = epilogue.constant(layer.bias, F16 if epilogue.output.dtype == F16 else F32)
    epilogue.begin_with(lambda register, value: value + bias(register).to(value.dtype))
    _transform_results(steps, results, transforms.results, epilogue)


@cache
def _transforms(side: int) -> _Transforms:
    """Toom and Cook's construction, with infinity as the last point."""
    points = np.array(_POINTS[side])
    others = [polyfromroots(np.delete(points, at)) for at in range(len(points))]
    norms = np.array([polyval(point, other) for point, other in zip(points, others, strict=True)])
    return _Transforms(
        np.array([*(np.append(other, 0) for other in others), polyfromroots(points)]),
        np.array([*(np.vander(points, 3, increasing=True) / norms[:, None]), [0, 0, 1]]),
        np.array([*np.vander(points, side, increasing=True), np.eye(side)[-1]]).T,
    )


def _by_square(steps: Steps, squares: Sequence[int], points: int, channels: int) -> TensorView:
    """`[N, down, across, points, C]`, spaced so that squares fall in different cache sets."""
    lanes = steps.float_lanes
    width = -(-channels // lanes) * lanes
    flat = steps.temporary((*squares, points * width + 16), steps.floats)
    whole = flat.map(lambda array: array[..., :-16]).reshape((*squares, points, width))
    return whole.map(lambda array: array[..., :channels])


def _transform_data(
    steps: Steps, x: TensorView, axes: Axes, matrix: Array, data: TensorView
) -> None:
    kernel, (down, across), lanes = steps.kernel(), axes, steps.float_lanes
    channels, taps = x.shape[-1], range(down.taps)
    width, zeros = min(channels, lanes), kernel.number(0, steps.floats, lanes)
    squares = _symbolic_squares if across.is_symbolic else _fixed_squares
    # Every input of a square counts towards a corner of its transform. The point that follows the
    # first, down and across, shows a square of equal inputs.
    last, energy = down.taps**2 - 1, Variable(zeros)
    watched = 0, down.taps - 1, down.taps + 1, last - (down.taps - 1), last
    for (image,) in kernel.positions(x.shape[:1], kernel.parts):
        for row in kernel.range(*kernel.rows):
            for column, place in squares(kernel, x, axes, image, row):
                for channel in kernel.tiles(0, channels, width):
                    square = [
                        [
                            pointer.load(width, lanes).to(steps.floats)
                            if (pointer := place(line, tap, channel))
                            else zeros
                            for tap in taps
                        ]
                        for line in taps
                    ]
                    values = _both_ways(matrix, square)
                    for at in watched:
                        # Squares of halves would overflow. Times zero, only an infinity shows.
                        factor = values[at] if steps.floats == F32 else 0
                        energy.value = values[at].fma(factor, energy.value)
                    for at, value in enumerate(values):
                        blocks = cover((image, row, column, at, channel), [width], lanes)
                        store(kernel, data, blocks, [value])
    total = reduce(Value.__add__, map(energy.value.lane, range(width)))
    with kernel.when((total.to(F32) < LARGEST_VALUE[F32] ** 2) ^ 1):
        kernel.leave(OUT_OF_RANGE)
    cycles = data.array.size / width * (down.stride + 1)
    extent = Extent(down.outputs, cycles, 1, x.shape[0])
    steps.add(kernel, extent, down.row_access(x), row_access(data, 1))


def _fixed_squares(
    kernel: Kernel, x: TensorView, axes: Axes, image: Index, row: Index
) -> Iterator[tuple[Index, _Place]]:
    """Loops along a row of squares. Their code knows which columns are padding."""
    down, across = axes
    lines = line_pointers(kernel, x, down, (image, row), range(down.taps), 0)

    def place(column: Index, example: int, line: int, tap: int, channel: Index) -> Pointer | None:
        start = (column * across.stride - across.before) * x.strides[-2] + channel
        is_inside = 0 <= across.input(example, tap) < across.inputs
        return lines[line] + start + tap * x.strides[-2] if is_inside else None

    for column, example in tiles_across(kernel, across, 1):
        yield column, partial(place, column, example)


def _symbolic_squares(
    kernel: Kernel, x: TensorView, axes: Axes, image: Index, row: Index
) -> Iterator[tuple[Index, _Place]]:
    """There is code for the squares that meet no padding across, and for those that may."""
    (down, across), (left, right) = axes, axes[1].interior
    zeros = padding_line(kernel, x, across.taps, 0)

    def place(column: Index, checks: bool, line: int, tap: int, channel: Index) -> Pointer:
        pointer = lines[line] + channel + tap * x.strides[-2]
        if checks:
            return pointer.unless(is_padding(kernel, across, column, tap), zeros)
        return pointer

    for column in map(kernel.index, kernel.range(0, across.outputs)):
        lines = window_lines(kernel, x, axes, (image, row, column), range(down.taps), zeros)
        is_inside = (column >= left) & (column < right)
        for checks in False, True:
            with kernel.when(is_inside ^ checks):
                yield column, partial(place, column, checks)


def _transform_results(
    steps: Steps, results: TensorView, matrix: Array, epilogue: Epilogue
) -> None:
    kernel, lanes, (side, span) = steps.kernel(), steps.float_lanes, matrix.shape
    images, lines, pixels, channels = epilogue.shape
    width = min(channels, lanes)
    covered = results.shape[2] * side if is_symbolic(pixels) else pixels

    def finish(origin: Position, values: Sequence[Value]) -> None:
        blocks = [
            in_registers(origin, [(at, c) for c in range(width)], lanes)[0]
            for at in range(len(values))
        ]
        if not is_symbolic(pixels):
            return epilogue.finish(kernel, blocks, values)
        for at, (block, value) in enumerate(zip(blocks, values, strict=True)):
            with _if_inside(kernel, origin[2] + at, pixels, at, side):
                epilogue.finish(kernel, [block], [value])
        return None

    for (image,) in kernel.positions([images], kernel.parts):
        for row in kernel.range(*kernel.rows):
            for pixel, count in kernel.spans(covered, side):
                for channel in kernel.tiles(0, channels, width):
                    origins = [(image, row, pixel // side, at, channel) for at in range(span**2)]
                    loaded = [
                        load_stored(kernel, results, *cover(o, [width], lanes)) for o in origins
                    ]
                    values = _both_ways(matrix, [loaded[at::span] for at in range(span)])
                    for step in range(side):
                        line = kernel.index(row * side + step)
                        with _if_inside(kernel, line, lines, step, side):
                            finish((image, line, pixel, channel), values[step::side][:count])
    cycles = results.array.size / width * (side + 1)
    steps.add(kernel, Extent(results.shape[1], cycles, 1, images), row_access(results, 1))


def _if_inside(
    kernel: Kernel, position: Index, size: int, step: int, side: int
) -> AbstractContextManager[None]:
    """For an output that is `step` places into its square."""
    is_sure = step < (1 if is_symbolic(size % side) else size % side or side)
    return nullcontext() if is_sure else kernel.when(kernel.index(position) < size)


def _both_ways(matrix: Array, square: Sequence[Sequence[Value]]) -> list[Value]:
    """`matrix @ square @ matrix.T`, row after row."""
    half = [[_weighted(factors, row) for factors in matrix] for row in square]
    columns = [
        [_weighted(factors, column) for factors in matrix] for column in zip(*half, strict=True)
    ]
    return [value for row in zip(*columns, strict=True) for value in row]


def _weighted(factors: Array, values: Sequence[Value]) -> Value:
    terms = [
        (float(factor), value) for factor, value in zip(factors, values, strict=True) if factor
    ]
    (first, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first == 1 else total * first
    for factor, value in others:
        total = value.fma(factor, total)
    return total
