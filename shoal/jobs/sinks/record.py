"""The resume record: a SQLite file that holds every finished row (see docs/jobs.md).

The results file is only ever a copy of rows that are safe here, so nothing done to it loses work.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.sources.items import Id

APPLICATION_ID = int.from_bytes(b"SHOL")
VERSION = 2

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL, crc INTEGER);
CREATE TABLE rows (
    id UNIQUE NOT NULL, stamp TEXT NOT NULL, ranking TEXT, row BLOB NOT NULL, crc INTEGER,
    made_by TEXT
);
"""
FROM_VERSION_1 = f"""
BEGIN; ALTER TABLE rows ADD COLUMN made_by TEXT; PRAGMA user_version = {VERSION}; COMMIT;
"""
# Unlike REPLACE, it leaves a row in its place among the others.
ADD_ROW = """
INSERT INTO rows (id, stamp, ranking, row, made_by, crc) VALUES (?, ?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET
    stamp = excluded.stamp, ranking = excluded.ranking, row = excluded.row,
    made_by = excluded.made_by, crc = excluded.crc
"""


class Entry(NamedTuple):
    id: Id
    stamp: str
    ranking: tuple[int, ...] | None  # None for an item that failed
    row: bytes
    made_by: str | None = None  # each stage's BOARD/BACKEND, with commas between


class NotARecord(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged or not a resume record: use --overwrite to start over")


class Record:
    """While it is open, no other job can open it. One thread may use it at a time."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.path = path
        try:
            self._open()
        except NotARecord:
            if not overwrite:
                raise
            path.unlink()
            self._open()

    def _open(self) -> None:
        with self._guard():
            self._db = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
            try:
                self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
                self._db.executescript("BEGIN EXCLUSIVE; ROLLBACK")
                self._version = self._pragma("user_version")
                if not self.is_blank and not self._is_sound():
                    raise NotARecord(self.path)
            except BaseException:
                self._db.close()
                raise

    def _pragma(self, name: str) -> Any:
        return self._db.execute(f"PRAGMA {name}").fetchone()[0]

    def _is_sound(self) -> bool:
        """SQLite checks its own structure, but would hand back a value with a flipped bit."""
        if self._pragma("application_id") != APPLICATION_ID:
            return False
        if self._pragma("integrity_check(1)") != "ok":
            return False
        if self._version not in (1, VERSION):  # `settings` refuses it, with the reason
            return True
        settings = self._db.execute("SELECT name, value, crc FROM settings")
        rows = self._db.execute(f"SELECT id, stamp, ranking, row, {self._made_by}, crc FROM rows")
        return all(stored == _sealed(*stored[:-1]) for stored in chain(settings, rows))

    @property
    def _made_by(self) -> str:
        """A record keeps its format until a job starts on it."""
        return "NULL" if self._version == 1 else "made_by"

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # text that is not UTF-8, JSON or numbers
            raise NotARecord(self.path) from error
        except sqlite3.Error as error:
            match getattr(error, "sqlite_errorname", None):
                case "SQLITE_BUSY":
                    raise InputError(
                        f"another job is writing these results ({self.path})"
                    ) from error
                case "SQLITE_NOTADB" | "SQLITE_CORRUPT" | "SQLITE_ERROR" | None:
                    raise NotARecord(self.path) from error
                case "SQLITE_READONLY" if os.access(self.path, os.W_OK):  # by a damaged header
                    raise NotARecord(self.path) from error
            raise ShoalError(f"cannot write {self.path}: {error}") from error

    @property
    def is_blank(self) -> bool:
        """True until a job has started on it."""
        return not self._db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]

    def settings(self) -> dict[str, Any]:
        if self._version not in (1, VERSION):
            raise InputError(
                f"{self.path} has format {self._version}, and this Shoal reads {VERSION}: "
                "use the Shoal that wrote it, or --overwrite to start over"
            )
        with self._guard():
            stored = self._db.execute("SELECT name, value FROM settings")
            return {name: json.loads(value) for name, value in stored}

    def start(self, settings: Mapping[str, Any], *, afresh: bool) -> None:
        with self._guard(), self._db:
            self._db.execute("PRAGMA journal_mode = WAL")
            if afresh:
                self._empty()
            elif self._version == 1:
                self._db.executescript(FROM_VERSION_1)
            self._version = VERSION
        self.update(settings)

    def update(self, settings: Mapping[str, Any], dropped: Iterable[Id] = ()) -> None:
        """Stores the settings and deletes the rows, or does neither."""
        values = [_sealed(name, json.dumps(value)) for name, value in settings.items()]
        with self._guard(), self._db:
            self._db.executemany("REPLACE INTO settings VALUES (?, ?, ?)", values)
            self._db.executemany("DELETE FROM rows WHERE id = ?", ((_key(id),) for id in dropped))

    def _empty(self) -> None:
        """Copies an empty record over it: to drop a table, SQLite must trust the old pages."""
        with closing(sqlite3.connect(":memory:")) as empty:
            empty.executescript(f"PRAGMA page_size = {self._pragma('page_size')}; {SCHEMA}")
            empty.backup(self._db)

    def add(self, entries: Iterable[Entry]) -> None:
        """All of them or none, and on the disk when it returns."""
        values = (
            _sealed(_key(id), stamp, _text(ranking), row, made_by)
            for id, stamp, ranking, row, made_by in entries
        )
        with self._guard(), self._db:
            self._db.executemany(ADD_ROW, values)

    def entry(self, id: Id) -> Entry:
        ((stamp, row, made_by),) = self._look_up(f"stamp, row, {self._made_by}", [id])
        (ranking,) = self.rankings([id])
        return Entry(id, stamp, None if ranking is None else tuple(ranking), row, made_by)

    def ids(self) -> Iterator[Id]:
        """In the order in which they first got a row, as `all_rows` is."""
        with self._guard():
            for (key,) in self._db.execute("SELECT id FROM rows ORDER BY rowid"):
                yield key if isinstance(key, int) else os.fsdecode(key)

    def states(self, ids: Iterable[Id]) -> Iterator[tuple[str, bool, str | None] | None]:
        """The stamp of each id's row, whether it failed, and what made it; or None for no row."""
        return self._look_up(f"stamp, ranking IS NULL, {self._made_by}", ids)

    def rankings(self, ids: Iterable[Id]) -> Iterator[list[int] | None]:
        with self._guard():
            for (text,) in self._look_up("ranking", ids):
                yield None if text is None else list(map(int, text.split()))

    def rows(self, ids: Iterable[Id]) -> Iterator[bytes]:
        return (row for (row,) in self._look_up("row", ids))

    def all_rows(self) -> Iterator[bytes]:
        with self._guard():
            yield from (row for (row,) in self._db.execute("SELECT row FROM rows ORDER BY rowid"))

    def __len__(self) -> int:
        with self._guard():
            return int(self._db.execute("SELECT count(*) FROM rows").fetchone()[0])

    def _look_up(self, columns: str, ids: Iterable[Id]) -> Iterator[Any]:
        query = f"SELECT {columns} FROM rows WHERE id = ?"
        with self._guard():
            for id in ids:
                yield self._db.execute(query, (_key(id),)).fetchone()

    def close(self) -> None:
        """A record that no job started on is removed."""
        try:
            with self._guard():
                if self.is_blank:
                    self.path.unlink()
        finally:
            self._db.close()


def _sealed(*values: object) -> tuple[object, ...]:
    """A last value of None is not summed, so rows of format 1 keep their checksums."""
    return *values, zlib.crc32(msgpack.packb(values[:-1] if values[-1] is None else values))


def _text(ranking: tuple[int, ...] | None) -> str | None:
    return None if ranking is None else " ".join(map(str, ranking))


def _key(id: Id) -> int | bytes:
    """A file's name need not be valid text."""
    return id if isinstance(id, int) else os.fsencode(id)
