"""Reads FlatBuffers by a declared schema, and tells where a file holds more than the schema."""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.graph.errors import ModelError
from shoal.graph.ir import Array

_SCALARS = {
    "bool": "<?",
    "byte": "<b",
    "ubyte": "<B",
    "ushort": "<H",
    "int": "<i",
    "uint": "<I",
    "long": "<q",
    "ulong": "<Q",
    "float": "<f",
}


class Field(NamedTuple):
    slot: int
    type: str
    default: int


class Schema:
    """Each table is declared as its fields in slot order: `name:type` or `name:type=default`.

    A type is a scalar, `string`, an enum, a union, a table, or a `[vector]` of scalars or tables.
    An enum is declared as its names from 0 on, and a union as the table for each of its numbers.
    """

    def __init__(
        self,
        tables: Mapping[str, str],
        enums: Mapping[str, str],
        unions: Mapping[str, Mapping[int, str]],
    ) -> None:
        self.enums = {name: dict(enumerate(values.split())) for name, values in enums.items()}
        self.unions = unions
        self.tables = {name: dict(self._fields(fields)) for name, fields in tables.items()}

    def _fields(self, declaration: str) -> Iterator[tuple[str, Field]]:
        slot = -1
        for entry in declaration.split():
            name, kind, *default = entry.replace("=", ":").split(":")
            slot += 2 if kind in self.unions else 1  # a union's number has the slot before it
            yield name, Field(slot, kind, int(*default))

    def root(self, name: str, data: bytes | memoryview) -> "Table":
        return Table(self, name, data, _follow(data, 0))

    def defaults(self, name: str) -> "Table":
        """A table with no field set: a reference to it, an empty vtable, and the table itself."""
        return self.root(name, struct.pack("<IHHi", 8, 4, 4, 4))


class Table:
    """Its fields are attributes. Absent ones are their default, empty or, for a table, None.

    An enum's value is its name, or its number as text if the schema has no name for it.
    """

    def __init__(self, schema: Schema, name: str, data: bytes | memoryview, position: int) -> None:
        self.table_name = name
        self._schema, self._data, self._position = schema, data, position
        self._fields = schema.tables.get(name, {})
        vtable = position - _scalar(data, position, "int")
        size = _scalar(data, vtable, "ushort")
        self._offsets = struct.unpack_from(f"<{max(size // 2 - 2, 0)}H", data, vtable + 4)

    @property
    def is_empty(self) -> bool:
        return not any(self._offsets)

    def unknown(self, skip: Collection[str] = ()) -> str:
        """Names the first field or enum value that the schema lacks, here or in an inner table."""
        declared = 1 + max((field.slot for field in self._fields.values()), default=-1)
        for slot, offset in enumerate(self._offsets[declared:], declared):
            if offset:
                return f"field {slot} of {self.table_name} is unknown"
        schema = self._schema
        for name, (slot, kind, _) in self._fields.items():
            if name in skip or not self._locate(slot):
                continue
            if kind in schema.enums:
                if (value := getattr(self, name)) not in schema.enums[kind].values():
                    return f"the value {value} of {self.table_name}.{name} is unknown"
            elif kind in schema.unions or kind.strip("[]") in schema.tables:
                inner = getattr(self, name)
                for table in inner if kind[0] == "[" else filter(None, [inner]):
                    if reason := table.unknown():
                        return str(reason)
        return ""

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"{self.table_name} has no field {name}")
        slot, kind, default = self._fields[name]
        schema, data, at = self._schema, self._data, self._locate(slot)
        if kind in _SCALARS:
            if at:
                return _scalar(data, at, kind)
            return {"bool": bool, "float": float}.get(kind, int)(default)
        if kind in schema.enums:
            number = data[at] if at else default
            return schema.enums[kind].get(number, str(number))
        if kind == "string":
            return self._vector(at, "ubyte").tobytes().decode(errors="replace")
        if kind[0] == "[":
            return self._vector(at, kind[1:-1])
        if kind in schema.unions:
            tag = self._locate(slot - 1)
            if not (number := tag and data[tag]):
                return None
            kind = schema.unions[kind].get(number, f"{kind} {number}")
            if not at:
                return schema.defaults(kind)
        return Table(schema, kind, data, _follow(data, at)) if at else None

    def _locate(self, slot: int) -> int:
        """Where a field is, or 0 if it is absent."""
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return int(offset and self._position + offset)

    def _vector(self, at: int, kind: str) -> Any:
        start = _follow(self._data, at) + 4 if at else 0
        count = _scalar(self._data, start - 4, "uint") if at else 0
        items = np.frombuffer(self._data, _SCALARS.get(kind, "<I"), count, start)
        if kind in _SCALARS:
            return items
        return _Tables(self._schema, kind, self._data, range(start, start + items.nbytes, 4))


class _Tables(Sequence[Table]):
    """A vector of tables, each read when it is asked for."""

    def __init__(
        self, schema: Schema, name: str, data: bytes | memoryview, references: range
    ) -> None:
        self._schema, self._name, self._data, self._references = schema, name, data, references

    def __len__(self) -> int:
        return len(self._references)

    def __getitem__(self, index: Any) -> Any:
        position = _follow(self._data, self._references[index])
        return Table(self._schema, self._name, self._data, position)


def integers(vector: Array) -> tuple[int, ...]:
    return tuple(vector.tolist())


def pick(items: Sequence[Any], index: int, what: str) -> Any:
    """The item at an index that the file gives."""
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it has no {what} {index}")
    return items[index]


def _scalar(data: bytes | memoryview, position: int, kind: str) -> Any:
    if position < 0:
        raise ValueError("an offset points before the start")
    return struct.unpack_from(_SCALARS[kind], data, position)[0]


def _follow(data: bytes | memoryview, reference: int) -> int:
    return int(reference + _scalar(data, reference, "uint"))
