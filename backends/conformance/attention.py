"""Attention, with each form of mask."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.conformance.case import FLOAT, Case, CaseBuilder, Dims, Drawing, each, on_data
from shoal.graph import ops
from shoal.graph.ir import Tensor


def examples() -> Iterator[Case]:
    plain = ops.Attention(scale=0.25)
    drawings = {
        "plain": on_data(plain, (2, 3, 21, 16), (2, 3, 53, 16), (2, 3, 53, 24)),
        "one-head": on_data(plain, (70, 5), (9, 5), (9, 7)),
        "grouped": on_data(plain, (2, 6, 9, 8), (2, 2, 13, 8), (2, 2, 13, 8)),
        "one-query": on_data(plain, (2, 6, 1, 20), (2, 2, 75, 20), (1, 2, 75, 36), (2, 1, 1, 75)),
        "added-mask": on_data(plain, (2, 3, 19, 8), (2, 3, 35, 8), (2, 3, 35, 8), (3, 19, 35)),
        "softcap": on_data(ops.Attention(softcap=3.0), *[(1, 2, 11, 8)] * 3),
        "key-mask": _masked(ops.Attention(fill=-1e4), 18, (2, 1, 1, 23)),
        "masked-rows": _masked(ops.Attention(zero_rows="masked"), 18, (18, 1)),
        "nan-rows": _masked(ops.Attention(zero_rows="nan"), 2, (2, 1, 2, 1)),
        "causal": _causal,
    }
    for name, drawing in drawings.items():
        yield from each(f"attention/{name}", FLOAT, drawing)
    yield from each("update_cache/ragged", FLOAT, _update_cache)


def _update_cache(b: CaseBuilder) -> Tensor:
    past, new = b.data((3, 2, 5, 20)), b.data((3, 2, 2, 20))
    return b.apply(ops.UpdateCache(), past, new, b.integers((3,), 0, 6), b.sizes(7))


def _masked(op: ops.Attention, queries: int, mask: Dims) -> Drawing:
    def draw(b: CaseBuilder) -> Tensor:
        q, k, v = (b.data((2, 2, length, 8)) for length in (queries, 23, 23))
        return b.apply(op, q, k, v, b.integers(mask, 0, 2, np.bool_))

    return draw


def _causal(b: CaseBuilder) -> Tensor:
    """As models have it, with the heads of a position side by side, and a bias before the mask."""
    heads = ops.Transpose((0, 2, 1, 3))
    q, k, v = (b.apply(heads, b.data((1, 37, 2, 16))) for _ in range(3))
    masks = b.fixed((2, 1, 37)), b.constant(np.tri(37, dtype=bool))
    return b.apply(heads, b.apply(ops.Attention(scale=0.25), q, k, v, *masks))
