"""The disk cache of compiled code. Any error in reading it counts as a miss."""

import hashlib
import logging
import os
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from shoal.backends.files import write_private

log = logging.getLogger(__name__)

SIZE_LIMIT = 1 << 30  # of each kind of entry


def cache_folder() -> Path:
    if chosen := os.environ.get("SHOAL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "shoal"  # noqa: PTH111


@cache
def source_hash(*folders: Path) -> str:
    """A hash of the code in these folders, for keys that must change when that code does."""
    files = sorted(f for folder in folders for f in folder.rglob("*") if f.suffix in (".py", ".cl"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class DiskCache:
    """Bytes by key, private to the user and safe between processes.

    An entry is its payload followed by a CRC-32 of key and payload. Past `limit` bytes, the entries
    used least recently go.
    """

    def __init__(self, kind: str, limit: int = SIZE_LIMIT) -> None:
        self.folder = cache_folder() / kind
        self._limit = limit

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                if not is_ours(os.fstat(file.fileno())):
                    return None
                entry = file.read()
        except OSError:
            return None
        payload = entry[:-4]
        if entry[-4:] != _checksum(key, payload):
            log.warning("the cache entry %s is damaged, and will be rebuilt", path)
            return None
        with suppress(OSError):
            os.utime(path)
        return payload

    def put(self, key: str, payload: bytes) -> None:
        checksum = _checksum(key, payload)
        try:
            write_private(self._path(key), payload + checksum)
            # Listing a full folder is slow. With the checksum as a random number, that happens
            # once for each sixteenth of the limit on average, however many processes write.
            if int.from_bytes(checksum) / 2**32 < 16 * len(payload) / self._limit:
                trim(self.folder, self._limit, lambda status: status.st_mtime_ns)
        except OSError as error:
            log.info("cannot write to the cache in %s: %s", self.folder, error)

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()


def is_ours(status: os.stat_result) -> bool:
    """In a shared folder, another user could have put machine code or weights of their own."""
    return status.st_uid in (os.geteuid(), 0)


def trim(
    folder: Path, limit: float, used: Callable[[os.stat_result], int], spared: Container[Path] = ()
) -> None:
    """Removes the files that were `used` least recently, down to `limit` bytes."""
    kept = 0
    for path, status in sorted(listing(folder), key=lambda entry: -used(entry[1])):
        kept += status.st_size
        if kept > limit and path not in spared:
            path.unlink(missing_ok=True)


def listing(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Without the files that other processes rename or remove meanwhile."""
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            yield path, path.stat()


def _checksum(key: str, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(4, "little")
