"""Resizing along one or two neighbouring axes: down into a scratch line, and then across."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import (
    Block,
    Position,
    address,
    computed_as,
    cover,
    load,
    sweep,
    sweep_heights,
)
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.memory import Offsets, Pointer
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import (
    F16,
    F32,
    I16,
    I32,
    I64,
    U8,
    Index,
    Value,
    offset_of,
)
from shoal.backends.cpu_acc.codegen.views import TensorView, merged, reshaping
from shoal.backends.cpu_acc.kernels import tables
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import apply, reshaped
from shoal.graph.ir import Array, DType, Node
from shoal.graph.ops import Resize
from shoal.graph.shapes.symbolic import exact_quotient, example, is_symbolic

# For an output along an axis: its inputs' positions times a stride, and their weights in a type.
Taps = Callable[[Kernel, Index, int, DType], tuple[list[Value], list[Value]]]


def resize(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, source = node.op, node.inputs[0]
    assert isinstance(op, Resize)
    old, new, x = source.dims, node.output.dims, steps.read(source)
    taps = [_taps_along(steps, node, op, axis) for axis in sorted(op.axes)]
    first, end = min(op.axes), max(op.axes) + 1
    outer, channels = new[:first], math.prod(new[end:])
    single: Taps = partial(_constant_taps, np.zeros((1, 1), I64), np.ones((1, 1)))
    down, across = [single, *taps][-2:]
    x = reshaped(steps, x, (*outer, *[1, *old[first:end]][-2:], channels))
    shape = (*outer, *[1, *new[first:end]][-2:], channels)
    try:
        direct = epilogue.map(reshaping(shape))
    except ValueError:  # the last axes of the output do not lie in one run
        whole = steps.temporary(new, source.dtype)
        _resample(steps, x, down, across, Epilogue(whole.reshape(shape)), op.mode == "nearest")
        return apply(steps, whole, epilogue)
    return _resample(steps, x, down, across, direct, op.mode == "nearest")


def _resample(
    steps: Steps, x: TensorView, down: Taps, across: Taps, epilogue: Epilogue, is_nearest: bool
) -> None:
    kernel = steps.kernel()
    *outer, lines, pixels, channels = epilogue.shape
    # TFLite weighs uint8 in float32 and adds the four terms in its own order, which must be kept.
    in_order = x.dtype == U8 and not is_nearest
    dtype = F32 if in_order else I64 if x.dtype == I16 and not is_nearest else computed_as(x.dtype)
    dtype, lanes = steps.floats if dtype == F32 else dtype, steps.float_lanes
    line_size = x.shape[-2] * channels
    scratch = [kernel.scratch(line_size + lanes, dtype) for _ in range(2 if in_order else 1)]
    if dtype == F16:  # unused lanes read here, and what was left behind might overflow
        (scratch[0] + line_size).store(kernel.number(0, dtype, lanes))

    def mixed(values: Sequence[Value], weights: Sequence[Value]) -> Value:
        if is_nearest:
            return values[0]
        result = values[0] * weights[0]
        for value, weight in zip(values[1:], weights[1:], strict=True):
            result = value.fma(weight, result) if x.dtype.kind == "f" else result + value * weight
        return result

    for position in kernel.positions(outer, kernel.parts):
        for line in kernel.range(*kernel.rows):
            sources, shares = down(kernel, line, 1, dtype)
            for values, start, block in _line_blocks(kernel, x, position, sources, dtype):
                terms = map(Value.__mul__, values, shares) if in_order else [mixed(values, shares)]
                for destination, term in zip(scratch, terms, strict=True):
                    (destination + start).scatter(term, block)
            for pixel in kernel.range(0, pixels):
                offsets, shares = across(kernel, pixel, channels, dtype)
                reads = [
                    (s + at, w) for at, w in zip(offsets, shares, strict=True) for s in scratch
                ]
                for channel, width in kernel.spans(channels, 4 * lanes):
                    blocks = cover((*position, line, pixel, channel), [width], lanes)
                    sums = [
                        mixed([_at(p, b) for p, _ in reads], [w for _, w in reads]) for b in blocks
                    ]
                    epilogue.finish(kernel, blocks, sums if is_nearest else _rounded(sums, x.dtype))

    cycles = math.prod(epilogue.shape[:-1]) * (3 + 2 * -(-channels // lanes))
    steps.add(kernel, Extent(lines, cycles, 1, math.prod(outer)), *epilogue.row_accesses(None, -3))


def _taps_along(steps: Steps, node: Node, op: Resize, axis: int) -> Taps:
    old, new = node.inputs[0].dims, node.output.dims
    sizes = (axis, *(old[at] for at in op.axes), *(new[at] for at in op.axes))
    channels = math.prod(new[max(op.axes) + 1 :])
    if not is_symbolic(*sizes, channels):
        return partial(_constant_taps, *tables.resize_taps(node, *sizes))
    factor = exact_quotient(new[axis], old[axis])
    if factor is not None and not is_symbolic(factor) and op.repeats(axis, factor):
        return lambda kernel, output, stride, _: (
            [kernel.index(output) // factor * stride],
            [kernel.number(1)],
        )
    if op.mode != "nearest":  # an axis that keeps its size may need fewer taps: guards tell
        _ = [old[at] == new[at] for at in op.axes]
    count = tables.resize_positions(node, *map(example, sizes)).shape[1]
    positions, weights = (
        steps.table(function, node, sizes, (new[axis], count))
        for function in (tables.resize_positions, tables.resize_weights)
    )
    return partial(_computed_taps, positions, weights)


def _constant_taps(
    positions: Array, weights: Array, kernel: Kernel, output: Index, stride: int, dtype: DType
) -> tuple[list[Value], list[Value]]:
    """Both arrays are `[outputs, taps]`."""
    count = positions.shape[1]
    places = kernel.constant(positions * stride, I64) + output * count
    shares = kernel.constant(weights, dtype) + output * count
    return [(places + n).load() for n in range(count)], [(shares + n).load() for n in range(count)]


def _computed_taps(
    positions: TensorView,
    weights: TensorView,
    kernel: Kernel,
    output: Index,
    stride: int,
    dtype: DType,
) -> tuple[list[Value], list[Value]]:
    taps = [(output, tap) for tap in range(positions.shape[1])]
    places = [address(kernel, positions, tap).load() * stride for tap in taps]
    return places, [address(kernel, weights, tap).load().to(dtype) for tap in taps]


def _line_blocks(
    kernel: Kernel, x: TensorView, outer: Position, lines: Sequence[Value], dtype: DType
) -> Iterator[tuple[list[Value], Index, Offsets]]:
    """Loops along several lines: their values, and where those lie in a dense line."""
    rows, columns = [1, *merged([x], (-2, -1))][-2:]
    x, lanes = x.reshape((*x.shape[:-2], rows, columns)), kernel.target.lanes * (1 + (dtype == F16))
    for blocks in sweep(kernel, (), (0, rows), sweep_heights(rows, columns, lanes), columns, lanes):
        for origin, cells in blocks:
            values = [
                load(kernel, x, Block((*outer, line, *origin), cells)).to(dtype) for line in lines
            ]
            yield (
                values,
                offset_of(origin, (columns, 1)),
                Block(origin, cells).offsets((columns, 1)),
            )


def _at(line: Pointer, block: Block) -> Value:
    """A whole register: the scratch line has room for the lanes that are not used."""
    return (line + block.origin[-1] + (block.offsets((1,))[0] or 0)).load(len(block.cells))


def _rounded(sums: list[Value], dtype: DType) -> list[Value]:
    if dtype == U8:
        return [(value + 0.5).to(I32).frozen() for value in sums]
    return (
        sums
        if dtype.kind == "f"
        else [((v + 2**19 - (v < 0).to(v.dtype)) >> 20).to(I32) for v in sums]
    )
