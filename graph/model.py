"""A loaded model: its graph, the file that it came from, and what that file says of itself."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from shoal.graph.ir import Graph, Tensor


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


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    format: Literal["tflite", "onnx"]
    data: bytes = field(repr=False)  # the original file
    graph: Graph = field(repr=False)
    # The type of each operator in the file's main graph. `Node.origins` index this.
    operators: tuple[str, ...] = field(default=(), repr=False)
    metadata: Metadata = field(default=Metadata(), repr=False)
    signatures: Mapping[str, Signature] = field(default_factory=dict, repr=False)
    signature: str | None = field(default=None, repr=False)  # the one that `graph` is
    files: tuple[Path, ...] = field(default=(), repr=False)  # read from, external data included

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.graph.outputs

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()
