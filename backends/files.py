"""Temporary folders, and files that are replaced whole or not at all."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a forked child exits.

    It is locked, which keeps systemd from removing its files once they are old.
    """
    folder, owner = Path(tempfile.mkdtemp(prefix="shoal-")), os.getpid()
    lock = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield folder
    finally:
        os.close(lock)
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(path: Path, draft: Path, *, durable: bool = False) -> Iterator[IO[bytes]]:
    """Opens `draft`, which takes the place of `path` once it is whole.

    If `durable`, a power cut too leaves either the old file or the new one.
    """
    try:
        with draft.open("wb") as file:
            yield file
        if durable:
            sync(draft)
        draft.replace(path)
        if durable:
            sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Folders that it has to make get mode 0700."""
    for folder in reversed([folder for folder in (path, *path.parents) if not folder.exists()]):
        folder.mkdir(mode=0o700, exist_ok=True)


def write_private(
    path: Path, data: bytes | Iterable[bytes | memoryview], *, durable: bool = False
) -> None:
    """Replaces a file with one of mode 0600."""
    make_private_folder(path.parent)
    descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=path.parent)
    os.close(descriptor)
    with replacing(path, Path(draft), durable=durable) as file:
        file.writelines([data] if isinstance(data, bytes) else data)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's names, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
