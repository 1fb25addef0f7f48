"""Lets dense layers and lookups read packed weights as they are. Other readers get floats."""

import numpy as np

from shoal.graph import ops
from shoal.graph.blockwise import Blocks
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops.blockwise import DequantizeBlocks, unpacked
from shoal.graph.rewriter import Replacement, Rewriter, rule
from shoal.graph.rewrites.matching import is_float, is_unclamped, stored_weights
from shoal.graph.weights import spilled


@rule(ops.Dense, ops.MatMul)
def multiply_blocks(r: Rewriter, node: Node, op: ops.Product) -> Replacement:
    x, weights, *bias = node.inputs
    if isinstance(op, ops.MatMul):
        turn = r.made_by(weights, ops.Transpose)
        if not turn or turn.op.permutation != (1, 0):
            return None
        (weights,) = turn.inputs
    source = r.made_by(weights, DequantizeBlocks)
    if not source or not is_float(node) or x.value is not None:
        return None
    y = r.apply(ops.BlockDense(**vars(source.op)), x, *source.inputs)
    if bias and (bias[0].value is None or bias[0].value.any()):
        y = r.apply(ops.Add(), y, *bias)
    return y if is_unclamped(op) else r.apply(ops.Clip(*op.clamp), y)


@rule(ops.Dense)
def pack_weights(r: Rewriter, node: Node, op: ops.Dense) -> Replacement:
    """Of a layer that is left with quantised weights and a float input."""
    x, weights, bias = node.inputs
    stored = stored_weights(r, weights)
    blocks = stored and Blocks.of_rows(stored.constant, stored.quantized)
    if not blocks or not blocks.can_pack or not is_float(node):
        return None
    return r.apply(op, x, blocks.add_to(r), bias)


@rule(ops.Gather)
def gather_blocks(r: Rewriter, node: Node, op: ops.Gather) -> Replacement:
    """Only the rows that are taken become floats. A table gives the integers of each byte."""
    table, indices = node.inputs
    source = r.made_by(table, DequantizeBlocks)
    if not source or op != ops.Gather() or indices.value is not None:
        return None

    def reshaped(x: Tensor, *tail: int) -> Tensor:
        return r.apply(ops.Reshape(zero_copies=True), x, r.sizes(*[0] * indices.rank, *tail))

    codes, scales, zeros = (r.apply(op, x, indices) if x.rank else x for x in source.inputs)
    blocks, block, depth = source.inputs[0].dims[1], source.op.block, source.op.depth
    fields = unpacked(np.arange(256, dtype=np.uint8)[:, None], source.op.bits)
    integers = r.apply(op, r.constant(fields, np.float32), r.cast(codes, np.int32))
    zeros = r.cast(reshaped(zeros, blocks, 1) if zeros.rank else zeros, np.float32)
    centred = r.apply(ops.Sub(), reshaped(integers, blocks, block), zeros)
    rows = reshaped(r.apply(ops.Mul(), centred, reshaped(scales, blocks, 1)), blocks * block)
    return r.cut(rows, indices.rank, 0, depth) if depth % block else rows


@rule(DequantizeBlocks)
def fold_blocks(r: Rewriter, node: Node, op: DequantizeBlocks) -> Replacement:
    return r.constant(spilled(op.weights(*(tensor.constant for tensor in node.inputs))))


RULES = (multiply_blocks, gather_blocks)
