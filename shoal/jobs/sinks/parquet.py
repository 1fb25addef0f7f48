"""Results as a Parquet file, with the fields of a .jsonl row as its columns."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

from shoal.extras import import_extra
from shoal.jobs.postprocess.embedding import Embed
from shoal.jobs.postprocess.tasks import Raw, Task
from shoal.jobs.sinks.formats import JsonLines, Rows, from_numpy, to_json, utf8
from shoal.jobs.sources.items import Id

MARK = b"shoal"  # in the file's metadata and not the table's, so a table saved again lacks it
GROUP_BYTES = 4 * 2**20  # of JSON, for each row group

Row = dict[str, Any]


class Parquet(JsonLines):
    appends = False

    def __init__(self, task: Task) -> None:
        self._arrow = import_extra("pyarrow", "tables", "Parquet")
        self._parquet = import_extra("pyarrow.parquet", "tables", "Parquet")
        self._task = task
        self._misfits = (self._arrow.ArrowException, ValueError, TypeError, OverflowError)

    @staticmethod  # so that boards need no pyarrow for it
    def encode(id: Id, fields: Mapping[str, Any]) -> bytes:
        """Unlike a .jsonl file, it keeps NaN and infinity."""
        text = json.dumps({"id": id, **fields}, ensure_ascii=False, default=from_numpy)
        return utf8(text + "\n")

    def write(self, file: IO[bytes], rows: Rows) -> None:
        """Goes through the rows once for the columns' types, and once more to write them."""
        arrow, types = self._arrow, self._types(rows)
        schema = arrow.schema({_text(name): type or arrow.string() for name, type in types.items()})
        with self._parquet.ParquetWriter(file, schema) as writer:
            for group in _groups(rows):
                columns = [
                    [row.get(name) if type else _text(row.get(name)) for row in group]
                    for name, type in types.items()
                ]
                writer.write_table(arrow.table(columns, schema=schema))
            writer.add_key_value_metadata({MARK: b"results"})

    def _types(self, rows: Rows) -> dict[str, Any]:
        """None for a column that no one type fits, which is stored as text."""
        arrow = self._arrow
        types = {"id": arrow.null()}
        for group in _groups(rows):
            for name in dict.fromkeys(name for row in group for name in row):
                values = [row.get(name) for row in group]
                types[name] = self._widened(types.get(name, arrow.null()), values)
        types.pop("error", None)
        if isinstance(self._task, Embed):
            types["embedding"] = arrow.list_(arrow.float32())
        if isinstance(self._task, Raw) and (outputs := types.get("outputs")):
            dtypes = {tensor.name: tensor.dtype for tensor in self._task.tensors}
            fields = {field.name: self._of(field.type, dtypes[field.name]) for field in outputs}
            types["outputs"] = arrow.struct(fields)
        return {**types, "error": None}

    def _widened(self, known: Any, values: list[Any]) -> Any:
        if known is None:
            return None
        arrow = self._arrow
        with suppress(*self._misfits):
            both = [arrow.schema({"": type}) for type in (known, arrow.array(values).type)]
            schema = arrow.unify_schemas(both, promote_options="permissive")
            self._parquet.write_table(schema.empty_table(), arrow.BufferOutputStream())  # not {}
            return schema.types[0]
        return None

    def _of(self, nested: Any, dtype: Any) -> Any:
        """The same lists, of the tensor's own type, which JSON does not keep."""
        if self._arrow.types.is_list(nested):
            return self._arrow.list_(self._of(nested.value_type, dtype))
        is_plain = dtype.kind in "iu" or dtype == "float32"
        return self._arrow.from_numpy_dtype(dtype) if is_plain else nested

    def wrote(self, file: IO[bytes], rows: Rows) -> bool:
        try:
            return MARK in (self._parquet.read_metadata(file).metadata or {})
        except (OSError, self._arrow.ArrowException):  # cut short, unless it is something else
            file.seek(0)
            return b"PAR1".startswith(file.read(4))


def _groups(rows: Rows) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows():
        group.append(json.loads(row))
        if (size := size + len(row)) >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _text(value: Any) -> str | None:
    if value is None:
        return None
    return utf8(value if isinstance(value, str) else to_json(value)).decode()
