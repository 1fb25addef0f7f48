"""Runs in the user's process, as a model is loaded.

Reads model files. Formats, opset versions and their quirks stop here.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.ir import Graph
from shoal.graph.model import Model
from shoal.graph.rewrites import simplify
from shoal.graph.validation import validate


def load(source: str | os.PathLike[str] | bytes, signature: str | None = None) -> Model:
    """Reads a `.tflite` or `.onnx` model from a path or from its bytes.

    `signature` chooses among the entry points of a TFLite file that has several.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        data, name, path = bytes(source), "model", None
    else:
        name, path = Path(source).name, Path(source).absolute()
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read the model {source}: {error.strerror}") from error
    try:
        with np.errstate(all="ignore"):  # weights may be infinite, or not numbers
            model = _read(data, name, path, signature)
            files = (path, *model.files) if path else ()
            return replace(model, graph=_prepared(model.graph), files=files)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error


def _prepared(graph: Graph) -> Graph:
    validate(graph)
    try:
        return simplify(graph)
    except MISFITS as error:
        raise ModelError(f"its operators do not fit together: {error}") from error


def _read(data: bytes, name: str, path: Path | None, signature: str | None) -> Model:
    # Each importer is loaded only when its format turns up: onnx alone takes a third of a second.
    if data[4:8] == b"TFL3":
        from shoal.graph.importers.tflite import read_tflite

        return read_tflite(data, name, signature)
    if not data:
        raise ModelError("the file is empty")
    if signature is not None:
        raise ModelError("only TFLite files have signatures")
    from shoal.graph.importers.onnx import read_onnx

    return read_onnx(data, name, path)
