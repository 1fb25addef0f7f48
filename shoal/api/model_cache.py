"""Prepared models by token, for `prepare_from_cache`. Boards cache their compiled code themselves.

An entry is one file: a SHA-256, the msgpack map that it covers, and the blobs that the map names.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import msgpack

import shoal
from shoal.api.import_cache import imported
from shoal.api.model_record import (
    RECORD_VERSION,
    Record,
    from_record,
    name_of,
    source_of,
    stateful_of,
    to_record,
)
from shoal.backends.cache import cache_folder
from shoal.backends.files import scratch_folder, write_private
from shoal.backends.host.device import Artifact
from shoal.backends.weight_store import weight_store
from shoal.graph.errors import MISFITS, InputError, ModelError
from shoal.graph.importers.source import Files, Reader
from shoal.graph.model import Model, Source
from shoal.graph.weights import Blob, Chunk

log = logging.getLogger(__name__)

HASH_BYTES = 32
Token = str | bytes


class CacheEntry:
    def __init__(self, token: Token) -> None:
        if not token or not isinstance(token, Token):
            raise InputError(f"a cache token is some text or bytes, not {token!r}")
        self._token = token
        self._key = token.encode(errors="surrogatepass") if isinstance(token, str) else token
        self.path = cache_folder() / "prepared" / hashlib.sha256(self._key).hexdigest()

    def write(self, model: Model, artifacts: Mapping[str, Artifact]) -> None:
        """An entry that is right already is not written again, which spares an SD card."""
        record, blobs = to_record(model, weight_store())
        stamp = {"layout": RECORD_VERSION, "token": self._key, "version": shoal.__version__}
        payload = msgpack.packb(stamp | record | {"artifacts": dict(artifacts)})
        head = hashlib.sha256(payload).digest() + payload

        def content() -> Iterator[Chunk]:
            return Source((head, *blobs.values())).chunks()

        try:
            if not self._holds(content()):
                write_private(self.path, content())
        except OSError as error:
            log.warning("cannot write the cache entry %s: %s", self.path, error)
            self._remove()

    def _holds(self, content: Iterable[Chunk]) -> bool:
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            return all(file.read(len(part)) == bytes(part) for part in content) and not file.read(1)

    def _remove(self) -> None:
        """An earlier entry would pass for the model that could not be written."""
        try:
            if self.path.is_file():
                self.path.unlink()
        except OSError as error:
            raise self._error(f"is outdated, and cannot be removed ({error.strerror})") from error

    def read(self) -> tuple[Model, dict[str, Artifact]]:
        try:
            with Files(weight_store()).open(self.path) as reader:
                record, blobs = self._parsed(reader)
            artifacts = {name: Artifact(*a) for name, a in record["artifacts"].items()}
            return _model(record, blobs), artifacts
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror})") from error
        except ModelError as error:
            raise self._error(f"cannot be used: {error}") from error
        except (*MISFITS, AttributeError, msgpack.UnpackException) as error:
            raise self._error("is damaged") from error

    def _parsed(self, reader: Reader) -> tuple[Record, dict[str, Blob]]:
        """Only the blobs that have left the weight store are read."""
        reader.file.seek(HASH_BYTES)
        unpacker = msgpack.Unpacker(reader.file, use_list=False, max_buffer_size=reader.size)
        record, start = unpacker.unpack(), HASH_BYTES + unpacker.tell()
        if hashlib.sha256(reader.read(HASH_BYTES, start)).digest() != reader.read(0, HASH_BYTES):
            raise ValueError("its hash differs")
        if record["layout"] not in range(1, RECORD_VERSION + 1):
            raise ModelError(f"its layout is {record['layout']!r}, not {RECORD_VERSION}")
        if record["token"] != self._key:
            raise ModelError(f"its token is {record['token']!r}, not {self._key!r}")
        if record["layout"] == 1:
            record |= {"source": [record["data"]], "sha256": "", "blobs": {}}
        if start + sum(record["blobs"].values()) != reader.size:
            raise ValueError("its size differs")
        blobs = {}
        for digest, size in record["blobs"].items():
            blobs[digest] = blob = weight_store().find(digest) or reader.blob(start, start + size)
            if blob.digest != digest:
                raise ValueError("a blob's hash differs")
            start += size
        return record, blobs

    def _error(self, problem: str) -> ModelError:
        return ModelError(
            f"the cache entry for {self._token!r}, {self.path}, {problem}; "
            "prepare(model, cache_token=...) builds it"
        )


def _model(record: Record, blobs: Mapping[str, Blob]) -> Model:
    if record["layout"] == RECORD_VERSION and record["version"] == shoal.__version__:
        return from_record(record, blobs)
    with scratch_folder() as folder:  # its graph may have other operators and rewrites
        write_private(folder / "model", source_of(record, blobs).chunks())
        model = imported(folder / "model", record["signature"], stateful_of(record))
    return replace(model, name=name_of(record), files=())
