"""The resume record: a SQLite file that holds every finished row (see docs/jobs.md).

The results file is only ever a copy of rows that are safe here, so nothing done to it loses work.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.sources.items import Id

APPLICATION_ID = int.from_bytes(b"SHOL")
VERSION = 3

PIECES = """
CREATE TABLE pieces (
    id NOT NULL, number INTEGER NOT NULL, count INTEGER NOT NULL, errors INTEGER NOT NULL,
    is_last INTEGER NOT NULL, made_by TEXT, crc INTEGER, rows BLOB NOT NULL, state BLOB,
    UNIQUE (id, number)
);
"""
PIECE_COLUMNS = "id, number, count, errors, is_last, made_by, rows, state, crc"
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL, crc INTEGER);
CREATE TABLE rows (
    id UNIQUE NOT NULL, stamp TEXT NOT NULL, ranking TEXT, row BLOB NOT NULL, crc INTEGER,
    made_by TEXT
);
{PIECES}
"""
# From each version to the next.
MIGRATIONS = {1: "ALTER TABLE rows ADD COLUMN made_by TEXT;", 2: PIECES}
# Unlike REPLACE, it leaves a row in its place among the others.
ADD_ROW = """
INSERT INTO rows (id, stamp, ranking, row, made_by, crc) VALUES (?, ?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET
    stamp = excluded.stamp, ranking = excluded.ranking, row = excluded.row,
    made_by = excluded.made_by, crc = excluded.crc
"""
ADD_PIECE = f"REPLACE INTO pieces ({PIECE_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
ROW_OF = "SELECT row FROM rows WHERE id = ?"
DROP_PIECES = "DELETE FROM pieces WHERE id = ?"


class PieceRows(NamedTuple):
    number: int
    is_last: bool
    is_retried: bool = False  # the file could not be read further, so the next run tries again
    state: bytes | None = None  # a stateful model's, after it
    rows: Sequence[bytes] = ()
    errors: int = 0  # among the rows


class StoredPiece(NamedTuple):
    number: int
    size: int  # in rows
    errors: int
    is_last: bool
    made_by: str | None
    has_state: bool


class Stored(NamedTuple):
    stamp: str
    failed: bool
    made_by: str | None
    has_pieces: bool


class Entry(NamedTuple):
    """An input's one row; or, with no `row`, one of its pieces."""

    id: Id
    stamp: str
    ranking: tuple[int, ...] | None  # None for an item that failed
    row: bytes
    made_by: str | None = None  # each stage's BOARD/BACKEND, with commas between
    piece: PieceRows | None = None

    @property
    def rows(self) -> Sequence[bytes]:
        return self.piece.rows if self.piece else (self.row,)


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
        if not self._is_known:  # `settings` refuses it, with the reason
            return True
        settings = self._db.execute("SELECT name, value, crc FROM settings")
        rows = self._db.execute(f"SELECT id, stamp, ranking, row, {self._made_by}, crc FROM rows")
        query = f"SELECT {PIECE_COLUMNS} FROM pieces"
        pieces = self._db.execute(query) if self._version == VERSION else ()
        return all(stored == _sealed(*stored[:-1]) for stored in chain(settings, rows, pieces))

    @property
    def _is_known(self) -> bool:
        return self._version in (*MIGRATIONS, VERSION)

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
        if not self._is_known:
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
            elif steps := "".join(map(MIGRATIONS.__getitem__, range(self._version, VERSION))):
                self._db.executescript(f"BEGIN; {steps} PRAGMA user_version = {VERSION}; COMMIT")
            self._version = VERSION
        self.update(settings)

    def update(self, settings: Mapping[str, Any], dropped: Iterable[Id] = ()) -> None:
        """Stores the settings and deletes the rows, or does neither."""
        values = [_sealed(name, json.dumps(value)) for name, value in settings.items()]
        with self._guard(), self._db:
            self._db.executemany("REPLACE INTO settings VALUES (?, ?, ?)", values)
            keys = [(_key(id),) for id in dropped]
            self._db.executemany("DELETE FROM rows WHERE id = ?", keys)
            self._db.executemany(DROP_PIECES, keys)

    def _empty(self) -> None:
        """Copies an empty record over it: to drop a table, SQLite must trust the old pages."""
        with closing(sqlite3.connect(":memory:")) as empty:
            empty.executescript(f"PRAGMA page_size = {self._pragma('page_size')}; {SCHEMA}")
            empty.backup(self._db)

    def add(self, entries: Iterable[Entry]) -> None:
        """All of them or none, and on the disk when it returns."""
        entries, pack = list(entries), msgpack.Packer().pack
        values = (
            _sealed(_key(id), stamp, _text(ranking), row, None if piece else made_by, pack=pack)
            for id, stamp, ranking, row, made_by, piece in entries
        )
        with self._guard(), self._db:
            if self._db.execute("SELECT 1 FROM pieces LIMIT 1").fetchone():
                replacing = [(_key(entry.id),) for entry in entries if self._replaces(entry)]
                self._db.executemany(DROP_PIECES, replacing)
            self._db.executemany(ADD_ROW, values)
            pieces = (_sealed_piece(entry, entry.piece) for entry in entries if entry.piece)
            self._db.executemany(ADD_PIECE, pieces)

    def _replaces(self, entry: Entry) -> bool:
        """Whether it takes the place of all of its input's pieces."""
        return not entry.piece or next(self._look_up("stamp", [entry.id])) != (entry.stamp,)

    def entries(self, id: Id) -> Iterator[Entry]:
        """The input's row, or each of its pieces."""
        ((stamp, row, made_by),) = self._look_up(f"stamp, row, {self._made_by}", [id])
        if row:
            (ranking,) = self.rankings([id])
            yield Entry(id, stamp, None if ranking is None else tuple(ranking), row, made_by)
        for number, _, errors, is_last, made_by, _ in () if row else self.pieces(id):
            rows, state = self._piece_rows(id, number), self.state(id, number)
            piece = PieceRows(number, is_last, False, state, rows, errors)
            yield Entry(id, stamp, (), b"", made_by, piece)

    def ids(self) -> Iterator[Id]:
        """In the order in which they first got a row."""
        with self._guard():
            for (key,) in self._db.execute("SELECT id FROM rows ORDER BY rowid"):
                yield _id(key)

    def states(self, ids: Iterable[Id]) -> Iterator[Stored | None]:
        """None for an id with no row."""
        columns = f"stamp, ranking IS NULL, {self._made_by}, NOT length(row)"
        return (found and Stored(*found) for found in self._look_up(columns, ids))

    def pieces(self, id: Id) -> list[StoredPiece]:
        columns = "number, count, errors, is_last, made_by, typeof(state) != 'null'"
        query = f"SELECT {columns} FROM pieces WHERE id = ? ORDER BY number"
        with self._guard():
            return [StoredPiece(*found) for found in self._db.execute(query, (_key(id),))]

    def state(self, id: Id, number: int) -> bytes | None:
        return self._of_piece("state", id, number)

    def _piece_rows(self, id: Id, number: int) -> list[bytes]:
        return list(msgpack.unpackb(self._of_piece("rows", id, number)))

    def _of_piece(self, column: str, id: Id, number: int) -> bytes | None:
        query = f"SELECT {column} FROM pieces WHERE id = ? AND number = ?"
        with self._guard():
            value: bytes | None = self._db.execute(query, (_key(id), number)).fetchone()[0]
        return value

    def rankings(self, ids: Iterable[Id]) -> Iterator[list[int] | None]:
        with self._guard():
            for (text,) in self._look_up("ranking", ids):
                yield None if text is None else list(map(int, text.split()))

    def rows(self, wanted: Iterable[tuple[Id, Iterable[int] | None]]) -> Iterator[bytes]:
        """Of each id, the rows of those pieces, or all that it has."""
        with self._guard():
            for id, numbers in wanted:
                (row,) = self._db.execute(ROW_OF, (_key(id),)).fetchone()
                if row:
                    yield row
                    continue
                for number in [p.number for p in self.pieces(id)] if numbers is None else numbers:
                    yield from self._piece_rows(id, number)

    def owned_rows(self) -> Iterator[tuple[Id, int | None, bytes]]:
        """Every row, after its id and its piece."""
        with self._guard():
            for key, row in self._db.execute("SELECT id, row FROM rows WHERE length(row)"):
                yield _id(key), None, row
            query = "SELECT id, number, rows FROM pieces"
            for key, number, rows in self._db.execute(query) if self._version == VERSION else ():
                yield from ((_id(key), number, row) for row in msgpack.unpackb(rows))

    def all_rows(self) -> Iterator[bytes]:
        return (row for _, _, row in self.owned_rows())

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


def _sealed(*values: object, pack: Callable[[Any], bytes] = msgpack.packb) -> tuple[object, ...]:
    """A last value of None is not summed, so rows of format 1 keep their checksums."""
    return *values, zlib.crc32(pack(values[:-1] if values[-1] is None else values))


def _sealed_piece(entry: Entry, piece: PieceRows) -> tuple[object, ...]:
    counts = piece.number, len(piece.rows), piece.errors, int(piece.is_last)
    return _sealed(_key(entry.id), *counts, entry.made_by, msgpack.packb(piece.rows), piece.state)


def _text(ranking: tuple[int, ...] | None) -> str | None:
    return None if ranking is None else ("%d " * len(ranking) % ranking)[:-1]


def _key(id: Id) -> int | bytes:
    """A file's name need not be valid text."""
    return id if isinstance(id, int) else os.fsencode(id)


def _id(key: int | bytes) -> Id:
    return key if isinstance(key, int) else os.fsdecode(key)
