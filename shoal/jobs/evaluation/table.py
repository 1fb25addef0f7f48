"""Reads a table of ids and classes, as spreadsheets save it.

Its layout is found from what it holds: the column of ids is the one that names the job's items,
and the column of classes is the one whose header or values say so.
"""

import re
from pathlib import Path

from shoal.graph.errors import InputError
from shoal.jobs.evaluation.names import ItemIndex
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.text import Row, normalized, plain, read_text, split_rows
from shoal.wording import Notify, count

DELIMITERS = "\t;,| "
CLASS_HEADER = re.compile(
    r"((true|ground|gt|actual) ?)?(label|class|category|target|truth|y)s?( ?(id|idx|index|name))?"
)
FOLDER_HEADERS = ("folder", "subfolder", "dir", "directory")
NUMBER = re.compile(r"\+?\d{1,9}([.,]\d+)?([eE]\+?0?\d)?")  # NumPy writes 3 as 3.000e+00


class TruthTable:
    """The rows that name an item, each with that item's position."""

    def __init__(self, path: Path, inputs: Inputs, notify: Notify) -> None:
        text = read_text(path)
        try:
            readings = [split_rows(text, delimiter) for delimiter in DELIMITERS]
        except InputError as error:
            raise InputError(f"{path} {error}") from error
        ids = [item.id for item in inputs]
        numbered = isinstance(ids[0], int)
        names = ItemIndex(ids, inputs, path.parent)
        layouts = [
            (rows, column, _match(names, rows, column, None if numbered else _folders(rows)))
            for rows in readings
            if _is_wide(rows)
            for column in range(max(len(row.cells) for row in rows))
        ]
        if numbered:  # a column of classes holds row numbers too, but repeats them
            layouts = [layout for layout in layouts if _numbers_rows(*layout)]
        best = max(layouts, key=lambda layout: len(dict(layout[2])), default=None)
        self._id_column: int | None = None
        if best and best[2]:
            rows, self._id_column, self.matches = best
            body = self._take_header(rows, before=self.matches[0][1].line)
            self.unused = len(body) - len(self.matches)
            if numbered and self.unused and 0 not in dict(self.matches):
                raise InputError(f"{path} seems to number its rows from 1, but ids count from 0")
        elif numbered:
            rows = next(filter(_is_wide, readings[:-1]), readings[0])
            body = self._take_header(rows, before=None)
            if len(body) != len(ids):
                raise InputError(
                    f"{path} has no column of row numbers, and {count(len(body), 'row')} for "
                    f"{count(len(ids), 'item')}"
                )
            notify(f"{path} has no column of row numbers: its rows are taken in order")
            self.matches, self.unused = list(enumerate(body)), 0
        else:
            why = f": {names.elsewhere} is in another folder" if names.elsewhere else ""
            raise InputError(f"{path} has no row with a class and an id such as {ids[0]}{why}")

    def _take_header(self, rows: list[Row], before: int | None) -> list[Row]:
        """Gives the rows below the header. Titles may stand above it."""
        self._header = Row(0, [])
        for row in rows:
            if before is not None and row.line >= before:
                break
            is_data = any(map(NUMBER.fullmatch, row.cells))
            if not is_data and any(CLASS_HEADER.fullmatch(plain(cell)) for cell in row.cells):
                self._header = row
        return [row for row in rows if row.line > self._header.line]

    @property
    def class_columns(self) -> list[int]:
        """The columns that may hold the classes, by the strongest sign that the header gives."""
        width = max(len(row.cells) for _, row in self.matches)
        titles = {c: plain(self._header.cell(c)) for c in range(width) if c != self._id_column}
        return (
            [column for column, title in titles.items() if title == "label"]
            or [column for column, title in titles.items() if CLASS_HEADER.fullmatch(title)]
            or list(titles)
        )

    def title(self, column: int) -> str:
        header = self._header.cell(column)
        return f"column {header!r}" if header else f"column {column + 1}"


def _folders(rows: list[Row]) -> int | None:
    """The column that the header names as the folder of each file."""
    titles = ((at, plain(cell)) for row in rows[:10] for at, cell in enumerate(row.cells))
    return next((at for at, title in titles if title in FOLDER_HEADERS), None)


def _match(
    names: ItemIndex, rows: list[Row], column: int, folder: int | None
) -> list[tuple[int, Row]]:
    cells = [row.cell(column) for row in rows]
    if folder is not None and folder != column:
        cells = [
            cell if "/" in normalized(cell) else f"{row.cell(folder) or '.'}/{cell}"
            for row, cell in zip(rows, cells, strict=True)
        ]
    found = zip(names.find(cells), rows, strict=True)
    return [(position, row) for position, row in found if position is not None]


def _is_wide(rows: list[Row]) -> bool:
    return 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)


def _numbers_rows(rows: list[Row], column: int, matches: list[tuple[int, Row]]) -> bool:
    headed_as_class = any(CLASS_HEADER.fullmatch(plain(row.cell(column))) for row in rows[:10])
    return not headed_as_class and len(matches) == len(dict(matches))
