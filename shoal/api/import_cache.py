"""Imports a model into the weight store, and remembers the result while its files stay the same."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgpack

import shoal.graph
from shoal.api.model_record import RECORD_VERSION, from_record, to_record
from shoal.backends.cache import DiskCache, source_hash
from shoal.backends.weight_store import weight_store
from shoal.graph import importers, limits
from shoal.graph.importers.source import Files, Stamp
from shoal.graph.model import Model


def imported(
    source: str | os.PathLike[str] | bytes, signature: str | None, stateful: bool | None = None
) -> Model:
    """Its large constants are all blobs, whether or not it was in the cache."""
    cache, store = DiskCache("imported"), weight_store()
    key = _key(Path(source), signature, stateful) if isinstance(source, str | os.PathLike) else None
    if key and (entry := cache.get(key)) and (model := _unchanged(entry)):
        return model
    model = importers.load(source, signature, files := Files(store), stateful)
    record, blobs = to_record(model, store)
    if key and all(files.stamps.values()):
        stamps = [(os.fsencode(path), stamp) for path, stamp in files.stamps.items()]
        cache.put(key, msgpack.packb((stamps, record)))
    return replace(from_record(record, blobs, is_trusted=True), files=model.files)


def _key(path: Path, signature: str | None, stateful: bool | None) -> str:
    """With all else that decides what an import gives."""
    code = source_hash(Path(shoal.graph.__file__).parent)
    settings = [limit.value for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    return ascii(
        (os.fsencode(path.absolute()), signature, stateful, RECORD_VERSION, code, settings)
    )


def _unchanged(entry: bytes) -> Model | None:
    stamps, record = msgpack.unpackb(entry, use_list=False)
    paths, store = {Path(os.fsdecode(path)): stamp for path, stamp in stamps}, weight_store()
    with suppress(OSError):
        if all(Stamp.of(path.stat()) == stamp for path, stamp in paths.items()):
            blobs = {digest: blob for digest in record["blobs"] if (blob := store.find(digest))}
            if len(blobs) == len(record["blobs"]):
                return replace(from_record(record, blobs, is_trusted=True), files=tuple(paths))
    return None
