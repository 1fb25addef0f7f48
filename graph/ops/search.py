"""Operators that look for elements: the largest, those that are set, or the distinct ones."""

import numpy as np

from shoal.graph.ir import Array, DType, KnownSymbols, Node, Op, Spec, Symbols, Tensor
from shoal.graph.ops.rules import n_log_n, new_symbols, per_input, without
from shoal.graph.ops.shapes import with_dim

__all__ = ["NonZero", "TopK", "Unique"]

_INDEX = np.dtype(np.int64)


class TopK(Op):
    """The `k` extreme values along an axis, in order, and their indices. Ties keep their order."""

    shape_operands = (1,)
    axis: int
    largest: bool = True
    index_dtype: DType = _INDEX

    def infer(self, x: Tensor, k: Tensor) -> list[Spec]:
        (count,) = k.entries
        shape = with_dim(x.shape, self.axis, count)
        self._check(count, x.shape[self.axis])
        return [Spec(shape, x.dtype), Spec(shape, self.index_dtype)]

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), [self.axis])

    def operations(self, node: Node) -> int:
        return n_log_n(node.inputs[0], node.outputs[0].shape[self.axis])

    def evaluate(self, node: Node, x: Array, k: Array) -> list[Array]:
        size = x.shape[self.axis]
        self._check(k.item(), size)
        if self.largest:  # negating would wrap unsigned integers
            backward = np.argsort(np.flip(x, self.axis), self.axis, stable=True)
            order = size - 1 - np.flip(backward, self.axis)
        else:
            order = np.argsort(x, self.axis, stable=True)
        indices = np.take(order, np.arange(k.item()), self.axis)
        return [np.take_along_axis(x, indices, self.axis), indices]

    def _check(self, count: int | None, size: int | None) -> None:
        if count is not None and size is not None and not 0 <= count <= size:
            raise ValueError(f"cannot take the top {count} of {size}")


class NonZero(Op):
    """The coordinates `[count, rank]` of the elements that are not zero."""

    shape_operands = (0,)
    symbols = new_symbols
    operations = per_input

    def infer(self, x: Tensor) -> Spec:
        return Spec((None, x.rank), _INDEX)

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.argwhere(x)


class Unique(Op):
    """The distinct slices along an axis, sorted or in the order in which they appear.

    Then: where each first appears, which one each slice of the input is, and the count of each.
    """

    shape_operands = (0,)
    symbols = new_symbols
    axis: int = 0
    sort: bool = True

    def infer(self, x: Tensor) -> list[Spec]:
        values = Spec(with_dim(x.shape, self.axis, None), x.dtype)
        return [values, *(Spec((n,), _INDEX) for n in (None, x.shape[self.axis], None))]

    def operations(self, node: Node) -> int:
        return n_log_n(node.inputs[0], node.inputs[0].shape[self.axis])

    def evaluate(self, node: Node, x: Array) -> list[Array]:
        _, firsts, inverse, counts = np.unique(x, True, True, True, self.axis)
        order = np.arange(len(firsts)) if self.sort else np.argsort(firsts)
        values = np.take(x, firsts[order], self.axis)
        return [values, firsts[order], np.argsort(order)[inverse.ravel()], counts[order]]
