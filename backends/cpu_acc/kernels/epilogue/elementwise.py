"""Turns an elementwise node into a stage of an epilogue, whatever the types of its tensors."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from shoal.backends.compiler.operands import BYTES
from shoal.backends.cpu_acc.codegen.blocks import computed_as
from shoal.backends.cpu_acc.codegen.fixed_point import lookup
from shoal.backends.cpu_acc.codegen.instructions import saturate
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import BOOL, F16, F32, I16, I32, I64, Value
from shoal.backends.cpu_acc.codegen.views import constant_view
from shoal.backends.cpu_acc.kernels.epilogue.byte_table import ByteTable
from shoal.backends.cpu_acc.kernels.epilogue.formulas import (
    ON_BOOLEANS,
    ON_FLOATS,
    ON_HALVES,
    ON_INTEGERS,
)
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import (
    clamp,
    fixed_multiplier,
    quantize,
    requantize,
)
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue, Operand, Register
from shoal.graph import ops
from shoal.graph.ir import Array, Node, Op, Tensor
from shoal.graph.ops.numeric import Binary, Numeric, Unary
from shoal.graph.quantization import fixed_points

Formula = Callable[[Register, Sequence[Value]], Value]
Method = Callable[[Steps, Epilogue, Node], Formula]

# Float arithmetic that rounds the same everywhere, so that it may feed a quantiser.
_EXACT = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Quantize, ops.Dequantize)


def is_supported(node: Node) -> bool:
    return _is_function_of_byte(node) or _method(node) is not None


def _is_function_of_byte(node: Node) -> bool:
    return (
        isinstance(node.op, Unary | Binary)
        and all(t.dtype in BYTES for t in node.inputs)
        and node.output.dtype.itemsize == len(varying(node)) == 1
        and not _has_scales_by_channel(node)
    )


def _has_scales_by_channel(node: Node) -> bool:
    tensors = (*node.inputs, node.output)
    return any(t.quantization and len(t.quantization.scales) > 1 for t in tensors)


def _method(node: Node) -> Method | None:
    """How any other node is computed, or None if it cannot be."""
    op, output = node.op, node.outputs[0]
    if isinstance(op, ops.Select):
        return _select if len({t.quantization for t in (*node.inputs[1:], output)}) == 1 else None
    if not isinstance(op, Unary | Binary) or _has_scales_by_channel(node):
        return None
    quantizations = [t.quantization for t in (*node.inputs, output) if t.quantization]
    if all(t.dtype in BYTES for t in node.inputs) and output.dtype.itemsize == 1:
        if len(quantizations) == 3 and type(op) in _EXACT:
            if isinstance(op, ops.Add | ops.Sub) and op.rounding in ("double", "float"):
                return _quantized_sum
            if op.rounding == "float":
                return _on_reals
            if op.rounding == "double" and isinstance(op, ops.Mul):
                return _quantized_product
        return _by_large_table if len(node.inputs) == 2 else None
    if quantizations and not isinstance(op, ops.Cast):
        is_real = [t.quantization is None for t in (*node.inputs, output)]
        converts = isinstance(op, ops.Quantize | ops.Dequantize) and any(is_real)
        if (output.dtype.itemsize > 2 and output.quantization) or node.inputs[0].dtype == I64:
            return None
        return _on_reals if converts else None if any(is_real) else _wide_method(node, op)
    return _plain if _plain_formula(node) else None


def _wide_method(node: Node, op: Numeric) -> Method | None:
    """For quantised tensors of which some have more than 8 bits."""
    if isinstance(op, ops.Quantize):
        return _on_reals if op.rounding == "float" else _requantized
    if node.inputs[0].dtype != I16 or any(tensor.dtype.itemsize > 2 for tensor in node.inputs):
        return None
    if type(op) in (ops.Maximum, ops.Minimum) or (op.rounding == "float" and type(op) in _EXACT):
        return _on_reals
    if op.rounding == "double" and type(op) in _IN_FIXED_POINT:
        return _IN_FIXED_POINT[type(op)]
    is_tabulated = [tensor.dtype for tensor in varying(node)] == [I16]
    return _by_word_table if is_tabulated else None


def append(steps: Steps, epilogue: Epilogue, node: Node, carried: Tensor, is_stored: bool) -> None:
    """Adds the node as a stage. `carried` is the input that arrives in registers."""
    if _is_function_of_byte(node):
        table = ByteTable(_table(node), carried.dtype, not is_stored and bool(carried.quantization))
        if epilogue.stages and isinstance(last := epilogue.stages[-1], ByteTable):
            epilogue.stages[-1] = last.then(table)
        else:
            epilogue.stages.append(table)
        return
    # A value that skips memory must still become what memory would have made of it.
    if not is_stored and carried.dtype == F16:
        epilogue.stages.append(lambda _, value: value.to(F16).to(F32))
    elif not is_stored and carried.quantization and carried.dtype.itemsize < 4:
        epilogue.stages.append(lambda _, value: saturate(value, carried.dtype))
    choice = _method(node)
    assert choice is not None
    formula = choice(steps, epilogue, node)
    in_halves = steps.floats == epilogue.output.dtype == F16 and type(node.op) in ON_HALVES

    def operand(tensor: Tensor) -> Operand:
        if in_halves and tensor.value is not None:
            return epilogue.operand(constant_view(tensor.value, F16))
        return epilogue.operand(steps.read(tensor))

    sources = [None if t.name == carried.name else operand(t) for t in node.inputs]

    def stage(register: Register, value: Value) -> Value:
        values = [source(register) if source else value for source in sources]
        if value.dtype == F16:
            values = [each.to(F16 if in_halves else F32) for each in values]
        return formula(register, values)

    epilogue.stages.append(stage)


def only_flips(node: Node) -> bool:
    """Whether the node just turns int8 into uint8, or back, with the top bit inverted."""
    dtypes = {tensor.dtype for tensor in (*node.inputs, node.output)}
    if not _is_function_of_byte(node) or dtypes != {*BYTES}:
        return False
    lowest = np.iinfo(node.output.dtype).min
    return len(node.inputs) == 1 and np.array_equal(_table(node), np.arange(256) + lowest)


def _table(node: Node) -> Array:
    """The result for each value of the one input that varies, from its lowest up."""
    (x,) = varying(node)
    values = np.arange(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1).astype(x.dtype)
    return node.evaluate(*(values if t is x else t.constant.ravel() for t in node.inputs))[0]


def dequantized(value: Value, tensor: Tensor) -> Value:
    if tensor.quantization is None:
        return value.to(F32)
    return (value - tensor.quantization.zero_point).to(F32) * tensor.quantization.scale


def varying(node: Node) -> list[Tensor]:
    """The inputs that are not one constant number."""
    return [t for t in node.inputs if t.value is None or t.value.size != 1]


def _plain_formula(node: Node) -> Callable[..., Value] | None:
    first, *others = (tensor.dtype for tensor in node.inputs)
    kind = type(node.op)
    if first in (F16, F32):
        is_uniform = kind is ops.Pow or all(other.kind == "f" for other in others)
        return ON_FLOATS.get(kind) if is_uniform else None
    if any(other != first for other in others):
        return None
    if first == BOOL:
        return ON_BOOLEANS.get(kind)
    return ON_INTEGERS.get(kind) if first in (I32, I64) or kind is ops.Cast else None


def _plain(_: Steps, __: Epilogue, node: Node) -> Formula:
    compute, clamped = _plain_formula(node), clamp(node)
    assert compute is not None
    exponent = node.inputs[-1].value if isinstance(node.op, ops.Pow) else None

    def formula(register: Register, values: Sequence[Value]) -> Value:
        first, *others = values
        if exponent is not None and exponent.size == 1 and exponent.item() in (1, 2, 3, 4):
            result = first
            for _ in range(int(exponent.item()) - 1):
                result *= first
        else:
            result = compute(node.op, first, *(other.to(first.dtype) for other in others))
        return clamped(
            register, result.to(F16 if first.dtype == F16 else computed_as(node.output.dtype))
        )

    return formula


def _select(*_: object) -> Formula:
    def formula(register: Register, values: Sequence[Value]) -> Value:
        condition, chosen, otherwise = values
        target = register.kernel.target
        if target.is_avx512 and condition.lanes == target.lanes:
            condition = condition.opaque()  # from a repeated byte, LLVM builds a mask bit by bit
        return condition.equals(0).select(otherwise, chosen)

    return formula


def _on_reals(_: Steps, __: Epilogue, node: Node) -> Formula:
    op, output, clamped = node.op, node.output, clamp(node)
    assert isinstance(op, Numeric)

    def formula(register: Register, values: Sequence[Value]) -> Value:
        real = ON_FLOATS[type(op)](op, *map(dequantized, values, node.inputs))
        return clamped(
            register, quantize(real, output, op.rounding) if output.quantization else real
        )

    return formula


def _by_large_table(_: Steps, __: Epilogue, node: Node) -> Formula:
    a, b = (np.arange(256).astype(tensor.dtype) for tensor in node.inputs)
    table = constant_view(node.evaluate(a[:, None], b[None])[0])

    def formula(register: Register, values: Sequence[Value]) -> Value:
        indices = (values[0].frozen() & 255) << 8 | values[1].frozen() & 255
        return register.kernel.pointer(table).lookup(indices).to(I32)

    return formula


def _by_word_table(_: Steps, __: Epilogue, node: Node) -> Formula:
    at, table = node.inputs.index(varying(node)[0]), constant_view(_table(node), I16)
    return lambda _, values: lookup(table, values[at])


def _requantized(steps: Steps, epilogue: Epilogue, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.Quantize)
    finish = requantize(steps.target, epilogue, node, op.scale(node), op.rounding)
    return lambda register, values: finish(register, *_centred(node, values))


def _quantized_sum(steps: Steps, epilogue: Epilogue, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.Add | ops.Sub)
    if node.output.dtype in BYTES and (fit := _linear_fit(node)):
        terms, clamped = [epilogue.constant(term, I32) for term in fit], clamp(node)

        def linear(register: Register, values: Sequence[Value]) -> Value:
            a, b, offset, shift = (term(register) for term in terms)
            return clamped(register, (values[0] * a + (values[1] * b + offset)) >> shift)

        return linear
    if op.rounding == "float":
        return _on_reals(steps, epilogue, node)
    (*scales, scale), headroom = op.scales(node), op.headroom(node)
    rescales = [fixed_multiplier(steps.target, epilogue, *fixed_points(s)) for s in scales]
    finish = requantize(steps.target, epilogue, node, scale, op.rounding)

    def formula(register: Register, values: Sequence[Value]) -> Value:
        a, b = (
            centred << headroom - 1 if share == 0.5 else rescale(register, centred << headroom)
            for centred, share, rescale in zip(
                _centred(node, values), scales, rescales, strict=True
            )
        )
        return finish(register, a + b if op.sign > 0 else a - b)

    return formula


def _quantized_product(steps: Steps, epilogue: Epilogue, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.Mul)
    products = -(255**2), 255**2
    finish = requantize(steps.target, epilogue, node, op.scale(node), op.rounding, products)

    def formula(register: Register, values: Sequence[Value]) -> Value:
        a, b = _centred(node, values)
        return finish(register, a * b)

    return formula


def _squared_difference(steps: Steps, epilogue: Epilogue, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.SquaredDifference)
    *scales, scale = op.scales(node)
    first, second = (fixed_multiplier(steps.target, epilogue, *fixed_points(s)) for s in scales)
    finish = requantize(steps.target, epilogue, node, scale, op.rounding)

    def formula(register: Register, values: Sequence[Value]) -> Value:
        a, b = (centred << op.headroom(node) for centred in _centred(node, values))
        difference = first(register, a) - second(register, b)
        return finish(register, difference * difference)

    return formula


def _quantized_prelu(steps: Steps, epilogue: Epilogue, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.PRelu)
    above, below = (
        requantize(steps.target, epilogue, node, s, op.rounding) for s in op.scales(node)
    )

    def formula(register: Register, values: Sequence[Value]) -> Value:
        a, b = _centred(node, values)
        return (a >= 0).select(above(register, a), below(register, a * b))

    return formula


_IN_FIXED_POINT: dict[type[Op], Method] = {
    ops.Add: _quantized_sum,
    ops.Sub: _quantized_sum,
    ops.Mul: _quantized_product,
    ops.SquaredDifference: _squared_difference,
    ops.PRelu: _quantized_prelu,
}


def _centred(node: Node, values: Sequence[Value]) -> list[Value]:
    return [v - t.quantized.zero_point for v, t in zip(values, node.inputs, strict=True)]


class _LinearFit(NamedTuple):
    """`(a * slope_a + b * slope_b + offset) >> shift` on stored values, before clamping."""

    slope_a: int
    slope_b: int
    offset: int
    shift: int


def _linear_fit(node: Node) -> _LinearFit | None:
    """A fit that is exact for all 65,536 pairs of inputs. With 22 spare bits, most have one."""
    op, output = node.op, node.output
    assert isinstance(op, ops.Add | ops.Sub)
    a, b = (np.arange(256) + np.iinfo(tensor.dtype).min for tensor in node.inputs)
    stored = (v.astype(t.dtype) for v, t in zip((a[:, None], b[None]), node.inputs, strict=True))
    results = node.evaluate(*stored)[0].astype(np.int64)
    slopes = [tensor.quantized.scale / output.quantized.scale for tensor in node.inputs]
    shift = math.floor(31 - math.log2(255 * sum(slopes) + 257))
    if shift < 8:
        return None
    # What is clamped need only stay beyond the bound.
    bottom, top = op.stored_bounds(output)
    lows = np.where(results > bottom, results << shift, -(2**40))
    highs = np.where(results < top, (results + 1 << shift) - 1, 2**40)
    nearest = round(slopes[0] * 2**shift), op.sign * round(slopes[1] * 2**shift)
    for nudges in product((0, -1, 1), repeat=2):
        slope_a, slope_b = map(sum, zip(nearest, nudges, strict=True))
        sums = a[:, None] * slope_a + b * slope_b
        offset = int((lows - sums).max())
        if offset <= (highs - sums).min() and np.abs(sums + offset).max() < 2**31:
            return _LinearFit(slope_a, slope_b, offset, shift)
    return None
