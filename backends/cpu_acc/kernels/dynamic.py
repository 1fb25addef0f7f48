"""Dynamic quantisation, in which a tensor's scale and zero point come from its own range."""

import numpy as np
from numpy.typing import ArrayLike

from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I16, I32, U8
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.convolution import pointwise
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import round_ties_even
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue, Operand
from shoal.backends.cpu_acc.kernels.layer import Layer
from shoal.backends.cpu_acc.kernels.lines import lines
from shoal.backends.cpu_acc.kernels.mapping import apply
from shoal.backends.cpu_acc.kernels.reductions import range_with_zero
from shoal.graph.ir import Array, DType, Node


def dynamic_quantize(steps: Steps, node: Node) -> None:
    to_bytes(steps, steps.read(node.inputs[0]), *map(steps.write, node.outputs))


def to_bytes(
    steps: Steps, x: TensorView, stored: TensorView, scales: TensorView, zeros: TensorView
) -> None:
    every_axis = range(len(x.shape))
    for line in lines(steps, x, every_axis, Epilogue(scales), 2):
        low, high = range_with_zero(line)
        span = high - low
        step = (span > 0).select(span / 255, 1)
        line.write_one(step)
        zero_point = round_ties_even(-low / step).at_most(255).lane(0) + zeros.flip
        line.kernel.pointer(zeros).store(zero_point.to(U8))
    epilogue = Epilogue(stored)
    scale, zero = epilogue.operand(scales), epilogue.operand(zeros)
    epilogue.begin_with(lambda at, value: round_ties_even(value / scale(at)) + zero(at))
    apply(steps, x, epilogue)


def dynamic_dense(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    x, scale, zero, weights, bias = node.inputs
    centred = weights.quantized.centre(weights.constant).astype(I16)
    grid = steps.read(scale), steps.read(zero)
    dequantize_sums(steps, epilogue, grid, centred, weights.quantized.scales, steps.read(bias))
    pointwise(steps, steps.read(x), Layer(centred, np.zeros(len(centred), I32)), epilogue)


def dequantize_sums(
    steps: Steps,
    epilogue: Epilogue,
    grid: tuple[TensorView, TensorView],
    weights: Array,
    weight_steps: ArrayLike,
    bias: TensorView,
) -> None:
    """Begins the epilogue with sums of stored inputs, whose step and zero point are the `grid`."""

    def by_channel(x: TensorView, numbers: ArrayLike, dtype: DType) -> Operand:
        """A step of its own, or else each register of results would repeat the product."""
        product = Epilogue(steps.temporary((*x.shape[:-1], len(weights)), dtype))
        factor = product.constant(numbers, dtype)
        product.begin_with(lambda at, value: value.to(dtype) * factor(at))
        apply(steps, x, product)
        return epilogue.operand(product.output)

    step, zero = grid
    scale = by_channel(step, weight_steps, F32)
    excess = by_channel(zero, weights.reshape(len(weights), -1).sum(1), I32)
    offset = epilogue.operand(bias)
    epilogue.begin_with(lambda at, sums: (sums - excess(at)).to(F32).fma(scale(at), offset(at)))
