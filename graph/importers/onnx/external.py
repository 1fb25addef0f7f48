"""Weights that are stored in files beside the model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.checker import MAXIMUM_PROTOBUF

from shoal.graph.errors import ModelError
from shoal.graph.importers.source import Files
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.model import Part


def read_external_data(
    model: ModelProto, path: Path | None, files: Files
) -> dict[int, Part] | None:
    """The data of the main graph's initializers, by position. Any other goes into the model.

    None if it has no external data.
    """
    graph, data = model.graph, dict[int, Part]()
    in_functions = (t for function in model.functions for t in _in_nodes(function.node))
    by_location = defaultdict(list)
    for position, tensor in enumerate((*_in_graph(graph), *in_functions)):
        if tensor.data_location == TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            by_location[entries["location"]].append((position, tensor, entries))
    if not by_location:
        return None
    if path is None:
        raise ModelError("its weights are in other files, so it must be loaded by its path")
    room = MAXIMUM_PROTOBUF - model.ByteSize()
    for location, tensors in sorted(by_location.items()):
        try:
            with files.open(_beside(path, location)) as reader:
                for position, tensor, entries in tensors:
                    start, end = _span(entries, reader.size)
                    tensor.ClearField("external_data")
                    tensor.ClearField("data_location")
                    if position < len(graph.initializer):
                        tensor.raw_data, data[position] = b"", reader.part(start, end)
                    elif (room := room - (end - start)) > 0:
                        tensor.raw_data = reader.read(start, end)
                    else:
                        raise ModelError("the weights inside its nodes take more than 2 GB")
        except (OSError, RuntimeError) as error:  # the second is a loop of links
            raise ModelError(f"cannot read its weights file {location!r}: {error}") from error
    return data


def _span(entries: dict[str, str], size: int) -> tuple[int, int]:
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if offset < 0 or not 0 <= length <= size - offset:
        raise ModelError(f"its weights file {entries['location']!r} is too short")
    TENSOR_BYTES.check(length)
    return offset, offset + length


def _beside(model: Path, location: str) -> Path:
    """Download caches make links of both files, so the folder of the model's target counts too."""
    path = (model.parent / location).resolve()
    is_inside = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    if not is_inside or Path(location).is_absolute() or ".." in Path(location).parts:
        raise ModelError(f"its weights file {location!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"its weights file {location!r} is missing from {model.parent}")
    return model.parent / location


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
