"""Tells which dynamic sizes are equal, whatever they turn out to be."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import MISFITS
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops.normalization import AlongAxis
from shoal.graph.shapes.sizes import moved_lists

Symbol = int | tuple[str, int]  # a fixed size, or the tensor and axis where a dynamic one arose
_Symbols = Sequence[Symbol | None]


class Symbols:
    """Axes with one symbol have one size. Axes with different symbols may still happen to."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._dims: dict[str, _Symbols] = {}
        self._lists: dict[str, _Symbols] = {}  # the entries of lists of sizes
        self.follow(nodes)

    def follow(self, nodes: Iterable[Node]) -> None:
        """Learns from more nodes, in running order."""
        for node in nodes:
            if isinstance(node.op, ops.ShapeOf):
                self._lists[node.output.name] = self.of(node.inputs[0])
            elif lists := moved_lists(node):
                self._lists[node.output.name] = self._moved(node, lists)
            elif not all(tensor.is_static for tensor in node.outputs):
                self._dims[node.outputs[0].name] = self._inherited(node)

    def of(self, tensor: Tensor) -> tuple[Symbol, ...]:
        known = dict(enumerate(self._dims.get(tensor.name, ())))
        return tuple(
            known.get(axis) or (tensor.name, axis) if dim is None else dim
            for axis, dim in enumerate(tensor.shape)
        )

    def entries(self, sizes: Tensor) -> _Symbols:
        """Of a list of sizes, with None for those that are not simply some axis's size."""
        return self._lists.get(sizes.name) or sizes.entries

    def _moved(self, node: Node, lists: Sequence[Tensor]) -> _Symbols:
        """Runs the node on the positions of the entries."""
        entries = [entry for sizes in lists for entry in self.entries(sizes)]
        parts = np.split(np.arange(len(entries)), np.cumsum([sizes.size for sizes in lists]))
        arrays = [part.reshape(sizes.dims) for part, sizes in zip(parts, lists, strict=False)]
        try:
            (moved,) = node.evaluate(*arrays, *(t.constant for t in node.inputs[len(lists) :]))
        except MISFITS:
            return ()  # the run reports it
        return [entries[position] for position in moved.ravel().tolist()]

    def _inherited(self, node: Node) -> _Symbols:
        """The symbols of the first output's leading axes."""
        op, shapes = node.op, [self.of(tensor) for tensor in node.inputs]
        match op:
            case ops.Unary() | ops.Identity() | ops.DynamicQuantize() | AlongAxis():
                return shapes[0]
            case ops.Binary() | ops.Select() | ops.LayerNorm():
                return _broadcast(shapes)
            case ops.BroadcastTo():
                sizes = enumerate(self.entries(node.inputs[1]))
                return _broadcast(
                    [shapes[0], [s or (node.output.name, -1 - at) for at, s in sizes]]
                )
            case ops.Conv() | ops.ConvTranspose() | ops.Pool():
                return shapes[0][:1]
            case ops.Dense() | ops.DynamicDense():
                return shapes[0][:-1]
            case ops.MatMul():
                return (*_broadcast([shape[:-2] for shape in shapes]), shapes[0][-2], shapes[1][-1])
            case ops.Transpose():
                return [shapes[0][axis] for axis in op.permutation]
            case ops.Concat(axis) | ops.Split(axis):
                return _without(shapes[0], [axis], keep_dims=True)
            case ops.Slice(axes) | ops.Resize(axes):
                return _without(shapes[0], axes, keep_dims=True)
            case ops.Squeeze() | ops.Reduction():
                return _without(shapes[0], op.axes, getattr(op, "keep_dims", False))
            case ops.Gather(axis, 0):
                return (*shapes[0][:axis], *shapes[1], *shapes[0][axis + 1 :])
            case ops.Unsqueeze(axes):
                rest = iter(shapes[0])
                return [1 if axis in axes else next(rest) for axis in range(node.output.rank)]
            case ops.Reshape():
                return self._reshaped(node, shapes[0], op.zero_copies)
        return ()

    def _reshaped(self, node: Node, old: Sequence[Symbol], zero_copies: bool) -> _Symbols:
        asked = zip(self.entries(node.inputs[1]), node.output.shape, strict=True)
        new = [
            dim if dim is not None else old[axis] if entry == 0 and zero_copies else entry
            for axis, (entry, dim) in enumerate(asked)
        ]
        unknown = [axis for axis, symbol in enumerate(new) if symbol in (None, -1)]
        if len(unknown) != 1:
            return _without(new, unknown, keep_dims=True)
        # The one that is left is known if all the others cancel out.
        others = _without(new, unknown, keep_dims=False)
        left = Counter(_dynamic(old))
        left.subtract(_dynamic(others))
        is_single = sorted(filter(None, left.values())) == [1] and _fixed(old) == _fixed(others)
        new[unknown[0]] = next(left.elements()) if is_single else None
        return new


def _dynamic(symbols: _Symbols) -> list[Symbol]:
    return [symbol for symbol in symbols if isinstance(symbol, tuple)]


def _fixed(symbols: _Symbols) -> int:
    return math.prod(symbol for symbol in symbols if isinstance(symbol, int))


def _broadcast(shapes: Sequence[Sequence[Symbol]]) -> _Symbols:
    columns = (set(column) - {1} for column in zip_longest(*map(reversed, shapes), fillvalue=1))
    return [column.pop() if len(column) == 1 else None for column in columns][::-1]


def _without(shape: _Symbols, axes: Sequence[int], keep_dims: bool) -> _Symbols:
    return [None if a in axes else s for a, s in enumerate(shape) if keep_dims or a not in axes]
