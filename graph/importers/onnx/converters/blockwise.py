"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.converters.quantization import dequantize
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, axis_of, converts
from shoal.graph.ir import Tensor
from shoal.graph.ops.blockwise import DequantizeBlocks

_INT8_ACCURACY = 4


@converts("MatMulNBits", domain=MICROSOFT)
def mat_mul_n_bits(
    o: Operation,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    if groups or weight_prepacked or bits not in (2, 4, 8):
        raise UnsupportedUse("only plain blocks in order, of 2, 4 or 8 bits, are supported")
    blocks = -(-k // block_size)
    scales = o.reshape(scales, n, blocks)
    zeros = _zeros(o, zeros and o.reshape(zeros, n, -1), bits, blocks)
    if x.dtype == np.float32 and _are_constant(codes, scales, zeros):
        op = ops.BlockDense(bits, block_size, k, rounds_input=accuracy_level == _INT8_ACCURACY)
        y = o.apply(op, x, o.reshape(codes, n, blocks, -1), o.cast(scales, np.float32), zeros)
        return o.apply(ops.Add(), y, bias) if bias else y
    weights = _dequantized(
        o, _unpacked(o, o.reshape(codes, n, -1), bits, k), scales, zeros, 1, block_size
    )
    return o.apply(ops.Dense(), x, weights, bias or o.full(0, x.dtype, n))


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    o: Operation,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """A table of bytes is packed along its last axis. One of 4-bit integers is not."""
    if "int" not in table.dtype.name or bits not in (2, 4, 8) or not block_size:
        raise UnsupportedUse("only blocks of integers of 2, 4 or 8 bits are supported")
    axis = axis_of(quantize_axis, table.rank)
    if table.dtype == np.uint8:
        length = table.dims[-1] * 8 // bits
        zeros = _zeros(o, zeros, bits, scales.dims[-1])
        is_plain = (table.rank, axis, length % block_size) == (2, 1, 0)
        if is_plain and _are_constant(table, scales, zeros):
            codes, op = (
                o.reshape(table, *scales.dims, -1),
                DequantizeBlocks(bits, block_size, length),
            )
            real = o.apply(op, codes, o.cast(scales, np.float32), zeros)
        else:
            real = _dequantized(
                o, _unpacked(o, table, bits, length), scales, zeros, axis, block_size
            )
    else:
        real = dequantize(o, table, scales, zeros, axis, block_size)
    return o.apply(ops.Gather(axis_of(gather_axis, table.rank)), real, indices)


def _are_constant(*tensors: Tensor) -> bool:
    return all(tensor.value is not None for tensor in tensors)


def _zeros(o: Operation, zeros: Tensor | None, bits: int, length: int) -> Tensor:
    """One for each block, or else the middle of the range."""
    if not zeros:
        return o.constant(2 ** (bits - 1), np.uint8)
    return (
        _unpacked(o, zeros, bits, length) if zeros.dtype == np.uint8 else o.cast(zeros, np.float32)
    )


def _unpacked(o: Operation, rows: Tensor, bits: int, length: int) -> Tensor:
    """Along the last axis, low bits first."""
    shifts = o.constant(range(0, 8, bits), np.uint8)
    fields = o.apply(ops.ShiftRight(), o.apply(ops.Unsqueeze((rows.rank,)), rows), shifts)
    integers = o.reshape_tail(o.compute(ops.BitAnd(), fields, 2**bits - 1), rows.rank - 1, -1)
    return o.cut(integers, rows.rank - 1, 0, length)


def _dequantized(
    o: Operation, integers: Tensor, scales: Tensor, zeros: Tensor, axis: int, block: int
) -> Tensor:
    zeros = o.apply(ops.BroadcastTo(), zeros, o.shape(scales))
    return dequantize(o, integers, scales, zeros, axis, block)
