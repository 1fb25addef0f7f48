"""Reads the items of a `map`, a bounded chunk at a time."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, is_dataclass
from pathlib import PurePath
from pickle import PickleError
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from shoal.backends.host.failures import Failure, FailureKind
from shoal.graph.errors import InputError

CHUNK_BYTES = 16 << 20
CHUNK_SECONDS = 0.02  # a slow source, such as a camera, must not hold back what it has given
# What copying raises for a lock, a native handle, a pointer, or a tensor that tracks gradients.
UNCOPYABLE = (TypeError, PickleError, ValueError, RuntimeError, AttributeError)


@dataclass
class Chunk:
    items: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    is_last: bool = False
    error: Exception | None = None

    def finish(self) -> None:
        """Raises what the source raised. It is called after the results of the items before."""
        if self.error:
            raise self.error


Take = Callable[[Any], tuple[Any, int]]
"""Gives a copy of an item, and its size in bytes. It may raise `InputError`."""


def take_copy(item: Any) -> tuple[Any, int]:
    return _copied(item), size_of(item)


def _copied(item: Any) -> Any:
    """A deep copy. What cannot be copied, such as a lock or an open file, is shared."""
    if isinstance(item, bytes | str | int | float | PurePath):
        return item
    if isinstance(item, memoryview):
        return np.array(item).data
    with suppress(*UNCOPYABLE):
        return deepcopy(item)
    if isinstance(item, dict):
        return {key: _copied(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(map(_copied, item))
    if is_dataclass(item) or isinstance(item, SimpleNamespace):
        with suppress(TypeError):  # it has slots
            values, item = _copied(vars(item)), copy(item)
            vars(item).update(values)
    return item


def read_chunk(source: Iterator[Any], count: int, take: Take) -> Chunk:
    """Up to `count` items. One that cannot be taken becomes a `Failure`."""
    chunk = Chunk()
    room, until = CHUNK_BYTES, perf_counter() + CHUNK_SECONDS
    try:
        for item in source:
            try:
                item, size = take(item)
            except InputError as error:
                item, size = Failure(FailureKind.INPUT, str(error)), 0
            chunk.items.append(item)
            chunk.sizes.append(size)
            room -= size
            if len(chunk.items) >= count or room <= 0 or perf_counter() > until:
                return chunk
    except Exception as error:
        chunk.error = error
    chunk.is_last = True
    return chunk


def size_of(item: object) -> int:
    """About how many bytes an item holds."""
    if isinstance(item, np.ndarray | memoryview):
        return item.nbytes
    if isinstance(item, list | tuple):
        return sum(map(size_of, item))
    if isinstance(item, Mapping):
        return sum(map(size_of, item.values()))
    if is_dataclass(item):
        return sum(size_of(getattr(item, name)) for name in item.__dataclass_fields__)
    return sys.getsizeof(item)
