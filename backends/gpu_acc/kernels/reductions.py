"""Reductions, softmax and layer normalisation. Their common part is `rows.cl`."""

import math
from dataclasses import replace

import numpy as np

from shoal.backends.gpu_acc.kernels.code import ELEMENT_WORK, ClCode, Lanes, literal, register_type
from shoal.backends.gpu_acc.kernels.elementwise import channels_of, finish
from shoal.backends.gpu_acc.kernels.indexing import offset, strides_of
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


def identity(operation: str, kind: str) -> str:
    """The operation's identity element."""
    name = "LONG" if kind == "long" else "INT"
    low, high = ("-INFINITY", "INFINITY") if kind == "float" else (f"{name}_MIN", f"{name}_MAX")
    return {"PLUS": "0", "TIMES": "1", "LARGER": low, "SMALLER": high}[operation]


def run_length(count: int) -> int:
    """The terms in one partial sum. Summing in two short levels limits the rounding error."""
    return max(math.isqrt(count), _MIN_RUN)


def fold(code: ClCode, axes: tuple[int, ...], kind: str, operation: str, result: Lanes) -> ClKernel:
    """Combines the first input along these axes into `value`, from which `result` follows."""
    first = identity(operation, kind)
    return per_row(code, axes, "reduce", result, TYPE=kind, OPERATION=operation, START=first)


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
    if not x.quantization:
        result = [f"quotient(value, {count})" if isinstance(op, ops.Mean) else "value"]
    elif isinstance(op, ops.Total):
        centred = f"value - {count * x.quantized.zero_point}"
        if op.rounding == "float":
            (scaled,) = rescale(code, [centred], np.array([op.scale(node, count)]), "float")
        else:
            scaled = "rescale_double({}, {}, {})".format(centred, *op.multiplier(node, count))
        result = [stored(scaled, node.output)]
    else:
        (table,) = replace(node, op=replace(op, axes=())).evaluate(every_byte(x))
        result = look_up(code, table, ["value"])
    return fold(code, op.axes, "int" if x.quantization else "float", OPERATIONS[type(op)], result)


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
    (scale,), (bias,) = (code.operand(tensor, 1) for tensor in code.node.inputs[1:])
    result = [f"fma(value, {scale}, {bias})"]
    return per_row(code, op.axes, "layer_norm", result, EPSILON=literal(op.epsilon))


def per_row(
    code: ClCode, axes: tuple[int, ...], template: str, result: Lanes, **macros: object
) -> ClKernel:
    """The kernel that runs a template over each row of the first input."""
    x, group = code.node.inputs[0], code.target.group
    pointer, strides = code.pointer(x), strides_of(x.dims)
    kept = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    reduced = [dim if axis in axes else 1 for axis, dim in enumerate(x.dims)]
    rows, count = math.prod(kept), math.prod(reduced)
    within = offset("k", reduced, strides, 0)
    threads = min(1 << max(count // _MIN_PER_WORK_ITEM, 1).bit_length() - 1, group, 64)
    finish(code, result)
    layout = {
        "ROWS": rows,
        "COUNT": count,
        "RUN": run_length(count // threads),
        "CHANNELS": channels_of(code.result),
        "CONTIGUOUS": int(x.rank - 1 in axes),
        "ELEMENT": pointer.load(f"{offset('row', kept, strides, pointer.item_stride)} + {within}"),
        "POSITION": f"{offset('row', kept, strides, x.size)} + {within}",
    }
    schedule = Schedule(
        ("rows", template),
        {"ROW_THREADS": threads},
        group,
        lambda items: ceil_div(items * rows * threads, group),
    )
    return code.kernel(layout | macros, lambda _: [schedule], 3 * ELEMENT_WORK * x.size)
