"""Spectra as pairs of floats, so that no backend needs a type for complex numbers."""

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Node, Tensor
from shoal.graph.rewriter import Replacement, Rewriter, rule


@rule(ops.ComplexPart)
def take_part_of_pairs(r: Rewriter, node: Node, op: ops.ComplexPart) -> Replacement:
    """It goes up through whatever only moves the numbers, to the transform that made them."""
    (x,) = node.inputs
    if transform := r.made_by(x, ops.RealFft2d):
        return _part(r, _pairs(r, *transform.inputs), op.part)
    mover = r.made_by(x, ops.View, ops.Transpose, ops.Slice, ops.Gather)
    return r.apply(mover.op, r.apply(op, mover.inputs[0]), *mover.inputs[1:]) if mover else None


def _pairs(r: Rewriter, x: Tensor, lengths: Tensor) -> Tensor:
    rows, columns = r.cut(lengths, 0, 0, 1), r.cut(lengths, 0, 1)
    signal = r.apply(ops.Unsqueeze((x.rank,)), r.cast(x, np.float32))
    pairs = r.apply(ops.Dft(x.rank - 1, onesided=True), signal, columns)
    is_one_row = x.shape[-2] == lengths.entries[0] == 1
    return pairs if is_one_row else r.apply(ops.Dft(x.rank - 2), pairs, rows)


def _part(r: Rewriter, pairs: Tensor, part: str) -> Tensor:
    last = pairs.rank - 1
    real, imaginary = (r.apply(ops.Squeeze((last,)), r.cut(pairs, last, n, n + 1)) for n in (0, 1))
    if part != "magnitude":
        return real if part == "real" else imaginary
    squares = (r.apply(ops.Square(), each) for each in (real, imaginary))
    return r.apply(ops.Sqrt(), r.apply(ops.Add(), *squares))


RULES = (take_part_of_pairs,)
