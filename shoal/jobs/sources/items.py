"""The items of a job. A source lists them again and again, and reads each only on demand."""

import io
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shoal.graph.errors import InputError
from shoal.graph.limits import FILE_BYTES
from shoal.jobs.text import read_text

LEAST_FILE_BYTES = 4096  # what reading any file costs

Id = str | int


class Item(NamedTuple):
    id: Id
    stamp: str  # changes when the content does
    read: Callable[[], Any]
    path: str | None = None  # if it is a file, which may be too long to read whole


class Source(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item]: ...


class InputFile(NamedTuple):
    id: str
    path: str
    stamp: str

    @classmethod
    def at(cls, path: str, id: str) -> "InputFile":
        try:
            status = os.stat(path)  # noqa: PTH116 - a Path costs more than the call
        except OSError:
            return cls(id, path, "")  # reading it will give the error row
        return cls(id, path, f"{status.st_size}:{status.st_mtime_ns}")

    @property
    def size(self) -> int:
        return int(self.stamp.partition(":")[0] or 0)


@dataclass(frozen=True)
class FileSource:
    """Each file is one item."""

    files: list[InputFile]

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Item]:
        return map(self.item, range(len(self.files)))

    def item(self, number: int) -> Item:
        id, path, stamp = self.files[number]
        return Item(id, stamp, partial(read_file, path), path)

    def ids(self, numbers: range) -> Sequence[Id]:
        return [self.files[number].id for number in numbers]

    def stamps(self, numbers: range) -> Sequence[str]:
        return [self.files[number].stamp for number in numbers]

    def slice_end(self, start: int, nbytes: int) -> int:
        stop = start
        while stop < len(self.files) and nbytes > 0:
            nbytes -= max(self.files[stop].size, LEAST_FILE_BYTES)
            stop += 1
        return stop


def read_file(name: str) -> bytes:
    """The driver reads every item, so a Path and a buffer would lower a fast job's ceiling."""
    try:
        status = os.stat(name)  # noqa: PTH116
        check_is_file(name, status)
        if status.st_size > FILE_BYTES.value:
            raise InputError(f"the file is {FILE_BYTES.refusal(FILE_BYTES.value)}")
        with io.FileIO(name) as file:
            return file.readall()
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error


def check_is_file(name: str, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        _check_folder(name)
    if not stat.S_ISREG(status.st_mode):
        raise InputError("not a regular file")


def _check_folder(name: str) -> None:
    try:
        os.scandir(name).close()
    except OSError as error:
        raise InputError(f"cannot read the folder: {error.strerror}") from error


class LineSource:
    """Each line of a text file is one item, blank or not, numbered from 0 as rows are."""

    def __init__(self, path: Path, name: str | None) -> None:
        self._name = name
        text = read_text(path)
        self._lines = text.removesuffix("\n").split("\n") if text else []

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[Item]:
        for number, line in enumerate(self._lines):
            stamp = f"{len(line)}:{zlib.crc32(line.encode()):08x}"
            yield Item(row_id(self._name, number), stamp, partial(str, line))


def row_id(name: str | None, number: int) -> Id:
    return number if name is None else f"{name}#{number}"


def listed_file(line: str, list_file: Path) -> InputFile:
    """A relative path counts from the list's folder or from here, wherever the file is."""
    line = os.fsdecode(line.encode(errors="surrogateescape"))  # the locale may not be UTF-8
    tidy = line.strip().strip('"').replace("\\", "/")
    for name in dict.fromkeys((line, tidy)):
        beside, here = InputFile.at(str(list_file.parent / name), name), InputFile.at(name, name)
        if beside.stamp and here.stamp and not Path(beside.path).samefile(name):
            raise InputError(
                f"{list_file} names {name}, which is both beside the list and in the current "
                "folder: give its full path"
            )
        if beside.stamp or here.stamp:
            return beside if beside.stamp else here
    return beside


def named_stamp(name: str, file_stamp: str) -> str:
    """For a file whose id does not name it, so that the id may come to mean another."""
    return f"{name}@{file_stamp}"


def is_same_file(stamp: str, other: str) -> bool:
    return stamp.rpartition("@")[0] == other.rpartition("@")[0]


def is_absent(stamp: str) -> bool:
    return not stamp.rpartition("@")[2]
