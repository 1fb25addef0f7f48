"""The weights that an actor is sent in chunks, and keeps for its programs."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shoal.backends.weight_store import Draft, weight_store
from shoal.graph.errors import ClusterError
from shoal.graph.weights import Blob, sha256


@dataclass
class _Arriving:
    draft: Draft | None  # until its first chunk
    nbytes: int
    lacking: int


class ReceivedWeights:
    """A blob stays mapped until its key is released, so the cache may drop its file meanwhile."""

    def __init__(self) -> None:
        self._store = weight_store()
        self._blobs: dict[str, dict[str, Blob | _Arriving]] = {}  # by key, then digest
        self._lock = threading.Lock()

    def expect(self, key: str, sizes: Mapping[str, int]) -> list[str]:
        """Returns the digests that the board's cache lacks."""
        blobs = {d: self._store.find(d) or _Arriving(None, n, n) for d, n in sizes.items()}
        self._blobs[key] = blobs
        return [digest for digest, blob in blobs.items() if isinstance(blob, _Arriving)]

    def write(self, key: str, digest: str, offset: int, chunk: bytes) -> None:
        """Chunks come in any order."""
        blobs = self._blobs.get(key, {})
        with self._lock:
            if not isinstance(arriving := blobs.get(digest), _Arriving):
                return  # it was released
            draft = arriving.draft = arriving.draft or self._store.draft(arriving.nbytes)
            draft.write(offset, chunk)
            arriving.lacking -= len(chunk)
            if arriving.lacking:
                return
        if sha256(draft.content()) != digest:
            raise ClusterError("its weights were damaged on their way")
        blobs[digest] = self._store.commit(draft, digest)

    def find(self, digests: Iterable[str]) -> dict[str, Blob]:
        """Those that are here."""
        return {digest: blob for digest in digests if (blob := self._store.find(digest))}

    def release(self, prefix: str) -> None:
        for key in [key for key in list(self._blobs) if key.startswith(prefix)]:
            self._blobs.pop(key, None)
