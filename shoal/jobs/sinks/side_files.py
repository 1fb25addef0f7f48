"""The files that rows name, such as masks and crops: each is one id's, on any file system."""

import errno
import hashlib
import itertools
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.backends.files import sync
from shoal.jobs.postprocess.tasks import SideFile
from shoal.jobs.sinks.folders import Folder
from shoal.jobs.sinks.paths import writing
from shoal.jobs.sources.items import Id

# The name is too long, has a character that the disk forbids, or is both a file's and a folder's.
BAD_NAME = {
    errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EEXIST, errno.EISDIR, errno.ENOTDIR,
}  # fmt: skip


class SideFiles:
    """A name is a file's path from the results' folder, `root`, as its row gives it."""

    def __init__(self, root: Path, folders: Sequence[Folder]) -> None:
        self._folders = {folder.kind.field: folder for folder in folders}
        self._root = root
        self._names: dict[Id, dict[str, Folder]] = {}
        self._incomplete: set[Id] = set()  # their rows name a file that is not theirs
        self._repairs: set[Id] = set()  # they run again only for a file that is lost or torn
        self._owners: dict[str, Id | None] = {  # by folded name
            _folded(f"{folder.name}/{name}"): None for folder in folders for name in folder.notes
        }

    def adopt(self, id: Id, fields: Mapping[str, Any]) -> None:
        """Takes note of an earlier row. If two name one file, it is neither's."""
        for holder in (fields, *fields.get("boxes", ())):
            for field, folder in self._folders.items():
                if name := holder.get(field):
                    self._adopt(id, name, folder)

    def _adopt(self, id: Id, name: str, folder: Folder) -> None:
        below = name.removeprefix(f"{folder.name}/")
        if below == name or ".." in below.split("/"):
            self._incomplete.add(id)
        elif (owner := self._owners.setdefault(_folded(name), id)) == id:
            self._names.setdefault(id, {})[name] = folder
        else:
            self._incomplete |= {id} if owner is None else {id, owner}

    def rename(self, old: Id, new: Id) -> None:
        if old in self._incomplete:
            self._incomplete.add(new)
        self._names[new] = self._names.pop(old, {})
        self._owners |= dict.fromkeys(map(_folded, self._names[new]), new)

    def need_repair(self, id: Id) -> bool:
        """Whether a row that still holds must run again for its files."""
        if id in self._incomplete:
            return True
        names = self._names.get(id, {}).items()
        if not all(folder.kind.is_whole(self._path(name)) for name, folder in names):
            self._repairs.add(id)
        return id in self._repairs

    def write(self, id: Id, fields: dict[str, Any], files: Iterable[SideFile]) -> dict[str, Any]:
        """Replaces the id's files. Returns the fields with the files' names among them."""
        kept = self._corrections(id)
        self.remove(id, but=kept.values())
        for field, data, at in files:
            folder = self._folders[field]
            if field in kept:
                fields = {field: kept[field], **fields}
            elif at is None:
                fields = {field: self._place(id, folder, folder.kind.name(id), data), **fields}
            else:
                box = fields["boxes"][at]
                name = folder.kind.name(f"{id}.{at + 1}")
                box[field] = self._place(id, folder, name, data, f"{_class_folder(box)}/")
        return fields

    def _corrections(self, id: Id) -> dict[str, str]:
        """By field, the files that a repair leaves, as someone may have corrected them."""
        names = self._names.get(id, {}) if id in self._repairs else {}
        return {
            folder.kind.field: name
            for name, folder in names.items()
            if folder.kind.may_be_corrected and self._path(name).is_file()
        }

    def sync(self, ids: Iterable[Id]) -> None:
        paths = [self._path(name) for id in ids for name in self._names.get(id, ())]
        tops = {folder.path.parent for folder in self._folders.values()}
        above = {folder for top in tops for folder in top.parents} - tops
        folders = {folder for path in paths for folder in path.parents}
        for path in (*paths, *(folders - above)):
            with writing(path):
                sync(path)

    def remove(self, id: Id, but: Iterable[str] = ()) -> None:
        names = self._names.get(id, {})
        for name in names.keys() - but:
            del names[name]
            with writing(self._path(name)):
                self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._root / name))

    def _place(self, id: Id, folder: Folder, wanted: str, data: bytes, group: str = "") -> str:
        """Writes the file as `wanted`, or under a hash of that where the name cannot be had.

        A hash stays in `group`, a crop's class folder, unless that cannot be had either.
        """
        name = f"{folder.name}/{_inside(group + wanted)}"
        with writing(self._path(name)):
            if not self._try_name(id, folder, name, data):
                if not folder.kind.may_hash:
                    raise ValueError(f"the name {name} is taken, or the disk forbids it")
                name = self._hashed(id, folder, group, wanted)
                if not self._try_name(id, folder, name, data):
                    name = self._hashed(id, folder, "", wanted)
                    self._write(name, data)
        self._names.setdefault(id, {})[name] = folder
        self._owners[_folded(name)] = id
        return name

    def _hashed(self, id: Id, folder: Folder, group: str, wanted: str) -> str:
        names = (f"{folder.name}/{group}{n}{folder.kind.suffix}" for n in _digests(id, wanted))
        return next(name for name in names if self._is_free(id, name))

    def _is_free(self, id: Id, name: str) -> bool:
        return self._owners.get(_folded(name), id) == id

    def _try_name(self, id: Id, folder: Folder, name: str, data: bytes) -> bool:
        # A .csv cannot spell a byte that is not UTF-8, and a link could lead out of the folder.
        is_text = not any("\ud800" <= character <= "\udfff" for character in name)
        parent = Path(os.path.realpath(self._path(name).parent))
        if not ((is_text or not folder.kind.may_hash) and self._is_free(id, name)):
            return False
        if not parent.is_relative_to(os.path.realpath(folder.path)):
            return False
        try:
            self._write(name, data)
        except OSError as error:
            if error.errno not in BAD_NAME:
                raise
            return False
        return True

    def _write(self, name: str, data: bytes) -> None:
        path = self._path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link to another file
        path.write_bytes(data)


def _inside(name: str) -> str:
    """A path that stays in its folder, wherever the id points."""
    parts = ("__" if part == ".." else part for part in Path(name).parts)
    return "/".join(part.strip("/") or "_" for part in parts)


def _class_folder(box: Mapping[str, Any]) -> str:
    """The number keeps classes apart. Of the label, only letters and digits reach the path."""
    words = "".join(c if c.isalnum() else " " for c in (box["label"] or "")[:40]).split()
    return "_".join([str(box["index"]), *words])


def _digests(id: Id, name: str) -> Iterator[str]:
    for n in itertools.count():
        yield hashlib.sha256(ascii((id, name, n)).encode()).hexdigest()[:16]


def _folded(name: str) -> str:
    """Equal for names that are one file on FAT, NTFS or APFS."""
    parts = unicodedata.normalize("NFD", name).upper().casefold().split("/")
    return "/".join(part.rstrip(". ") for part in parts)
