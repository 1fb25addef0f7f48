"""Operators that read or write by indices that are data."""

import math
from typing import Literal

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Op, Spec, Symbols, Tensor
from shoal.graph.ops.rules import like_input, new_symbols, per_input, per_output
from shoal.graph.ops.shapes import broadcast, common_dim, with_dim

__all__ = ["Gather", "GatherElements", "GatherNd", "OneHot", "ScatterElements", "ScatterNd"]


class Gather(Op):
    """Takes slices along `axis`; a negative index counts from the end.

    The first `batch_dims` axes of both inputs go together.
    """

    moves_data = True
    operations = per_output
    axis: int = 0
    batch_dims: int = 0

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        with_dim(x.shape, self.axis, None)
        picked = indices.shape[self.batch_dims :]
        return Spec((*x.shape[: self.axis], *picked, *x.shape[self.axis + 1 :]), x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        x, indices = map(known.of, node.inputs)
        return () if self.batch_dims else (*x[: self.axis], *indices, *x[self.axis + 1 :])

    def evaluate(self, node: Node, x: Array, indices: Array) -> Array:
        if not self.batch_dims:
            return np.take(x, indices, self.axis)
        shape = (
            *x.shape[: self.axis],
            *indices.shape[self.batch_dims :],
            *x.shape[self.axis + 1 :],
        )
        result = np.empty(shape, x.dtype)
        for batch in np.ndindex(*x.shape[: self.batch_dims]):
            result[batch] = np.take(x[batch], indices[batch], self.axis - self.batch_dims)
        return result


class GatherNd(Op):
    """The last axis of `indices` holds coordinates, after `batch_dims` axes that go together."""

    moves_data = True
    symbols = new_symbols
    operations = per_output
    batch_dims: int = 0

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        depth = indices.shape[-1]
        if depth is None or self.batch_dims + depth > x.rank:
            raise ValueError(f"{depth} coordinates do not fit")
        for pair in zip(x.shape[: self.batch_dims], indices.shape, strict=False):
            common_dim(*pair)
        return Spec((*indices.shape[:-1], *x.shape[self.batch_dims + depth :]), x.dtype)

    def evaluate(self, node: Node, x: Array, indices: Array) -> Array:
        batches, depth = math.prod(x.shape[: self.batch_dims]), indices.shape[-1]
        points = indices.reshape(batches, math.prod(indices.shape[self.batch_dims : -1]), depth)
        batch = np.broadcast_to(np.arange(batches)[:, None], points.shape[:2])
        picked = x.reshape(batches, *x.shape[self.batch_dims :])[batch, *np.moveaxis(points, 2, 0)]
        return np.reshape(picked, indices.shape[:-1] + x.shape[self.batch_dims + depth :])


class GatherElements(Op):
    """Each index replaces its own position's coordinate along `axis`."""

    moves_data = True
    symbols = new_symbols
    operations = per_output
    axis: int = 0

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        sizes = enumerate(zip(x.shape, indices.shape, strict=True))
        others = (pair for at, pair in sizes if at != self.axis)
        if any(has is not None and n is not None and n > has for has, n in others):
            raise ValueError("the indices are larger than the data along another axis")
        return Spec(indices.shape, x.dtype)

    def evaluate(self, node: Node, x: Array, indices: Array) -> Array:
        return np.asarray(x[_along(self.axis, indices)])


class Scatter(Op):
    """A copy of `x` with `updates` written at `indices`, or combined with what is there."""

    symbols = like_input
    operations = per_input
    reduction: Literal["none", "add", "mul", "max", "min"] = "none"

    def positions(self, indices: Array) -> tuple[Array, ...]:
        raise NotImplementedError

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def evaluate(self, node: Node, x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        if self.reduction == "none":
            result[self.positions(indices)] = updates
        else:
            combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
            combine[self.reduction].at(result, self.positions(indices), updates)
        return result


class ScatterNd(Scatter):
    """The inverse of `GatherNd`."""

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Spec:
        if indices.rank and (depth := indices.shape[-1]) is not None:
            wanted = (*indices.shape[:-1], *x.shape[int(depth) :])
            if depth > x.rank or len(broadcast(updates.shape, wanted)) > len(wanted):
                raise ValueError(f"updates of {list(updates.shape)} do not fit {list(wanted)}")
        return super().infer(x, indices, updates)

    def positions(self, indices: Array) -> tuple[Array, ...]:
        return tuple(np.moveaxis(indices, -1, 0))


class ScatterElements(Scatter):
    """The inverse of `GatherElements`."""

    axis: int = 0

    def positions(self, indices: Array) -> tuple[Array, ...]:
        return _along(self.axis, indices)


class OneHot(Op):
    """A new `axis` of size `depth`: `on` at each index, and `off` elsewhere.

    An index out of range gives `off` throughout. With `wraps`, negative ones count from the end.
    """

    shape_operands = (1,)
    symbols = new_symbols
    operations = per_output
    axis: int
    wraps: bool = False

    def infer(self, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Spec:
        shape = indices.shape
        return Spec((*shape[: self.axis], *depth.entries, *shape[self.axis :]), on.dtype)

    def evaluate(self, node: Node, indices: Array, depth: Array, on: Array, off: Array) -> Array:
        indices = indices.astype(np.int64)
        if self.wraps:
            indices = np.where(indices < 0, indices + depth.item(), indices)
        hits = np.moveaxis(indices[..., None] == np.arange(depth.item()), -1, self.axis)
        return np.where(hits, on.reshape(()), off.reshape(()))


def _along(axis: int, indices: Array) -> tuple[Array, ...]:
    grids = np.indices(indices.shape, sparse=True)
    return (*grids[:axis], indices, *grids[axis + 1 :])
