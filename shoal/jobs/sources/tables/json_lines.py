"""Reads JSON Lines: an object on each line, whose keys are the columns."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoal.graph.errors import InputError
from shoal.jobs.sources.tables.rows import Columns, TableRow, find_column
from shoal.jobs.text import read_lines


def read_json_lines(path: Path, columns: Columns) -> Iterator[TableRow]:
    keys = _find_keys(path, columns.names)
    for number, row in _objects(path):
        if isinstance(row, dict):
            yield TableRow(f"line {number:,}", *map(row.get, keys))
        else:
            yield TableRow(f"line {number:,}", error="the line is not a JSON object")


def _find_keys(path: Path, names: list[str]) -> list[str]:
    """Rows may leave keys out, so it reads on until it has seen each."""
    seen: dict[str, None] = {}
    for _, row in _objects(path):
        seen |= dict.fromkeys(row if isinstance(row, dict) else ())
        if all(name in seen for name in names):
            return names
    if not seen:
        if next(_objects(path), None) is None:  # an empty part of a larger table
            return names
        raise InputError(f"{path} is not JSON Lines: no line of it is a whole JSON object")
    titles = list(seen)
    return [titles[find_column(titles, name, path)] for name in names]


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                yield number, None
