"""A loaded model: its graph, the file that it came from, and what that file says of itself."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from shoal.graph.ir import Array, Graph, Tensor
from shoal.graph.weights import LARGE, Blob, Chunk, Store, chunks, sha256

Part = bytes | Blob


def part_size(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


@dataclass(frozen=True, eq=False)
class Source:
    """A model's file, as it was when it was read. Its weights are the blobs that the graph has."""

    parts: tuple[Part, ...]
    known_sha256: str = ""

    @classmethod
    def of(cls, parts: Iterable[Part], store: Store) -> "Source":
        """Neighbouring bytes become one part, and a blob if they are many."""
        joined: list[Part] = []
        for is_blob, run in groupby(parts, lambda part: isinstance(part, Blob)):
            if is_blob:
                joined += run
            else:
                data = bytes(cls(tuple(run)))
                joined.append(data if len(data) < LARGE else store.add([data], len(data)))
        return cls(tuple(joined))

    @property
    def nbytes(self) -> int:
        return sum(map(part_size, self.parts))

    @cached_property
    def sha256(self) -> str:
        return self.known_sha256 or sha256(self.chunks())

    def chunks(self) -> Iterator[Chunk]:
        for part in self.parts:
            yield from [part] if isinstance(part, bytes) else chunks(np.asarray(part))

    def __bytes__(self) -> bytes:
        file = io.BytesIO()
        file.writelines(self.chunks())
        return file.getvalue()


@dataclass(frozen=True)
class Metadata:
    """What the publisher embedded. Everything is empty where the file is silent."""

    # Of the first input, in pixel units: one value, or one for each channel.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    # Both by the name of the output tensor.
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    output_names: Mapping[str, str] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)  # ONNX's `metadata_props`


@dataclass(frozen=True)
class Signature:
    """A named entry point: the tensor name behind each of its argument and result names."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Variable(NamedTuple):
    """State that lasts between calls: an input of the graph, and the output that feeds it."""

    input: str
    output: str
    initial: Array
    source: int | bytes  # in the file: a tensor's index, or a resource's CONTAINER/NAME


@dataclass(frozen=True, eq=False)
class Model:
    """The graph's last inputs and outputs are those of `variables`, which callers do not see."""

    name: str
    format: Literal["tflite", "onnx"]
    source: Source | bytes = field(repr=False)
    graph: Graph = field(repr=False)
    # The type of each operator in the file's main graph. `Node.origins` index this.
    operators: tuple[str, ...] = field(default=(), repr=False)
    metadata: Metadata = field(default=Metadata(), repr=False)
    signatures: Mapping[str, Signature] = field(default_factory=dict, repr=False)
    signature: str | None = field(default=None, repr=False)  # the one that `graph` is
    files: tuple[Path, ...] = field(default=(), repr=False)  # read from, external data included
    variables: tuple[Variable, ...] = field(default=(), repr=False)
    resets_variables: bool = field(default=False, repr=False)  # it has some, which do not last

    @property
    def is_stateful(self) -> bool:
        return bool(self.variables)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.graph.inputs[: -len(self.variables) or None]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.graph.outputs[: -len(self.variables) or None]

    @cached_property
    def file(self) -> Source:
        return self.source if isinstance(self.source, Source) else Source((self.source,))

    @property
    def data(self) -> bytes:
        """A copy of the whole file in memory."""
        return bytes(self.file)

    @property
    def sha256(self) -> str:
        return self.file.sha256
