"""Keeps padding out of a graph's results.

Every tensor holds its true value in its leading corner, and anything at all, even NaN, elsewhere.
An operator that mixes elements along a padded axis first has the padding made harmless.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from shoal.graph import ops
from shoal.graph.builder import Names
from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.ops.reduction import extremes
from shoal.graph.shapes.lengths import Axes, Length, Probes, Unpaddable, varying

_ON_EACH_IMAGE = ops.Conv, ops.ConvTranspose, ops.Pool, ops.DepthToSpace, ops.SpaceToDepth
_PARTIAL_ON_INTEGERS = ops.Div, ops.FloorDiv, ops.Mod, ops.Pow
_ALWAYS_REAL = 2  # the places at the start of a padded axis that no length leaves out


class Masker:
    """Collects nodes with their masks. Shapes are in `axes`, and not in the tensors."""

    def __init__(self, graph: Graph, probes: Probes) -> None:
        self.nodes: list[Node] = []
        self.axes = {tensor.name: probes.axes(tensor) for tensor in graph.inputs}
        self.sizes: dict[str, Axes] = {}  # the entries of shape operands that are computed
        self.stand_ins: dict[str, Axes] = {}  # and of the constants that take their place
        # New inputs: true in the corner that has these axes, and the count of that corner's places.
        self.masks: dict[Axes, Tensor] = {}
        self.counts: dict[Axes, Tensor] = {}
        self._probes = probes
        self._names = Names([*graph.tensors, *(node.name for node in graph.nodes)])
        # Later readers take the masked tensor too, so that a backend can fuse the mask.
        self._masked: dict[str, Tensor] = {}
        # The axes along which a tensor's padding is known, and its value there.
        self._fills = {name: (varying(axes), 0.0) for name, axes in self.axes.items()}

    def add(self, node: Node) -> None:
        self.axes |= {t.name: self._probes.axes(t) for t in node.inputs + node.outputs}
        inputs = (
            self._sizes(node, t) if t.value is None and at in node.op.shape_operands else t
            for at, t in enumerate(node.inputs)
        )
        node = replace(node, inputs=tuple(inputs))
        if any(map(self._padded, node.inputs + node.outputs)):
            node = self._protected(node)
        self.nodes.append(replace(node, inputs=tuple(map(self._latest, node.inputs))))

    def _sizes(self, node: Node, computed: Tensor) -> Tensor:
        """A stand-in that will hold capacities. As data, the same tensor holds true lengths."""
        entries = self._probes.entries(computed)
        takes_lengths = isinstance(node.op, ops.Reshape | ops.BroadcastTo | ops.Slice)
        _require(node, takes_lengths or not varying(entries))
        stand_in = self._tensor(computed.name, computed, self.axes[computed.name])
        self.sizes[computed.name] = self.stand_ins[stand_in.name] = entries
        return stand_in

    def _protected(self, node: Node) -> Node:
        """Adds the masks that the node needs. This is the list of what may be padded."""
        op, x = node.op, node.inputs[0]
        padded, last = self._padded(x), x.rank - 1
        only_first = not any(map(self._padded, node.inputs[1:]))
        is_real = x.dtype.kind == "f"
        match op:
            case ops.Unary() | ops.Binary() | ops.Select():
                _require(node, is_real or not isinstance(op, _PARTIAL_ON_INTEGERS))
            case ops.Reshape():
                _require(node, _runs(self.axes[x.name]) == _runs(self.axes[node.output.name]))
            case ops.View() | ops.Transpose() | ops.BroadcastTo():
                pass
            case ops.Concat(axis) | ops.Split(axis):
                _require(node, not any(axis in self._padded(part) for part in node.inputs))
            case ops.Slice(axes):
                sizes = [self.axes[x.name][axis] for axis in axes]
                _require(node, all(map(_keeps_corner, sizes, *map(self._entries, node.inputs[1:]))))
            case ops.Pad():
                pads = self._entries(node.inputs[1])
                _require(node, all(pads[2 * axis : 2 * axis + 2] == (0, 0) for axis in padded))
            case ops.Gather(axis, 0):
                indices = node.inputs[1].value
                is_early = indices is not None and np.isin(indices, range(_ALWAYS_REAL)).all()
                _require(node, axis not in padded or is_early)
                self._mask(node.inputs[1], range(node.inputs[1].rank), 0)
            case ops.GatherElements(axis):
                places = node.inputs[1]
                pairs = enumerate(zip(self.axes[x.name], self.axes[places.name], strict=True))
                is_aligned = all(a == b for at, (a, b) in pairs if at != axis)
                _require(node, is_aligned and axis not in padded)
                self._mask(places, range(places.rank), 0)
            case ops.CumSum(axis):
                _require(node, axis not in padded or not op.reverse)
            case ops.Dense() | ops.DynamicDense():
                _require(node, only_first and last not in padded)
            case ops.MatMul():
                b = node.inputs[1]
                self._zero(x, [last])
                self._zero(b, [b.rank - 2])
            case ops.Attention():
                _require(node, not any(t.rank - 1 in self._padded(t) for t in node.inputs[:3]))
                return self._attention(node, op)
            case ops.LayerNorm(axes) | ops.Resize(axes):
                _require(node, padded.isdisjoint(axes))
            case ops.Softmax(axis) | ops.LogSoftmax(axis) if axis in padded:
                _require(node, is_real and getattr(op, "beta", 1) > 0)
                self._mask(x, [axis], -np.inf)
                if isinstance(op, ops.Softmax):
                    self._fills[node.output.name] = {axis}, 0
            case ops.Softmax() | ops.LogSoftmax():
                pass
            case ops.L2Norm(axis):
                self._zero(x, [axis])
            case ops.Sum(axes) | ops.RoundToInt8(axes):
                self._zero(x, axes)
            case ops.DynamicQuantize():
                self._zero(x, padded)
            case ops.Mean(axes) if not padded.isdisjoint(axes):
                _require(node, x.dtype == np.float32)
                return self._mean(node, op)
            case ops.ReduceMax(axes) | ops.ReduceMin(axes):
                self._mask(x, axes, extremes(x.dtype)[isinstance(op, ops.ReduceMin)])
            case ops.ArgMax(axis) | ops.ArgMin(axis):
                _require(node, axis not in padded or not op.last)
                self._mask(x, [axis], extremes(x.dtype)[isinstance(op, ops.ArgMin)])
            case ops.Reduction(axes):
                _require(node, padded.isdisjoint(axes))
            case _:
                _require(node, isinstance(op, _ON_EACH_IMAGE) and only_first and padded == {0})
        return node

    def _attention(self, node: Node, op: ops.Attention) -> Node:
        v = node.inputs[2]
        if v.rank - 2 not in self._padded(v):
            return node
        _require(node, op.fill == -np.inf or all(t.dtype != bool for t in node.inputs))
        self._zero(v, [v.rank - 2])
        corner = (self.axes[v.name][-2],)
        if corner not in self.masks:
            self.masks[corner] = self._tensor("mask", Tensor("", (), np.dtype(bool)), corner)
        return replace(
            node, op=replace(op, fill=-np.inf), inputs=(*node.inputs, self.masks[corner])
        )

    def _mean(self, node: Node, op: ops.Mean) -> Node:
        (x,), output = node.inputs, node.output
        self._zero(x, op.axes)
        total = self._tensor(f"{output.name}/Sum", output, self.axes[output.name])
        self.nodes.append(
            Node(total.name, ops.Sum(op.axes, op.keep_dims), (self._latest(x),), (total,))
        )
        counted = tuple(self.axes[x.name][axis] for axis in op.axes)
        if counted not in self.counts:
            self.counts[counted] = self._tensor("count", x, ())
        return replace(node, op=ops.Div(), inputs=(total, self.counts[counted]))

    def _zero(self, x: Tensor, along: Iterable[int]) -> None:
        along = self._padded(x).intersection(along)
        if along and x.quantization and len(x.quantization.scales) > 1:
            raise Unpaddable(f"{x.name!r} is quantised by channel")
        self._mask(x, along, x.quantization.zero_points[0] if x.quantization else 0)

    def _mask(self, x: Tensor, along: Iterable[int], fill: float) -> None:
        along, axes = self._padded(x).intersection(along), self.axes[x.name]
        known, value = self._fills.get(x.name, (set(), 0))
        if not along or (along <= known and value == fill):
            return
        corner = tuple(axis if at in along else 1 for at, axis in enumerate(axes))
        if corner not in self.masks:
            self.masks[corner] = self._tensor("mask", Tensor("", (), np.dtype(bool)), corner)
        filler = replace(self._tensor("fill", x, ()), value=np.array(fill, x.dtype))
        masked = self._tensor(f"{x.name}/Mask", x, axes)
        operands = self.masks[corner], self._latest(x), filler
        self.nodes.append(Node(masked.name, ops.Select(), operands, (masked,)))
        self._masked[x.name], self._fills[x.name] = masked, (along, fill)

    def _tensor(self, name: str, like: Tensor, axes: Axes) -> Tensor:
        name = self._names.fresh(name)
        self.axes[name] = axes
        return Tensor(name, (None,) * len(axes), like.dtype, like.quantization)

    def _latest(self, tensor: Tensor) -> Tensor:
        return self._masked.get(tensor.name, tensor)

    def _padded(self, tensor: Tensor) -> set[int]:
        return varying(self.axes[tensor.name])

    def _entries(self, sizes: Tensor) -> tuple[int | Length | None, ...]:
        return self.stand_ins.get(sizes.name) or sizes.entries


def _require(node: Node, holds: object) -> None:
    if not holds:
        raise Unpaddable(f"padding would reach the result of {node.name!r} ({node.op.kind})")


def _keeps_corner(size: int | Length, *cut: int | Length | None) -> bool:
    """Whether a slice's start, end and step pick the same real places at every capacity."""
    match cut:
        case int(start), int(end), int(step):
            return isinstance(size, int) or (step > 0 and 0 <= start <= end <= _ALWAYS_REAL)
    return cut == (0, size, 1)


def _runs(axes: Axes) -> list[int | Length]:
    """The axes with fixed neighbours merged. A reshape that keeps these keeps the corner."""
    runs: list[int | Length] = []
    for axis in axes:
        if isinstance(axis, int) and runs and isinstance(runs[-1], int):
            runs[-1] *= axis
        else:
            runs.append(axis)
    return [run for run in runs if run != 1]
