"""TensorFlow's lists of tensors, in which its loops gather their results."""

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Node, Op, Tensor
from shoal.graph.rewriter import Match, Replacement, Rewriter, rule
from shoal.graph.rewrites.matching import is_unclamped

Entry = tuple[str | None, int]  # a number, added to the named scalar if there is one

_FAR_END = 10**9


@rule(ops.Concat)
def set_item(r: Rewriter, node: Node, op: ops.Concat) -> Replacement:
    """TFLite joins what lies before the item, the item, and what lies after it.

    As a scatter, it plainly keeps the list's shape.
    """
    if op.axis or len(node.inputs) != 3 or node.inputs[1].shape[0] != 1:
        return None
    before, after = (r.made_by(node.inputs[at], ops.Slice) for at in (0, 2))
    if not before or not after or before.inputs[0] is not after.inputs[0]:
        return None
    scalars: dict[str, Tensor] = {}
    head, tail = (_rows(r, part, scalars) for part in (before, after))
    if not head or not tail or len(scalars) > 1 or not (index := head[1][0]):
        return None
    if (*head, tail[0]) != ((None, 0), (index, 0), (index, 1)) or not _is_end(tail[1]):
        return None
    place = r.reshape(scalars[index], 1, 1)
    return r.apply(
        ops.ScatterNd(),
        before.inputs[0],
        place,
        node.inputs[1],
        quantization=node.output.quantization,
    )


def _rows(r: Rewriter, cut: Match, scalars: dict[str, Tensor]) -> tuple[Entry, Entry] | None:
    """The start and the end of a slice that cuts nothing but the first axis."""
    _, starts, ends, steps = cut.inputs
    if cut.op.axes[0] or set(steps.entries) != {1}:
        return None
    first, *others = zip(_entries(r, starts, scalars), _entries(r, ends, scalars), strict=True)
    return first if all(start == (None, 0) and _is_end(end) for start, end in others) else None


def _is_end(entry: Entry) -> bool:
    return entry[0] is None and entry[1] >= _FAR_END


def _entries(r: Rewriter, sizes: Tensor, scalars: dict[str, Tensor]) -> list[Entry]:
    """Of a list of integers. `scalars` collects the tensors that they name."""
    if sizes.value is not None:
        return [(None, int(number)) for number in sizes.value.ravel()]
    node = r.made_by(sizes, ops.View, ops.Cast, ops.Concat, ops.Add, ops.Equal, ops.Select)
    is_exact = node and is_unclamped(node.op) and node.op != ops.Cast(np.dtype(bool))
    if node and is_exact and all(_is_list(tensor) for tensor in node.inputs):
        count = 1 if isinstance(node.op, ops.View) else len(node.inputs)
        lists = [_entries(r, tensor, scalars) for tensor in node.inputs[:count]]
        if isinstance(node.op, ops.View | ops.Cast | ops.Concat):
            return [entry for each in lists for entry in each]
        rows = zip(*(each * (sizes.size // len(each)) for each in lists), strict=True)
        found = [_combined(node.op, *row) for row in rows]
        if None not in found:
            return list(filter(None, found))
    scalars[sizes.name] = sizes
    return [(sizes.name if sizes.size == 1 else "", 0)] * sizes.size


def _is_list(tensor: Tensor) -> bool:
    is_plain = tensor.dtype in (np.bool_, np.int32, np.int64) and not tensor.quantization
    return is_plain and tensor.rank <= 1 and tensor.is_static and tensor.size > 0


def _combined(op: Op, first: Entry, second: Entry, *more: Entry) -> Entry | None:
    (a, m), (b, n) = first, second
    if isinstance(op, ops.Select):
        return (second if m else more[0]) if a is None else None
    if isinstance(op, ops.Add):
        return (b if a is None else a, m + n) if None in (a, b) else None
    # A size of -1 means "to the end". An index into a list is never that.
    return (None, int(a is None and m == n)) if b is None and (a is None or n < 0 <= m) else None
