"""Operators on single elements: as kernels of their own, or as the epilogue of another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shoal.backends.compiler.operands import BYTES, are_quantized_bytes
from shoal.backends.gpu_acc.kernels.code import ELEMENT_WORK, ClCode, Lanes, literal, register_type
from shoal.backends.gpu_acc.kernels.indexing import lanes_for
from shoal.backends.gpu_acc.kernels.kernel import ClKernel, flat
from shoal.backends.gpu_acc.kernels.quantized import (
    every_byte,
    look_up,
    quantize,
)
from shoal.backends.gpu_acc.storage import HALF
from shoal.graph import ops
from shoal.graph.ir import DType, Node, Op, Tensor
from shoal.graph.ops.numeric import clip

KINDS = (ops.Unary, ops.Binary, ops.Select)

Formula = Callable[[ClCode, Sequence[Lanes]], Lanes]

# {0}, {1} and {2} are the operands. Other fields are the operator's attributes.
ON_ANY: dict[type[Op], str] = {
    ops.Clip: "{0}",
    ops.Maximum: "LARGER({0}, {1})",
    ops.Minimum: "SMALLER({0}, {1})",
    ops.Equal: "{0} == {1}",
    ops.NotEqual: "{0} != {1}",
    ops.Less: "{0} < {1}",
    ops.LessEqual: "{0} <= {1}",
    ops.Greater: "{0} > {1}",
    ops.GreaterEqual: "{0} >= {1}",
    ops.And: "{0} != 0 && {1} != 0",
    ops.Or: "{0} != 0 || {1} != 0",
    ops.Xor: "({0} != 0) != ({1} != 0)",
    ops.Not: "{0} == 0",
    ops.Sign: "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
ON_FLOATS = ON_ANY | {
    ops.Add: "{0} + {1}",
    ops.Sub: "{0} - {1}",
    ops.Mul: "{0} * {1}",
    ops.Div: "quotient({0}, {1})",
    ops.Pow: "pow({0}, {1})",
    ops.PRelu: "{0} >= 0 ? {0} : {0} * {1}",
    ops.SquaredDifference: "({0} - {1}) * ({0} - {1})",
    ops.LeakyRelu: "{0} > 0 ? {0} : {0} * {alpha}",
    ops.Elu: "{0} > 0 ? {0} : {alpha} * expm1({0})",
    ops.Sigmoid: "1 / (1 + exp(-{0}))",
    ops.Silu: "{0} / (1 + exp(-{0}))",
    ops.Softplus: "fmax({0}, 0.0f) + log1p(exp(-fabs({0})))",
    ops.HardSigmoid: "SMALLER(LARGER({0} * {alpha} + {beta}, 0.0f), 1.0f)",
    ops.HardSwish: "{0} * (clamp({0} + 3, 0.0f, 6.0f) * (1.0f / 6))",
    # Not `1 + tanh`: a driver's tanh may stop short of -1, and a large input multiplies the rest.
    ops.Gelu: "{approximate} != 0 ? {0} / (1 + exp("
    f"{literal(-math.sqrt(8 / math.pi))} * ({{0}} + 0.044715f * {{0}} * {{0}} * {{0}})))"
    " : {0} * 0.5f * (1 + erf({0} * M_SQRT1_2_F))",
    ops.Abs: "fabs({0})",
    ops.Neg: "-{0}",
    ops.Square: "{0} * {0}",
    ops.Reciprocal: "quotient(1, {0})",
    ops.Round: "rint({0})",
    # A Mali's tanh overflows to NaN on a large input. That of 10 already rounds to 1.
    ops.Tanh: "tanh(SMALLER(LARGER({0}, -10.0f), 10.0f))",
    ops.Sqrt: "square_root({0})",
    ops.Rsqrt: "rsqrt({0})",
    ops.Exp: "exp({0})",
    ops.Log: "log({0})",
    ops.Erf: "erf({0})",
    ops.Sin: "sin({0})",
    ops.Cos: "cos({0})",
    ops.Floor: "floor({0})",
    ops.Ceil: "ceil({0})",
}
# As in NumPy, results wrap, and a division by zero gives zero. No device may trap on either.
_QUOTIENT = "({1} == 0 ? 0 : {1} == -1 ? (long)-(ulong){0} : {0} / {1})"
_REST = "({1} == 0 || {1} == -1 ? 0 : {0} % {1})"
_ROUNDED_UP = f"({_REST} != 0 && ({{0}} < 0) != ({{1}} < 0))"
ON_INTEGERS = ON_ANY | {
    ops.Add: "(ulong){0} + (ulong){1}",
    ops.Sub: "(ulong){0} - (ulong){1}",
    ops.Mul: "(ulong){0} * (ulong){1}",
    ops.Div: _QUOTIENT,
    ops.FloorDiv: f"{_QUOTIENT} - {_ROUNDED_UP}",
    ops.Mod: f"{_REST} + ({{truncated}} == 0 && {_ROUNDED_UP} ? {{1}} : 0)",
    ops.Abs: "abs({0})",
    ops.Neg: "-(ulong){0}",
}


def refusal(node: Node) -> str | None:
    types = " and ".join(dict.fromkeys(str(tensor.dtype) for tensor in node.inputs))
    return None if _formula(node) else f"it has no {node.op.kind} of {types}"


def generate(code: ClCode) -> ClKernel:
    width = lanes_for(channels_of(code.result))
    operands = [code.operand(tensor, width) for tensor in code.node.inputs]
    return per_element(code, _apply(code, code.node, operands))


def per_element(code: ClCode, lanes: Lanes, loads: int = 1) -> ClKernel:
    """The kernel in which each work item computes these lanes, each from so many loads."""
    finish(code, lanes)
    size, width = code.result.size, len(lanes)
    macros = {"SIZE": size, "WIDTH": width, "CHANNELS": channels_of(code.result)}
    schedule = flat(("elementwise",), size // width, code.target)
    return code.kernel(macros, lambda _: [schedule], ELEMENT_WORK * size * loads)


def finish(code: ClCode, lanes: Lanes) -> None:
    """Takes lanes of the head's output through the epilogue, and stores them."""
    passed = code.node.output if code.epilogue else code.result
    lanes = _named(code, lanes, passed)
    for node in code.epilogue:
        operands = [
            lanes if tensor.name == passed.name else code.operand(tensor, len(lanes))
            for tensor in node.inputs
        ]
        passed = node.output
        lanes = _named(code, _apply(code, node, operands), passed)
    if code.output.dtype != passed.dtype:  # with the option fp16, what is too large saturates
        largest = float(np.finfo(HALF).max)
        lanes = clamped(code, lanes, (-largest, largest), passed.dtype)
    code.add(code.output.store("at", lanes))


def clamped(code: ClCode, lanes: Lanes, bounds: tuple[float, float], dtype: DType) -> Lanes:
    """A NaN stays one."""
    for bound, test in zip(bounds, "<>", strict=True):
        if bound != (-math.inf if test == "<" else math.inf):
            limit = literal(clip(np.zeros((), dtype), bound, bound).item(), dtype)
            named = [code.let(register_type(dtype), lane) for lane in lanes]
            lanes = [f"{lane} {test} {limit} ? {limit} : {lane}" for lane in named]
    return lanes


def channels_of(tensor: Tensor) -> int:
    return tensor.dims[-1] if tensor.rank else 1


def _named(code: ClCode, lanes: Lanes, tensor: Tensor) -> Lanes:
    return [code.let(register_type(tensor.dtype), lane) for lane in lanes]


def _apply(code: ClCode, node: Node, operands: Sequence[Lanes]) -> Lanes:
    formula = _formula(node)
    assert formula
    return formula(code, operands)


def _formula(node: Node) -> Formula | None:
    op, x, output = node.op, node.inputs[0], node.output
    if isinstance(op, ops.Select):
        return _from_template(node, "{0} ? {1} : {2}")
    if isinstance(op, ops.Cast):
        # From a float, C leaves what does not fit a small type undefined. NumPy goes through int.
        through = "(int)" if x.dtype.kind == "f" and output.dtype in (*BYTES, np.int16) else ""
        return _from_template(node, "{0} != 0" if output.dtype == bool else f"{through}{{0}}")
    if any(t.quantization and len(t.quantization.scales) > 1 for t in (*node.inputs, output)):
        return None
    if all(tensor.dtype in BYTES for tensor in node.inputs):
        return lambda code, operands: _tabulated(code, node, operands)
    if isinstance(op, ops.Quantize) and x.dtype.kind == "f" and are_quantized_bytes(output):
        return _from_template(node, quantize("{0}", output, op.rounding))
    if any(t.quantization or t.dtype != x.dtype for t in node.inputs) or output.quantization:
        return None
    text = (ON_FLOATS if x.dtype.kind == "f" else ON_INTEGERS).get(type(op))
    is_arithmetic_on_booleans = x.dtype == bool and type(op) not in ON_ANY
    return None if text is None or is_arithmetic_on_booleans else _from_template(node, text)


def _from_template(node: Node, text: str) -> Formula:
    op: Any = node.op
    numbers = {name: literal(v) for name, v in vars(op).items() if isinstance(v, int | float)}
    bounds = (op.low, op.high) if isinstance(op, ops.Clip) else getattr(op, "clamp", None)

    def formula(code: ClCode, operands: Sequence[Lanes]) -> Lanes:
        lanes = [text.format(*lane, **numbers) for lane in zip(*operands, strict=True)]
        return clamped(code, lanes, bounds, node.output.dtype) if bounds else lanes

    return formula


def _tabulated(code: ClCode, node: Node, operands: Sequence[Lanes]) -> Lanes:
    """Any function of one or two bytes is a table that NumPy computes, and so exact."""
    is_key = [tensor.value is None or tensor.size > 1 for tensor in node.inputs]
    is_key[0] |= not any(is_key)
    values = [
        every_byte(tensor) if varies else tensor.constant.ravel()
        for tensor, varies in zip(node.inputs, is_key, strict=True)
    ]
    (table,) = node.evaluate(*np.meshgrid(*values, indexing="ij"))
    keys = [lanes for lanes, varies in zip(operands, is_key, strict=True) if varies]
    return look_up(code, table, *keys)
