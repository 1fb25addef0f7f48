"""Prepared models by token, for `prepare_from_cache`. Boards cache their compiled code themselves.

An entry is one file: the SHA-256 of the rest, then a msgpack map. See docs/api.md.
"""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import msgpack

import shoal
from shoal.backends.cache import cache_folder
from shoal.backends.files import write_private
from shoal.backends.host.device import Artifact
from shoal.graph.errors import MISFITS, InputError, ModelError
from shoal.graph.importers import load
from shoal.graph.model import Metadata, Model, Signature
from shoal.graph.serialization import dumps, loads

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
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
        payload = msgpack.packb(self._stamp() | _record(model, artifacts))
        entry = hashlib.sha256(payload).digest() + payload
        try:
            if not self.path.exists() or self.path.read_bytes() != entry:
                write_private(self.path, entry)
        except OSError as error:
            log.warning("cannot write the cache entry %s: %s", self.path, error)
            self._remove()

    def _remove(self) -> None:
        """An earlier entry would pass for the model that could not be written."""
        try:
            if self.path.is_file():
                self.path.unlink()
        except OSError as error:
            raise self._error(f"is outdated, and cannot be removed ({error.strerror})") from error

    def read(self) -> tuple[Model, dict[str, Artifact]]:
        try:
            entry = self.path.read_bytes()
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror})") from error
        if hashlib.sha256(payload := entry[HASH_BYTES:]).digest() != entry[:HASH_BYTES]:
            raise self._error("is damaged")
        try:
            record = msgpack.unpackb(payload, use_list=False)
            for field, ours in self._stamp().items():
                if record[field] != ours:
                    raise ModelError(f"its {field} is {record[field]!r}, not {ours!r}")
            return _model(record), {name: Artifact(*a) for name, a in record["artifacts"].items()}
        except ModelError as error:
            raise self._error(f"cannot be used: {error}") from error
        except (*MISFITS, AttributeError, msgpack.UnpackException) as error:
            raise self._error("is damaged") from error

    def _stamp(self) -> dict[str, Any]:
        return {"layout": FORMAT_VERSION, "token": self._key}

    def _error(self, problem: str) -> ModelError:
        return ModelError(
            f"the cache entry for {self._token!r}, {self.path}, {problem}; "
            "prepare(model, cache_token=...) builds it"
        )


def _record(model: Model, artifacts: Mapping[str, Artifact]) -> dict[str, Any]:
    return {
        "version": shoal.__version__,
        "name": model.name.encode(errors="surrogatepass"),
        "format": model.format,
        "data": model.data,
        "graph": dumps(model.graph),
        "operators": model.operators,
        "metadata": asdict(model.metadata),
        "signatures": {name: asdict(signature) for name, signature in model.signatures.items()},
        "signature": model.signature,
        "artifacts": dict(artifacts),
    }


def _model(record: Mapping[str, Any]) -> Model:
    name, data = record["name"].decode(errors="surrogatepass"), record["data"]
    if not isinstance(data, bytes):  # `load` would take text for a path
        raise TypeError("the model's data are not bytes")
    if record["version"] != shoal.__version__:  # its graph may have other operators and rewrites
        return replace(load(data, record["signature"]), name=name)
    return Model(
        name,
        record["format"],
        data,
        loads(record["graph"]),
        record["operators"],
        Metadata(**record["metadata"]),
        {key: Signature(**signature) for key, signature in record["signatures"].items()},
        signature=record["signature"],
    )
