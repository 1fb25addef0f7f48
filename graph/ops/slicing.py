"""Operators that cut tensors apart, join them, or add borders."""

from typing import Literal

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Op, Spec, Symbols, Tensor
from shoal.graph.ops.rules import new_symbols, per_output, without
from shoal.graph.ops.shapes import common_dim, total, with_dim
from shoal.graph.ops.window import bordered
from shoal.graph.shapes.symbolic import is_symbolic

__all__ = ["Concat", "Pad", "Slice", "Split"]


class Concat(Op):
    """Importers first bring quantised inputs to the output's quantisation."""

    moves_data = True
    operations = per_output
    axis: int

    def infer(self, *parts: Tensor) -> Spec:
        columns = zip(*(with_dim(part.shape, self.axis, None) for part in parts), strict=True)
        shape = tuple(common_dim(*column) for column in columns)
        length = total(part.shape[self.axis] for part in parts)
        return Spec(with_dim(shape, self.axis, length), parts[0].dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), [self.axis])

    def evaluate(self, node: Node, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


class Split(Op):
    """Cuts an axis into parts of the given sizes."""

    moves_data = True
    shape_operands = (1,)
    operations = per_output
    axis: int

    def infer(self, x: Tensor, sizes: Tensor) -> list[Spec]:
        common_dim(x.shape[self.axis], total(sizes.entries))
        return [Spec(with_dim(x.shape, self.axis, size), x.dtype) for size in sizes.entries]

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), [self.axis])

    def evaluate(self, node: Node, x: Array, sizes: Array) -> list[Array]:
        common_dim(x.shape[self.axis], int(sizes.sum()))
        return np.split(x, np.cumsum(sizes)[:-1], self.axis)


class Slice(Op):
    """Python's `start:end:step` on each of `axes`, from three lists with one entry for each."""

    moves_data = True
    shape_operands = (1, 2, 3)
    operations = per_output
    axes: tuple[int, ...]

    def index(self, rank: int, starts: Array, ends: Array, steps: Array) -> tuple[slice, ...]:
        cuts = map(slice, starts.tolist(), ends.tolist(), steps.tolist())
        by_axis = dict(zip(self.axes, cuts, strict=True))
        return tuple(by_axis.get(axis, slice(None)) for axis in range(rank))

    def cuts(self, node: Node) -> tuple[slice, ...]:
        """`index`, for a bound node."""
        lists = (np.array(tensor.entries, object) for tensor in node.inputs[1:])
        return self.index(node.inputs[0].rank, *lists)

    def infer(self, x: Tensor, starts: Tensor, ends: Tensor, steps: Tensor) -> Spec:
        shape = x.shape
        for axis, *cut in zip(self.axes, starts.entries, ends.entries, steps.entries, strict=True):
            size = shape[axis]
            kept = None if size is None or None in cut else slice_extent(size, slice(*cut))[1]
            shape = with_dim(shape, axis, kept)
        return Spec(shape, x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), self.axes)

    def evaluate(self, node: Node, x: Array, starts: Array, ends: Array, steps: Array) -> Array:
        return x[self.index(x.ndim, starts, ends, steps)]


class Pad(Op):
    """`pads [rank, 2]` go before and after each axis; negative ones crop.

    `fill` is a stored scalar for the "constant" mode. The other modes are NumPy's.
    """

    moves_data = True
    shape_operands = (1,)
    symbols = new_symbols
    operations = per_output
    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant"

    def infer(self, x: Tensor, pads: Tensor, fill: Tensor) -> Spec:
        sides = zip(x.shape, pads.entries[::2], pads.entries[1::2], strict=True)
        shape = tuple(map(total, sides))
        if any(dim is not None and dim < 0 for dim in shape):
            raise ValueError("the padding crops more than there is")
        return Spec(shape, x.dtype)

    def evaluate(self, node: Node, x: Array, pads: Array, fill: Array) -> Array:
        if x.ndim == 0:
            return x
        pads = pads.reshape(-1, 2).astype(np.int64)
        kept = tuple(
            slice(before, -after or None) for before, after in np.maximum(-pads, 0).tolist()
        )
        if self.mode == "constant":  # a crop may reach into the other side's padding
            return bordered(x, np.maximum(pads, 0).tolist(), fill.reshape(()))[kept]
        return np.pad(x[kept], np.maximum(pads, 0), self.mode)


def slice_extent(size: int, cut: slice) -> tuple[int, int]:
    """The first position that a slice takes from an axis, and how many it takes."""
    if not is_symbolic(size, cut.start, cut.stop):
        taken = range(size)[cut]
        return taken.start, len(taken)
    step = 1 if cut.step is None else int(cut.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if bound < 0:
            return low if bound + size < low else bound + size
        return high if bound > high else bound

    first, end = clamped(cut.start, (high, low)[step > 0]), clamped(cut.stop, (low, high)[step > 0])
    count = -((first - end) // step)
    return first, 0 if count < 0 else count
