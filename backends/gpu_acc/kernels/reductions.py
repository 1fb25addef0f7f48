"""Reductions, softmax and layer normalisation. Their common part is `rows.cl`."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shoal.backends.gpu_acc.kernels.code import (
    ELEMENT_WORK,
    ClCode,
    Lanes,
    literal,
    register_type,
    vector_type,
)
from shoal.backends.gpu_acc.kernels.elementwise import channels_of, finish
from shoal.backends.gpu_acc.kernels.indexing import lanes_for, offset, strides_of
from shoal.backends.gpu_acc.kernels.kernel import ClKernel, Schedule, ceil_div
from shoal.backends.gpu_acc.kernels.quantized import every_byte, look_up, rescale, stored
from shoal.graph import ops
from shoal.graph.errors import BackendError
from shoal.graph.ir import Node, Op

OPERATIONS: dict[type[Op], str] = {
    ops.Sum: "PLUS",
    ops.Mean: "PLUS",
    ops.Prod: "TIMES",
    ops.ReduceMax: "LARGER",
    ops.ReduceMin: "SMALLER",
}

TOO_LONG = "its sums may overflow 32 bits"
MAX_FIXED_SOFTMAX = 4095  # its sum is in Q12
_MIN_PER_WORK_ITEM = 16  # elements of a row
_MIN_RUN = 256
_LINE_ROWS = 8


def identity(operation: str, kind: str) -> str:
    """The operation's identity element."""
    name = "LONG" if kind == "long" else "INT"
    low, high = ("-INFINITY", "INFINITY") if kind == "float" else (f"{name}_MIN", f"{name}_MAX")
    return {"PLUS": "0", "TIMES": "1", "LARGER": low, "SMALLER": high}[operation]


def run_length(count: int) -> int:
    """The terms in one partial sum. Summing in two short levels limits the rounding error."""
    return max(math.isqrt(count), _MIN_RUN)


def fold(
    code: ClCode,
    axes: tuple[int, ...],
    kind: str,
    operation: str,
    results: Callable[[Lanes], Lanes],
) -> ClKernel:
    """Combines the first input along these axes. `results` follow from what that gives."""
    x = code.node.inputs[0]
    width = 1 if x.rank - 1 in axes else lanes_for(channels_of(x))
    lanes, start = results(code.split(kind, "value", width)), identity(operation, kind)
    vector = vector_type(kind, width)
    return per_row(code, axes, "reduce", lanes, TYPE=vector, OPERATION=operation, START=start)


def reduce_refusal(node: Node) -> str | None:
    if isinstance(node.op, ops.Total) and node.op.is_long(node.inputs[0]):
        return TOO_LONG
    is_product = isinstance(node.op, ops.Prod) and node.inputs[0].quantization
    return "it has no quantised Prod" if is_product else None


def reduce(code: ClCode) -> ClKernel:
    node, op, x = code.node, code.node.op, code.node.inputs[0]
    assert isinstance(op, ops.Reduction)
    if reason := reduce_refusal(node):  # its sizes were dynamic when it was taken
        raise BackendError(reason)
    count = math.prod(x.dims[axis] for axis in op.axes)

    def results(totals: Lanes) -> Lanes:
        if not x.quantization:
            return (
                [f"quotient({t}, {count})" for t in totals] if isinstance(op, ops.Mean) else totals
            )
        if not isinstance(op, ops.Total):
            (table,) = replace(node, op=replace(op, axes=())).evaluate(every_byte(x))
            return look_up(code, table, totals)
        centred = [f"{total} - {count * x.quantized.zero_point}" for total in totals]
        if op.rounding == "float":
            scaled = rescale(code, centred, np.array([op.scale(node, count)]), "float")
        else:
            multiplier, exponent = op.multiplier(node, count)
            scaled = [f"rescale_double({total}, {multiplier}, {exponent})" for total in centred]
        return [stored(lane, node.output) for lane in scaled]

    return fold(code, op.axes, "int" if x.quantization else "float", OPERATIONS[type(op)], results)


def arg_extreme(code: ClCode) -> ClKernel:
    op, kind = code.node.op, register_type(code.node.inputs[0].dtype)
    assert isinstance(op, ops.ArgMax | ops.ArgMin)
    kind = kind if kind in ("float", "long") else "int"
    operation = "LARGER" if isinstance(op, ops.ArgMax) else "SMALLER"
    tie = "LARGER" if op.last else "SMALLER"
    return per_row(
        code,
        (op.axis,),
        "arg_extreme",
        ["value"],
        TYPE=kind,
        OPERATION=operation,
        START=identity(operation, kind),
        TIE=tie,
        NO_INDEX=identity(tie, "int"),
    )


def running_sum_refusal(node: Node) -> str | None:
    (x,) = node.inputs
    is_plain = x.dtype in (np.float32, np.int32, np.int64) and not x.quantization
    return None if is_plain else "its CumSum is for float32, int32 and int64"


def running_sum(code: ClCode) -> ClKernel:
    op, kind = code.node.op, register_type(code.node.output.dtype)
    assert isinstance(op, ops.CumSum)
    flags = {"REVERSE": int(op.reverse), "EXCLUSIVE": int(op.exclusive)}
    return per_row(code, (op.axis,), "running_sum", ["value"], TYPE=kind, **flags)


def softmax_refusal(node: Node) -> str | None:
    op, x = node.op, node.inputs[0]
    if not x.quantization:
        return None
    if not isinstance(op, ops.Softmax) or op.rounding == "float":
        return f"this quantised {op.kind} uses float functions that a GPU rounds differently"
    is_long = (x.shape[op.axis] or 0) > MAX_FIXED_SOFTMAX
    return f"its quantised Softmax takes {MAX_FIXED_SOFTMAX} classes" if is_long else None


def softmax(code: ClCode) -> ClKernel:
    node, op = code.node, code.node.op
    assert isinstance(op, ops.Softmax | ops.LogSoftmax)
    if isinstance(op, ops.LogSoftmax):
        return per_row(code, (op.axis,), "softmax", ["value"], BETA=1, LOGARITHM=1)
    if not node.inputs[0].quantization:
        return per_row(code, (op.axis,), "softmax", ["value"], BETA=literal(op.beta), LOGARITHM=0)
    limits, powers = np.iinfo(node.output.dtype), code.table(op.powers(node), np.int32)
    macros = {"POWER(steps)": powers.load("steps"), "BITS": limits.bits}
    result = [f"min(value + {limits.min}, {limits.max})"]
    return per_row(code, (op.axis,), "softmax_fixed", result, **macros)


def layer_norm_refusal(node: Node) -> str | None:
    if any(tensor.dtype != np.float32 for tensor in node.inputs):
        return "its LayerNorm is for float32"
    return (
        None
        if node.inputs[0].shape == node.output.shape
        else "its scale may not broadcast the input to a larger shape"
    )


def layer_norm(code: ClCode) -> ClKernel:
    op = code.node.op
    assert isinstance(op, ops.LayerNorm)
    width = lanes_for(channels_of(code.result)) if code.result.rank - 1 in op.axes else 1
    scales, biases = (code.operand(tensor, width) for tensor in code.node.inputs[1:])
    lanes = zip(code.split("float", "value", width), scales, biases, strict=True)
    result, kind = [f"fma({', '.join(lane)})" for lane in lanes], vector_type("float", width)
    return per_row(code, op.axes, "layer_norm", result, TYPE=kind, EPSILON=literal(op.epsilon))


def per_row(
    code: ClCode, axes: tuple[int, ...], template: str, result: Lanes, **macros: object
) -> ClKernel:
    """The kernel that runs a template over each row of the first input."""
    x, width, target = code.node.inputs[0], len(result), code.target
    pointer, dims, strides = code.pointer(x), list(x.dims), strides_of(x.dims)
    if width > 1:
        dims[-1], strides[-1] = dims[-1] // width, width
    kept = [1 if axis in axes else dim for axis, dim in enumerate(dims)]
    reduced = [dim if axis in axes else 1 for axis, dim in enumerate(dims)]
    rows, count, is_contiguous = math.prod(kept), math.prod(reduced), x.rank - 1 in axes
    within = offset("k", reduced, strides, 0)
    element = pointer.load(f"{offset('row', kept, strides, pointer.item_stride)} + {within}", width)

    # A work-group reads whole cache lines: if a row is not contiguous, those of several rows.
    together = 1 if is_contiguous else min(_power_of_two(rows), _LINE_ROWS)
    largest = min(4 * target.group, target.max_group)
    wanted = _power_of_two(count * width // _MIN_PER_WORK_ITEM)
    threads = min(wanted, max(largest // together, 1), 64)
    group = max(target.group, min(threads * together, largest))
    finish(code, result)
    layout = {
        "ROWS": rows,
        "COUNT": count,
        "WIDTH": width,
        "RUN": run_length(count // threads),
        "CHANNELS": channels_of(code.result),
        "CONTIGUOUS": int(is_contiguous),
        "ELEMENT": f"convert_int4({element})" if width > 1 and x.quantization else element,
        "POSITION": f"{offset('row', kept, strides, x.size)} + {within}",
    }
    schedule = Schedule(
        ("rows", template),
        {"ROW_THREADS": threads},
        group,
        lambda items: ceil_div(items * rows * threads, group),
    )
    return code.kernel(layout | macros, lambda _: [schedule], 3 * ELEMENT_WORK * x.size)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1
