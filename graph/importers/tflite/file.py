"""The contents of a TFLite FlatBuffer as plain records, with every index checked."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal.graph.builder import Names
from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.flatbuffer import Table, integers, pick
from shoal.graph.importers.tflite.opcodes import CUSTOM, operator_kind
from shoal.graph.importers.tflite.schema import SCHEMA
from shoal.graph.importers.tflite.tensors import StoredTensor, TensorReader
from shoal.graph.ir import Array
from shoal.graph.limits import NODES
from shoal.graph.model import Signature

SCHEMA_VERSION = 3


@dataclass(frozen=True)
class StoredOperator:
    """`kind` is a builtin's name, such as CONV_2D, or a custom operator's own.

    `unknown` names a field or a value of it that the schema lacks.
    """

    kind: str
    is_custom: bool
    version: int
    inputs: tuple[StoredTensor | None, ...]  # None for an optional one that is left out
    outputs: tuple[StoredTensor, ...]
    intermediates: tuple[StoredTensor, ...]
    builtin_options: Table | None
    custom_options: bytes
    unknown: str

    def options(self, name: str) -> Table:
        """The operator's options, as this table of the schema. Absent ones have defaults."""
        stored = self.builtin_options
        if stored is None or stored.is_empty:
            return SCHEMA.defaults(name)
        if stored.table_name != name:
            raise ModelError(f"its options are {stored.table_name}, not {name}")
        return stored


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[StoredTensor, ...]
    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    operators: tuple[StoredOperator, ...]


class File:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data
        self._root = root = SCHEMA.root("Model", data)
        if root.version != SCHEMA_VERSION:
            raise ModelError(f"TFLite schema version {root.version} is not {SCHEMA_VERSION}")
        _expect_known(root, "operator_codes", "subgraphs")
        self._codes = list(root.operator_codes)
        self._buffers = [self._bytes(b.data, b.offset, b.size) for b in root.buffers]
        NODES.check(sum(len(table.operators) for table in root.subgraphs))
        self._subgraphs: dict[int, Subgraph] = {}

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            self._subgraphs[index] = self._subgraph(pick(self._root.subgraphs, index, "subgraph"))
        return self._subgraphs[index]

    def metadata(self, name: str) -> bytes | None:
        for entry in self._root.metadata:
            if entry.name == name:
                return bytes(pick(self._buffers, entry.buffer, "buffer"))
        return None

    def signatures(self) -> dict[str, tuple[int, Signature]]:
        """Each entry point, with the index of its subgraph."""
        return {entry.signature_key: self._signature(entry) for entry in self._root.signature_defs}

    def _signature(self, entry: Table) -> tuple[int, Signature]:
        tensors = self.subgraph(entry.subgraph_index).tensors

        def names(pairs: Sequence[Table]) -> dict[str, str]:
            return {pair.name: pick(tensors, pair.tensor_index, "tensor").name for pair in pairs}

        return entry.subgraph_index, Signature(names(entry.inputs), names(entry.outputs))

    def _bytes(self, inline: Array, offset: int, size: int) -> Array:
        """Large models keep their data past the FlatBuffer. An offset of 1 is a placeholder."""
        if offset <= 1:
            return inline
        if offset + size > len(self.data):
            raise ModelError(f"the file is truncated: its data reaches byte {offset + size}")
        return np.frombuffer(self.data, np.uint8, size, offset)

    def _subgraph(self, table: Table) -> Subgraph:
        _expect_known(table, "tensors", "operators")
        entries = list(table.tensors)
        inputs, outputs = integers(table.inputs), integers(table.outputs)
        # Names may be missing or repeated. Inputs and outputs have first call on theirs.
        unique, names = Names(), {}
        for index in dict.fromkeys((*inputs, *outputs, *range(len(entries)))):
            names[index] = unique.fresh(pick(entries, index, "tensor").name or f"tensor_{index}")
        reader = TensorReader(entries, self._buffers)
        tensors = tuple(reader.read(entry, names[index]) for index, entry in enumerate(entries))
        return Subgraph(
            tensors,
            tuple(tensors[index] for index in inputs),
            tuple(tensors[index] for index in outputs),
            tuple(self._operator(operator, tensors) for operator in table.operators),
        )

    def _operator(self, table: Table, tensors: Sequence[StoredTensor]) -> StoredOperator:
        def find(index: int) -> StoredTensor:
            tensor: StoredTensor = pick(tensors, index, "tensor")
            return tensor

        code = pick(self._codes, table.opcode_index, "operator code")
        # Old writers fill in only the deprecated field, and some new ones only the other.
        number = max(code.builtin_code, code.deprecated_builtin_code)
        custom_options = self._bytes(
            table.custom_options, table.large_custom_options_offset, table.large_custom_options_size
        )
        return StoredOperator(
            operator_kind(number, code.custom_code),
            number == CUSTOM,
            code.version,
            tuple(None if index == -1 else find(index) for index in integers(table.inputs)),
            tuple(map(find, integers(table.outputs))),
            tuple(map(find, integers(table.intermediates))),
            table.builtin_options or table.builtin_options_2,
            custom_options.tobytes(),
            code.unknown() or table.unknown(),
        )


def _expect_known(table: Table, *checked_apart: str) -> None:
    if reason := table.unknown(checked_apart):
        raise ModelError(f"the TFLite file is damaged, or newer than Shoal: {reason}")
