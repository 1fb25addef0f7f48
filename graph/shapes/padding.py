"""Lets one graph of fixed shapes serve all inputs up to its capacity."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from shoal.graph.errors import InputError
from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import Array, Graph, Known, Node, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.shapes.lengths import Axes, Pattern, Probes, Unpaddable, capacity, sized
from shoal.graph.shapes.masking import Masker
from shoal.graph.shapes.sizes import is_shape_arithmetic


class Padding:
    """A dynamic graph, for inputs of one pattern. Raises `ModelError` if it cannot be padded.

    Shape arithmetic stays outside, and runs on the true lengths. What it gives as data, such as
    position embeddings, is padded like an input.
    """

    def __init__(self, graph: Graph, pattern: Pattern) -> None:
        if any(tensor.known is Known.VALUE for tensor in graph.inputs + graph.outputs):
            raise Unpaddable("it shares shape arithmetic with another subgraph")
        masker = Masker(graph, Probes(graph, pattern))
        for node in graph.nodes:
            if not is_shape_arithmetic(node):
                masker.add(node)
        self._masker, self._axes = masker, masker.axes
        self._arithmetic = graph.subgraph(filter(is_shape_arithmetic, graph.nodes))
        self._calculate = Interpreter(self._arithmetic)
        self._given = graph.inputs + self._arithmetic.outputs
        inputs = (*self._given, *masker.masks.values(), *masker.counts.values())
        self._template = Graph(inputs, graph.outputs, tuple(masker.nodes))

    def at(self, lengths: Sequence[int]) -> Graph:
        """The graph of fixed shapes that takes what `pad` gives for these lengths."""
        masker, template, capacities = self._masker, self._template, list(map(capacity, lengths))

        @cache
        def fixed(name: str) -> Tensor:
            tensor, shape = template.tensors[name], sized(self._axes[name], capacities)
            if tensor.value is not None:
                return tensor
            if name in masker.stand_ins:
                value = np.array(sized(masker.stand_ins[name], capacities), tensor.dtype)
                return Tensor(name, shape, tensor.dtype, None, value.reshape(shape), Known.VALUE)
            tensor = Tensor(name, shape, tensor.dtype, tensor.quantization)
            TENSOR_BYTES.check(tensor.least_bytes)
            return tensor

        def each(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(fixed(tensor.name) for tensor in tensors)

        nodes = (
            Node(n.name, n.op, each(n.inputs), each(n.outputs), n.origins) for n in masker.nodes
        )
        return Graph(each(template.inputs), each(template.outputs), tuple(nodes))

    def pad(self, arrays: Sequence[Array], lengths: Sequence[int]) -> list[Array] | None:
        """None if the shape arithmetic goes another way at these lengths, as past a table's end."""
        masker, capacities = self._masker, list(map(capacity, lengths))
        measured = (
            np.broadcast_to(0, sized(self._axes[t.name], lengths)) for t in self._arithmetic.inputs
        )
        try:
            results = self._calculate(*measured)
        except InputError:
            return None
        data = []
        for tensor, array in zip(self._given, (*arrays, *results), strict=True):
            axes, entries = self._axes[tensor.name], masker.sizes.get(tensor.name)
            if array.shape != sized(axes, lengths):
                return None
            if entries and tuple(array.ravel().tolist()) != sized(entries, lengths):
                return None
            data.append((axes, array))
        data += [(axes, np.ones(sized(axes, lengths), bool)) for axes in masker.masks]
        counts = [np.array(math.prod(sized(axes, lengths)), np.float32) for axes in masker.counts]
        return [_padded(array, axes, capacities) for axes, array in data] + counts

    def crop(self, results: Sequence[Array], lengths: Sequence[int]) -> list[Array]:
        return [
            np.asarray(result[_corner(sized(self._axes[tensor.name], lengths))], order="C")
            for tensor, result in zip(self._template.outputs, results, strict=True)
        ]


def _padded(array: Array, axes: Axes, capacities: Sequence[int]) -> Array:
    if (shape := sized(axes, capacities)) == array.shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[_corner(array.shape)] = array
    return padded


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
