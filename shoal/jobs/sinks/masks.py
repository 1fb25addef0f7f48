"""The folder of masks beside the results: one file for each id, on any file system."""

import errno
import hashlib
import itertools
import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from PIL.PngImagePlugin import PngImageFile

from shoal.backends.files import sync
from shoal.jobs.postprocess.tasks import PALETTE
from shoal.jobs.sinks.paths import writing
from shoal.jobs.sources.items import Id

# The name is too long, has a character that the disk forbids, or is both a file's and a folder's.
BAD_NAME = {
    errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EEXIST, errno.EISDIR, errno.ENOTDIR,
}  # fmt: skip
DAMAGE = (OSError, SyntaxError, ValueError, IndexError)  # what Pillow raises for a bad PNG


class Masks:
    """A name is a mask's path from the results' folder, as its row gives it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[Id, str] = {}
        self._owners: dict[str, Id] = {}  # by folded name

    def adopt(self, id: Id, name: str | None) -> None:
        """Takes note of an earlier row. If two name one file, it is neither's."""
        if name is None or not name.startswith(f"{self._folder.name}/") or "/../" in name:
            return
        owner = self._owners.setdefault(_folded(name), id)
        if owner == id:
            self._names[id] = name
        else:
            self._names.pop(owner, None)

    def rename(self, old: Id, new: Id) -> None:
        if name := self._names.pop(old, None):
            self._names[new], self._owners[_folded(name)] = name, new

    def is_whole(self, id: Id) -> bool:
        if id not in self._names:
            return False
        try:
            with PngImageFile(self._path(self._names[id])) as mask:
                mask.verify()
        except DAMAGE:
            return False
        return True

    def write(self, id: Id, png: bytes) -> str:
        """Returns `ID.png` in the folder, or a hash of the id where that name cannot be had."""
        name = self._names.get(id) or self._plain_name(id)
        with writing(self._path(name)):
            if not self._try_name(id, name, png):
                name = next(n for n in self._hashed_names(id) if self._is_free(id, n))
                self._write(name, png)
        self._names[id], self._owners[_folded(name)] = name, id
        return name

    def sync(self, ids: Iterable[Id]) -> None:
        names = [Path(self._names[id]) for id in ids if id in self._names]
        folders = {folder for name in names for folder in name.parents}
        for name in (*names, *folders):
            with writing(self._path(name)):
                sync(self._path(name))

    def remove(self, id: Id) -> None:
        if name := self._names.pop(id, None):
            with writing(self._path(name)):
                self._path(name).unlink(missing_ok=True)

    def clear(self) -> None:
        """Removes an earlier job's masks, and leaves whatever else was put among them."""
        for path in sorted(self._folder.rglob("*"), reverse=True):
            if path.is_dir():
                with suppress(OSError):  # it is not empty
                    path.rmdir()
            elif path.suffix == ".png" and _is_mask(path):
                with writing(path):
                    path.unlink()
        with suppress(OSError):
            self._folder.rmdir()

    def _path(self, name: str | Path) -> Path:
        return self._folder.parent / name

    def _plain_name(self, id: Id) -> str:
        """Inside the folder, wherever the id points."""
        parts = ("__" if part == ".." else part for part in Path(f"{id}.png").parts)
        return "/".join([self._folder.name, *(part.strip("/") or "_" for part in parts)])

    def _hashed_names(self, id: Id) -> Iterable[str]:
        digests = (hashlib.sha256(ascii((id, n)).encode()).hexdigest() for n in itertools.count())
        return (f"{self._folder.name}/{digest[:16]}.png" for digest in digests)

    def _is_free(self, id: Id, name: str) -> bool:
        return self._owners.get(_folded(name), id) == id

    def _try_name(self, id: Id, name: str, png: bytes) -> bool:
        # A .csv cannot spell a byte that is not UTF-8, and a link could lead out of the folder.
        is_text = not any("\ud800" <= character <= "\udfff" for character in name)
        parent = Path(os.path.realpath(self._path(name).parent))
        if not (is_text and self._is_free(id, name)):
            return False
        if not parent.is_relative_to(os.path.realpath(self._folder)):
            return False
        try:
            self._write(name, png)
        except OSError as error:
            if error.errno not in BAD_NAME:
                raise
            return False
        return True

    def _write(self, name: str, png: bytes) -> None:
        path = self._path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link to another file
        path.write_bytes(png)


def _folded(name: str) -> str:
    """Equal for names that are one file on FAT, NTFS or APFS."""
    parts = unicodedata.normalize("NFD", name).upper().casefold().split("/")
    return "/".join(part.rstrip(". ") for part in parts)


def _is_mask(path: Path) -> bool:
    try:
        with PngImageFile(path) as image:
            return image.palette is not None and image.palette.palette == PALETTE
    except DAMAGE:
        return path.is_file() and not path.stat().st_size  # as a power cut leaves it
