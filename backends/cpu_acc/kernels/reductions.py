"""Sums, running sums, means, extremes and their positions."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Block, computed_as, cover, load
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.instructions import doubling_high_product, rounding_shift
from shoal.backends.cpu_acc.codegen.kernel import Extent
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I32, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels import tables
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import (
    fixed_multiplier,
    requantize,
    round_ties_even,
)
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue, Register, Stage
from shoal.backends.cpu_acc.kernels.lines import Fold, Lines, lines, total
from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, DType, Node
from shoal.graph.ops import ArgMax, ArgMin, CumSum, ReduceMax, ReduceMin, Total
from shoal.graph.shapes.symbolic import is_symbolic

TOO_LONG = "its sums may pass 32 bits"


def largest(dtype: DType, keeps_nan: bool = False) -> Fold:
    if dtype.kind != "f":
        return Fold(computed_as(dtype), np.iinfo(dtype).min, Value.at_least)
    combine = partial(_keeping_nan, Value.at_least) if keeps_nan else Value.at_least
    return Fold(computed_as(dtype), -math.inf, combine)


def smallest(dtype: DType) -> Fold:
    if dtype.kind != "f":
        return Fold(computed_as(dtype), np.iinfo(dtype).max, Value.at_most)
    return Fold(computed_as(dtype), math.inf, partial(_keeping_nan, Value.at_most))


def _keeping_nan(extreme: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """NaN if either is. On x86, LLVM's `maximum` and `minimum` would take more instructions."""
    if a.code.target.is_arm:
        return extreme(a, b)
    if a.code.target.is_avx512:
        return b.equals(b).select(extreme(a, b), b)
    all_ones_if_nan = -(b.equals(b) ^ 1).to(I32)
    return (extreme(a, b).bits_as(I32) | all_ones_if_nan.opaque()).bits_as(a.dtype)


def range_with_zero(line: Lines) -> tuple[Value, Value]:
    """The ends of the least range that holds the line's floats and zero."""
    low, high = line.folds([smallest(F32), largest(F32)], line.load)
    return low.at_most(0), high.at_least(0)


def fold(steps: Steps, x: TensorView, axes: Iterable[int], how: Fold, epilogue: Epilogue) -> None:
    for line in lines(steps, x, axes, epilogue, 2):
        line.write_one(line.fold(how, line.load))


def sum_or_mean(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, (x,), target = node.op, node.inputs, steps.target
    assert isinstance(op, Total)
    if op.is_long(x):  # its sizes were dynamic when it was taken
        raise BackendError(TOO_LONG)
    count = op.count(x.dims)
    if x.quantization:
        if is_symbolic(op.divisor(count)):
            epilogue.begin_with(_mean_of_any_count(steps, node, op, epilogue))
        elif op.rounding == "float":
            epilogue.begin_with(requantize(target, epilogue, node, op.scale(node, count), "float"))
        else:
            rescale = fixed_multiplier(target, epilogue, *op.multiplier(node, count))
            zero = node.output.quantized.zero_point
            epilogue.begin_with(lambda register, sums: rescale(register, sums) + zero)
        epilogue.begin_with(lambda _, sums: sums - x.quantized.zero_point * count)
    elif is_symbolic(op.divisor(count)) or op.divisor(count) > 1:
        epilogue.begin_with(lambda _, sums: sums / op.divisor(count))
    fold(steps, steps.read(x), op.axes, total(x.dtype), epilogue)


def _mean_of_any_count(steps: Steps, node: Node, op: Total, epilogue: Epilogue) -> Stage:
    """Rescales centred sums by numbers that are computed for each shape."""
    table = steps.table(tables.mean_scaling, node, [op.count(node.inputs[0].dims)], [3])
    multiplier, left, right = (epilogue.operand(table.map(itemgetter((n, ...)))) for n in range(3))

    def stage(at: Register, sums: Value) -> Value:
        if op.rounding == "float":
            centred = round_ties_even(sums.to(F32) * multiplier(at).bits_as(F32))
        else:
            product = doubling_high_product(sums << left(at), multiplier(at))
            centred = rounding_shift(product, right(at))
        return centred + node.output.quantized.zero_point

    return stage


def extreme(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ReduceMax | ReduceMin)
    how = largest(x.dtype, keeps_nan=True) if isinstance(op, ReduceMax) else smallest(x.dtype)
    fold(steps, steps.read(x), op.axes, how, epilogue)


def position_of_extreme(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ArgMax | ArgMin)
    how = largest(x.dtype, keeps_nan=True) if isinstance(op, ArgMax) else smallest(x.dtype)
    among_ties = largest(I32) if op.last else smallest(I32)

    def position(line: Lines, best: Value, block: Block) -> Value:
        value, kernel = line.load(block), line.kernel
        is_best = value.equals(best) | value.equals(value) ^ 1  # a NaN beats all
        offsets = kernel.numbers([step or 0 for step in block.offsets((1,))], I32)
        return is_best.select(offsets + kernel.index(block.origin[-1]).to(I32), among_ties.start)

    for line in lines(steps, steps.read(x), [op.axis], epilogue, 6):
        positions = partial(position, line, line.fold(how, line.load))
        line.write_one(line.fold(among_ties, positions).to(computed_as(op.dtype)))


def cumulative_sum(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    """An element at a time, in the order in which CpuRef adds."""
    op = node.op
    assert isinstance(op, CumSum)

    def as_lines(array: Array) -> Array:
        return np.moveaxis(array, op.axis, -1)[..., :: -1 if op.reverse else 1]

    x, epilogue = steps.read(node.inputs[0]).map(as_lines), epilogue.map(as_lines)
    (*outer, length), kernel, lanes = x.shape, steps.kernel(), steps.target.lanes
    for line in kernel.positions(outer, kernel.rows):
        total = Variable(kernel.number(0, computed_as(x.dtype), lanes))
        for step in kernel.range(0, length):
            (block,) = cover((*line, step), [1], lanes)
            before = total.value
            total.value = after = before + load(kernel, x, block)
            epilogue.finish(kernel, [block], [before if op.exclusive else after])
    steps.add(kernel, Extent(math.prod(outer), 4 * x.array.size))
