"""Dynamic quantisation, in which a tensor's scale and zero point come from its own range."""

import numpy as np

from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I16, I32, U8, Value
from shoal.backends.cpu_acc.kernels.convolution import pointwise
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import round_ties_even
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue, Register
from shoal.backends.cpu_acc.kernels.layer import Layer
from shoal.backends.cpu_acc.kernels.lines import lines
from shoal.backends.cpu_acc.kernels.mapping import apply
from shoal.backends.cpu_acc.kernels.reductions import range_with_zero
from shoal.graph.ir import Node


def dynamic_quantize(steps: Steps, node: Node) -> None:
    x = steps.read(node.inputs[0])
    stored, scales, zeros = map(steps.write, node.outputs)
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
    step, zero_point, offset = (epilogue.operand(steps.read(t)) for t in (scale, zero, bias))
    totals = epilogue.constant(centred.sum(1), I32)
    weight_steps = epilogue.constant(weights.quantized.scales, F32)

    def real(at: Register, sums: Value) -> Value:
        exact = sums - zero_point(at) * totals(at)
        return exact.to(F32) * (step(at) * weight_steps(at)) + offset(at)

    epilogue.begin_with(real)
    pointwise(steps, steps.read(x), Layer(centred, np.zeros(len(centred), I32)), epilogue)
