"""Machine code and constants by the hash of their content, in memory once, and on disk."""

import hashlib
from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary, finalize

import numpy as np

from shoal.backends.cache import DiskCache
from shoal.backends.cpu_acc.codegen.compiler import LLVM_VERSION, Function, compile_object
from shoal.backends.cpu_acc.codegen.kernel import ALIGNMENT
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array
from shoal.graph.serialization import fingerprint

Loaded = TypeVar("Loaded", Function, Array)

_packed: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


class CodeCache:
    """What is added stays loaded until `release`, and after that for as long as it is in use."""

    def __init__(self, target: Target) -> None:
        self.disk = DiskCache("cpu")
        self.target = target
        self._functions: WeakValueDictionary[str, Function] = WeakValueDictionary()
        self._constants: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._held: list[object] = []

    def add_function(self, source: str) -> str:
        key = function_key(source, self.target)
        return self._add(
            key, self._functions, Function, lambda: compile_object(source, self.target)
        )

    def add_constant(self, array: Array) -> str:
        return self._add(
            fingerprint(array), self._constants, lambda _: _aligned(array), array.tobytes
        )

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
    ) -> str:
        try:
            entry = self._get(key, loaded, load)
        except KeyError:
            self.disk.put(key, data := make())
            entry = loaded[key] = load(data)
        self._held.append(entry)
        return key

    def _get(
        self, key: str, loaded: WeakValueDictionary[str, Loaded], load: Callable[[bytes], Loaded]
    ) -> Loaded:
        if (entry := loaded.get(key)) is None:
            if (data := self.disk.get(key)) is None:
                raise KeyError(key)
            entry = loaded[key] = load(data)
        return entry


def function_key(source: str, target: Target) -> str:
    return hashlib.sha256(f"{LLVM_VERSION} {target} {source}".encode()).hexdigest()


def aligned_bytes(count: int) -> Array:
    spacious = np.empty(count + ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT
    return spacious[start : start + count]


def packed_once(weights: Array, layout: Hashable, pack: Callable[[], Array]) -> Array:
    """What another shape's program has already made of these very weights, while that lives."""
    key = id(weights), layout
    if (packed := _packed.get(key)) is None:
        packed = _packed[key] = _aligned(pack())
        finalize(weights, _packed.pop, key, None)
    return packed


def _aligned(array: Array) -> Array:
    if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _as_array(data: bytes) -> Array:
    return _aligned(np.frombuffer(data, np.uint8))
