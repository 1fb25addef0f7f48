"""Does a graph's arithmetic on lists of sizes, some of which are symbolic."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Array, Node, Op, Shape, Tensor
from shoal.graph.ops.numeric import NO_CLAMP, Clamped
from shoal.graph.shapes.symbolic import is_symbolic, larger, smaller

_LONGEST_LIST = 64
# Whole numbers up to these are exact in each type.
_LARGEST = {"float32": 2**24, "float64": 2**53, "int32": 2**31 - 1, "int64": 2**63 - 1}


def _truncated_quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _unchanged(x: int) -> int:
    return x


_ON_WHOLE_NUMBERS: dict[type[Op], Callable[..., Any]] = {
    **dict.fromkeys((ops.Cast, ops.Floor, ops.Ceil, ops.Round), _unchanged),
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Abs: abs,
    ops.Maximum: larger,
    ops.Minimum: smaller,
    ops.Equal: operator.eq,
    ops.NotEqual: operator.ne,
    ops.Less: operator.lt,
    ops.LessEqual: operator.le,
    ops.Greater: operator.gt,
    ops.GreaterEqual: operator.ge,
    ops.Select: lambda condition, a, b: a if condition else b,
}
_ON_INTEGERS = {**_ON_WHOLE_NUMBERS, ops.Div: _truncated_quotient, ops.FloorDiv: operator.floordiv}


def is_short_list(tensor: Tensor) -> bool:
    return tensor.is_static and not tensor.is_symbolic and tensor.size <= _LONGEST_LIST


def computed_entries(node: Node) -> Shape | None:
    """Of the output, where they follow exactly from symbolic entries of the inputs."""
    if not any(is_symbolic(*tensor.partial or ()) for tensor in node.inputs):
        return None
    tensors = node.inputs + node.outputs
    if len(node.outputs) > 1 or not all(is_short_list(t) and not t.quantization for t in tensors):
        return None
    operands = [operand for t in node.inputs if (operand := _whole_numbers(t)) is not None]
    if len(operands) < len(node.inputs) or (result := _evaluated(node, operands)) is None:
        return None
    entries = tuple(np.asarray(result, object).ravel().tolist())
    if node.output.dtype == bool:
        return tuple(map(bool, entries))
    most = _LARGEST.get(node.output.dtype.name, -1)
    return entries if most > 0 and all(-most <= entry <= most for entry in entries) else None


def _whole_numbers(tensor: Tensor) -> Array | None:
    value = tensor.value
    if value is not None and not (np.isfinite(value) & (value == np.round(value + 0))).all():
        return None
    return None if None in tensor.entries else np.array(tensor.entries, object).reshape(tensor.dims)


def _evaluated(node: Node, operands: list[Array]) -> Any:
    op, is_integer = node.op, node.inputs[0].dtype.kind == "i"
    if isinstance(op, Clamped) and op.clamp != NO_CLAMP:
        return None
    if isinstance(op, ops.Div | ops.FloorDiv | ops.Mod) and 0 in operands[1].ravel().tolist():
        return None
    match op:
        case ops.Mod() if is_integer:
            quotient = _truncated_quotient if op.truncated else operator.floordiv
            return np.frompyfunc(lambda a, b: a - quotient(a, b) * b, 2, 1)(*operands)
        case ops.Prod() | ops.Sum() if is_integer:
            total = np.prod if isinstance(op, ops.Prod) else np.sum
            return total(operands[0], op.axes)
        case ops.Concat():
            return np.concatenate(operands, op.axis)
        case ops.View():
            return operands[0]
    function = (_ON_INTEGERS if is_integer else _ON_WHOLE_NUMBERS).get(type(op))
    return function and np.frompyfunc(function, len(operands), 1)(*operands)
