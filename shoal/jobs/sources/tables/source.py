"""A column of one or more tables as items.

The tables are read twice: once to list their rows, and once as the job takes each cell.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.sources.items import Item, is_absent, listed_file, named_stamp, read_file, row_id
from shoal.jobs.sources.tables import cells
from shoal.jobs.sources.tables.csv import read_csv
from shoal.jobs.sources.tables.index import Index, Listed
from shoal.jobs.sources.tables.json_lines import read_json_lines
from shoal.jobs.sources.tables.parquet import read_parquet
from shoal.jobs.sources.tables.rows import Columns, TableRow

READERS: dict[str, Callable[[Path, Columns], Iterator[TableRow]]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
}
TABLE_SUFFIXES = tuple(READERS)
CONTENTS: dict[str, Callable[[Any], Any]] = {
    "text": cells.as_text,
    "file": cells.as_file,
    "array": cells.as_arrays,
}
HOLDS = {"text": "text", "path": "paths", "file": "encoded files", "array": "arrays"}
SAMPLE_ROWS = 100  # which show what the column holds


class Table(NamedTuple):
    path: Path
    name: str | None  # what its rows' numbers follow, in ids


class TableSource:
    """A stamp is made from the cell alone, so an edit runs only the rows that it touched."""

    def __init__(self, tables: Sequence[Table], columns: Columns, *, reads_text: bool) -> None:
        self.columns = columns
        self._tables = tables
        sample = list(self._sample()) if columns.type in (None, "array") else []
        self.type = columns.type or cells.guess_type(sample, reads_text=reads_text)
        # Decided for the whole column, as some programs write 1.0 as 1.
        self.has_floats = self.type == "array" and any(map(cells.has_floats, sample))
        self._index = Index()
        for table, number, row in self._rows():
            self._index.add(self._listed(table, number, row))
        if self.type == "path":
            self._check_paths()

    def _rows(self) -> Iterator[tuple[Table, int, TableRow]]:
        for table in self._tables:
            rows = READERS[table.path.suffix.lower()](table.path, self.columns)
            yield from ((table, number, row) for number, row in enumerate(rows))

    def _sample(self) -> Iterator[Any]:
        filled = (row.cell for _, _, row in self._rows() if not cells.is_empty(row.cell))
        if (first := next(filled, None)) is None:
            raise InputError(
                f"{self._tables[0].path} has nothing in column {self.columns.content!r}"
            )
        yield first
        yield from islice(filled, SAMPLE_ROWS - 1)

    def _listed(self, table: Table, number: int, row: TableRow) -> Listed:
        place = f"{table.path} {row.place}"
        listed = Listed(row_id(table.name, number), cells.digest(row.cell), place, error=row.error)
        if self.columns.id is not None:
            try:
                listed = listed._replace(id=cells.as_id(row.id))
            except InputError as error:  # with no stamp, its error row goes once it is mended
                id = row_id(table.name or table.path.name, number)
                return Listed(id, "", place, error=row.error or str(error))
        if row.error or cells.is_empty(row.cell):
            return listed._replace(error=row.error or "the cell is empty")
        if self.type != "path":
            return listed
        try:
            file = listed_file(cells.as_path(row.cell), table.path)
        except InputError as error:
            return listed._replace(error=str(error))
        return listed._replace(stamp=named_stamp(listed.stamp, file.stamp), path=file.path)

    def _check_paths(self) -> None:
        if not any(row.path and not is_absent(row.stamp) for row in self._index):
            first = str(next(self._sample()))[:80]
            raise InputError(
                f"column {self.columns.content!r} is read as paths, and none of them exists (the "
                f"first is {first!r}); text needs --preprocess, and base64 --column-type file"
            )

    def __str__(self) -> str:
        ids = "row numbers, from 0" if self.columns.id is None else f"from {self.columns.id!r}"
        return f"column {self.columns.content!r} holds {HOLDS[self.type]}; ids are {ids}"

    def files(self) -> Iterator[str]:
        """Those that the cells name."""
        return (row.path for row in self._index if row.path) if self.type == "path" else iter(())

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Item]:
        rows = enumerate(row for _, _, row in self._rows())  # not read until an item is
        for position, listed in enumerate(self._index):
            read = partial(self._read, listed, position, rows)
            yield Item(listed.id, listed.stamp, read, listed.path or None)

    def _read(self, listed: Listed, position: int, rows: Iterator[tuple[int, TableRow]]) -> Any:
        """Items must be read in order, though any may be passed over."""
        if listed.error:
            raise InputError(listed.error)
        if listed.path:
            return read_file(listed.path)
        try:
            cell = next((row.cell for at, row in rows if at == position), None)
        except InputError as error:  # no fault of this row's, so it ends the job
            raise ShoalError(str(error)) from error
        if cells.digest(cell) != listed.stamp:
            raise ShoalError(f"{listed.place} changed while the job ran")
        return CONTENTS[self.type](cell)
