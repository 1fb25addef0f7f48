"""Binds a dynamic graph to symbols, so that one compile can serve its inputs of all sizes.

Shape arithmetic becomes expressions. What those cannot say, or a backend cannot compute, is left to
the interpreter, which runs it once for each new shape.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import Array, Graph, Known, Node, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.shapes.inference import is_folded, rebuilt
from shoal.graph.shapes.sizes import is_shape_arithmetic, is_size_list
from shoal.graph.shapes.symbolic import Trace, evaluator, is_symbolic

_MOST_PASSES = 4  # each may find more sizes that are equal


class SizeComputation:
    """Gives tensors that follow from sizes alone, from the symbols and the graph's inputs."""

    def __init__(self, graph: Graph, wanted: Sequence[Tensor], symbols: int) -> None:
        nodes = ancestors(graph, wanted, lambda tensor: not is_listed(tensor))
        made = {tensor.name for node in nodes for tensor in node.outputs}
        read = (*wanted, *(tensor for node in nodes for tensor in node.inputs))
        leaves = {t.name: t for t in read if t.value is None and t.name not in made}.values()
        self._lists = [tensor for tensor in leaves if is_listed(tensor)]
        given = [tensor for tensor in leaves if not is_listed(tensor)]
        self._given = [graph.inputs.index(tensor) for tensor in given]
        self._entries = evaluator(symbols, (e for tensor in self._lists for e in tensor.entries))
        self._interpreter = Interpreter(Graph((*self._lists, *given), tuple(wanted), nodes))

    def __call__(self, values: Sequence[int], arrays: Sequence[Array]) -> list[Array]:
        entries = iter(self._entries(*values))
        lists = [np.array([*islice(entries, t.size)], t.dtype).reshape(t.dims) for t in self._lists]
        return self._interpreter(*lists, *(arrays[at] for at in self._given))


class SymbolicBinding:
    """The graph with a symbol for each dynamic axis of its inputs. The trace must be active.

    `graph` is the part for a backend, which `takes` all of its nodes. Its inputs are those that
    were `read`, and then the first results of `computed`. The other results are the outputs that
    `graph` leaves out. Raises ModelError if the arrays do not fit, or if some size stays unknown.
    """

    def __init__(
        self, graph: Graph, arrays: Sequence[Array], trace: Trace, takes: Callable[[Node], bool]
    ) -> None:
        self._trace, self._arrays = trace, arrays
        self._axes = [
            (at, axis)
            for at, tensor in enumerate(graph.inputs)
            for axis, dim in enumerate(tensor.shape)
            if dim is None
        ]
        symbols = [trace.new_symbol(arrays[at].shape[axis]) for at, axis in self._axes]
        # For lists whose entries are further symbols, in their order.
        self._measures: list[SizeComputation] = []
        self._measured: dict[str, list[int]] = {}
        for _ in range(_MOST_PASSES):
            equals = len(trace.equals)
            whole = self._bound(graph, symbols)
            if len(trace.equals) == equals:
                break
        self._divide(whole, takes)
        del self._trace, self._arrays

    def values(self, arrays: Sequence[Array]) -> list[int]:
        """Of the symbols."""
        values = [arrays[at].shape[axis] for at, axis in self._axes]
        for measure in self._measures:
            values += measure(values, arrays)[0].ravel().tolist()
        return values

    def _bound(self, graph: Graph, symbols: Iterable[int]) -> Graph:
        fresh = map(self._trace.simplified, symbols)
        inputs = tuple(
            replace(t, shape=tuple(next(fresh) if d is None else d for d in t.shape), partial=None)
            for t in graph.inputs
        )
        tensors, nodes = {tensor.name: tensor for tensor in inputs}, list[Node]()

        def list_entries(tensor: Tensor) -> None:
            if tensor.value is None and not is_listed(tensor):
                tensors[tensor.name] = self._listed(Graph(inputs, (), tuple(nodes)), tensor)

        for tensor in inputs:
            if tensor.known is Known.VALUE and is_size_list(tensor):
                list_entries(tensor)
        for node in graph.nodes:
            for at, tensor in enumerate(node.inputs):
                if at in node.op.shape_operands and tensor.dtype.kind == "i":
                    list_entries(tensors.get(tensor.name, tensor))
            bound = rebuilt(node, [tensors.get(tensor.name, tensor) for tensor in node.inputs])
            for tensor in bound.outputs:
                TENSOR_BYTES.check(tensor.nbytes)
                tensors[tensor.name] = tensor
            if not is_folded(bound):
                nodes.append(bound)
        return Graph(inputs, tuple(tensors.get(t.name, t) for t in graph.outputs), tuple(nodes))

    def _listed(self, graph: Graph, tensor: Tensor) -> Tensor:
        """A list that no expression gives gets a new symbol for each entry."""
        if tensor.known is not Known.VALUE or not is_size_list(tensor):
            return tensor
        trace = self._trace
        if tensor.name not in self._measured:
            self._measures.append(SizeComputation(graph, [tensor], len(trace.values)))
            (entries,) = self._measures[-1](trace.values, self._arrays)
            self._measured[tensor.name] = list(map(trace.new_symbol, entries.ravel().tolist()))
        sizes = tuple(map(trace.simplified, self._measured[tensor.name]))
        if is_symbolic(*sizes):
            return replace(tensor, partial=sizes)
        return replace(tensor, value=np.array(sizes, tensor.dtype).reshape(tensor.dims))

    def _divide(self, whole: Graph, takes: Callable[[Node], bool]) -> None:
        def is_for_backend(tensor: Tensor) -> bool:
            node = whole.producers.get(tensor.name)
            if tensor.value is not None or is_listed(tensor) or not node:
                return False
            reads_sizes = bool(node.op.shape_operands) and not node.op.moves_data
            return not is_shape_arithmetic(node) or (takes(node) and not reads_sizes)

        self.is_native = [is_for_backend(tensor) for tensor in whole.outputs]
        outputs = [t for t, native in zip(whole.outputs, self.is_native, strict=True) if native]
        nodes = ancestors(whole, outputs, is_for_backend)
        made = {tensor.name for node in nodes for tensor in node.outputs}
        needed = {
            tensor.name: tensor
            for node in nodes
            for at, tensor in enumerate(node.inputs)
            if tensor.value is None and tensor.name not in made
            if not (at in node.op.shape_operands and is_listed(tensor))
        }
        self.read = [at for at, tensor in enumerate(whole.inputs) if tensor.name in needed]
        read = [needed.pop(whole.inputs[at].name) for at in self.read]
        self.graph = Graph((*read, *needed.values()), tuple(outputs), nodes)
        others = [tensor for tensor in whole.outputs if tensor not in outputs]
        wanted = [*needed.values(), *others]
        self.computed = SizeComputation(whole, wanted, len(self._trace.values))


def is_listed(tensor: Tensor) -> bool:
    """Whether its entries are all expressions."""
    return tensor.partial is not None and None not in tensor.partial


def ancestors(
    graph: Graph, tensors: Iterable[Tensor], follows: Callable[[Tensor], bool]
) -> tuple[Node, ...]:
    """The nodes that lead to these tensors through tensors that it follows, in running order."""
    found, waiting = set[Node](), list(tensors)
    while waiting:
        tensor = waiting.pop()
        node = graph.producers.get(tensor.name)
        if node and node not in found and tensor.value is None and follows(tensor):
            found.add(node)
            waiting += node.inputs
    return tuple(node for node in graph.nodes if node in found)
