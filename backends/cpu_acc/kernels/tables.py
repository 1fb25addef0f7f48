"""Arrays that follow from a node and its sizes.

With fixed sizes they are constants. With symbolic ones they are computed for each new shape, and a
schedule names their functions.
"""

import numpy as np

from shoal.graph.ir import Array, Node
from shoal.graph.ops import AveragePool, Pad, Resize, Total


def resize_taps(node: Node, axis: int, *sizes: int) -> tuple[Array, Array]:
    """Positions and weights. `sizes` are the old ones of the resized axes, and then the new."""
    op, (x, _, *scales) = node.op, node.inputs
    assert isinstance(op, Resize)
    olds, news = sizes[: len(op.axes)], sizes[len(op.axes) :]
    shape = [olds[op.axes.index(at)] if at in op.axes else 0 for at in range(x.rank)]
    op = op.resolved(shape, np.array(news), *(tensor.constant for tensor in scales))
    old, new = shape[axis], news[op.axes.index(axis)]
    is_stored = x.dtype.kind != "f" and op.mode != "nearest"
    return op.stored_taps(x.dtype, old, new) if is_stored else op.taps(axis, old, new)


def resize_positions(node: Node, axis: int, *sizes: int) -> Array:
    return resize_taps(node, axis, *sizes)[0]


def resize_weights(node: Node, axis: int, *sizes: int) -> Array:
    weights = resize_taps(node, axis, *sizes)[1]
    return weights.astype(np.float32 if weights.dtype.kind == "f" else np.int32)


def pool_counts(node: Node, *sizes: int) -> Array:
    assert isinstance(node.op, AveragePool)
    return node.op.counts(sizes)


def mean_scaling(node: Node, count: int) -> Array:
    """A multiplier, and the shifts before and after it. ONNX's is the bits of a float."""
    assert isinstance(node.op, Total)
    if node.op.rounding == "float":
        return np.array([node.op.scale(node, count), 0, 0], np.float32).view(np.int32)
    multiplier, exponent = node.op.multiplier(node, count)
    return np.array([multiplier, max(exponent, 0), min(max(-exponent, 0), 31)], np.int32)


def padded_positions(node: Node, size: int, before: int, after: int) -> Array:
    assert isinstance(node.op, Pad)
    return np.pad(np.arange(size), (before, after), node.op.mode)
