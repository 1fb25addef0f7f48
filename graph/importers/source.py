"""Reads a model's files in pieces, and notices if one changes."""

import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from shoal.graph.errors import ModelError
from shoal.graph.weights import CHUNK, LARGE, Blob, Store

# Two writes this close together may leave the same times: a tick of the kernel's clock, and FAT's.
_TICK_NS, _WHOLE_SECONDS_TICK_NS = 20_000_000, 2_100_000_000


class Stamp(NamedTuple):
    """What any change to a file changes. Unlike its modification time, `changed` cannot be set."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def is_settled(self) -> bool:
        """Whether a write from now on would give another stamp."""
        tick = _TICK_NS if self.changed % 10**9 else _WHOLE_SECONDS_TICK_NS
        return abs(time.time_ns() - self.changed) > tick


class Reader:
    """Slices of a file, or of bytes."""

    def __init__(self, file: IO[bytes], store: Store) -> None:
        self.file, self._store = file, store
        self.size = file.seek(0, os.SEEK_END)

    def read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        if len(data := self.file.read(end - start)) < end - start:
            raise ModelError("the file was cut short while it was being read")
        return data

    def part(self, start: int, end: int) -> bytes | Blob:
        """A copy that no change to the file can reach."""
        return self.read(start, end) if end - start < LARGE else self.blob(start, end)

    def blob(self, start: int, end: int) -> Blob:
        content = (self.read(at, min(at + CHUNK, end)) for at in range(start, end, CHUNK))
        return self._store.add(content, end - start)


class Files:
    """Opens those of one model. `stamps` has None for one whose next change could be missed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.stamps: dict[Path, Stamp | None] = {}

    @contextmanager
    def open(self, path: Path) -> Iterator[Reader]:
        with path.open("rb") as file:
            if not file.seekable():  # a pipe
                self.stamps[path] = None
                yield Reader(io.BytesIO(file.read()), self.store)
                return
            before = Stamp.of(os.fstat(file.fileno()))
            self.stamps[path] = before if before.is_settled else None
            yield Reader(file, self.store)
            # Renaming or removing it moves only `changed`, and leaves what is open as it was.
            after = Stamp.of(os.fstat(file.fileno()))
            if (after.size, after.modified) != (before.size, before.modified):
                raise ModelError(f"{path.name} changed while it was being read")
