"""What a converter works with: one operator of the file, and the graph that is being built."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from flatbuffers import flexbuffers

from shoal.graph.composer import Composer
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.importers.tflite.file import StoredOperator
from shoal.graph.importers.tflite.flatbuffer import Table
from shoal.graph.importers.tflite.opcodes import BUILTINS, NEWEST_VERSIONS
from shoal.graph.importers.tflite.tensors import StoredTensor
from shoal.graph.ir import Graph, Op, Tensor
from shoal.graph.ops.numeric import NO_CLAMP
from shoal.graph.quantization import Quantization

Converter = Callable[..., Tensor | Sequence[Tensor]]
"""Takes an `Operation`, then the operator's inputs; optional ones default to None."""
C = TypeVar("C", bound=Converter)


class Registration(NamedTuple):
    """An operator's converter, its newest version, and the keys of its custom options."""

    converter: Converter
    version: int
    options: frozenset[str] | None  # None if they are no FlexBuffer map


CONVERTERS: dict[str, Registration] = {}

_CLAMPS = {
    "NONE": NO_CLAMP,
    "RELU": (0.0, math.inf),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU6": (0.0, 6.0),
}


def converts(*kinds: str, version: int = 1, options: str | None = "") -> Callable[[C], C]:
    """A custom operator gives its newest version and the keys of its options."""

    def register(converter: C) -> C:
        keys = None if options is None else frozenset(options.split())
        for kind in kinds:
            CONVERTERS[kind] = Registration(converter, NEWEST_VERSIONS.get(kind, version), keys)
        return converter

    return register


def expect_known(operator: StoredOperator) -> None:
    """Refuses an operator that says anything which its converter would not heed."""
    _, version, keys = CONVERTERS[operator.kind]
    if operator.is_custom == (operator.kind in BUILTINS.values()):
        raise UnsupportedUse("it is a custom operator under a builtin's name")
    if operator.unknown:
        raise UnsupportedUse(operator.unknown)
    if operator.version > version:
        raise UnsupportedUse(f"its version is {operator.version}; the newest known is {version}")
    for stored in filter(None, operator.inputs + operator.outputs + operator.intermediates):
        if stored.unreadable:
            raise UnsupportedUse(stored.unreadable)
    if not operator.custom_options or keys is None:
        return
    if not operator.is_custom:
        raise UnsupportedUse("it is a builtin operator with custom options")
    given = flexbuffers.GetRoot(operator.custom_options).AsMap.Keys
    for key in (given[index].AsKey for index in range(len(given))):
        # TensorFlow's converter adds the element type, T, and notes that start with "_".
        if key not in keys and key != "T" and not key.startswith("_"):
            raise UnsupportedUse(f"its option {key} is unknown")


class Context(Protocol):
    """The conversion that an operator is part of."""

    builder: Composer
    # The present value of each resource variable, by name. None after an unknown operator had it.
    variables: dict[bytes, Tensor | None]

    def subgraph(self, index: int, inputs: Sequence[Tensor]) -> Graph:
        """Another subgraph of the file as an inner graph, for inputs like these."""

    def inline(self, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Adds another subgraph's operators to this graph, and returns its outputs."""

    def update(self, state: Tensor, value: Tensor) -> None:
        """Gives a variable tensor the value that later operators read."""


@dataclass(frozen=True)
class Operation:
    stored: StoredOperator
    context: Context

    @property
    def builder(self) -> Composer:
        return self.context.builder

    @property
    def kind(self) -> str:
        return self.stored.kind

    @property
    def output(self) -> StoredTensor:
        """What the file says of the first output."""
        return self.stored.outputs[0]

    def stored_shape(self, position: int) -> tuple[int, ...]:
        """An input's shape in the file, which has a size even where the graph's is dynamic."""
        tensor = self.stored.inputs[position]
        return tensor.shape if tensor else ()

    def options(self, name: str) -> Table:
        return self.stored.options(name)

    def custom_option(self, name: str, default: object = None) -> Any:
        """A number, a string or a list of integers, from a custom operator's FlexBuffer."""
        try:
            entry = flexbuffers.GetRoot(self.stored.custom_options).AsMap[name]
        except KeyError:
            if default is None:
                raise UnsupportedUse(f"it lacks the option {name}") from None
            return default
        if entry.IsVector or entry.IsTypedVector:
            entries = entry.AsVector if entry.IsVector else entry.AsTypedVector
            return tuple(entries[index].AsInt for index in range(len(entries)))
        return entry.AsString if entry.IsString else entry.AsFloat

    def apply(self, op: Op, *inputs: Tensor) -> Tensor:
        return self.builder.apply(op, *inputs)

    def compute(self, op: Op, x: Tensor, *others: Tensor) -> Tensor:
        """Adds a node that rounds its result to the quantisation of the operator's output."""
        expect_alike(x, self.output)
        return self.builder.apply(op, x, *others, quantization=self.output.quantization)

    def raw(self, x: Tensor) -> Tensor:
        """An input as TFLite's kernels that never rescale see it: in the output's units."""
        expect_same_type(x, self.output)
        return self.builder.relabel(x, self.output.quantization)

    def zero(self, like: Tensor) -> Tensor:
        """The scalar that stands for zero in a tensor's type and quantisation."""
        stored = like.quantization.zero_point if like.quantization else 0
        return self.builder.constant(stored, like.dtype, like.quantization)


def clamp_of(activation: str) -> tuple[float, float]:
    """The bounds of a fused activation."""
    if activation not in _CLAMPS:
        raise UnsupportedUse(f"fused activation {activation} is not supported")
    return _CLAMPS[activation]


def padding_of(options: Table) -> Literal["same", "valid"]:
    return "same" if options.padding == "SAME" else "valid"


def constant_integers(tensor: Tensor, what: str) -> tuple[int, ...]:
    expect_integers(tensor)
    if tensor.value is None:
        raise UnsupportedUse(f"its {what} must be constant")
    return tuple(tensor.value.ravel().tolist())


def constant_axis(tensor: Tensor, rank: int) -> int:
    (axis,) = constant_integers(tensor, "axis")
    return resolve_axis(axis, rank)


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"there is no axis {axis} among {rank}")
    return axis % rank


def expect_rank(rank: int, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.rank != rank:
            raise ModelError(f"{tensor.name!r} has {tensor.rank} axes, not {rank}")


def expect_integers(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype.kind not in "iu":
            raise ModelError(f"{tensor.name!r} holds {tensor.dtype}, not integers")


def expect_floats(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype.kind != "f":
            raise UnsupportedUse(f"it takes floats, not {tensor.dtype}")


def expect_same_type(*tensors: Tensor | StoredTensor) -> None:
    names = sorted({tensor.dtype.name for tensor in tensors})
    if len(names) > 1:
        raise UnsupportedUse(f"it mixes {' and '.join(names)}")


def expect_symmetric(weights: Quantization) -> None:
    if any(weights.zero_points):
        raise UnsupportedUse("the quantised weights of a float layer may have no zero point")


def expect_alike(*tensors: Tensor | StoredTensor) -> None:
    """All are quantised per tensor, or none is."""
    quantizations = [tensor.quantization for tensor in tensors]
    if any(quantizations) and not all(quantizations):
        raise UnsupportedUse("only some of its tensors are quantised")
    if any(q and q.axis is not None for q in quantizations):
        raise UnsupportedUse("only weights may be quantised per channel")
