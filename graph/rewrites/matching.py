"""Questions that several rules ask about tensors."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from shoal.graph import ops
from shoal.graph.ir import Array, Node, Op, Tensor
from shoal.graph.ops.dynamic import DequantizeWeights
from shoal.graph.ops.numeric import NO_CLAMP
from shoal.graph.rewriter import Match, Rewriter

_MODERATE = 2**22  # adding a larger number, and taking it off again, is a way to round


def is_moderate(*constants: ArrayLike) -> bool:
    """Whether arithmetic with these may be reordered.

    Infinities and masks such as the lowest float may not: they are there to overflow, or to absorb
    what they are added to.
    """
    return all(
        np.min(values, initial=0) > -_MODERATE and np.max(values, initial=0) < _MODERATE
        for values in constants
    )


def is_float(node: Node) -> bool:
    return all(tensor.dtype == np.float32 for tensor in (node.inputs[0], *node.outputs))


def is_unclamped(op: Op) -> bool:
    return not isinstance(op, ops.Clamped) or op.clamp == NO_CLAMP


def plain(r: Rewriter, tensor: Tensor, *kinds: type[Op]) -> Match | None:
    """`made_by`, for a float node with no fused clamp."""
    node = r.made_by(tensor, *kinds)
    return node if node and is_float(node) and is_unclamped(node.op) else None


def either_order(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """The two inputs, and then swapped if their order does not matter."""
    a, b = node.inputs
    yield a, b
    if isinstance(node.op, ops.Add | ops.Mul | ops.Maximum | ops.Minimum):
        yield b, a


def number(tensor: Tensor, beside: Tensor) -> float | None:
    """The value of a constant with one element, which adds no axis to the other operand."""
    if tensor.value is None or tensor.size != 1 or tensor.rank > beside.rank or tensor.quantization:
        return None
    return float(tensor.value.item()) if tensor.dtype.kind in "fiu" else None


def stored_weights(r: Rewriter, tensor: Tensor) -> Tensor | None:
    """The quantised constant behind a float tensor."""
    node = r.made_by(tensor, DequantizeWeights)
    return node.inputs[0] if node else None


def is_fixed(r: Rewriter, tensor: Tensor) -> bool:
    return (stored_weights(r, tensor) or tensor).value is not None


def real_constant(r: Rewriter, tensor: Tensor) -> Array | None:
    """A constant's value in float64, which loses nothing of a quantised one."""
    if stored := stored_weights(r, tensor):
        scales, _ = stored.quantized.broadcast(stored.rank)
        return np.asarray(stored.quantized.centre(stored.constant) * scales.astype(np.float64))
    is_real = tensor.value is not None and tensor.dtype.kind == "f"
    return tensor.constant.astype(np.float64) if is_real else None


def per_channel(r: Rewriter, tensor: Tensor, beside: Tensor) -> Array | None:
    """A finite constant as one value for each position along the other operand's last axis."""
    channels = beside.shape[-1]
    if channels is None or tensor.rank > beside.rank or set(tensor.shape[:-1]) - {1}:
        return None
    value = real_constant(r, tensor)
    if value is None or value.size not in (1, channels) or not np.isfinite(value).all():
        return None
    return np.broadcast_to(value.ravel(), channels)
