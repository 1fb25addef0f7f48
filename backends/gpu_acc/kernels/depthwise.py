"""Depthwise convolutions over one or two axes."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from shoal.backends.gpu_acc.kernels.code import ELEMENT_WORK, ClCode, vector_type
from shoal.backends.gpu_acc.kernels.indexing import lanes_for, offset
from shoal.backends.gpu_acc.kernels.kernel import ClKernel, Schedule, ceil_div, flat
from shoal.backends.gpu_acc.kernels.sums import (
    Arithmetic,
    centred_weights,
    finish_sums,
    term,
    unit_of,
)
from shoal.graph.ir import Node
from shoal.graph.ops import Conv

MAX_TAPS = 49  # they are unrolled
_BLOCK_SIDES = (1, 2, 4)


def is_depthwise(node: Node) -> bool:
    """Other grouped convolutions are matrix products."""
    if not isinstance(node.op, Conv):
        return False
    channels, *kernel, depth = node.inputs[1].dims
    is_small = len(kernel) <= 2 and math.prod(kernel) <= MAX_TAPS
    return depth == 1 and channels == node.op.groups and is_small


def generate(code: ClCode) -> ClKernel:
    op, (x, weights, _) = code.node.op, code.node.inputs
    assert isinstance(op, Conv)
    window, (images, *sizes, channels) = op.window(weights.shape), x.dims
    axes = {
        "IN": _as_2d(sizes),
        "OUT": _as_2d(code.result.dims[1:-1]),
        "KERNEL": _as_2d(window.kernel),
        "STRIDE": _as_2d(window.strides),
        "DILATION": _as_2d(window.dilations),
        "BEFORE": _as_2d([before for before, _ in window.pads(sizes)], 0),
    }
    width = lanes_for(channels)
    are_halves = code.is_halved(x) and width == 4
    pointer = code.pointer(x, np.int16 if are_halves else None)
    taps = code.table(centred_weights(weights).reshape(channels, -1).T)
    finish_sums(code, width)
    macros = {
        **{
            f"{name}_{a}": n for name, pair in axes.items() for a, n in zip("HW", pair, strict=True)
        },
        **Arithmetic(unit_of(x), "halves" if are_halves else "plain").macros,
        "IMAGES": images,
        "CHANNELS": channels,
        "WIDTH": width,
        "VALUE": vector_type(unit_of(x), width),
        "IMAGE_START": offset("image", (images,), (x.size // images,), pointer.item_stride),
        "INPUT(index)": f"as_int2{pointer.load('index', 4)}"
        if are_halves
        else term(pointer, x, "index", width),
        "WEIGHT(index)": term(taps, None, "index", width),
    }
    target = code.target
    sides = [
        [side for side in _BLOCK_SIDES if side <= (size if dilation == 1 else 1)]
        for size, dilation in zip(axes["OUT"], axes["DILATION"], strict=True)
    ]

    def count(block: Sequence[int]) -> int:
        return images * channels // width * math.prod(map(ceil_div, axes["OUT"], block))

    def cost(block: Sequence[int], items: int) -> float:
        """The total number of loads. Too few work items count as enough to fill the device."""
        extents = zip(block, axes["STRIDE"], axes["KERNEL"], strict=True)
        loads = math.prod((side - 1) * stride + size for side, stride, size in extents)
        register_pressure = max(math.prod(block) / (8 if target.tiling == "tiles" else 4), 1) ** 2
        busy = max(items * count(block), 512 * target.units)
        return busy * (loads + math.prod(window.kernel)) * register_pressure

    def schedules(items: int) -> list[Schedule]:
        blocks = sorted(product(*sides), key=lambda block: cost(block, items))
        return [flat(("depthwise",), count(b), target, BLOCK_H=b[0], BLOCK_W=b[1]) for b in blocks]

    loads = code.result.size // width * math.prod(window.kernel)
    return code.kernel(macros, schedules, ELEMENT_WORK * loads)


def _as_2d(values: Sequence[int], neutral: int = 1) -> tuple[int, ...]:
    return (neutral, neutral, *values)[-2:]
