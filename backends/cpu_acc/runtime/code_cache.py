"""Machine code and constants by the hash of their content, in memory once, and on disk."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np

from shoal.backends.cache import DiskCache
from shoal.backends.cpu_acc.codegen.compiler import (
    Function,
    compile_object,
    function_key,
)
from shoal.backends.cpu_acc.codegen.views import aligned_array
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array

Loaded = TypeVar("Loaded", Function, Array)


class CodeCache:
    """What is added stays loaded until `release`, and after that for as long as it is in use."""

    def __init__(self, target: Target) -> None:
        self.disk = DiskCache("cpu")
        self.target = target
        self._functions: WeakValueDictionary[str, Function] = WeakValueDictionary()
        self._constants: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._held: list[object] = []

    def add_functions(self, sources: Iterable[str]) -> list[Function]:
        return [
            self._add(
                function_key(source, self.target),
                self._functions,
                Function,
                partial(compile_object, source, self.target),
            )
            for source in sources
        ]

    def add_constant(self, key: str, array: Array) -> None:
        self._add(key, self._constants, lambda _: aligned_array(array), array.tobytes)

    def function(self, key: str) -> Function:
        """Raises KeyError if it has left the disk, as does `constant`."""
        return self._get(key, self._functions, Function)

    def constant(self, key: str) -> Array:
        return self._get(key, self._constants, _as_array)

    def release(self) -> None:
        self._held.clear()

    def _add(
        self,
        key: str,
        loaded: WeakValueDictionary[str, Loaded],
        load: Callable[[bytes], Loaded],
        make: Callable[[], bytes],
    ) -> Loaded:
        try:
            entry = self._get(key, loaded, load)
        except KeyError:
            self.disk.put(key, data := make())
            entry = loaded[key] = load(data)
        self._held.append(entry)
        return entry

    def _get(
        self, key: str, loaded: WeakValueDictionary[str, Loaded], load: Callable[[bytes], Loaded]
    ) -> Loaded:
        if (entry := loaded.get(key)) is None:
            if (data := self.disk.get(key)) is None:
                raise KeyError(key)
            entry = loaded[key] = load(data)
        return entry


def _as_array(data: bytes) -> Array:
    return aligned_array(np.frombuffer(data, np.uint8))
