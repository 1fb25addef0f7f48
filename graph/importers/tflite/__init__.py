"""Reads `.tflite` files.

`file` parses one, and `conversion` calls one of `converters` for each operator.
"""

import struct
from functools import partial

import numpy as np

from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.importers.tflite.conversion import convert
from shoal.graph.importers.tflite.file import File
from shoal.graph.importers.tflite.metadata import read_metadata
from shoal.graph.importers.tflite.variables import is_meant_to_last, with_variables
from shoal.graph.model import Metadata, Model, Part, Source, Variable


def read_tflite(
    whole: Part, name: str, signature: str | None = None, stateful: bool | None = None
) -> Model:
    """The entry point of this name or, with none, the first subgraph."""
    data = whole if isinstance(whole, bytes) else np.asarray(whole).data
    try:
        return _read(File(data), Source((whole,)), name, signature, stateful)
    except (struct.error, *MISFITS) as error:
        # Reading fails in these ways on a bad offset.
        raise ModelError(f"the TFLite file is truncated or damaged ({error})") from error


def _read(
    file: File, source: Source, name: str, signature: str | None, stateful: bool | None
) -> Model:
    entries = file.signatures()
    if signature is None:
        signature = next((key for key, (index, _) in entries.items() if index == 0), None)
    elif signature not in entries:
        raise ModelError(f"it has no signature {signature!r}, only {list(entries)}")
    index = 0 if signature is None else entries[signature][0]
    subgraph, variables = file.subgraph(index), tuple[Variable, ...]()
    graph, changes = convert(file, index)
    outputs = graph.outputs
    if stateful is None:
        stateful = is_meant_to_last(subgraph, changes)
    if stateful and changes:
        graph, variables = with_variables(subgraph, changes, partial(convert, file, index))
    return Model(
        name,
        "tflite",
        source,
        graph,
        tuple(operator.kind for operator in subgraph.operators),
        Metadata() if index else read_metadata(file, outputs),
        {key: names for key, (_, names) in entries.items()},
        signature,
        variables=variables,
        resets_variables=bool(changes) and not stateful,
    )
