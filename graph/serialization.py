"""Graphs as msgpack, the form in which they travel to boards. Nothing here runs foreign code."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, cast

import msgpack
import numpy as np

import shoal.graph.ops  # noqa: F401  (fills the registry)
from shoal.graph.errors import MISFITS, ModelError
from shoal.graph.ir import Array, Graph, Known, Node, Op, Spec, Tensor
from shoal.graph.quantization import Quantization
from shoal.graph.shapes.symbolic import Size
from shoal.graph.validation import validate
from shoal.graph.weights import LARGE, Blob, Store, chunks, sha256, whole_blob

FORMAT_VERSION = 1

_digests: dict[int, str] = {}  # of parts that are alive, by their identity


class Detached(NamedTuple):
    """A graph's msgpack, in which large constants are references, and the blobs behind those."""

    data: bytes
    blobs: dict[str, Blob]  # by digest


def dumps(graph: Graph) -> bytes:
    """With all its weights inside."""
    return _packed(graph, _encode)


def detached(graph: Graph, store: Store) -> Detached:
    """Weights that are no blob yet, or only a part of one, are put in the store."""
    blobs = {}

    def encode(value: object) -> object:
        if not isinstance(value, np.ndarray) or value.nbytes < LARGE:
            return _encode(value)
        if not (blob := whole_blob(value)):
            value = (blob := store.put(value)).view(value)
        blobs[blob.digest] = blob
        return {"reference": (blob.digest, value.dtype, value.shape, *_layout(value, blob))}

    return Detached(_packed(graph, encode), blobs)


def loads(data: bytes, blobs: Mapping[str, Blob] | None = {}, is_trusted: bool = False) -> Graph:
    """With None for `blobs`, the constants that it refers to read as zeros."""
    try:
        decode = partial(_decode, blobs)
        version, graph = msgpack.unpackb(data, object_hook=decode, use_list=False)
        if version != FORMAT_VERSION:
            raise ModelError(f"the serialised graph has format {version}, not {FORMAT_VERSION}")
        if not is_trusted:
            validate(graph)
    except (*MISFITS, AttributeError, msgpack.UnpackException) as error:
        raise ModelError(f"the serialised graph is damaged: {error!r}") from error
    return cast(Graph, graph)


def fingerprint(part: Graph | Tensor | Op | Quantization | Array) -> str:
    """A hash of everything in a graph or a part of one, weights included; of an array, its bytes.

    Parts never change, so each is hashed once, however many bound graphs share it. A blob is not
    read: its digest stands for it.
    """
    if id(part) not in _digests:
        if not isinstance(part, np.ndarray):
            digest = sha256([msgpack.packb(_encode(part), default=_outline)])
        elif not (blob := whole_blob(part)):
            digest = sha256(chunks(part))
        elif part.flags.c_contiguous:
            digest = blob.digest
        else:
            digest = sha256([msgpack.packb((blob.digest, *_layout(part, blob)))])
        _digests[id(part)] = digest
        weakref.finalize(part, _digests.pop, id(part), None)
    return _digests[id(part)]


def _packed(graph: Graph, encode: Callable[[object], object]) -> bytes:
    return bytes(msgpack.packb((FORMAT_VERSION, graph), default=encode, strict_types=True))


def _layout(view: Array, blob: Blob) -> tuple[int, tuple[int, ...]]:
    """Its offset and its strides, in bytes."""
    return view.ctypes.data - blob.address, view.strides


def _outline(value: object) -> object:
    match value:
        case np.dtype():
            return value.str, value.type.__name__  # far quicker than its name
        case Size():
            return value.text
        case Tensor(value=None):
            return list(vars(value).values())
        case Tensor() | Op() | Quantization():
            return fingerprint(value)
        case np.ndarray():
            return value.dtype, value.shape, fingerprint(value)
    return _encode(value)


def _names(tensors: tuple[Tensor, ...]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _encode(value: object) -> object:
    """Whatever msgpack lacks becomes a map with one key, which names its type."""
    match value:
        case Graph():
            nodes = [
                (node.name, node.op, _names(node.inputs), _names(node.outputs), node.origins)
                for node in value.nodes
            ]
            tensors = list(value.tensors.values())
            return {"graph": (tensors, _names(value.inputs), _names(value.outputs), nodes)}
        case Tensor():
            return {"tensor": [getattr(value, field.name) for field in fields(value)]}
        case Quantization():
            return {"quantization": (value.scales, value.zero_points, value.axis)}
        case Op():
            attributes = [(field.name, getattr(value, field.name)) for field in fields(value)]  # type: ignore[arg-type]
            return {"op": (type(value).__name__, attributes)}
        case Spec():
            return {"spec": list(value)}
        case Known():
            return {"known": [int(value)]}
        case np.dtype():
            return {"dtype": [value.name]}
        case np.ndarray():
            return {"array": (value.dtype, value.shape, value.tobytes())}
        case np.generic():
            return value.item()
        case tuple():
            return list(value)
    raise TypeError(f"cannot serialise {value!r}")


def _decode(blobs: Mapping[str, Blob] | None, tagged: dict[str, Any]) -> object:
    match tagged:
        case {"graph": (tensors, inputs, outputs, nodes)}:
            by_name = {tensor.name: tensor for tensor in tensors}

            def find(names: tuple[str, ...]) -> tuple[Tensor, ...]:
                return tuple(by_name[name] for name in names)

            return Graph(
                find(inputs),
                find(outputs),
                tuple(
                    Node(name, op, find(i), find(o), origins) for name, op, i, o, origins in nodes
                ),
            )
        case {"tensor": values}:
            return Tensor(*values)
        case {"quantization": values}:
            return Quantization(*values)
        case {"op": (kind, attributes)}:
            return Op.registry[kind](**dict(attributes))
        case {"spec": values}:
            return Spec(*values)
        case {"known": (level,)}:
            return Known(level)
        case {"dtype": (name,)}:
            if name not in np.sctypeDict:
                import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and the like, slowly)
            return np.dtype(np.sctypeDict[name])
        case {"array": (dtype, shape, data)}:
            return np.frombuffer(data, dtype).reshape(shape)
        case {"reference": (digest, dtype, shape, offset, strides)}:
            if blobs is None:
                return np.broadcast_to(np.zeros((), dtype), shape)
            return np.ndarray(shape, dtype, np.asarray(blobs[digest]), offset, strides)
    raise ValueError(f"unknown record {list(tagged)}")
