"""Machine code and constants by the hash of their content, in memory once, and on disk."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import repeat
from weakref import WeakValueDictionary

import numpy as np

from shoal.backends.cache import DiskCache
from shoal.backends.cpu_acc.codegen.compiler import (
    Function,
    Library,
    can_combine,
    combined,
    compile_object,
    function_key,
)
from shoal.backends.cpu_acc.targets import Target
from shoal.backends.weight_store import weight_store
from shoal.graph.ir import Array

_MOST_FUNCTIONS = 40  # in an object file, which is loaded whole for any one of them


class CodeCache:
    """What is added stays in memory until `release`, and after that for as long as it is in use.

    Functions are compiled several to an object file, since LLVM takes as long to start on one as
    to compile a small kernel. A file's key lists its functions' keys, and is the entry of each.
    """

    def __init__(self, target: Target) -> None:
        self.disk, self.weights = DiskCache("cpu"), weight_store()
        self.target = target
        self._functions: WeakValueDictionary[str, Function] = WeakValueDictionary()
        self._libraries: WeakValueDictionary[str, Library] = WeakValueDictionary()
        self._entries: dict[str, bytes] = {}  # of code, which the disk may not keep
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
                continue
            try:
                self._entry(self._entry(key).decode())
            except KeyError:
                missing[key] = source
        groups = _grouped(missing, threads)
        modules = (combined({key: missing[key] for key in group}) for group in groups)
        with ThreadPoolExecutor(threads, "CpuAcc compiler") as pool:
            objects = pool.map(compile_object, modules, repeat(self.target))
            for group, code in zip(groups, objects, strict=True):
                file = " ".join(["object", *group])
                for key, entry in {file: code, **dict.fromkeys(group, file.encode())}.items():
                    self._entries[key] = entry
                    self.disk.put(key, entry)

    def disk_keys(self, functions: Sequence[str]) -> list[str]:
        """The entries that hold these functions."""
        files = {file.decode() for key in functions if (file := self.disk.get(key))}
        return [*sorted(files), *functions]

    def add_constant(self, array: Array) -> None:
        """Its key is its fingerprint."""
        self._held.append(self.weights.put(array))

    def function_for(self, source: str) -> Function:
        self.add_functions([source])
        return self.function(function_key(source, self.target))

    def function(self, key: str) -> Function:
        """Raises KeyError if it has left the disk, as does `constant`."""
        if (function := self._functions.get(key)) is None:
            file = self._entry(key).decode()
            if (library := self._libraries.get(file)) is None:
                library = self._libraries[file] = Library(self._entry(file), file.split()[1:])
            function = self._functions[key] = library.function(key)
        return function

    def constant(self, key: str) -> Array:
        if (blob := self.weights.find(key)) is None:
            raise KeyError(key)
        return np.asarray(blob)

    def release(self) -> None:
        self._entries.clear()
        self._held.clear()

    def _entry(self, key: str) -> bytes:
        return self._entries.get(key) or self._entries.setdefault(key, self._read(key))

    def _read(self, key: str) -> bytes:
        if (data := self.disk.get(key)) is None:
            raise KeyError(key)
        return data


def _grouped(sources: dict[str, str], threads: int) -> list[list[str]]:
    """The keys for each object file: enough files for the threads, and of about equal sizes."""
    alone = [key for key in sources if not can_combine(sources[key])]
    others = sorted((key for key in sources if key not in alone), key=lambda key: len(sources[key]))
    count = min(max(threads, math.ceil(len(others) / _MOST_FUNCTIONS)), len(others))
    return [[key] for key in alone] + [others[first::count] for first in range(count)]
