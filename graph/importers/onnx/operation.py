"""What converters are written against.

A converter takes an `Operation`, then the node's inputs in order and its attributes by name, in
lower case. What was an attribute in one opset and is an input in the next is one parameter.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np

from shoal.graph import ops
from shoal.graph.composer import Composer, Size
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.tensors import NeedsSizes
from shoal.graph.ir import Array, DType, Op, Spec, Tensor
from shoal.graph.ops.shapes import product
from shoal.graph.shapes.symbols import SymbolTable

MICROSOFT = "com.microsoft"
NEEDS_CONSTANT = "an input that acts as a setting is not a constant"

Ints = Sequence[int] | Tensor  # an attribute, or the constant input that succeeded it
Converter = Callable[..., Any]
_Converter = TypeVar("_Converter", bound=Converter)

CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(*kinds: str, domain: str = "") -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update({(domain, kind): converter for kind in kinds})
        return converter

    return register


@dataclass(frozen=True)
class Call:
    """What a converter may ask about its node."""

    kind: str = ""
    opset: int = 0
    wanted: tuple[bool, ...] = ()  # for each output, whether it has a name
    declared: tuple[Spec | None, ...] = ()


@dataclass
class Notes:
    """What the operations of one model, nested ones too, know together."""

    halves: set[str] = field(default_factory=set)  # tensors that are float16 in the file
    rank_may_vary: bool = False  # a converter sets it if its result's rank is only the likeliest


class Operation(Composer):
    """The graph so far, and the node that is being added to it."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        super().__init__(reserved)
        self.call, self.notes = Call(), Notes()
        self.is_nested = self.is_repeated = False
        self._symbols, self._followed = SymbolTable(), 0

    def nested(self, is_repeated: bool = False) -> Self:
        inner = super().nested()
        inner.notes, inner.is_nested = self.notes, True
        inner.is_repeated = is_repeated or self.is_repeated
        return inner

    def are_same_sizes(self, a: Tensor, b: Tensor) -> bool:
        """Whether two short lists are sure to be equal, as they measure the same dynamic axes."""
        if a.shape != b.shape or not (a.partial and b.partial):
            return False
        self._symbols.follow(self._nodes[self._followed :])
        self._followed = len(self._nodes)
        first, second = (list(self._symbols.entries(sizes)) for sizes in (a, b))
        return first == second and None not in first

    @contextmanager
    def calling(self, call: Call) -> Iterator[None]:
        outer, self.call = self.call, call
        try:
            yield
        finally:
            self.call = outer

    def wants(self, output: int) -> bool:
        return any(self.call.wanted[output : output + 1])

    def tensor(self, x: Tensor | Any, dtype: Any = np.int64) -> Tensor:
        """An input as it is, or an attribute as a constant."""
        return x if isinstance(x, Tensor) else self.constant(x, dtype)

    def widened(self, x: Tensor) -> Tensor:
        """float16 is only stored: all arithmetic is in float32."""
        if x.dtype == np.float16:
            x = self.cast(x, np.float32)
            self.notes.halves.add(x.name)
        return x

    def file_type(self, x: Tensor) -> DType:
        """The type that the file gives a tensor, which may have been widened."""
        return np.dtype(np.float16) if x.name in self.notes.halves else x.dtype

    def rename(self, tensor: Tensor, name: str) -> Tensor:
        renamed = super().rename(tensor, name)
        if tensor.name in self.notes.halves:
            self.notes.halves.add(renamed.name)
        return renamed

    def scalar(self, x: Tensor) -> Tensor:
        return self.reshape(x) if x.rank else x

    def flattened(self, x: Tensor, axis: int) -> Tensor:
        """A matrix, with a row for each position before `axis`."""
        rows, columns = product(x.shape[:axis]), product(x.shape[axis:])
        if columns and rows is None:
            return self.reshape(x, -1, columns)
        return self.reshape(x, self.size(x, *range(axis)), self.size(x, *range(axis, x.rank)))

    def reshape_tail(self, x: Tensor, kept: int, *parts: Size) -> Tensor:
        """Keeps the first `kept` axes."""
        return self.apply(ops.Reshape(zero_copies=True), x, self.sizes(*[0] * kept, *parts))

    def channels_last(self, op: Op, x: Tensor, *others: Tensor) -> Tensor:
        """Applies a channels-last operator to ONNX's layout. Rewrites cancel the transposes."""
        if x.rank < 3:
            raise ValueError(f"{list(x.shape)} has no spatial axis")
        return self.move_axis(self.apply(op, self.move_axis(x, 1, -1), *others), -1, 1)


def fixed(setting: Tensor | Any) -> Array:
    """The value of an attribute, or of an input that must be a constant."""
    if not isinstance(setting, Tensor):
        return np.asarray(setting)
    if setting.value is None:
        raise NeedsSizes(NEEDS_CONSTANT)
    return setting.value


def ints(setting: Ints | None) -> tuple[int, ...]:
    if setting is None or (isinstance(setting, Tensor) and 0 in setting.shape):
        return ()
    return tuple(map(int, fixed(setting).ravel().tolist()))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"{rank} axes have no axis {axis}")
    return axis % rank


def axes_of(setting: Ints | None, rank: int) -> tuple[int, ...]:
    axes = tuple(axis_of(axis, rank) for axis in ints(setting))
    if len(set(axes)) < len(axes):
        raise ValueError(f"axes {list(axes)} repeat")
    return axes


def choice(setting: str, *known: str) -> Any:
    if setting not in known:
        raise UnsupportedUse(f"{setting!r} is not one of {', '.join(known)}")
    return setting
