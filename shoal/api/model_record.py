"""An imported model as plain data for msgpack, with its blobs apart."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from shoal.graph.model import Metadata, Model, Signature, Source, Variable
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
        "variables": [
            (v.input, v.output, v.initial.shape, v.initial.tobytes(), v.source)
            for v in model.variables
        ],
        "resets_variables": model.resets_variables,
        "blobs": {digest: blob.nbytes for digest, blob in blobs.items()},
    }
    return record, blobs


def from_record(record: Record, blobs: Mapping[str, Blob], is_trusted: bool = False) -> Model:
    graph = loads(record["graph"], blobs, is_trusted)
    types = {tensor.name: tensor.dtype for tensor in graph.inputs}
    return Model(
        name_of(record),
        record["format"],
        source_of(record, blobs),
        graph,
        record["operators"],
        Metadata(**record["metadata"]),
        {key: Signature(**signature) for key, signature in record["signatures"].items()},
        signature=record["signature"],
        variables=tuple(
            Variable(name, output, np.frombuffer(data, types[name]).reshape(shape), source)
            for name, output, shape, data, source in record["variables"]
        ),
        resets_variables=record["resets_variables"],
    )


def stateful_of(record: Record) -> bool | None:
    """What to import it with again. The first layout does not say."""
    return True if record.get("variables") else False if record.get("resets_variables") else None


def name_of(record: Record) -> str:
    return str(record["name"].decode(errors="surrogatepass"))


def source_of(record: Record, blobs: Mapping[str, Blob]) -> Source:
    parts = (part if isinstance(part, bytes) else blobs[part] for part in record["source"])
    return Source(tuple(parts), record["sha256"])
