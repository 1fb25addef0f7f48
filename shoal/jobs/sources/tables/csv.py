"""Reads CSV a row at a time, as programs and spreadsheets save it."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from shoal.graph.errors import InputError
from shoal.jobs.sources.tables.rows import Columns, TableRow, find_column, matches
from shoal.jobs.text import read_lines

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # with one column, a comma that is not quoted is part of the cell
HEADER_LINES = 30  # titles may stand above the header
CELL_CHARACTERS = 2**26  # it bounds what a quote that is never closed can take


class Header(NamedTuple):
    line: int
    titles: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return sum(map(bool, self.titles))


def read_csv(path: Path, columns: Columns) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), CELL_CHARACTERS))
    header = _find_header(path, columns.content)
    chosen = [find_column(header.titles, name, path) for name in columns.names]
    width = max(at for at, title in enumerate(header.titles) if title) + 1
    for line, cells in _records(path, header):
        place = f"line {line:,}"
        if isinstance(cells, csv.Error):
            yield TableRow(place, error="the row's quotes do not pair up")
        elif any(cells[width:]):
            why = f"the row has more cells than the header: quote a cell with {header.delimiter!r}"
            yield TableRow(place, error=why)
        elif _is_data(cells, header):
            yield TableRow(place, *(cells[at] if at < len(cells) else None for at in chosen))


def _is_data(cells: list[str], header: Header) -> bool:
    """Not an empty row, nor the header again, as where files were joined."""
    if len(header.titles) == 1:
        return bool(cells)  # an empty cell is written as "", to tell it from an empty line
    return any(cells) and cells != header.titles


def _records(path: Path, header: Header) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Those below the header, each with its first line."""
    lines = islice(read_lines(path), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            yield line, [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if header.line + reader.line_num > line:  # it has swallowed what may be other rows
                raise InputError(
                    f"{path} line {line:,} opens a quote that is not closed where a cell ends"
                ) from error
            yield line, error


def _find_header(path: Path, name: str) -> Header:
    """The first line with a cell of that name, which also shows the delimiter."""
    lines = list(islice(read_lines(path), HEADER_LINES))
    readings = [
        Header(number, [title.strip() for title in titles], delimiter)
        for delimiter in (NO_DELIMITER, *DELIMITERS)
        for number, titles in _leniently(lines, delimiter)
    ]
    named = [header for header in readings if matches(header.titles, name)]
    if not named:  # the likeliest, for the message that lists its columns
        first = min(readings, key=lambda h: (h.width < 2, h.line, -h.width), default=None)
        return first or Header(0, [], NO_DELIMITER)
    first = min(named, key=lambda header: (header.line, -header.width))
    wider = next((header for header in named if header.width > first.width), None)
    if first.width == 1 and wider:
        raise InputError(
            f"{path} has {name!r} on lines {first.line} and {wider.line}, and either could be the "
            "header: remove the title, or rename the column"
        )
    return first


def _leniently(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The records, each with its last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if any(cells))
    except csv.Error:  # a cell over the limit, perhaps only by this delimiter
        return
