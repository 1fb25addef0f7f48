"""The text files that people hand to a job."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shoal.graph.errors import InputError


def read_text(path: Path, errors: str = "strict") -> str:
    text = "".join(_lines(path, errors))
    _check_no_nul(text, path)
    return text


def read_lines(path: Path) -> Iterator[str]:
    """A byte that is not UTF-8 is escaped, so that it spoils only its own line."""
    for number, line in enumerate(_lines(path, "surrogateescape")):
        if not number:
            _check_no_nul(line, path)
        yield line


def _check_no_nul(text: str, path: Path) -> None:
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes, as UTF-16 does: save it as UTF-8 text")


def _lines(path: Path, errors: str) -> Iterator[str]:
    """UTF-8 with or without a byte-order mark, with every kind of line end turned into LF."""
    try:
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            yield from file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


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


def normalized(name: str) -> str:
    """Less Windows' slashes, split accents, odd spaces and the quote that guards a CSV's text."""
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")  # any locale
    return unicodedata.normalize("NFKC", name).replace("\\", "/").removeprefix("'")


def plain(name: str) -> str:
    return " ".join(normalized(name).casefold().replace("_", " ").split())
