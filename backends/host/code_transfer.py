"""Reads a graph's compiled code from one device's disk cache, and writes it to another's."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from shoal.backends.cache import DiskCache
from shoal.backends.host.device import Device
from shoal.backends.host.specialization import needs_binding
from shoal.backends.weight_store import WeightStore
from shoal.graph.ir import Graph

MOST_BYTES = 32 << 20  # of one transfer, since a board's object store is small


@runtime_checkable
class CachesCode(Protocol):
    """A built-in backend whose cache entries are of use on another board."""

    code_kind: str  # equal where backends compile any graph to the same entries
    disk_cache: DiskCache
    weight_store: WeightStore

    def cache_keys(self, graph: Graph) -> list[str]:
        """Those of the graph's entries, the slowest to make first. Empty if it is not cached."""

    def packed_weights(self, graph: Graph) -> set[str]:
        """The digests of the blobs that those entries name."""


class Code(NamedTuple):
    entries: dict[str, bytes]
    weights: list[bytes]  # packed


def code_kind(device: Device) -> str | None:
    backend = _caching(device)
    return f"{device.id} {backend.code_kind}" if backend else None


def lacks_code(device: Device, graph: Graph) -> bool:
    """False for a dynamic graph, which is compiled only when an item gives it a shape."""
    backend = _caching(device)
    if backend is None or needs_binding(graph):
        return False
    return not backend.cache_keys(device.accepted(graph))


def read_code(device: Device, graph: Graph) -> Code:
    """The receiver makes whatever is missing here: large weights, or what has been evicted."""
    if not (backend := _caching(device)):
        return Code({}, [])
    graph, entries, size = device.accepted(graph), {}, 0
    for key in backend.cache_keys(graph):
        if (entry := backend.disk_cache.get(key)) is not None:
            if (size := size + len(entry)) > MOST_BYTES:
                break
            entries[key] = entry
    blobs = list(filter(None, map(backend.weight_store.find, backend.packed_weights(graph))))
    fits = size + sum(blob.nbytes for blob in blobs) <= MOST_BYTES
    return Code(entries, [np.asarray(blob).tobytes() for blob in blobs if fits])


def write_code(device: Device, code: Code) -> None:
    if backend := _caching(device):
        for data in code.weights:
            backend.weight_store.add([data], len(data))
        for key, entry in code.entries.items():
            backend.disk_cache.put(key, entry)


def _caching(device: Device) -> CachesCode | None:
    backend = device.backend
    return backend if device.is_built_in and isinstance(backend, CachesCode) else None
