"""Matrix products. A rewrite makes `Dense` of those with constant weights."""

from collections import Counter

import numpy as np

from shoal.graph import ops
from shoal.graph.importers.onnx.converters.elementwise import activation as activation_op
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, converts
from shoal.graph.ir import Tensor

Labelled = tuple[Tensor, list[str]]  # a tensor, and the letter of each axis


@converts("MatMul")
def mat_mul(o: Operation, a: Tensor, b: Tensor) -> Tensor:
    if b.rank == 1:
        column = mat_mul(o, a, o.apply(ops.Unsqueeze((1,)), b))
        return o.apply(ops.Squeeze((column.rank - 1,)), column)
    if a.rank == 1:
        return o.apply(ops.Squeeze((b.rank - 2,)), mat_mul(o, o.with_rank(a, 2), b))
    return o.apply(ops.MatMul(), a, b)


@converts("Gemm")
@converts("FusedGemm", "FusedMatMul", domain=MICROSOFT)
def gemm(
    o: Operation,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Tensor:
    def oriented(x: Tensor, rows_first: int, is_transposed: int) -> Tensor:
        x = o.move_axis(x, 0, -2) if rows_first else x
        return o.move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    def scaled(x: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return x
        return o.compute(ops.Mul(), o.cast(x, np.float64) if x.dtype.kind in "iu" else x, factor)

    if o.call.kind == "Gemm" and o.call.opset < 29:  # ONNX Runtime takes a vector for a row
        a = o.with_rank(a, 2)
    y = scaled(
        mat_mul(o, oriented(a, transbatcha, transa), oriented(b, transbatchb, transb)), alpha
    )
    if c and beta:
        c = scaled(c, beta)
        common = np.promote_types(y.dtype, c.dtype)
        y = o.apply(ops.Add(), o.cast(y, common), o.cast(c, common))
    if activation:
        given = (p for p in (activation_alpha, activation_beta) if p is not None)
        y = o.apply(activation_op(activation, *given), y)
    return o.cast(y, a.dtype)


@converts("Det")
def determinant(o: Operation, x: Tensor) -> Tensor:
    return o.apply(ops.Determinant(), x)


@converts("Einsum")
def einsum(o: Operation, *inputs: Tensor, equation: str) -> Tensor:
    """Operands are multiplied from left to right, each pair as one matrix product."""
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = [
        (x, _letters(term, x.rank)) for x, term in zip(inputs, sources.split(","), strict=True)
    ]
    counts = Counter(letter for _, letters in terms for letter in letters)
    spread = [letter for letter in counts if len(letter) > 1]
    if not arrow:
        target = "..." + "".join(sorted(c for c in counts if counts[c] == 1 and c not in spread))
    wanted = _letters(target, len(target.replace("...", "")) + len(spread) * ("..." in target))
    result, *rest = (_without_repeats(o, *term) for term in terms)
    while rest:
        other, *rest = rest
        later = {*wanted, *(letter for _, letters in rest for letter in letters)}
        left = _summed(o, result, later.union(other[1]))
        result = _product(o, left, _summed(o, other, later.union(left[1])), later)
    x, letters = _summed(o, result, set(wanted))
    return o.transpose(x, [letters.index(letter) for letter in wanted])


def _letters(term: str, rank: int) -> list[str]:
    """The axes behind an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    hidden = range(len(before + after) - rank, 0) if dots else ()
    letters = [*before, *map(str, hidden), *after]
    if len(letters) != rank:
        raise ValueError(f"{term!r} does not fit {rank} axes")
    return letters


def _without_repeats(o: Operation, x: Tensor, letters: list[str]) -> Labelled:
    """Takes the diagonal of any two axes with one letter."""
    for second, letter in enumerate(letters):
        if (first := letters.index(letter)) < second:
            others = [axis for axis in range(x.rank) if axis not in (first, second)]
            steps = o.apply(ops.Unsqueeze((1,)), o.count_up_to(o.size(x, first)))
            points = o.apply(ops.Concat(1), steps, steps)
            x = o.apply(ops.GatherNd(), o.transpose(x, [first, second, *others]), points)
            return _without_repeats(o, x, [letter, *(letters[axis] for axis in others)])
    return x, letters


def _summed(o: Operation, term: Labelled, kept: set[str]) -> Labelled:
    x, letters = term
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in kept)
    return o.apply(ops.Sum(axes), x) if axes else x, [c for c in letters if c in kept]


def _product(o: Operation, a: Labelled, b: Labelled, kept: set[str]) -> Labelled:
    batch = [letter for letter in a[1] if letter in b[1] and letter in kept]
    inner = [letter for letter in a[1] if letter in b[1] and letter not in kept]
    rows, columns = ([c for c in x[1] if c not in y[1]] for x, y in ((a, b), (b, a)))

    def axes(term: Labelled, letters: list[str]) -> list[int]:
        return [term[1].index(letter) for letter in letters]

    def matrices(term: Labelled, *sides: list[str]) -> Tensor:
        x = o.transpose(term[0], axes(term, batch + sides[0] + sides[1]))
        sizes = (o.size(term[0], *axes(term, side)) for side in sides)
        return o.reshape(x, o.shape(x, range(len(batch))), *sizes)

    y = o.apply(ops.MatMul(), matrices(a, rows, inner), matrices(b, inner, columns))
    sizes = (
        o.shape(y, range(len(batch))),
        o.shape(a[0], axes(a, rows)),
        o.shape(b[0], axes(b, columns)),
    )
    return o.reshape(y, *sizes), batch + rows + columns
