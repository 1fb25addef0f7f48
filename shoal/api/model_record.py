"""An imported model as plain data for msgpack, with its blobs apart."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from shoal.graph.model import Metadata, Model, Signature, Source
from shoal.graph.serialization import detached, loads
from shoal.graph.weights import Blob, Store

RECORD_VERSION = 2

Record = Mapping[str, Any]


def to_record(model: Model, store: Store) -> tuple[dict[str, Any], dict[str, Blob]]:
    """Also the blobs that it names, by digest."""
    graph, blobs = detached(model.graph, store)
    parts = model.file.parts
    blobs |= {part.digest: part for part in parts if isinstance(part, Blob)}
    record = {
        "name": model.name.encode(errors="surrogatepass"),
        "format": model.format,
        "source": [part.digest if isinstance(part, Blob) else part for part in parts],
        "sha256": model.sha256,
        "graph": graph,
        "operators": model.operators,
        "metadata": asdict(model.metadata),
        "signatures": {name: asdict(signature) for name, signature in model.signatures.items()},
        "signature": model.signature,
        "blobs": {digest: blob.nbytes for digest, blob in blobs.items()},
    }
    return record, blobs


def from_record(record: Record, blobs: Mapping[str, Blob], is_trusted: bool = False) -> Model:
    return Model(
        name_of(record),
        record["format"],
        source_of(record, blobs),
        loads(record["graph"], blobs, is_trusted),
        record["operators"],
        Metadata(**record["metadata"]),
        {key: Signature(**signature) for key, signature in record["signatures"].items()},
        signature=record["signature"],
    )


def name_of(record: Record) -> str:
    return str(record["name"].decode(errors="surrogatepass"))


def source_of(record: Record, blobs: Mapping[str, Blob]) -> Source:
    parts = (part if isinstance(part, bytes) else blobs[part] for part in record["source"])
    return Source(tuple(parts), record["sha256"])
