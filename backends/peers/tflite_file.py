"""Writes parts of a `.tflite` file as files of their own, with LiteRT's copy of the schema."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from shoal.graph.errors import BackendError
from shoal.graph.importers.tflite.opcodes import operator_kind
from shoal.graph.ir import Array, Graph, Tensor

_OPAQUE = (schema.TensorType.STRING, schema.TensorType.RESOURCE, schema.TensorType.VARIANT)


class TfliteFile:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._model = schema.ModelT.InitFromPackedBuf(data)
        self.signatures: dict[str | None, int] = {  # the subgraph of each
            (entry.signatureKey or b"").decode(errors="replace"): entry.subgraphIndex
            for entry in self._model.signatureDefs or ()
        }

    @property
    def has_resources(self) -> bool:
        return "VAR_HANDLE" in map(_kind, self._model.operatorCodes or ())

    def entry_point(self, signature: str | None) -> bytes:
        """A file whose first subgraph is this signature's."""
        index = self.signatures.get(signature, 0)
        return self._with_main(self._model.subgraphs[index]) if index else self._data

    def excerpt(self, signature: str | None, graph: Graph) -> tuple[bytes, list[Tensor]]:
        """A file of just these unknown operators, and the graph's tensor for each of its inputs."""
        main = self._model.subgraphs[self.signatures.get(signature, 0)]
        operators = []
        made: dict[str, int] = {}  # the file's index of each tensor that a node has made
        feeds: dict[int, Tensor] = {}  # by the file's index
        for node in graph.nodes:
            operator = main.operators[node.origins[0]]
            if _kind(self._model.operatorCodes[operator.opcodeIndex]) != node.op.kind:
                raise BackendError(f"{node.name} lies inside another operator")
            read = [int(index) for index in operator.inputs if index >= 0]
            for index, tensor in zip(read, node.inputs, strict=True):
                if made.get(tensor.name, index) != index:
                    raise BackendError(f"{node.name} reads {tensor.name} through another operator")
                if main.tensors[index].isVariable and _count_readers(main, index) > 1:
                    raise BackendError(f"{node.name} shares a variable with another operator")
                if tensor.name not in made and not self._is_stored(main.tensors[index]):
                    feeds[index] = tensor
            made |= {t.name: int(i) for t, i in zip(node.outputs, operator.outputs, strict=True)}
            operators.append(operator)
        outputs = [made[tensor.name] for tensor in graph.outputs]
        if any(main.tensors[index].type in _OPAQUE for index in (*feeds, *outputs)):
            raise BackendError("strings and resources cannot pass between backends")
        for index, tensor in feeds.items():  # the file may leave an inner tensor's shape out
            if tensor.is_static:
                main.tensors[index].shape = list(tensor.shape)
        used = {int(index) for operator in operators for index in operator.inputs if index >= 0}
        used |= {source for index in used for source in _parameter_tensors(main.tensors[index])}
        for index, stored in enumerate(main.tensors):
            if index not in used:
                stored.buffer, stored.sparsity = 0, None
        part = schema.SubGraphT(main.tensors, list(feeds), outputs, operators)
        return self._with_main(part), list(feeds.values())

    def _is_stored(self, tensor: Any) -> bool:
        buffer = self._model.buffers[tensor.buffer]
        is_inline = buffer.data is not None and len(buffer.data) > 0
        return bool(is_inline or buffer.offset > 1 or tensor.isVariable)

    def _with_main(self, subgraph: Any) -> bytes:
        """The other subgraphs stay, since an operator may call them."""
        model = self._model
        model.subgraphs[0], model.signatureDefs, model.metadata = subgraph, None, None
        used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors or ()}
        for index, buffer in enumerate(model.buffers):
            if index not in used:
                model.buffers[index] = schema.BufferT()
            elif buffer.offset > 1:  # its data lies past the FlatBuffer
                model.buffers[index] = schema.BufferT(self._bytes(buffer.offset, buffer.size))
        for operator in (op for graph in model.subgraphs for op in graph.operators or ()):
            if (offset := operator.largeCustomOptionsOffset) > 1:
                operator.customOptions = self._bytes(offset, operator.largeCustomOptionsSize)
                operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _bytes(self, offset: int, size: int) -> Array:
        return np.frombuffer(self._data, np.uint8, size, offset)


def _count_readers(subgraph: Any, tensor: int) -> int:
    return sum(tensor in operator.inputs for operator in subgraph.operators)


def _parameter_tensors(tensor: Any) -> tuple[int, ...]:
    """The tensors that hold this one's scales and zero points, if it is quantised in blocks."""
    details = tensor.quantization and tensor.quantization.details
    return (details.scales, details.zeroPoints) if hasattr(details, "scales") else ()


def _kind(code: Any) -> str:
    name = (code.customCode or b"").decode(errors="replace")
    return operator_kind(max(code.builtinCode, code.deprecatedBuiltinCode), name)
