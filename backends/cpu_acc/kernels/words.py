"""Products and softmax on int16 activations, whose sums can pass 32 bits.

Each int16 operand of a product is cut into its two bytes, which the 8-bit kernels multiply.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np

from shoal.backends.cpu_acc.codegen import fixed_point
from shoal.backends.cpu_acc.codegen.blocks import Block
from shoal.backends.cpu_acc.codegen.inner_steps import InnerSteps
from shoal.backends.cpu_acc.codegen.instructions import rounding_shift, saturate
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import I8, I16, I32, I64, U8, U32, Value
from shoal.backends.cpu_acc.codegen.views import constant_view
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import requantize
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue, Register
from shoal.backends.cpu_acc.kernels.lines import Lines, total
from shoal.backends.cpu_acc.kernels.mapping import apply
from shoal.backends.cpu_acc.kernels.reductions import largest
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops import Product, Softmax
from shoal.graph.ops.tables import interpolate, softmax_tables

LowerProduct = Callable[[Steps, Node, Epilogue], None]


def or_in_bytes(lower: LowerProduct) -> LowerProduct:
    """Extends a kernel to int16 inputs."""

    def extended(steps: Steps, node: Node, epilogue: Epilogue) -> None:
        if node.inputs[0].dtype == I16:
            return _in_bytes(steps, node, epilogue, lower)
        return lower(steps, node, epilogue)

    return extended


def _in_bytes(steps: Steps, node: Node, epilogue: Epilogue, lower: LowerProduct) -> None:
    op, (x, weights, *biases), inner = node.op, node.inputs, InnerSteps(steps)
    assert isinstance(op, Product)
    zeros = [Tensor("zeros", b.shape, I32, value=np.zeros(b.dims, I32)) for b in biases]
    sums = Tensor("sums", node.output.shape, I32, node.output.quantization)
    pairs = product(_bytes(steps, inner, x, "x"), _bytes(steps, inner, weights, "weights"))
    *highs, (_, lowest) = (
        (i + j, replace(node, inputs=(a, b, *zeros), outputs=(sums,))) for (i, a), (j, b) in pairs
    )
    terms = [(0, epilogue.constant(bias.constant, I64)) for bias in biases]
    for shift, high in highs:
        lower(inner, high, partial := Epilogue(steps.temporary(sums.dims, I32)))
        terms.append((shift, epilogue.operand(partial.output)))

    def whole(register: Register, low: Value) -> Value:
        return sum((term(register).to(I64) << shift for shift, term in terms), low.to(I64))

    epilogue.begin_with(requantize(steps.target, epilogue, node, op.scales(node), op.rounding))
    epilogue.begin_with(whole)
    lower(inner, lowest, epilogue)


def _bytes(steps: Steps, inner: Steps, x: Tensor, name: str) -> list[tuple[int, Tensor]]:
    """Tensors of the inner steps that add up to this one, each after a shift. The last has none."""
    if x.dtype != I16:
        inner.views[name] = steps.read(x)
        return [(0, replace(x, name=name))]
    parts = []
    for shift, mask, dtype in (8, -1, I8), (0, 255, U8):
        zero_points = tuple(zero >> shift & mask for zero in x.quantized.zero_points)
        part = Tensor(
            f"{name}>>{shift}", x.shape, dtype, replace(x.quantized, zero_points=zero_points)
        )
        if x.value is None:
            cut = Epilogue(inner.write(part), stages=[lambda _, v, n=shift, m=mask: v >> n & m])  # type: ignore[misc]
            apply(inner, steps.read(x), cut)
        else:
            part = replace(part, value=(x.value >> shift).astype(dtype))
        parts.append((shift, part))
    return parts


def softmax(line: Lines, node: Node) -> None:
    assert isinstance(node.op, Softmax)
    powers = constant_view(node.op.word_powers(node, np.arange(2**16)), I16)
    inverses = constant_view(interpolate(softmax_tables()[1], np.arange(-(2**15), 2**15)), I16)
    top = line.fold(largest(I16), line.load)

    def power(block: Block) -> Value:
        return fixed_point.lookup(powers, top - line.load(block) - 2**15)

    sums = line.fold(total(I32), power)
    bits = 32 - fixed_point.leading_zeros(sums)
    mantissas = (((sums << (31 - bits)).to(U32) + 2**13) >> 14).to(I32)
    inverse = fixed_point.lookup(inverses, saturate(mantissas - 3 * 2**15, I16))
    line.write(lambda block: rounding_shift(power(block) * inverse, bits - 1))
