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

Owner = tuple[Id, int | None]  # an input, and its piece if it has any


class SideFiles:
    """A name is a file's path from the results' folder, `root`, as its row gives it."""

    def __init__(self, root: Path, folders: Sequence[Folder]) -> None:
        self._folders = {folder.kind.field: folder for folder in folders}
        self._root = root
        self._names: dict[Owner, dict[str, Folder]] = {}
        self._pieces: dict[Id, set[int]] = {}  # those that have names
        self._incomplete: set[Owner] = set()  # their rows name a file that is not theirs
        self._repairs: set[Owner] = set()  # they run again only for a file that is lost or torn
        self._owners: dict[str, Owner | None] = {  # by folded name
            _folded(f"{folder.name}/{name}"): None for folder in folders for name in folder.notes
        }

    def adopt(self, owner: Owner, fields: Mapping[str, Any]) -> None:
        """Takes note of an earlier row. If two name one file, it is neither's."""
        for holder in (fields, *fields.get("boxes", ())):
            for field, folder in self._folders.items():
                if name := holder.get(field):
                    self._adopt(owner, name, folder)

    def _adopt(self, owner: Owner, name: str, folder: Folder) -> None:
        below = name.removeprefix(f"{folder.name}/")
        if below == name or ".." in below.split("/"):
            self._incomplete.add(owner)
        elif (first := self._owners.setdefault(_folded(name), owner)) == owner:
            self._note(owner, name, folder)
        else:
            self._incomplete |= {owner} if first is None else {owner, first}

    def _note(self, owner: Owner, name: str, folder: Folder) -> None:
        self._names.setdefault(owner, {})[name] = folder
        self._owners[_folded(name)] = owner
        id, piece = owner
        if piece is not None:
            self._pieces.setdefault(id, set()).add(piece)

    def owners(self, id: Id) -> list[Owner]:
        return [(id, piece) for piece in (None, *self._pieces.get(id, ()))]

    def rename(self, old: Id, new: Id) -> None:
        for _, piece in self.owners(old):
            if (old, piece) in self._incomplete:
                self._incomplete.add((new, piece))
            for name, folder in self._names.pop((old, piece), {}).items():
                self._note((new, piece), name, folder)

    def need_repair(self, owner: Owner) -> bool:
        """Whether rows that still hold must run again for their files."""
        if owner in self._incomplete:
            return True
        names = self._names.get(owner, {}).items()
        if not all(folder.kind.is_whole(self._path(name)) for name, folder in names):
            self._repairs.add(owner)
        return owner in self._repairs

    def write(
        self, owner: Owner, stem: Id, fields: dict[str, Any], files: Iterable[SideFile]
    ) -> dict[str, Any]:
        """Names one row's files after `stem`. Returns the fields with those names among them."""
        for field, data, at in files:
            if (folder := self._folders.get(field)) is None:  # a crop that was only for --then
                continue
            if at is None:
                name = self._place(owner, folder, folder.kind.name(stem), data)
                fields = {field: name, **fields}
            else:
                box = fields["boxes"][at]
                name = folder.kind.name(f"{stem}.{at + 1}")
                box[field] = self._place(owner, folder, name, data, f"{_class_folder(box)}/")
        return fields

    def sync(self, owners: Iterable[Owner]) -> None:
        paths = [self._path(name) for owner in owners for name in self._names.get(owner, ())]
        tops = {folder.path.parent for folder in self._folders.values()}
        above = {folder for top in tops for folder in top.parents} - tops
        folders = {folder for path in paths for folder in path.parents}
        for path in (*paths, *(folders - above)):
            with writing(path):
                sync(path)

    def remove(self, owner: Owner, *, keeps_corrections: bool = False) -> None:
        """A repair leaves the files that someone may have corrected."""
        names = self._names.get(owner, {})
        is_repair = keeps_corrections and owner in self._repairs
        for name, folder in list(names.items()):
            if not (is_repair and folder.kind.may_be_corrected and self._path(name).is_file()):
                del names[name]
                if self._owners.get(_folded(name)) == owner and owner[1] is not None:
                    del self._owners[_folded(name)]  # another piece may have that frame now
                with writing(self._path(name)):
                    self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._root / name))

    def _place(
        self, owner: Owner, folder: Folder, wanted: str, data: bytes, group: str = ""
    ) -> str:
        """Writes the file as `wanted`, or under a hash of that where the name cannot be had.

        A hash stays in `group`, a crop's class folder, unless that cannot be had either.
        """
        name = f"{folder.name}/{_inside(group + wanted)}"
        if folder.kind.may_be_corrected and name in self._names.get(owner, ()):
            return name
        with writing(self._path(name)):
            if not self._try_name(owner, folder, name, data):
                if not folder.kind.may_hash:
                    raise ValueError(f"the name {name} is taken, or the disk forbids it")
                name = self._hashed(owner, folder, group, wanted)
                if not self._try_name(owner, folder, name, data):
                    name = self._hashed(owner, folder, "", wanted)
                    self._write(name, data)
        self._note(owner, name, folder)
        return name

    def _hashed(self, owner: Owner, folder: Folder, group: str, wanted: str) -> str:
        names = (
            f"{folder.name}/{group}{n}{folder.kind.suffix}" for n in _digests(owner[0], wanted)
        )
        return next(name for name in names if self._is_free(owner, name))

    def _is_free(self, owner: Owner, name: str) -> bool:
        return self._owners.get(_folded(name), owner) == owner

    def _try_name(self, owner: Owner, folder: Folder, name: str, data: bytes) -> bool:
        # A .csv cannot spell a byte that is not UTF-8, and a link could lead out of the folder.
        is_text = not any("\ud800" <= character <= "\udfff" for character in name)
        parent = Path(os.path.realpath(self._path(name).parent))
        if not ((is_text or not folder.kind.may_hash) and self._is_free(owner, name)):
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
