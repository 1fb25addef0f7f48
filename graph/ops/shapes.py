"""Arithmetic on shapes with dynamic dimensions, for shape rules."""

import math
from collections.abc import Iterable
from itertools import zip_longest

from shoal.graph.ir import Dim, Shape
from shoal.graph.shapes.symbolic import example, is_symbolic, same


def common_dim(*dims: Dim) -> Dim:
    """The size of dimensions that must be equal."""
    sizes = sorted((dim for dim in dims if dim is not None), key=is_symbolic)
    if any(size != sizes[0] for size in sizes[1:]):
        raise ValueError(f"sizes {sorted(set(map(example, sizes)))} must be equal")
    return sizes[0] if sizes else None


def broadcast(*shapes: Shape) -> Shape:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(map(_stretched, columns))[::-1]


def _stretched(column: Iterable[Dim]) -> Dim:
    dims = [dim for dim in column if not same(dim, 1)]
    if len({example(dim) for dim in dims if dim is not None}) > 1:  # a symbol may be 1
        dims = [dim for dim in dims if dim is None or example(dim) != 1 or dim != 1]
    return common_dim(*dims) if dims else 1


def product(dims: Iterable[Dim]) -> Dim:
    dims = tuple(dims)
    return None if None in dims else math.prod(dim for dim in dims if dim is not None)


def total(dims: Iterable[Dim]) -> Dim:
    dims = tuple(dims)
    return None if None in dims else sum(dim for dim in dims if dim is not None)


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    if not 0 <= axis < len(shape):
        raise ValueError(f"there is no axis {axis}")
    return (*shape[:axis], dim, *shape[axis + 1 :])
