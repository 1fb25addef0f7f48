"""Reads a graph's compiled code from one device's disk cache, and writes it to another's."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from shoal.backends.cache import DiskCache
from shoal.backends.host.device import Device
from shoal.backends.host.specialization import needs_binding
from shoal.graph.ir import Graph

MOST_BYTES = 64 << 20  # of one transfer, since a board's object store is small


@runtime_checkable
class CachesCode(Protocol):
    """A built-in backend whose cache entries are of use on another board."""

    code_kind: str  # equal where backends compile any graph to the same entries
    disk_cache: DiskCache

    def cache_keys(self, graph: Graph) -> list[str]:
        """Those of the graph's entries, the slowest to make first. Empty if it is not cached."""


def code_kind(device: Device) -> str | None:
    backend = _caching(device)
    return f"{device.id} {backend.code_kind}" if backend else None


def lacks_code(device: Device, graph: Graph) -> bool:
    """False for a dynamic graph, which is compiled only when an item gives it a shape."""
    backend = _caching(device)
    if backend is None or needs_binding(graph):
        return False
    return not backend.cache_keys(device.accepted(graph))


def read_code(device: Device, graph: Graph) -> dict[str, bytes]:
    """The receiver makes whatever is missing here, as after an eviction."""
    entries, size = {}, 0
    if backend := _caching(device):
        for key in backend.cache_keys(device.accepted(graph)):
            if (entry := backend.disk_cache.get(key)) is not None:
                if (size := size + len(entry)) > MOST_BYTES:
                    break
                entries[key] = entry
    return entries


def write_code(device: Device, entries: Mapping[str, bytes]) -> None:
    if backend := _caching(device):
        for key, entry in entries.items():
            backend.disk_cache.put(key, entry)


def _caching(device: Device) -> CachesCode | None:
    backend = device.backend
    return backend if device.is_built_in and isinstance(backend, CachesCode) else None
