"""Weights on disk, plain and packed: a file for each blob, named by its hash, and only mapped.

Hashing a file on every use would take as long as reading the model. So a file that is known to be
right carries a mark, in its modification time, which any write removes. A new file's mark holds
only until the machine restarts, since a power cut may lose what was not yet on the disk.
"""

import hashlib
import logging
import mmap
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

from shoal.backends.cache import cache_folder, is_ours, listing, trim
from shoal.backends.files import make_private_folder
from shoal.backends.host.resources import is_in_memory
from shoal.graph.ir import Array
from shoal.graph.weights import CHUNK, Blob, Chunk, Store, chunks, exact_blob, sha256

log = logging.getLogger(__name__)

SIZE_LIMIT = 32 << 30
DISK_SHARE = 0.5  # of the space that other files leave
_TRIM_BYTES = 64 << 20  # written between looks at the folder's size
_ON_DISK = 1_000_000_000  # a mark, in seconds. Marks are even, as FAT's times are.

_mapped: WeakValueDictionary[Path, Blob] = WeakValueDictionary()  # so that each is mapped once


class WeightStore(Store):
    """Private to the user, and safe between processes. A blob outlives its file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unchecked = _TRIM_BYTES

    def find(self, digest: str) -> Blob | None:
        if not digest.isalnum():  # it becomes a path
            return None
        path = self.folder / digest
        with suppress(OSError), path.open("rb", buffering=0) as file:
            if is_ours(status := os.fstat(file.fileno())):
                if status.st_mtime in (_ON_DISK, _boot_mark()):
                    _mark(file, int(status.st_mtime))
                elif not _verified(file, path):
                    return None
                return _mapped.get(path) or self._known(Blob.mapped(digest, file.fileno()))
        return _mapped.get(path)

    def add(self, content: Iterable[Chunk], nbytes: int) -> Blob:
        draft, digest, offset = self.draft(nbytes), hashlib.sha256(), 0
        for chunk in content:
            digest.update(chunk)
            draft.write(offset, chunk)
            offset += len(chunk)
        return self.commit(draft, digest.hexdigest())

    def put(self, array: Array) -> Blob:
        blob = exact_blob(array)
        return (blob and self.find(blob.digest)) or self.add(chunks(array), array.nbytes)

    def draft(self, nbytes: int) -> "Draft":
        self._unchecked += nbytes
        if self._unchecked > _TRIM_BYTES:
            self._unchecked = 0
            with suppress(OSError):
                self._make_room(nbytes)
        return Draft(self.folder, nbytes)

    def commit(self, draft: "Draft", digest: str) -> Blob:
        """A draft of what is here already is dropped, usually before any of it reaches the disk."""
        return self.find(digest) or self._known(draft.finish(digest))

    def disk_room(self) -> int:
        """The bytes of blobs that a disk can hold. Any more take memory that cannot be dropped."""
        room = 0
        for folder in self.folder, None:  # as a draft tries them
            with suppress(OSError):
                if folder:
                    make_private_folder(folder)
                with tempfile.TemporaryFile(dir=folder) as file:
                    if is_in_memory(os.fstat(file.fileno()).st_dev):
                        break
                room = max(room, self._space() if folder else _free(Path(tempfile.gettempdir())))
        return room

    def _known(self, blob: Blob) -> Blob:
        return _mapped.setdefault(self.folder / blob.digest, blob)

    def _space(self) -> int:
        return _free(self.folder) + sum(status.st_size for _, status in listing(self.folder))

    def _make_room(self, nbytes: int) -> None:
        limit = min(SIZE_LIMIT, DISK_SHARE * self._space()) - nbytes
        trim(self.folder, limit, lambda status: status.st_atime_ns, spared=_mapped)


_store_in = cache(WeightStore)


def weight_store() -> WeightStore:
    """That of the cache folder."""
    return _store_in(cache_folder() / "weights")


class Draft:
    """A blob being written: to the cache, or else to a file with no name, or else to memory."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        self._folder = folder
        self._places = _places(folder, nbytes)
        self._place = next(self._places)

    def write(self, offset: int, chunk: Chunk) -> None:
        try:
            self._place.seek(offset)
            if (written := self._place.write(chunk)) < len(chunk):
                self.write(offset + written, chunk[written:])
        except OSError as error:
            self._move(error)
            self.write(offset, chunk)

    def content(self) -> Iterator[bytes]:
        return _content(self._place)

    def finish(self, digest: str) -> Blob:
        if isinstance(place := self._place, mmap.mmap):
            return Blob.in_memory(digest, place)
        try:
            blob = Blob.mapped(digest, place.fileno())
        except OSError as error:  # not every file system maps files
            self._move(error)
            return self.finish(digest)
        _mark(place, _boot_mark())
        if isinstance(place.name, str):
            with suppress(OSError):
                Path(place.name).replace(self._folder / digest)
        return blob

    def __del__(self) -> None:
        _discard(self._place)

    def _move(self, error: OSError) -> None:
        log.info("cannot keep weights in a file: %s", error)
        full, self._place = self._place, next(self._places)
        for number, chunk in enumerate(_content(full)):
            self.write(number * CHUNK, chunk)
        _discard(full)


def _places(folder: Path, nbytes: int) -> Iterator[IO[bytes] | mmap.mmap]:
    with suppress(OSError):
        make_private_folder(folder)
        yield tempfile.NamedTemporaryFile(buffering=0, prefix=".draft-", dir=folder, delete=False)  # noqa: SIM115
    with suppress(OSError):
        yield tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    yield mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


def _free(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def _content(place: IO[bytes] | mmap.mmap) -> Iterator[bytes]:
    place.seek(0)
    return iter(lambda: place.read(CHUNK), b"")


def _discard(place: IO[bytes] | mmap.mmap) -> None:
    if not isinstance(place, mmap.mmap):
        with suppress(OSError), place:
            if isinstance(place.name, str):
                Path(place.name).unlink()


def _verified(file: IO[bytes], path: Path) -> bool:
    if sha256(_content(file)) != path.name:
        log.warning("the cache entry %s is damaged, and will be rebuilt", path)
        _mapped.pop(path, None)
        path.unlink()
        return False
    with suppress(OSError):
        os.fsync(file.fileno())
        _mark(file, _ON_DISK)
    return True


def _mark(file: IO[bytes], mark: int) -> None:
    """Its access time says which file was used least recently."""
    with suppress(OSError):
        os.utime(file.fileno(), (time.time(), mark))


@cache
def _boot_mark() -> int:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        boot = os.urandom(16)
    return _ON_DISK + 2 + 2 * (zlib.crc32(boot) >> 4)
