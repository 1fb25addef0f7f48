"""Lowers attention to `attention.cl`. Without matrix instructions, its parts are run instead."""

import math

import numpy as np

from shoal.backends.gpu_acc.kernels.code import ELEMENT_WORK, ClCode, literal
from shoal.backends.gpu_acc.kernels.elementwise import ON_FLOATS, finish
from shoal.backends.gpu_acc.kernels.indexing import broadcast_strides, offset
from shoal.backends.gpu_acc.kernels.kernel import ClKernel, Schedule, ceil_div
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph import ops
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops.attention import group_size

MAX_DEPTH = 128  # a query and its sums stay in registers
_GROUP = 128  # four warps

# Whether a row gets weights of zero, from the sum of its exponentials.
_IS_ZERO = {"none": "0", "masked": "(total == 0)", "nan": "!(total > 0)"}


def is_fused(node: Node, target: GpuTarget) -> bool:
    q, k, v, *masks = node.inputs
    has_quads = all(t.dims[-1] % 4 == 0 and t.dims[-1] <= MAX_DEPTH for t in (q, v))
    are_plain = all(t.dtype in (np.float32, bool) and not t.quantization for t in (q, k, v, *masks))
    return target.mma and has_quads and are_plain


def generate(code: ClCode) -> ClKernel:
    op, (q, k, v, *masks) = code.node.op, code.node.inputs
    assert isinstance(op, ops.Attention)
    *leading, queries, columns = code.result.dims
    keys, depth = k.dims[-2:]
    are_halves = all(code.is_halved(code.strided(tensor).source) for tensor in (q, k, v))
    parts = 1 if are_halves else 3

    def read(tensor: Tensor) -> str:
        layout = code.strided(tensor)
        pointer = code.pointer(layout.source, np.int16 if are_halves else None)
        *strides, pitch, _ = layout.strides
        sharing = group_size(q.dims, tensor.dims)  # heads that read the same keys
        dims = (*leading[:-1], leading[-1] // sharing, sharing) if leading else (1,)
        start = offset("matrix", dims, (*strides, 0), pointer.item_stride)
        four = pointer.load(f"{layout.origin} + {start} + (row) * {pitch} + (column)", 4)
        return f"as_int2{four}" if are_halves else four

    score = f"score * {literal(op.scale / (op.softcap or 1))}"
    if op.softcap:
        score = f"{ON_FLOATS[ops.Tanh].format(score)} * {literal(op.softcap)}"
    for mask in masks:
        pointer = code.pointer(mask)
        *strides, by_row, by_key = broadcast_strides(mask.dims, q.rank)
        start = offset("matrix", leading, strides, pointer.item_stride)
        entry = pointer.load(f"{start} + row * {by_row} + key * {by_key}")
        is_added = mask.dtype != bool
        score = f"({score} + {entry})" if is_added else f"({entry} ? {score} : {literal(op.fill)})"

    macros = {
        "QUERIES": queries,
        "KEYS": keys,
        "DEPTH": depth,
        "COLUMNS": columns,
        "PARTS": parts,
        "STORED4": "int2" if are_halves else "float4",
        "QUERY(row, column)": read(q),
        "KEY(row, column)": read(k),
        "VALUE(row, column)": read(v),
        "ADJUSTED(score)": score,
        "IS_ZERO(total)": _IS_ZERO[op.zero_rows],
    }
    finish(code, code.split("float", "value", 4))
    matrices = math.prod(leading)
    key_bytes = 32 * parts * (ceil_div(depth, 16) + ceil_div(columns, 16))
    steps = [step for step in (64, 32, 16) if step * key_bytes < code.target.local_bytes]

    # Longer steps take more registers than they save barriers, unless one step is all.
    steps.sort(key=lambda step: (step < keys, abs(step - 32)))
    tiles, templates = matrices * ceil_div(queries, _GROUP // 2), ("fragments", "attention")
    schedules = [
        Schedule(templates, {"STEP": n}, _GROUP, lambda items: items * tiles) for n in steps
    ]
    scores = matrices * queries * keys
    return code.kernel(macros, lambda _: schedules, scores * (depth + columns + ELEMENT_WORK))
