"""Builds graphs node by node, inferring shapes and folding constants on the way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shoal.graph.ir import Dim, Graph, Known, Node, Op, Tensor
from shoal.graph.ops.layout import Identity
from shoal.graph.quantization import Quantization
from shoal.graph.shapes.inference import analysed, infer, is_folded, rebuilt
from shoal.graph.weights import spilled


class Names:
    """Hands out names, numbering those that are taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name


class Builder:
    """The one way in which importers, rewrites and tests make graphs.

    `reserved` are tensor names that will be given later, through `input`, `rename` or `finish`.
    """

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._names = Names(reserved)
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._positions: dict[str, int] = {}  # of each tensor's producer in `_nodes`
        self._scope = ""
        self._scope_start = 0
        self._origins: tuple[int, ...] = ()

    def nested(self) -> Self:
        """A builder for an inner graph. It may read this one's tensors: no name is in both."""
        inner = type(self)()
        inner._names = self._names
        return inner

    def input(
        self,
        name: str,
        shape: Sequence[Dim],
        dtype: DTypeLike,
        quantization: Quantization | None = None,
    ) -> Tensor:
        return self.add_input(Tensor(name, tuple(shape), np.dtype(dtype), quantization))

    def add_input(self, tensor: Tensor) -> Tensor:
        self._names.fresh(tensor.name)
        self._inputs.append(tensor)
        return tensor

    def constant(
        self,
        value: ArrayLike,
        dtype: DTypeLike | None = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        array = spilled(np.asarray(value, dtype)).view()
        array.flags.writeable = False
        name = self.fresh_name("constant")
        return Tensor(name, array.shape, array.dtype, quantization, array, Known.VALUE)

    def fresh_name(self, kind: str) -> str:
        return self._names.fresh(self._scoped(kind))

    def apply(self, op: Op, *inputs: Tensor, quantization: Quantization | None = None) -> Tensor:
        """Adds a node with one output, and returns that output."""
        (output,) = self.apply_many(op, *inputs, quantizations=[quantization])
        return output

    def apply_many(
        self, op: Op, *inputs: Tensor, quantizations: Sequence[Quantization | None] = ()
    ) -> list[Tensor]:
        """Adds a node. An operator that only moves data keeps its quantisation by default."""
        inherited = inputs[0].quantization if op.moves_data else None
        given = dict(enumerate(quantizations))
        name = self._scoped(op.kind)
        outputs = tuple(
            Tensor(self._names.fresh(name), *spec, given.get(index) or inherited)
            for index, spec in enumerate(infer(name, op, inputs))
        )
        return self._add(analysed(Node(name, op, inputs, outputs, self._origins)))

    def relabel(self, x: Tensor, quantization: Quantization | None) -> Tensor:
        """The same stored values under another quantisation, or under none."""
        if x.quantization == quantization:
            return x
        output = Tensor(self.fresh_name("Identity"), x.shape, x.dtype, quantization)
        node = Node(self._scoped("Identity"), Identity(), (x,), (output,), self._origins)
        return self._add(analysed(node))[0]

    def inline(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Adds all of another graph's nodes under fresh names, and returns its outputs."""
        tensors = {
            name: self.constant(tensor.value, quantization=tensor.quantization)
            for name, tensor in graph.tensors.items()
            if tensor.value is not None
        } | {inner.name: outer for inner, outer in zip(graph.inputs, inputs, strict=True)}
        for node in graph.nodes:
            outputs = tuple(replace(t, name=self._names.fresh(t.name)) for t in node.outputs)
            moved = replace(node, outputs=outputs, origins=self._origins)
            results = self._add(rebuilt(moved, [tensors[tensor.name] for tensor in node.inputs]))
            tensors.update(zip((tensor.name for tensor in node.outputs), results, strict=True))
        return [tensors[tensor.name] for tensor in graph.outputs]

    def producer(self, tensor: Tensor) -> Node | None:
        position = self._positions.get(tensor.name)
        return None if position is None else self._nodes[position]

    @contextmanager
    def scope(self, name: str, origins: Sequence[int] = ()) -> Iterator[None]:
        """Names the nodes that stand for one source operator.

        The last one that computes takes the name itself; the others become `name/Kind`.
        """
        outer = self._scope, self._scope_start, self._origins
        self._scope, self._scope_start, self._origins = name, len(self._nodes), tuple(origins)
        try:
            yield
            added = range(self._scope_start, len(self._nodes))
            computing = [index for index in added if not self._nodes[index].op.moves_data]
            for index in (computing or added)[-1:]:
                if self._nodes[index].name == self._scoped(self._nodes[index].op.kind):
                    self._nodes[index] = replace(self._nodes[index], name=name)
        finally:
            self._scope, self._scope_start, self._origins = outer

    def rename(self, tensor: Tensor, name: str) -> Tensor:
        """Gives a reserved name to a constant, or to a tensor that this scope has just made.

        Any other tensor may be in use under its present name, and is returned as it is.
        """
        renamed = replace(tensor, name=name)
        if tensor.value is not None:
            return renamed
        position = self._positions.get(tensor.name, -1)
        if position < self._scope_start:
            return tensor
        self._nodes[position:] = _substituted(self._nodes[position:], {tensor.name: renamed})
        self._positions[name] = self._positions.pop(tensor.name)
        return renamed

    def rename_all(self, tensors: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
        """`rename` for each. A tensor that is listed twice takes its first name."""
        renamed: dict[str, Tensor] = {}
        for tensor, name in zip(tensors, names, strict=True):
            if tensor.name not in renamed:
                renamed[tensor.name] = self.rename(tensor, name)
        return [renamed[tensor.name] for tensor in tensors]

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        """The graph that gives these outputs under these names, without the nodes they do not need.

        Every output is made by a node of its own, even one that repeats an input or a constant.
        """
        nodes = list(self._nodes)
        renamed: dict[str, Tensor] = {}
        results = []
        for name, tensor in outputs.items():
            result = replace(tensor, name=name, value=None)
            is_input = tensor.value is None and tensor.name not in self._positions
            if tensor.value is not None:
                source = self.constant(tensor.value, quantization=tensor.quantization)
                result = replace(result, known=Known.SHAPE)
                nodes.append(Node(name, Identity(), (source,), (result,)))
            elif tensor.name != name and (
                is_input or tensor.name in outputs or tensor.name in renamed
            ):
                nodes.append(Node(name, Identity(), (tensor,), (result,)))
            elif tensor.name == name:
                result = tensor
            else:
                renamed[tensor.name] = result
            results.append(result)
        # A constant may have been folded under the name of the output that now repeats it.
        displaced = {
            tensor.name: self.constant(tensor.value, quantization=tensor.quantization)
            for tensor in outputs.values()
            if tensor.value is not None and tensor.name in outputs
        }
        nodes = _needed(list(_substituted(nodes, renamed, displaced)), results)
        names = Names()
        unique = (_named(node, names.fresh(node.name)) for node in nodes)
        return Graph(tuple(self._inputs), tuple(results), tuple(unique))

    def _scoped(self, name: str) -> str:
        return f"{self._scope}/{name}" if self._scope else name

    def _add(self, node: Node) -> list[Tensor]:
        if not is_folded(node):
            self._positions.update((tensor.name, len(self._nodes)) for tensor in node.outputs)
            self._nodes.append(node)
        return list(node.outputs)


def _named(node: Node, name: str) -> Node:
    return node if node.name == name else replace(node, name=name)


def _substituted(
    nodes: Iterable[Node], tensors: Mapping[str, Tensor], constants: Mapping[str, Tensor] = {}
) -> Iterator[Node]:
    def swap(old: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple((tensors if t.value is None else constants).get(t.name, t) for t in old)

    for node in nodes:
        inputs, outputs = swap(node.inputs), swap(node.outputs)
        is_same = (inputs, outputs) == (node.inputs, node.outputs)
        yield node if is_same else replace(node, inputs=inputs, outputs=outputs)


def _needed(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> list[Node]:
    wanted = {tensor.name for tensor in outputs}
    needed = []
    for node in reversed(nodes):
        if any(tensor.name in wanted for tensor in node.outputs):
            wanted.update(tensor.name for tensor in node.inputs)
            needed.append(node)
    return needed[::-1]
