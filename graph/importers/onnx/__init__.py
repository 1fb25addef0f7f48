"""Reads `.onnx` files.

`conversion` walks the file's graph, and calls one of `converters` for each node.
"""

from pathlib import Path

from google.protobuf.message import DecodeError

from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.importers.onnx.conversion import convert
from shoal.graph.importers.onnx.parsing import parse
from shoal.graph.importers.onnx.upgrade import upgraded
from shoal.graph.importers.source import Files, Reader
from shoal.graph.model import Metadata, Model


def read_onnx(reader: Reader, name: str, path: Path | None, files: Files) -> Model:
    try:
        proto, weights, source = parse(reader, path, files)
        if not proto.graph.output:
            raise ModelError("the file is not TFLite, nor an ONNX model with outputs")
        metadata = Metadata(properties={entry.key: entry.value for entry in proto.metadata_props})
        proto = upgraded(proto)
        operators = tuple(str(node.op_type) for node in proto.graph.node)
        return Model(name, "onnx", source, convert(proto, weights), operators, metadata)
    except DecodeError as error:
        raise ModelError("the file is not TFLite or ONNX, or is truncated or damaged") from error
    except MISFITS as error:
        raise ModelError(f"the ONNX file is damaged: {error}") from error
