"""Reads some of a subgraph's operators as a model of their own."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.conversion import convert
from shoal.graph.importers.tflite.file import File, Subgraph
from shoal.graph.importers.tflite.tensors import StoredTensor
from shoal.graph.model import Model
from shoal.graph.rewrites import simplify

Shape = tuple[int, ...]

UNPACKING = ("DEQUANTIZE", "DENSIFY")  # which make weights out of their stored form
STATEFUL = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")
CALLING = ("IF", "WHILE", "CALL", "STABLEHLO_WHILE", "STABLEHLO_COMPOSITE", "STABLEHLO_CASE")


class SourceModel:
    """A subgraph of the file. Operators and tensors go by their indices, as in LiteRT."""

    def __init__(self, name: str, file: File, index: int) -> None:
        self.name, self.index = name, index
        self.stored = stored = file.subgraph(index)
        self.data = b"" if index else file.data  # the file that holds just this, if there is one
        self.indices = {tensor: at for at, tensor in enumerate(stored.tensors)}
        # Files may leave inner shapes out. Each excerpt that is read improves on these.
        self.shapes = {tensor: tensor.shape for tensor in stored.tensors}
        self.weight_makers: dict[StoredTensor, int] = {}
        self._readers = defaultdict(set)
        for at, operator in enumerate(stored.operators):
            for tensor in operator.inputs:
                self._readers[tensor].add(at)
            if operator.kind in UNPACKING and all(map(self.is_constant, operator.inputs)):
                self.weight_makers |= dict.fromkeys(operator.outputs, at)

    def is_constant(self, tensor: StoredTensor | None) -> bool:
        if tensor is None or tensor in self.weight_makers:
            return True
        return tensor.value is not None or tensor.blocks is not None

    def refusal(self, at: int) -> str | None:
        """Why this operator must stay with LiteRT, whatever the backends can do."""
        operator = self.stored.operators[at]
        tensors = list(filter(None, operator.inputs + operator.outputs))
        if operator.kind in STATEFUL or any(tensor.is_variable for tensor in tensors):
            return "it keeps state between calls"
        if operator.kind in CALLING:
            return "it calls another subgraph"
        return next((tensor.unreadable for tensor in tensors if tensor.unreadable), None)

    def shared_weights(self, claimed: Collection[int]) -> set[int]:
        """The claimed operators that unpack weights which LiteRT needs too."""
        shared: set[int] = set()
        for tensor, at in reversed(self.weight_makers.items()):
            inside = all(r in claimed and r not in shared for r in self._readers[tensor])
            if at in claimed and (not inside or tensor in self.stored.outputs):
                shared.add(at)
        return shared


class Excerpt:
    """Some operators, with those that unpack their weights, wherever LiteRT has put them."""

    def __init__(
        self, source: SourceModel, operators: Sequence[int], outputs: Sequence[int]
    ) -> None:
        self._source = source
        stored = source.stored
        chosen = set(operators)
        for tensor, at in reversed(source.weight_makers.items()):
            if any(tensor in stored.operators[reader].inputs for reader in chosen):
                chosen.add(at)
        self.operators = sorted(chosen)
        self._stored = [stored.operators[at] for at in self.operators]
        made = {tensor for operator in self._stored for tensor in operator.outputs}
        read = dict.fromkeys(t for operator in self._stored for t in operator.inputs if t)
        given = [t for t in read if t not in made and not source.is_constant(t)]
        wanted = [t for t in (stored.tensors[at] for at in outputs) if not source.is_constant(t)]
        self.inputs, self.outputs = _ordered(given, stored.inputs), _ordered(wanted, stored.outputs)

    def model(self, shapes: Sequence[Shape]) -> Model:
        """For inputs of these shapes. Its nodes' origins count among `operators`."""
        source, whole = self._source, self._source.stored
        sized = {
            t: replace(t, shape=s, signature=s) for t, s in zip(self.inputs, shapes, strict=True)
        }
        operators = tuple(
            replace(operator, inputs=tuple(t and sized.get(t, t) for t in operator.inputs))
            for operator in self._stored
        )
        part = Subgraph(whole.tensors, tuple(sized.values()), self.outputs, operators)
        graph = convert(_SingleSubgraph(part), 0).graph
        for tensor in whole.tensors:
            if (found := graph.tensors.get(tensor.name)) and found.is_static:
                source.shapes[tensor] = found.dims
        # A backend that compiles whole files may have this one only if it is all of the excerpt.
        extent = (self.inputs, self.outputs, len(operators))
        data = source.data if extent == (whole.inputs, whole.outputs, len(whole.operators)) else b""
        kinds = tuple(operator.kind for operator in operators)
        return Model(source.name, "tflite", bytes(data), simplify(graph), kinds)


class _SingleSubgraph(File):
    """A file of one subgraph."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._only = subgraph

    def subgraph(self, index: int) -> Subgraph:
        if index:
            raise ModelError("an operator calls another subgraph")
        return self._only


def _ordered(
    tensors: Sequence[StoredTensor], order: Sequence[StoredTensor]
) -> tuple[StoredTensor, ...]:
    return tuple(sorted(tensors, key=lambda t: order.index(t) if t in order else len(order)))
