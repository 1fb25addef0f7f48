"""Operators that give the same elements another shape or order."""

import math
from collections import Counter

import numpy as np

from shoal.graph.ir import (
    Array,
    Dim,
    DType,
    KnownSymbols,
    Node,
    Op,
    Shape,
    Spec,
    Symbol,
    Symbols,
    Tensor,
)
from shoal.graph.limits import RANK
from shoal.graph.ops.rules import broadcast_symbols, like_input, new_symbols, per_output, without
from shoal.graph.ops.shapes import broadcast, common_dim, product
from shoal.graph.shapes.symbolic import is_symbolic, same

__all__ = [
    "BroadcastTo",
    "Identity",
    "Reshape",
    "ShapeOf",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
    "View",
]


class ShapeOf(Op):
    symbols = new_symbols
    operations = per_output
    dtype: DType = np.dtype(np.int64)

    def infer(self, x: Tensor) -> Spec:
        return Spec((x.rank,), self.dtype)

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.array(x.shape, self.dtype)


class View(Op):
    """The output holds the same bytes as the first input, in the same order."""

    moves_data = True
    operations = per_output


class Identity(View):
    """With another quantisation on its output, it reads the same integers differently."""

    symbols = like_input

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def evaluate(self, node: Node, x: Array) -> Array:
        return x


class Reshape(View):
    """One size may be -1, for what is left. With `zero_copies`, 0 means the input's size there."""

    shape_operands = (1,)
    zero_copies: bool = False

    def infer(self, x: Tensor, shape: Tensor) -> Spec:
        RANK.check(len(shape.entries))  # the product of very many sizes would take minutes
        return Spec(self._resolve(x.shape, shape.entries), x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        old, asked = known.of(node.inputs[0]), known.entries(node.inputs[1])
        new = [
            dim if dim is not None else old[axis] if entry == 0 and self.zero_copies else entry
            for axis, (entry, dim) in enumerate(zip(asked, node.output.shape, strict=True))
        ]
        unknown = [axis for axis, symbol in enumerate(new) if symbol in (None, -1)]
        if len(unknown) != 1:
            return without(new, unknown)
        new[unknown[0]] = _quotient(old, without(new, unknown, keep_dims=False))
        return new

    def evaluate(self, node: Node, x: Array, shape: Array) -> Array:
        return x.reshape(
            [dim or 0 for dim in self._resolve(x.shape, tuple(shape.ravel().tolist()))]
        )

    def _resolve(self, old: Shape, asked: Shape) -> Shape:
        copied = {
            axis
            for axis, dim in enumerate(asked)
            if self.zero_copies and (_repeats(old, axis, dim) or dim == 0)
        }
        new = tuple(old[axis] if axis in copied else dim for axis, dim in enumerate(asked))
        if new.count(-1) > 1 or any(dim is not None and dim < -1 for dim in new):
            raise ValueError(f"{list(asked)} is no shape")
        if -1 not in new:
            common_dim(product(old), product(new))
            return new
        # Copied axes cancel out, even dynamic ones.
        size = product(dim for axis, dim in enumerate(old) if axis not in copied)
        given = product(dim for axis, dim in enumerate(new) if axis not in copied and dim != -1)
        if size is not None and given is not None and (given == 0 or size % given):
            raise ValueError(f"{list(old)} cannot become {list(asked)}")
        rest = None if size is None or given is None else size // given
        return tuple(rest if dim == -1 else dim for dim in new)


class Squeeze(View):
    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        common_dim(1, *(x.shape[axis] for axis in self.axes))
        return Spec(
            tuple(dim for axis, dim in enumerate(x.shape) if axis not in self.axes), x.dtype
        )

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), self.axes, keep_dims=False)

    def evaluate(self, node: Node, x: Array) -> Array:
        return x.squeeze(self.axes)


class Unsqueeze(View):
    """`axes` are positions in the output."""

    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        dims = list(x.shape)
        for axis in sorted(self.axes):
            dims.insert(axis, 1)
        return Spec(tuple(dims), x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        rest = iter(known.of(node.inputs[0]))
        return [1 if axis in self.axes else next(rest) for axis in range(node.output.rank)]

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.expand_dims(x, self.axes)


class Transpose(Op):
    """Output axis `i` is input axis `permutation[i]`."""

    moves_data = True
    operations = per_output
    permutation: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        if sorted(self.permutation) != list(range(x.rank)):
            raise ValueError(f"{list(self.permutation)} is no order of {x.rank} axes")
        return Spec(tuple(x.shape[axis] for axis in self.permutation), x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return [known.of(node.inputs[0])[axis] for axis in self.permutation]

    def evaluate(self, node: Node, x: Array) -> Array:
        return x.transpose(self.permutation)


class BroadcastTo(Op):
    """Broadcasts the input and a shape against each other."""

    moves_data = True
    shape_operands = (1,)
    operations = per_output

    def infer(self, x: Tensor, shape: Tensor) -> Spec:
        return Spec(broadcast(x.shape, shape.entries), x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        asked = enumerate(known.entries(node.inputs[1]))
        sizes = [symbol or (node.output.name, -1 - at) for at, symbol in asked]
        return broadcast_symbols([known.of(node.inputs[0]), sizes])

    def evaluate(self, node: Node, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel().tolist())))


class Tile(Op):
    moves_data = True
    shape_operands = (1,)
    symbols = new_symbols
    operations = per_output

    def infer(self, x: Tensor, repeats: Tensor) -> Spec:
        return Spec(tuple(map(product, zip(x.shape, repeats.entries, strict=True))), x.dtype)

    def evaluate(self, node: Node, x: Array, repeats: Array) -> Array:
        return np.tile(x, repeats.tolist())


def _repeats(old: Shape, axis: int, dim: Dim) -> bool:
    """Whether a symbolic size is the input's own there, so that it need not be told from 0."""
    return is_symbolic(dim) and axis < len(old) and same(dim, old[axis])


def _quotient(whole: Symbols, part: Symbols) -> Symbol | None:
    """The one dynamic size of `whole` that is left, if all the others cancel with `part`."""
    left = Counter(size for size in whole if isinstance(size, tuple))
    left.subtract(size for size in part if isinstance(size, tuple))
    fixed = {math.prod(size for size in sizes if isinstance(size, int)) for sizes in (whole, part)}
    is_single = sorted(filter(None, left.values())) == [1] and len(fixed) == 1
    return next(left.elements()) if is_single else None
