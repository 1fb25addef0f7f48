"""Parses a model without the large initializers of its main graph, which become blobs."""

import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from shoal.graph import limits
from shoal.graph.importers.onnx.external import read_external_data
from shoal.graph.importers.onnx.wire import with_raw_data
from shoal.graph.importers.source import Files, Reader
from shoal.graph.ir import Array
from shoal.graph.model import Part, Source
from shoal.graph.weights import LARGE, Blob


class Parsed(NamedTuple):
    """In `proto`, each of `weights` is declared as an input, so that ONNX's tools accept it."""

    proto: ModelProto
    weights: dict[str, Array]
    source: Source  # with external data, one file that holds everything


def parse(reader: Reader, path: Path | None, files: Files) -> Parsed:
    data: dict[int, Part] = {}  # by the initializer's position
    parts: list[Part] = []
    copied = 0

    def take(position: int, start: int, end: int) -> bytes | None:
        nonlocal copied
        if end - start < LARGE:
            data.pop(position, None)  # of a field that is given twice, the last counts
            return None
        data[position] = reader.part(start, end)
        parts.extend((reader.part(copied, start), data[position]))
        copied = end
        return b""

    outline = Source(tuple(with_raw_data(reader, take)))
    parts.append(reader.part(copied, reader.size))
    proto = ModelProto.FromString(bytes(outline))
    if (external := read_external_data(proto, path, files)) is not None:
        data |= external
        whole = Reader(io.BytesIO(proto.SerializeToString()), files.store)
        parts = with_raw_data(whole, lambda position, *_: data.get(position))
    return Parsed(proto, _detached(proto, data), Source.of(parts, files.store))


def _detached(proto: ModelProto, data: dict[int, Part]) -> dict[str, Array]:
    graph, weights = proto.graph, dict[str, Array]()
    declared = {value.name for value in graph.input}
    for position, part in sorted(data.items(), reverse=True):
        tensor = graph.initializer[position]
        if isinstance(part, Blob) and _is_plain(tensor, part.nbytes):
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            weights.setdefault(tensor.name, np.ndarray(tensor.dims, dtype, np.asarray(part)))
            if tensor.name not in declared:
                described = tensor.name, tensor.data_type, tensor.dims
                graph.input.append(helper.make_tensor_value_info(*described))
            del graph.initializer[position]
        else:
            tensor.raw_data = bytes(Source((part,)))
    return weights


def _is_plain(tensor: TensorProto, nbytes: int) -> bool:
    """Whether these bytes are its elements as NumPy has them. The parser judges any other."""
    if tensor.data_type not in set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING}:
        return False
    limits.RANK.check(len(tensor.dims))
    size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize * math.prod(tensor.dims)
    is_valid = isinstance(tensor.name, str) and min(tensor.dims, default=0) > 0
    return is_valid and size == nbytes and not tensor.HasField("segment")
