"""The folders of side files: what each kind holds, and which job a folder belongs to."""

import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL.PngImagePlugin import PngImageFile

from shoal.backends.files import sync
from shoal.graph.errors import InputError
from shoal.jobs.postprocess.pictures import COMMENT
from shoal.jobs.postprocess.tasks import PALETTE
from shoal.jobs.settings import START_OVER
from shoal.jobs.sinks.paths import writing
from shoal.jobs.sources.inputs import OWNER_FILE
from shoal.jobs.sources.items import Id

DAMAGE = (OSError, SyntaxError, ValueError, IndexError)  # what Pillow raises for a bad PNG
JPEG_END = b"\xff\xd9"


class Kind(NamedTuple):
    field: str  # of a row or a box, which holds the file's name
    suffix: str
    name: Callable[[Id], str]
    is_whole: Callable[[Path], bool]
    is_ours: Callable[[Path], bool]
    may_hash: bool = True  # False where readers find the file by its name alone
    may_be_corrected: bool = False  # by hand, so it lasts as long as its row


class Folder:
    def __init__(
        self, kind: Kind, path: Path, results: Path, notes: Mapping[str, bytes] | None = None
    ) -> None:
        """`notes` are the files in it that belong to no row."""
        self.kind, self.path = kind, path
        self.name = os.path.relpath(path, results.parent)
        self.notes = dict(notes or {})
        if kind is not MASKS:  # whose folder has the results' name
            self.notes[OWNER_FILE] = os.fsencode(os.path.relpath(results, path)) + b"\n"

    def check(self, *, overwrite: bool) -> None:
        """Refuses a folder that holds the user's own files, or another job's."""
        if OWNER_FILE not in self.notes:
            return
        with writing(self.path):
            if (self.path / OWNER_FILE).exists():
                owner = (self.path / OWNER_FILE).read_bytes()
                if owner not in (b"", self.notes[OWNER_FILE]) and not overwrite:
                    results = os.path.normpath(self.path / os.fsdecode(owner).strip())
                    raise InputError(f"{self.path} belongs to {results}: {START_OVER}")
            elif self.has_files():
                raise InputError(
                    f"{self.path} holds what Shoal did not write: choose a new or empty folder"
                )

    def has_files(self) -> bool:
        if not self.path.is_dir():
            return self.path.exists()
        return any(not path.name.startswith(".") for path in self.path.iterdir())

    def claim(self) -> None:
        for name, data in reversed(self.notes.items()):  # the owner first
            path = self.path / name
            with writing(path):
                found = path.read_bytes() if path.is_file() else b""
                is_corrected = name != OWNER_FILE and not data.startswith(found)
                if found != data and not is_corrected:
                    self.path.mkdir(parents=True, exist_ok=True)
                    path.unlink(missing_ok=True)  # it may be a link to another file
                    path.write_bytes(data)
                    sync(path)

    def clear(self) -> None:
        """Removes an earlier job's files, and leaves whatever else was put among them."""
        for path in sorted(self.path.rglob("*"), reverse=True):
            with writing(path):
                if path.is_dir():
                    with suppress(OSError):  # it is not empty
                        path.rmdir()
                elif self._is_ours(path):
                    path.unlink()
        if not self.notes:
            with suppress(OSError):
                self.path.rmdir()

    def _is_ours(self, path: Path) -> bool:
        if path.parent == self.path and path.name in self.notes:
            return path.name != OWNER_FILE
        if path.suffix.lower() != self.kind.suffix or not path.is_file():
            return False
        return not path.stat().st_size or self.kind.is_ours(path)  # a power cut leaves it empty


def _is_whole_png(path: Path) -> bool:
    try:
        with PngImageFile(path) as image:
            image.verify()
    except DAMAGE:
        return False
    return True


def _is_mask(path: Path) -> bool:
    try:
        with PngImageFile(path) as image:
            return image.palette is not None and image.palette.palette == PALETTE
    except DAMAGE:
        return False


def _is_whole_jpeg(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(JPEG_END), os.SEEK_END)
            return file.read() == JPEG_END
    except OSError:
        return False


def _is_our_jpeg(path: Path) -> bool:
    with path.open("rb") as file:
        return COMMENT in file.read(100)


def _jpeg_name(id: Id) -> str:
    return str(id) if str(id).lower().endswith(".jpg") else f"{id}.jpg"


def _label_name(id: Id) -> str:
    return posixpath.splitext(str(id))[0] + ".txt"


def _is_label_file(path: Path) -> bool:
    return not path.read_bytes().translate(None, b"0123456789. \r\n")


MASKS = Kind("mask", ".png", "{}.png".format, _is_whole_png, _is_mask)
DRAWINGS = Kind("drawing", ".jpg", _jpeg_name, _is_whole_jpeg, _is_our_jpeg)
CROPS = DRAWINGS._replace(field="crop")
# Any file counts as whole, so that labels which were corrected by hand stay.
LABELS = Kind(
    "label_file",
    ".txt",
    _label_name,
    Path.is_file,
    _is_label_file,
    may_hash=False,
    may_be_corrected=True,
)
