"""Spectra in operators that backends have: pairs of floats, and dense layers."""

import numpy as np

from shoal.graph import ops
from shoal.graph.ir import Array, Node, Tensor
from shoal.graph.rewriter import Replacement, Rewriter, rule

_MOST_BINS = 4097  # for which a cepstrum's filters are written out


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


@rule(ops.MelCepstrum)
def spell_out_cepstrum(r: Rewriter, node: Node, op: ops.MelCepstrum) -> Replacement:
    (powers, rate), bins = node.inputs, node.inputs[0].shape[-1]
    if (
        rate.value is None
        or rate.size != 1
        or rate.value.item() <= 0
        or not 1 < (bins or 0) <= _MOST_BINS
    ):
        return None

    def times(x: Tensor, matrix: Array) -> Tensor:
        bias = r.full(0, x.dtype, matrix.shape[1])
        return r.apply(ops.Dense(), x, r.constant(np.ascontiguousarray(matrix.T), x.dtype), bias)

    energies = times(r.apply(ops.Sqrt(), powers), op.filters(bins or 0, rate.value.item()))
    return times(r.apply(ops.Log(), r.apply(ops.Clip(op.least_energy), energies)), op.cosines())


RULES = take_part_of_pairs, spell_out_cepstrum
