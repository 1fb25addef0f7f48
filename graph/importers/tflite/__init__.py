"""Reads `.tflite` files.

`file` parses one, and `conversion` calls one of `converters` for each operator.
"""

import struct

from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.importers.tflite.conversion import convert
from shoal.graph.importers.tflite.file import File
from shoal.graph.importers.tflite.metadata import read_metadata
from shoal.graph.model import Metadata, Model


def read_tflite(data: bytes, name: str, signature: str | None = None) -> Model:
    """The entry point of this name or, with none, the first subgraph."""
    try:
        return _read(File(data), name, signature)
    except (struct.error, *MISFITS) as error:
        # Reading fails in these ways on a bad offset.
        raise ModelError(f"the TFLite file is truncated or damaged ({error})") from error


def _read(file: File, name: str, signature: str | None) -> Model:
    entries = file.signatures()
    if signature is None:
        signature = next((key for key, (index, _) in entries.items() if index == 0), None)
    elif signature not in entries:
        raise ModelError(f"it has no signature {signature!r}, only {list(entries)}")
    index = 0 if signature is None else entries[signature][0]
    graph = convert(file, index)
    return Model(
        name,
        "tflite",
        file.data,
        graph,
        tuple(operator.kind for operator in file.subgraph(index).operators),
        Metadata() if index else read_metadata(file, graph.outputs),
        {key: names for key, (_, names) in entries.items()},
        signature,
    )
