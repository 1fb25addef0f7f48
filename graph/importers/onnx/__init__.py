"""Reads `.onnx` files.

`conversion` walks the file's graph, and calls one of `converters` for each node.
"""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.importers.onnx.conversion import convert
from shoal.graph.importers.onnx.external import embed_external_data
from shoal.graph.importers.onnx.upgrade import upgraded
from shoal.graph.model import Metadata, Model


def read_onnx(data: bytes, name: str, path: Path | None = None) -> Model:
    """A model with external data keeps, as its bytes, one file that holds everything."""
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError("the file is not TFLite or ONNX, or is truncated or damaged") from error
    if not proto.graph.output:
        raise ModelError("the file is not TFLite, nor an ONNX model with outputs")
    try:
        if files := embed_external_data(proto, path):
            data = proto.SerializeToString()
        metadata = Metadata(properties={entry.key: entry.value for entry in proto.metadata_props})
        proto = upgraded(proto)
        operators = tuple(str(node.op_type) for node in proto.graph.node)
        return Model(name, "onnx", data, convert(proto), operators, metadata, files=files)
    except MISFITS as error:
        raise ModelError(f"the ONNX file is damaged: {error}") from error
