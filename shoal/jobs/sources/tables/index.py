"""Lists the rows of a job's tables on disk, so that memory does not grow with them."""

import os
import sqlite3
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.sources.items import Id
from shoal.wording import printable

# `name` is the id as text, since a .csv file cannot tell 7 from "7".
SCHEMA = "CREATE TABLE rows (name PRIMARY KEY, number, stamp, place, path, error)"


class Listed(NamedTuple):
    id: Id
    stamp: str
    place: str  # such as "a.csv line 7"
    path: str | None = None  # of the file that the cell names
    error: str | None = None


class Index:
    def __init__(self) -> None:
        # With no name, SQLite uses a temporary file that not even a kill leaves behind.
        self._db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.execute(SCHEMA)
        self._count = 0

    def add(self, row: Listed) -> None:
        number = row.id if isinstance(row.id, int) else None
        name, place, path = (
            text and os.fsencode(text) for text in (str(row.id), row.place, row.path)
        )
        values = (name, number, row.stamp, place, path, row.error and printable(row.error))
        try:
            self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
        except sqlite3.IntegrityError as error:
            (first,) = self._db.execute("SELECT place FROM rows WHERE name = ?", [name]).fetchone()
            raise InputError(
                f"{os.fsdecode(first)} and {row.place} both have the id {row.id!r}: "
                "make the ids unique, or leave out --id-column to number the rows"
            ) from error
        except sqlite3.Error as error:
            raise ShoalError(f"cannot list the table's rows in $TMPDIR: {error}") from error
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Listed]:
        stored = self._db.execute("SELECT * FROM rows ORDER BY rowid")
        for name, number, stamp, place, path, error in stored:
            id = os.fsdecode(name) if number is None else number
            yield Listed(id, stamp, os.fsdecode(place), path and os.fsdecode(path), error)
