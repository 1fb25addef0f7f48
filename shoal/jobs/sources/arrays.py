"""Rows of .npy and .npz files as items. Memory holds one block of rows at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Protocol

import numpy as np
from numpy.lib import format as npy

from shoal.graph.errors import InputError
from shoal.graph.ir import Array, DType
from shoal.jobs.sources.items import Id, InputFile, Item, row_id

BLOCK_BYTES = 4 * 2**20
DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError)


class Stored(Protocol):
    """An array in a file."""

    shape: tuple[int, ...]
    dtype: DType

    def rows(self, start: int, stop: int) -> Array: ...


class Mapped:
    """A .npy file. Each block is mapped afresh, or every page ever read would stay resident."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as stream:
            self.shape, _, self.dtype = read_header(stream)
        self.rows(0, 0)  # a truncated file fails here

    def rows(self, start: int, stop: int) -> Array:
        return np.array(np.atleast_1d(npy.open_memmap(self._path, "r"))[start:stop], order="C")


class Member:
    """An array in a .npz file. It may be compressed, so it is read as a stream."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._stream: IO[bytes] | None = None
        self._whole: Array | None = None
        with self._open() as stream:
            self.shape, by_columns, self.dtype = read_header(stream)
            self._origin = stream.tell()
            if by_columns or not self.shape:  # no row of it is contiguous
                stream.seek(0)
                self._whole = np.atleast_1d(npy.read_array(stream, allow_pickle=False))

    def _open(self) -> IO[bytes]:
        with zipfile.ZipFile(self._path) as archive:
            return archive.open(self._name)  # it keeps the file open

    @cached_property
    def _is_sound(self) -> bool:
        """Only the last block's read checks the checksum, too late for the rows before it."""
        with suppress(*DAMAGE), self._open() as stream:
            while stream.read(BLOCK_BYTES):
                pass
            return True
        return False

    def rows(self, start: int, stop: int) -> Array:
        if self._whole is not None:
            return self._whole[start:stop]
        if stop - start < self.shape[0] and not self._is_sound:
            raise ValueError(f"{self._name} is damaged")
        stream = self._stream = self._stream or self._open()
        stream.seek(self._origin + start * row_bytes(self))
        data = stream.read((stop - start) * row_bytes(self))
        if stop == self.shape[0]:  # a job may have more files than it can keep open
            stream.close()
            self._stream = None
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    major, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, by_columns, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    return shape, by_columns, dtype


def row_bytes(array: Stored) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


class ArraySource:
    """Axis 0 is items. A .npz gives `{name: row}`, and repeats its scalars in every item."""

    def __init__(self, path: Path, name: str | None) -> None:
        self.path = path
        self._name = name
        self.stamp = InputFile.at(str(path), "").stamp
        self._keyed = path.suffix.lower() == ".npz"
        try:
            self._arrays = self._open()
        except DAMAGE as error:
            raise InputError(f"cannot read {path} as NumPy arrays: {error}") from error
        lengths = {key: array.shape[0] for key, array in self._arrays.items() if array.shape}
        if not lengths:
            raise InputError(f"{path} has no rows: axis 0 must be the items")
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{key} has {length:,}" for key, length in lengths.items())
            raise InputError(f"the arrays of {path} differ in their number of rows: {found}")
        self._count = max(lengths.values())
        self._row_bytes = max(sum(map(row_bytes, self._arrays.values())), 1)
        self._block_rows = 1 + BLOCK_BYTES // self._row_bytes
        self._block_start = -1
        self._block: dict[str, Array] = {}

    def _open(self) -> dict[str, Stored]:
        if not self._keyed:
            return {"": Mapped(self.path)}
        with zipfile.ZipFile(self.path) as archive:
            names = archive.namelist()
        return {name.removesuffix(".npy"): Member(self.path, name) for name in names}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        return map(self.item, range(self._count))

    def item(self, number: int) -> Item:
        return Item(row_id(self._name, number), self.stamp, partial(self.row, number))

    def ids(self, numbers: range) -> Sequence[Id]:
        return numbers if self._name is None else [row_id(self._name, n) for n in numbers]

    def blank_row(self) -> Array | dict[str, Array]:
        """Zeros with the shapes and types of every row."""
        row = {key: np.zeros(array.shape[1:], array.dtype) for key, array in self._arrays.items()}
        return row if self._keyed else row[""]

    def stamps(self, numbers: range) -> Sequence[str]:
        return [self.stamp] * len(numbers)

    def slice_end(self, start: int, nbytes: int) -> int:
        block_end = start - start % self._block_rows + self._block_rows
        return min(start + 1 + nbytes // self._row_bytes, block_end)

    def row(self, number: int) -> Array | dict[str, Array]:
        return self._read(number, number + 1, number % self._block_rows)

    def rows(self, numbers: range) -> Array | dict[str, Array]:
        """They lie in one block."""
        offset = numbers.start % self._block_rows
        return self._read(numbers.start, numbers.stop, slice(offset, offset + len(numbers)))

    def _read(self, start: int, stop: int, index: int | slice) -> Array | dict[str, Array]:
        if self._block_start != (first := start - start % self._block_rows):
            self._load(first)
        arrays = {key: np.array(block[index]) for key, block in self._block.items()}
        if stop == self._count:
            self._block, self._block_start = {}, -1  # a job may have thousands of such files
        return arrays if self._keyed else arrays[""]

    def _load(self, start: int) -> None:
        stop = min(start + self._block_rows, self._count)
        block = {}
        for key, array in self._arrays.items():
            try:
                rows = array.rows(start, stop) if array.shape else array.rows(0, 1)
            except DAMAGE as error:
                raise InputError(f"cannot read {self.path}: {error}") from error
            rows = rows.astype(array.dtype.newbyteorder("="), copy=False)
            block[key] = np.broadcast_to(rows, (stop - start, *array.shape[1:]))
        self._block, self._block_start = block, start
