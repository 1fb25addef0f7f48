"""Machine code and constants by the hash of their content, in memory once, and on disk."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import repeat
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


class CodeCache:
    """What is added stays in memory until `release`, and after that for as long as it is in use."""

    def __init__(self, target: Target) -> None:
        self.disk = DiskCache("cpu")
        self.target = target
        self._functions: WeakValueDictionary[str, Function] = WeakValueDictionary()
        self._constants: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._objects: dict[str, bytes] = {}  # added, and not yet loaded
        self._held: list[object] = []

    def for_target(self, target: Target) -> "CodeCache":
        """Shares this one's contents, so that weights which both pack alike exist once."""
        other = copy(self)
        other.target = target
        return other

    def add_functions(self, sources: Iterable[str], threads: int = 1) -> None:
        missing = {}
        for source in dict.fromkeys(sources):
            key = function_key(source, self.target)
            if function := self._functions.get(key):
                self._held.append(function)
            elif code := self._objects.get(key) or self.disk.get(key):
                self._objects[key] = code
            else:
                missing[key] = source
        with ThreadPoolExecutor(threads, "CpuAcc compiler") as pool:
            objects = pool.map(compile_object, missing.values(), repeat(self.target))
            for key, code in zip(missing, objects, strict=True):
                self._objects[key] = code
                self.disk.put(key, code)

    def add_constant(self, key: str, array: Array) -> None:
        try:
            self._held.append(self.constant(key))
        except KeyError:
            self.disk.put(key, array.tobytes())
            self._held.append(self._constants.setdefault(key, aligned_array(array)))

    def function_for(self, source: str) -> Function:
        self.add_functions([source])
        return self.function(function_key(source, self.target))

    def function(self, key: str) -> Function:
        """Raises KeyError if it has left the disk, as does `constant`."""
        if (function := self._functions.get(key)) is None:
            function = self._functions[key] = Function(self._objects.get(key) or self._read(key))
        return function

    def constant(self, key: str) -> Array:
        if (array := self._constants.get(key)) is None:
            array = self._constants[key] = aligned_array(np.frombuffer(self._read(key), np.uint8))
        return array

    def release(self) -> None:
        self._objects.clear()
        self._held.clear()

    def _read(self, key: str) -> bytes:
        if (data := self.disk.get(key)) is None:
            raise KeyError(key)
        return data
