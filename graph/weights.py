"""Large constants by reference. Each is a view of a blob: fixed bytes, named by their SHA-256.

A blob is mapped from a file that is never written again, so processes share it, and the kernel can
drop its pages. A model's own file is never mapped, since its owner may change or truncate it.
"""

import ctypes
import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from shoal.graph.ir import Array

LARGE = 64 << 10  # bytes. A smaller constant stays inside its graph.
CHUNK = 4 << 20  # bytes that are read, hashed or written at a time

Chunk = bytes | memoryview

# Python's own mappings each keep a file open, and a model has more weights than a process may.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_ssize_t, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_int


class Blob:
    """`np.asarray(blob)` gives its bytes, read-only and aligned to a page."""

    def __init__(self, digest: str, address: int, nbytes: int, memory: object = None) -> None:
        self.digest, self.address, self.nbytes = digest, address, nbytes
        self._memory = memory  # None if a file holds the bytes

    @classmethod
    def mapped(cls, digest: str, descriptor: int) -> Self:
        """Of a whole file, which may then be closed and removed."""
        size = os.fstat(descriptor).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        blob = cls(digest, address, size)
        weakref.finalize(blob, _libc.munmap, address, size).atexit = False  # threads may still run
        return blob

    @classmethod
    def in_memory(cls, digest: str, memory: mmap.mmap) -> Self:
        return cls(digest, np.frombuffer(memory, np.uint8).ctypes.data, len(memory), memory)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, 1)}

    def view(self, like: Array) -> Array:
        return np.ndarray(like.shape, like.dtype, np.asarray(self))

    def evict(self) -> None:
        """Takes its pages out of this process's memory. They come back if they are read."""
        if self._memory is None:
            _libc.madvise(self.address, self.nbytes, mmap.MADV_DONTNEED)


class Store:
    """Makes blobs. This one holds them in memory, and `backends.weight_store` in files."""

    def add(self, content: Iterable[Chunk], nbytes: int) -> Blob:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        for chunk in content:
            memory.write(chunk)
        return Blob.in_memory(hashlib.sha256(memory).hexdigest(), memory)

    def put(self, array: Array) -> Blob:
        """The blob of its elements, in C order."""
        return exact_blob(array) or self.add(chunks(array), array.nbytes)

    def kept(self, array: Array) -> Array:
        """The same values, dense, and in a blob if they are large."""
        return np.asarray(array, order="C") if array.nbytes < LARGE else self.put(array).view(array)


_importing: ContextVar[Store | None] = ContextVar("importing", default=None)


@contextmanager
def spilling_to(store: Store) -> Iterator[None]:
    """Weights that folding and rewrites compute meanwhile go there, and do not fill the memory."""
    token = _importing.set(store)
    try:
        yield
    finally:
        _importing.reset(token)


def spilled(array: Array) -> Array:
    """A view, such as a transpose or a broadcast, takes no memory of its own and stays one."""
    if array.nbytes < LARGE or not (store := _importing.get()):
        return array
    return array if blob_of(array) or not all(array.strides) else store.kept(array)


def blob_of(array: Array) -> Blob | None:
    """The one that it is a view of."""
    owner: object = array
    while owner is not None and not isinstance(owner, Blob):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def whole_blob(array: Array) -> Blob | None:
    """The one whose elements it has, in any order."""
    blob = blob_of(array)
    return blob if blob and blob.nbytes == array.nbytes else None


def exact_blob(array: Array) -> Blob | None:
    return whole_blob(array) if array.flags.c_contiguous else None


def evict(*arrays: Array | None) -> None:
    """For weights that have been read, and may not be needed again."""
    for array in arrays:
        if array is not None and array.nbytes >= LARGE and (blob := blob_of(array)):
            blob.evict()


def chunks(array: Array, size: int = CHUNK) -> Iterator[memoryview]:
    """Its bytes in C order. Little of it is in memory at a time, as a copy or as mapped pages."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = size * len(array) // max(array.nbytes, 1)
    for start in range(0, len(array), rows or 1):
        if rows:
            yield np.ravel(array[start : start + rows]).view(np.uint8).data
            evict(array)
        else:
            yield from chunks(array[start], size)


def sha256(content: Iterable[Chunk]) -> str:
    digest = hashlib.sha256()
    for chunk in content:
        digest.update(chunk)
    return digest.hexdigest()
