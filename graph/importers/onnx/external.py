"""Weights that are stored in files beside the model."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.checker import MAXIMUM_PROTOBUF

from shoal.graph.errors import ModelError


def embed_external_data(model: ModelProto, path: Path | None) -> tuple[Path, ...]:
    """Reads all external data into the model, and returns the files that held it."""
    in_functions = (t for function in model.functions for t in _in_nodes(function.node))
    tensors = (*_in_graph(model.graph), *in_functions)
    external = [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]
    if not external:
        return ()
    if path is None:
        raise ModelError("its weights are in other files, so it must be loaded by its path")
    room = MAXIMUM_PROTOBUF - model.ByteSize()
    files = set()
    for tensor in external:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        tensor.raw_data = _read(entries, path, room)
        files.add(path.parent / entries["location"])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        room -= len(tensor.raw_data)
    return tuple(sorted(files))


def _read(entries: dict[str, str], model: Path, room: int) -> bytes:
    location, offset = entries["location"], int(entries.get("offset", 0))
    try:
        path = _beside(model, location)
        left = path.stat().st_size - offset
        length = int(entries.get("length", left))
        if offset < 0 or not 0 <= length <= left:
            raise ModelError(f"its weights file {location!r} is too short")
        if length > room:
            raise ModelError("its weights take more than 2 GB")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        raise ModelError(f"cannot read its weights file {location!r}: {error}") from error


def _beside(model: Path, location: str) -> Path:
    """Download caches make links of both files, so the folder of the model's target counts too."""
    path = (model.parent / location).resolve()
    is_inside = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    if not is_inside or Path(location).is_absolute() or ".." in Path(location).parts:
        raise ModelError(f"its weights file {location!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"its weights file {location!r} is missing from {model.parent}")
    return path


def _in_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _in_graph(attribute.g)
