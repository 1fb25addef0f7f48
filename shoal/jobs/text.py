"""The text files that people hand to a job."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from shoal.graph.errors import InputError


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8 with or without a byte-order mark, with every kind of line end turned into LF."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes, as UTF-16 does: save it as UTF-8 text")
    return text


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def split_rows(text: str, delimiter: str) -> list[Row]:
    """The rows of a table that are not empty. An error's text follows the file's name."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from error
    return [row for row in rows if any(row.cells)]
