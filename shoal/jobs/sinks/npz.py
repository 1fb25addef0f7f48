"""Results as a .npz file, written one array and one row at a time."""

import io
import math
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import msgpack
import numpy as np
from numpy.lib import format as npy

from shoal.graph.errors import InputError
from shoal.graph.ir import DType
from shoal.jobs.postprocess.embedding import Embed
from shoal.jobs.postprocess.tasks import HookTask, Raw, Task
from shoal.jobs.sinks.formats import Rows
from shoal.jobs.sources.items import Id

MARK = b"Sh\x0b\x00oal results"  # a zip "extra field": two bytes of id, a length, and data
FIRST_BYTES = 100  # which hold the first array's mark
OWN_NAMES = ("ids", "failed_ids", "errors")
BUFFER_BYTES = 2**20

Packed = tuple[str, tuple[int, ...], bytes]  # an array's type, shape and data
ABSENT: Packed = ("|b1", (0,), b"")  # for a row that lacks a name which others have


@dataclass
class Column:
    """What the rows hold under one name."""

    types: set[str] = field(default_factory=set)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    size: int = 0
    rows: int = 0

    def add(self, value: Packed) -> None:
        self.types.add(value[0])
        self.shapes.add(value[1])
        self.size += math.prod(value[1])
        self.rows += 1

    @property
    def dtype(self) -> DType:
        return np.result_type(*self.types or ["U1"])


class Npz:
    """`ids` and one array for each output hold the items that succeeded; `failed_ids` and
    `errors` hold the rest. An output whose shape varies is stored flat, beside `NAME.shapes`."""

    appends = False

    def __init__(self, task: Task, places: Sequence[str] = ()) -> None:
        """`places` are the fields that tell an input's rows apart. A photo's `frame` is -1."""
        if not isinstance(task, Raw | Embed | HookTask):
            raise InputError(f"a .npz file holds raw tensors: for {task.name}, use .jsonl or .csv")
        self._raw = isinstance(task, Raw)
        self._places = places

    def encode(self, id: Id, fields: Mapping[str, Any]) -> bytes:
        if "error" in fields:
            row = {"failed_ids": _pack(id), "errors": _pack(fields["error"])}
        else:
            row = {"ids": _pack(id)}
            row |= {name: _pack(fields.get(name, -1)) for name in self._places}
            for name, value in (fields["outputs"] if self._raw else fields).items():
                is_taken = name in OWN_NAMES or (self._raw and name in self._places)
                member = f"outputs/{name}" if is_taken else str(name)
                row[member] = _pack(value, squeeze=self._raw)
        return bytes(msgpack.packb(row))

    def renamed(self, row: bytes, old: Id, new: Id) -> bytes:
        (arrays,) = _unpack([row])
        arrays["ids" if "ids" in arrays else "failed_ids"] = _pack(new)
        return bytes(msgpack.packb(arrays))

    def decode(self, row: bytes) -> dict[str, Any]:
        return {}

    def write(self, file: IO[bytes], rows: Rows) -> None:
        """Goes through the rows once for the headers, and once more for each array."""

        def values(name: str, key: str) -> Iterator[Packed]:
            found = _unpack(rows()) if columns[name].rows else ()
            return (row.get(name, ABSENT) for row in found if key in row)

        columns = defaultdict(Column, {name: Column() for name in OWN_NAMES})
        for row in _unpack(rows()):
            for name, value in row.items():
                columns[name].add(value)
        with zipfile.ZipFile(file, "w") as archive:
            for name, column in columns.items():
                key = name if name in OWN_NAMES else "ids"  # which marks the rows that count
                count = columns[key].rows
                if column.rows == count and len(column.shapes) <= 1:
                    shape = (count, *next(iter(column.shapes), ()))
                    _store(archive, name, column.dtype, shape, values(name, key))
                    continue
                _store(archive, name, column.dtype, (column.size,), values(name, key))
                rank = max(1, *map(len, column.shapes))
                shapes = (_pack((1,) * (rank - len(s)) + s) for _, s, _ in values(name, key))
                _store(archive, f"{name}.shapes", np.dtype(np.int64), (count, rank), shapes)

    def wrote(self, file: IO[bytes], rows: Rows) -> bool:
        return is_results(file)


def is_results(file: IO[bytes]) -> bool:
    """Whether it is a .npz that Shoal wrote, or too little of one to hold anything."""
    start = file.read(FIRST_BYTES)
    return MARK in start if len(start) == FIRST_BYTES else b"PK".startswith(start[:2])


def _store(
    archive: zipfile.ZipFile,
    name: str,
    dtype: DType,
    shape: tuple[int, ...],
    values: Iterable[Packed],
) -> None:
    wanted = dtype.str
    entry = zipfile.ZipInfo(f"{name}.npy")  # its date is fixed: equal results are equal files
    entry.extra = MARK
    with archive.open(entry, "w", force_zip64=True) as member:
        header = {"descr": wanted, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(member, header)
        with io.BufferedWriter(member, BUFFER_BYTES) as buffered:
            for kind, _, data in values:
                if kind != wanted:
                    data = np.frombuffer(data, kind).astype(dtype).tobytes()
                buffered.write(data)


def _pack(value: Any, squeeze: bool = False) -> Packed:
    """`squeeze` drops a leading axis of 1, for which the file's axis of items stands."""
    array = np.asarray(value)
    if array.dtype.kind not in "biufcU":
        raise TypeError(f"a {type(value).__name__} is not an array of numbers or text")
    shape = array.shape[1:] if squeeze and array.shape[:1] == (1,) else array.shape
    return array.dtype.str, shape, array.tobytes()


def _unpack(rows: Iterable[bytes]) -> Iterator[dict[str, Packed]]:
    return (msgpack.unpackb(row, use_list=False) for row in rows)
