"""Softmax, and other operators that scale each line by something computed from all of it."""

import math

import numpy as np

from shoal.backends.cpu_acc.codegen import functions
from shoal.backends.cpu_acc.codegen.blocks import Block
from shoal.backends.cpu_acc.codegen.fixed_point import leading_zeros
from shoal.backends.cpu_acc.codegen.instructions import doubling_high_product, rounding_shift
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I16, I32, U32, Value
from shoal.backends.cpu_acc.kernels import words
from shoal.backends.cpu_acc.kernels.epilogue import activations
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.lines import Lines, lines, total
from shoal.backends.cpu_acc.kernels.reductions import largest
from shoal.graph.ir import Node
from shoal.graph.ops import L2Norm, LayerNorm, LogSoftmax, Softmax
from shoal.graph.ops.fixed_math import constant


def softmax(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, Softmax | LogSoftmax)
    for line in lines(steps, steps.read(x), [op.axis], epilogue, 20):
        on_integers = words.softmax if x.dtype == I16 else _stored_softmax
        (on_integers if x.quantization else _real_softmax)(line, node)


def _real_softmax(line: Lines, node: Node) -> None:
    beta = node.op.beta if isinstance(node.op, Softmax) else 1

    def scaled(block: Block) -> Value:
        return line.load(block) if beta == 1 else line.load(block) * beta

    top = line.fold(largest(F32), scaled)
    if isinstance(node.op, LogSoftmax):
        return _log_softmax(line, top)
    kept = line.scratch(F32)

    def power(block: Block) -> Value:
        kept(block).store(value := activations.decay(scaled(block) - top))
        return value

    inverse = 1 / line.sum(power)
    return line.write(lambda block: kept(block).load(inverse.lanes) * inverse)


def _log_softmax(line: Lines, top: Value) -> None:
    """The largest power is 1, and would swallow the others if it were summed with them."""

    def lesser_power(block: Block) -> Value:
        x = line.load(block) - top
        return x.equals(0).select(x.like(0), functions.bounded_exp(x))

    ties = line.sum(lambda block: line.load(block).equals(top).select(top.like(1), 0))
    excess = line.sum(lesser_power) + (ties - 1)
    logarithm = (excess < 2**-8).select(excess - excess * excess / 2, functions.log(excess + 1))
    line.write(lambda block: line.load(block) - top - logarithm)


def _stored_softmax(line: Lines, node: Node) -> None:
    assert isinstance(node.op, Softmax)
    table, limits = line.kernel.constant(node.op.powers(node), I32), np.iinfo(node.output.dtype)
    top = line.fold(largest(node.inputs[0].dtype), line.load)

    def power(block: Block) -> Value:
        return table.lookup((top - line.load(block)).frozen() & 255)

    sums = line.fold(total(I32), lambda block: ((power(block) >> 11) + 1) >> 1)
    inverse, bits = _reciprocal(sums)
    shift = bits + (12 - limits.bits)

    def share(block: Block) -> Value:
        product = doubling_high_product(inverse, power(block))
        return (shift > 31).select(shift.like(0), rounding_shift(product, shift & 31)) + limits.min

    line.write(share)


def _reciprocal(x: Value) -> tuple[Value, Value]:
    """`fixed_math.reciprocal`."""
    zeros = leading_zeros(x)
    half = ((x << zeros).to(U32) >> 1).to(I32)
    estimate = doubling_high_product(half, x.like(constant(-32 / 17, 2))) + constant(48 / 17, 2)
    for _ in range(3):
        error = constant(1, 2) - doubling_high_product(half, estimate)
        estimate += doubling_high_product(estimate, error) << 2
    return estimate.intrinsic("sadd.sat", estimate), 31 - zeros


def layer_norm(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, (x, *affine) = node.op, node.inputs
    assert isinstance(op, LayerNorm)
    scale, bias = (epilogue.operand(steps.read(tensor)) for tensor in affine)
    epilogue.begin_with(lambda register, value: value.fma(scale(register), bias(register)))
    count = math.prod(x.dims[axis] for axis in op.axes)

    def normalize(line: Lines) -> None:
        mean = line.sum(line.load) / count
        variance = line.sum(lambda block: _square(line.load(block) - mean)) / count
        inverse = 1 / (variance + op.epsilon).intrinsic("sqrt")
        line.write(lambda block: (line.load(block) - mean) * inverse)

    for line in lines(steps, steps.read(x), op.axes, epilogue, 5):
        normalize(line)


def l2_norm(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op = node.op
    assert isinstance(op, L2Norm)

    def normalize(line: Lines) -> None:
        squares = line.sum(lambda block: _square(line.load(block)))
        inverse = 1 / squares.intrinsic("sqrt").at_least(op.epsilon)
        line.write(lambda block: line.load(block) * inverse)

    for line in lines(steps, steps.read(node.inputs[0]), [op.axis], epilogue, 3):
        normalize(line)


def _square(x: Value) -> Value:
    return x * x
