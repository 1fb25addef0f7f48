"""Examples of searches, and of other operators whose shapes depend on the data."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.conformance.case import FLOAT, Case, CaseBuilder, each
from shoal.graph import ops
from shoal.graph.ir import Tensor


def examples() -> Iterator[Case]:
    yield from each("top_k/both_ends", FLOAT, _top_k)
    yield from each("non_zero/mask", FLOAT, _non_zero)
    yield from each("unique/rows", FLOAT, _unique)
    yield from each("range/steps", FLOAT, _range)
    yield from each("shape_of/found", FLOAT, lambda s: s.op(ops.ShapeOf(), _non_zero(s)))
    yield from each("noise/shape", FLOAT, _noise)


def _top_k(s: CaseBuilder) -> list[Tensor]:
    largest = s.apply_many(ops.TopK(1), s.data((3, 37)), s.sizes(5))
    ties = s.integers((9, 4), 0, 3)
    return largest + s.apply_many(ops.TopK(0, largest=False), ties, s.sizes(4))


def _non_zero(s: CaseBuilder) -> Tensor:
    return s.op(ops.NonZero(), s.integers((4, 9), 0, 2, bool))


def _unique(s: CaseBuilder) -> list[Tensor]:
    x = s.integers((20, 2), 0, 3)
    return s.apply_many(ops.Unique(), x) + s.apply_many(ops.Unique(sort=False), x)


def _range(s: CaseBuilder) -> Tensor:
    return s.op(ops.Range(), s.integers((), -9, 0), s.integers((), 5, 30), s.constant(3, np.int32))


def _noise(s: CaseBuilder) -> Tensor:
    return s.op(ops.Noise(7, s.dtype), s.integers((2,), 2, 6, np.int64))
