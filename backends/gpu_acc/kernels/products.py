"""Lowers convolutions, fully connected layers and matrix products to `product.cl`."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from shoal.backends.compiler.operands import BYTES, are_constant_when_bound, are_quantized_bytes
from shoal.backends.gpu_acc.kernels import depthwise, tiling
from shoal.backends.gpu_acc.kernels.code import ClCode, ClPointer
from shoal.backends.gpu_acc.kernels.indexing import lanes_for, offset
from shoal.backends.gpu_acc.kernels.kernel import ClKernel, Macros
from shoal.backends.gpu_acc.kernels.sums import (
    Arithmetic,
    Operands,
    centred_weights,
    finish_sums,
    term,
    unit_of,
)
from shoal.backends.gpu_acc.kernels.windows import SlidingWindow
from shoal.backends.gpu_acc.storage import HALF
from shoal.graph.ir import Array, Node, Shape, Tensor
from shoal.graph.ops import Conv, ConvTranspose, Dense, MatMul, Product
from shoal.graph.ops.linear import DEEPEST_SUM
from shoal.graph.ops.window import Window

KINDS = (Conv, ConvTranspose, Dense, MatMul)

Finish = Callable[[ClCode, int, Array | None], None]


class _Operand(NamedTuple):
    """One side of a product, as C expressions."""

    at: str  # an index, of `row` and `k`, or of `k` and `column`
    load: Callable[[str], str]  # from an index

    @property
    def element(self) -> str:
        return self.load(self.at)


def refusal(node: Node) -> str | None:
    op, (x, weights, *bias) = node.op, node.inputs
    assert isinstance(op, Product)
    if not isinstance(op, MatMul) and not are_constant_when_bound(weights, *bias):
        return "its weights and bias must be constants"
    if not x.quantization:
        is_single = x.dtype == weights.dtype == np.float32
        return None if is_single else "its products are of float32, or quantised"
    is_8_bit = are_quantized_bytes(x) and weights.dtype in BYTES and weights.quantization
    has_result = are_quantized_bytes(node.output) or node.output.dtype == np.float32
    if not is_8_bit or not has_result or op.rounding == "wide":
        return "its quantised products are of 8 bits by 8 bits"
    if not _has_fixed_weights(node) and not are_quantized_bytes(weights):
        return "only a constant matrix may have a scale for each column"
    depth = x.shape[-1:] if isinstance(op, MatMul) else weights.shape[1:]
    return None if op.rounding == "double" else depth_refusal(depth)  # that rule itself wraps


def depth_refusal(depth: Shape) -> str | None:
    is_deep = math.prod(dim or 1 for dim in depth) > DEEPEST_SUM
    return f"a sum of over {DEEPEST_SUM} products may not fit 32 bits" if is_deep else None


def generate(code: ClCode) -> ClKernel:
    if depthwise.is_depthwise(code.node):
        return depthwise.generate(code)
    x, weights, *_ = code.node.inputs
    return layer(code, x, weights) if _has_fixed_weights(code.node) else _matrices(code)


def _has_fixed_weights(node: Node) -> bool:
    weights = node.inputs[1]
    return not isinstance(node.op, MatMul) or (
        are_constant_when_bound(weights) and weights.rank == 2
    )


def layer(code: ClCode, x: Tensor, weights: Tensor, finish: Finish = finish_sums) -> ClKernel:
    """Each group is a matrix product, whose rows are the output pixels of the whole batch."""
    op = code.node.op
    groups, channels = getattr(op, "groups", 1), code.node.output.dims[-1]
    rows, columns = code.node.output.size // channels, channels // groups
    # Four bytes that are neighbours in depth count as one unit, for the dot product instruction.
    is_packed = x.dtype in BYTES and x.dims[-1] // groups % 4 == 0 and _has_one_zero(weights)
    values = centred_weights(weights, code.is_halved(x))
    are_halves = values.dtype == HALF and code.target.reads_halves
    pointer = code.pointer(x, np.int32 if is_packed else np.int16 if are_halves else None)
    pitch = x.dims[-1] // (4 if is_packed else 1)
    sliding = _sliding_window(code.node, pitch, pitch // groups, pointer.item_stride)
    access = (sliding.backward if isinstance(op, ConvTranspose) else sliding.forward)("row", "k")
    index, width = f"{access.element} + matrix * {sliding.depth}", lanes_for(sliding.depth)

    values = values.T if isinstance(op, MatMul) else values.reshape(channels, -1)
    if is_packed:
        (x_zero, x_flip), (right_zero, _) = _signed_zero(x), _signed_zero(weights)
        correction = -x_zero * values.sum(1, dtype=np.int64)
        values = np.ascontiguousarray(values + right_zero, np.int8).view(np.int32)
        left = _Operand(index, lambda at: f"({pointer.load(at, width)} ^ {_repeated(x_flip)})")
        padding = _repeated(x_zero)
    else:
        left = _Operand(index, _loader(pointer, x, width, are_halves))
        padding, right_zero, correction = "0", 0, None
        values = values.view(np.int16) if are_halves else values
    depth, packed = values.shape[1], _depth_major(values, groups)
    place = f"(matrix * {depth} + (k)) * {packed.shape[-1]} + (column)"
    right = _Operand(place, _loader(code.table(packed), None, 4, are_halves))

    finish(code, lanes_for(columns), correction)
    macros = {
        "MATRICES": groups,
        "ONE_MATRIX": int(groups == 1),
        "ROWS": f"(items * {rows})",
        "LEFT(row, k)": left.element,
        "LEFT_WIDTH": width,
        "INSIDE(row, k)": access.inside,
        "PADDING": padding,
        "RIGHT(k, column)": right.element,
        "RIGHT_WIDTH": 4,
        "RIGHT_ZERO": f"({right_zero})",
        "FIRST_CHANNEL": f"matrix * {columns}",
        "ROW_START(row)": f"(row) * {channels}",
    }
    operands: Operands = "packed bytes" if is_packed else "halves" if are_halves else "plain"
    max_block = _max_block(code, operands, access.reads_padding, right_zero != 0)
    gemm = tiling.GemmShape(rows, columns, depth, groups, stacks_rows=True, max_block=max_block)
    steps = _stepping(left, sliding.depth, right, packed.shape[-1])
    return _kernel(code, gemm, Arithmetic(unit_of(x), operands), macros, steps)


def _max_block(
    code: ClCode, operands: Operands, has_padding: bool, has_row_sums: bool
) -> tuple[int, int]:
    """The largest for which Mesa does not spill the 64 registers of a Mali-G610."""
    if operands == "packed bytes" and code.target.dot == "none":
        return 2, 1  # each word becomes four floats
    if has_row_sums and code.epilogue:
        return 2, 1
    return (2, 2) if has_padding or has_row_sums else (4, 1)


def _matrices(code: ClCode) -> ClKernel:
    """Both sides are tensors, so each item has products of its own."""
    a, b = code.node.inputs
    *leading, rows, columns = code.node.output.dims
    depth, count = a.dims[-1], math.prod(leading)
    are_halves = code.target.reads_halves and all(
        code.is_halved(code.strided(t).source) for t in (a, b)
    )

    def read(tensor: Tensor, row: str, column: str) -> _Operand:
        layout, width = code.strided(tensor), lanes_for(tensor.dims[-1])
        pointer = code.pointer(layout.source, np.int16 if are_halves else None)
        *strides, pitch, _ = layout.broadcast(len(leading) + 2)
        start = offset("matrix", leading, strides, pointer.item_stride)
        index = f"{layout.origin} + {start} + ({row}) * {pitch} + ({column})"
        return _Operand(index, _loader(pointer, tensor, width, are_halves))

    finish_sums(code, lanes_for(columns))
    left, right = read(a, "row", "k"), read(b, "k", "column")
    macros = {
        "MATRICES": f"(items * {count})",
        "ONE_MATRIX": 0,
        "ROWS": rows,
        "LEFT(row, k)": left.element,
        "LEFT_WIDTH": lanes_for(depth),
        "INSIDE(row, k)": 1,
        "PADDING": 0,
        "RIGHT(k, column)": right.element,
        "RIGHT_WIDTH": lanes_for(columns),
        "RIGHT_ZERO": 0,
        "FIRST_CHANNEL": 0,
        "ROW_START(row)": f"(matrix * {rows} + (row)) * {columns}",
    }
    gemm = tiling.GemmShape(rows, columns, depth, count, stacks_rows=False)
    method = Arithmetic(unit_of(a), "halves" if are_halves else "plain")
    steps = _stepping(left, depth, right, code.strided(b).strides[-2])
    return _kernel(code, gemm, method, macros, steps)


def _stepping(left: _Operand, span: int, right: _Operand, pitch: int) -> Macros:
    """What `blocks.cl` needs to find an index once, and then step through the depth from it."""
    return {
        "LEFT_INDEX(row, k)": f"({left.at})",
        "LEFT_AT(index)": left.load("index"),
        "RIGHT_INDEX(k, column)": f"({right.at})",
        "RIGHT_AT(index)": right.load("index"),
        "SPAN": span,
        "RIGHT_PITCH": pitch,
    }


def _loader(
    pointer: ClPointer, tensor: Tensor | None, width: int, are_halves: bool
) -> Callable[[str], str]:
    """Halves are loaded as they are stored."""
    return lambda at: pointer.load(at, width) if are_halves else term(pointer, tensor, at, width)


def _kernel(
    code: ClCode, gemm: tiling.GemmShape, method: Arithmetic, macros: Macros, steps: Macros
) -> ClKernel:
    sizes, parts = {"COLUMNS": gemm.columns, "DEPTH": gemm.depth}, method.parts(code.target)
    return code.kernel(
        {**sizes, **method.macros, **macros, **({"PARTS": parts} if parts else {})},
        partial(tiling.schedules, gemm._replace(parts=parts), code.target),
        code.result.size * gemm.depth * (4 if method.operands == "packed bytes" else 1),
        **method.device_macros(code.target),
        **steps,
    )


def _sliding_window(node: Node, pitch: int, depth: int, item_stride: int) -> SlidingWindow:
    """A fully connected layer is a convolution with no spatial axes."""
    op, (x, weights, *_) = node.op, node.inputs
    if not isinstance(op, Conv | ConvTranspose):
        rows = math.prod(x.dims[:-1])
        return SlidingWindow(Window(()), (), (rows, pitch), (rows,), depth, item_stride)
    window = op.window(weights.shape)
    pads = op.cuts(window) if isinstance(op, ConvTranspose) else window.pads(x.dims[1:-1])
    return SlidingWindow(
        window, pads, (*x.dims[:-1], pitch), node.output.dims[:-1], depth, item_stride
    )


def _depth_major(weights: Array, groups: int) -> Array:
    """From `[channels, depth]` to `[groups, depth, columns]`, with whole quads of columns."""
    turned = weights.reshape(groups, -1, weights.shape[1]).swapaxes(1, 2)
    return np.pad(turned, [(0, 0), (0, 0), (0, -turned.shape[2] % 4)])


def _has_one_zero(weights: Tensor) -> bool:
    return len(set(weights.quantized.zero_points)) == 1


def _signed_zero(tensor: Tensor) -> tuple[int, int]:
    """The zero point of the bytes as signed ones, and the bit that is flipped to make them so."""
    flip = 128 if tensor.dtype == np.uint8 else 0
    return tensor.quantized.zero_point - flip, flip


def _repeated(byte: int) -> str:
    """A word of four such bytes."""
    return f"(int){(byte & 0xFF) * 0x01010101:#x}u"
