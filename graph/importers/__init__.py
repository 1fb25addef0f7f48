"""Runs in the user's process, as a model is loaded.

Reads model files. Formats, opset versions and their quirks stop here.
"""

import io
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.importers.source import Files, Reader
from shoal.graph.ir import Graph
from shoal.graph.model import Model
from shoal.graph.rewrites import simplify
from shoal.graph.validation import validate
from shoal.graph.weights import Store, spilling_to


def load(
    source: str | os.PathLike[str] | bytes,
    signature: str | None = None,
    files: Files | None = None,
    stateful: bool | None = None,
) -> Model:
    """Reads a `.tflite` or `.onnx` model from a path or from its bytes.

    `signature` chooses among the entry points of a TFLite file that has several, and `stateful`
    whether its variables last between calls.
    Without `files`, its weights are held in memory.
    """
    files = files or Files(Store())
    opened: AbstractContextManager[Reader]
    if isinstance(source, bytes | bytearray | memoryview):
        name, path, opened = "model", None, nullcontext(Reader(io.BytesIO(source), files.store))
    else:
        name, path = Path(source).name, Path(source).absolute()
        opened = files.open(path)
    try:
        # Weights may be infinite, or not numbers.
        with opened as reader, spilling_to(files.store), np.errstate(all="ignore"):
            model = _read(reader, name, path, signature, files, stateful)
            return replace(model, graph=_prepared(model.graph), files=tuple(files.stamps))
    except OSError as error:
        raise ModelError(f"cannot read the model {source!s:.500}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error


def _prepared(graph: Graph) -> Graph:
    validate(graph)
    try:
        return simplify(graph)
    except MISFITS as error:
        raise ModelError(f"its operators do not fit together: {error}") from error


def _read(
    reader: Reader,
    name: str,
    path: Path | None,
    signature: str | None,
    files: Files,
    stateful: bool | None,
) -> Model:
    # Each importer is loaded only when its format turns up: onnx alone takes a third of a second.
    if reader.size >= 8 and reader.read(4, 8) == b"TFL3":
        from shoal.graph.importers.tflite import read_tflite

        return read_tflite(reader.part(0, reader.size), name, signature, stateful)
    if not reader.size:
        raise ModelError("the file is empty")
    if signature is not None:
        raise ModelError("only TFLite files have signatures")
    from shoal.graph.importers.onnx import read_onnx

    return read_onnx(reader, name, path, files)
