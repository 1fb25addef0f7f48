"""The immutable graph that both importers produce and every backend consumes."""

import math
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from shoal.graph.errors import ModelError
from shoal.graph.limits import NODES
from shoal.graph.quantization import Quantization
from shoal.graph.shapes.symbolic import is_symbolic, same

Array = NDArray[Any]
DType = np.dtype[Any]
Dim = int | None  # None is dynamic. Binding makes it a number, or a `Size` that stands for one.
Shape = tuple[Dim, ...]
Symbol = int | tuple[str, int]  # a fixed size, or the tensor and axis where a dynamic one arose
Symbols = Sequence[Symbol | None]  # None is a size that no other is known to equal

EVERY_INPUT = range(sys.maxsize)


class Spec(NamedTuple):
    """What a shape rule says of one output."""

    shape: Shape
    dtype: DType


class Known(IntEnum):
    """What binding the shapes of the model's inputs tells about a tensor."""

    VALUE = 0  # shape arithmetic: it folds to a constant
    SHAPE = 1
    NOTHING = 2  # its shape depends on data
    NO_RANK = 3  # it may have any rank, and `Tensor.shape` is only the likeliest shape


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that flows between nodes, identified within its graph by name."""

    name: str
    shape: Shape
    dtype: DType
    quantization: Quantization | None = None
    value: Array | None = field(default=None, repr=False)  # set for a constant
    known: Known = field(default=Known.SHAPE, repr=False)
    # The flat entries of a list of sizes that is only partly known, as in (None, 12, 32).
    partial: Shape | None = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return None not in self.shape

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(*self.shape)

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of a static tensor."""
        dims = tuple(dim for dim in self.shape if dim is not None)
        if len(dims) != self.rank:
            raise ModelError(f"tensor {self.name!r} needs a fixed shape, but has {self.shape}")
        return dims

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def least_bytes(self) -> int:
        """With each dynamic or empty axis counted as 1, which bounds the strides too."""
        sizes = (dim for dim in self.shape if dim is not None and not same(dim, 0))
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def constant(self) -> Array:
        """The value of a tensor that must be a constant."""
        if self.value is None:
            raise ModelError(f"tensor {self.name!r} must be a constant")
        return self.value

    @property
    def quantized(self) -> Quantization:
        """The quantisation of a tensor that must have one."""
        if self.quantization is None:
            raise ModelError(f"tensor {self.name!r} must be quantised")
        return self.quantization

    @property
    def entries(self) -> Shape:
        """The flat entries of a list of integers, with None for those not known yet."""
        if self.value is not None:
            return tuple(map(int, self.value.ravel().tolist()))
        NODES.check(self.size)  # no list of sizes is longer than that of a split's parts
        return self.partial or (None,) * self.size


class KnownSymbols(Protocol):
    def of(self, tensor: Tensor) -> Sequence[Symbol]:
        """Of its axes."""

    def entries(self, sizes: Tensor) -> Symbols:
        """Of the entries of a list of sizes."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op:
    """An operator: attributes, rules for shapes and cost, and a NumPy meaning.

    Every subclass becomes a frozen dataclass. Attributes are numbers, strings, bytes, dtypes,
    specs, graphs, operators and tuples of those. Importers resolve negative axes.
    """

    registry: ClassVar[dict[str, type["Op"]]] = {}

    # The inputs whose values, and not only shapes, decide the shapes of the outputs.
    shape_operands: ClassVar[Container[int]] = ()
    # Outputs hold nothing but elements of the inputs, and keep the first input's quantisation.
    moves_data: ClassVar[bool] = False
    # Constant inputs give constant outputs.
    foldable: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)
        Op.registry.setdefault(cls.__name__, cls)

    @property
    def kind(self) -> str:
        """The name that users see."""
        return type(self).__name__

    @property
    def graphs(self) -> dict[str, "Graph"]:
        """The inner graphs, by the name of their attribute."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Graph)}

    def infer(self, *inputs: Any, **_: Any) -> Spec | list[Spec]:
        """The outputs' shapes and types, from the input tensors. Raises ValueError on a misfit."""
        raise NotImplementedError

    def symbols(self, node: "Node", known: KnownSymbols) -> Symbols:
        """Which of the inputs' sizes the first output's leading axes have."""
        raise NotImplementedError

    def operations(self, node: "Node") -> int:
        """About how many arithmetic operations it takes, besides those of inner graphs."""
        raise NotImplementedError

    def inner_runs(self, node: "Node") -> list[tuple["Graph", float]]:
        """Each inner graph, and how often it is expected to run."""
        return []

    def evaluate(self, node: "Node", *arrays: Any, **_: Any) -> Array | Sequence[Array]:
        """The outputs' values. Shapes come from `arrays`, since the node's may be dynamic."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator. `origins` are the indices of the file's operators that it does."""

    name: str
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origins: tuple[int, ...] = ()

    @property
    def output(self) -> Tensor:
        """The only output."""
        (output,) = self.outputs
        return output

    def walk(self) -> Iterator["Node"]:
        """This node, and all those of its inner graphs."""
        yield self
        for graph in self.op.graphs.values():
            yield from graph.walk()

    def evaluate(self, *arrays: Array) -> list[Array]:
        with np.errstate(all="ignore"):  # infinities, NaNs and wrapped integers are results
            result = self.op.evaluate(self, *arrays)
            results = result if isinstance(result, list | tuple) else [result]
            return [np.asarray(r, t.dtype) for r, t in zip(results, self.outputs, strict=True)]


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. Constants are inputs of the nodes that use them."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...] = field(repr=False)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {tensor.name: node for node in self.nodes for tensor in node.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The nodes that read each tensor, once for each use. Unread tensors are absent."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                consumers[tensor.name].append(node)
        return dict(consumers)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by name, constants included."""
        inner = (tensor for node in self.nodes for tensor in node.inputs + node.outputs)
        return {tensor.name: tensor for tensor in (*self.inputs, *inner, *self.outputs)}

    @property
    def is_static(self) -> bool:
        return all(tensor.is_static for tensor in self.tensors.values())

    @cached_property
    def is_symbolic(self) -> bool:
        """Whether it is bound to symbols, in its shapes or in its lists of sizes."""
        return any(is_symbolic(*t.shape, *t.partial or ()) for t in self.tensors.values())

    @property
    def weight_bytes(self) -> int:
        """Of the constants, those of inner graphs included."""
        own = sum(t.value.nbytes for t in self.tensors.values() if t.value is not None)
        return own + sum(g.weight_bytes for node in self.nodes for g in node.op.graphs.values())

    def walk(self) -> Iterator[Node]:
        """Every node, those of inner graphs included."""
        for node in self.nodes:
            yield from node.walk()

    def subgraph(self, nodes: Iterable[Node]) -> "Graph":
        """Some nodes, given in running order, with the tensors that cross their boundary."""
        nodes = tuple(nodes)
        inside = set(nodes)
        made = {tensor.name: tensor for node in nodes for tensor in node.outputs}
        needed = {t.name: t for node in nodes for t in node.inputs if t.value is None}
        results = {tensor.name for tensor in self.outputs}
        return Graph(
            tuple(tensor for name, tensor in needed.items() if name not in made),
            tuple(
                tensor
                for name, tensor in made.items()
                if name in results or not inside.issuperset(self.consumers.get(name, ()))
            ),
            nodes,
        )
