"""Writes parts of a `.tflite` file as files of their own, with LiteRT's copy of the schema."""

from copy import copy
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from shoal.backends import ModelFile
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

    def entry_point(self, model: ModelFile) -> bytes:
        """A file whose first subgraph is the model's, with its variables as inputs and outputs."""
        index = self.signatures.get(model.signature, 0)
        main = self._model.subgraphs[index]
        tensors = {tensor.name: tensor for tensor in model.inputs}
        for variable in model.variables:
            if isinstance(source := variable.source, bytes):
                given, made = self._expose(main, source, tensors[variable.input])
            else:
                given = made = source
            main.inputs, main.outputs = [*main.inputs, given], [*main.outputs, made]
        return self._with_main(main) if index or model.variables else self._data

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

    def _expose(self, main: Any, resource: bytes, like: Tensor) -> tuple[int, int]:
        """New tensors: one is assigned to the resource first, and one is read from it last."""
        if not like.is_static:
            raise BackendError(f"{like.name} changes its shape, which XNNPACK does not follow")
        kinds = [_kind(self._model.operatorCodes[op.opcodeIndex]) for op in main.operators]
        opener = next(
            operator
            for kind, operator in zip(kinds, main.operators, strict=True)
            if kind == "VAR_HANDLE" and _resource(operator.builtinOptions) == resource
        )
        handle, given, made = range(len(main.tensors), len(main.tensors) + 3)
        kind = getattr(schema.TensorType, like.dtype.name.upper())
        main.tensors += [
            schema.TensorT([], schema.TensorType.RESOURCE),
            *(schema.TensorT(list(like.dims), kind) for _ in (given, made)),
        ]
        own = copy(opener)
        own.outputs = [handle]
        start = max((at + 1 for at, kind in enumerate(kinds) if kind == "CALL_ONCE"), default=0)
        main.operators[start:start] = own, self._operator("ASSIGN_VARIABLE", [handle, given], [])
        main.operators.append(self._operator("READ_VARIABLE", [handle], [made]))
        return given, made

    def _operator(self, kind: str, inputs: list[int], outputs: list[int]) -> Any:
        codes, code = self._model.operatorCodes, getattr(schema.BuiltinOperator, kind)
        codes.append(schema.OperatorCodeT(min(code, 127), None, 1, code))
        return schema.OperatorT(len(codes) - 1, inputs, outputs)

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


def _resource(options: Any) -> bytes:
    return b"/".join(part or b"" for part in (options.container, options.sharedName))


def _count_readers(subgraph: Any, tensor: int) -> int:
    return sum(tensor in operator.inputs for operator in subgraph.operators)


def _parameter_tensors(tensor: Any) -> tuple[int, ...]:
    """The tensors that hold this one's scales and zero points, if it is quantised in blocks."""
    details = tensor.quantization and tensor.quantization.details
    return (details.scales, details.zeroPoints) if hasattr(details, "scales") else ()


def _kind(code: Any) -> str:
    name = (code.customCode or b"").decode(errors="replace")
    return operator_kind(max(code.builtinCode, code.deprecatedBuiltinCode), name)
