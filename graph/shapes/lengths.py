"""Tells which axes of a graph's tensors follow the lengths of its inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shoal.graph.errors import ModelError
from shoal.graph.ir import Array, Graph, Tensor
from shoal.graph.shapes.inference import rebuilt

STEPS_AN_OCTAVE = 8
SMALLEST_STEP = 8
SMALL_BATCH = 16  # up to here, every spare item would be a large share of the work


class Unpaddable(ModelError):
    """Padding could change the graph's results."""


@dataclass(frozen=True)
class Length:
    """A size that changes from call to call. It is at least 2, so it never broadcasts."""

    index: int


Axes = tuple[int | Length, ...]
Pattern = tuple[Axes, ...]  # of each input


def pattern_of(graph: Graph, arrays: Sequence[Array]) -> tuple[Pattern, tuple[int, ...]]:
    """The inputs' axes and their lengths. Dynamic axes of one size share a length."""
    indices: dict[int, int] = {}
    pattern = tuple(
        tuple(
            Length(indices.setdefault(size, len(indices)))
            if dim is None and size > (1 if axis else SMALL_BATCH)
            else size
            for axis, (dim, size) in enumerate(zip(tensor.shape, array.shape, strict=True))
        )
        for tensor, array in zip(graph.inputs, arrays, strict=True)
    )
    return pattern, tuple(indices)


def capacity(length: int) -> int:
    step = max((1 << length.bit_length() - 1) // STEPS_AN_OCTAVE, SMALLEST_STEP)
    return length + -length % step


def sized(axes: Axes, lengths: Sequence[int]) -> tuple[int, ...]:
    return tuple(lengths[axis.index] if isinstance(axis, Length) else axis for axis in axes)


def varying(axes: Axes) -> set[int]:
    return {at for at, axis in enumerate(axes) if isinstance(axis, Length)}


class Probes:
    """A graph's tensors at two sets of lengths. A number that differs between them is a length.

    That is only a guess. For computed tensors, `masking` admits no operator that could belie it.
    For shape arithmetic, `padding` checks it on each call.
    """

    def __init__(self, graph: Graph, pattern: Pattern) -> None:
        count = len({axes[at] for axes in pattern for at in varying(axes)})
        first, second = ([start + 6 * index for index in range(count)] for start in (5, 7))
        self._lengths = {
            pair: Length(at) for at, pair in enumerate(zip(first, second, strict=True))
        }
        self._probes = [_tensors_at(graph, pattern, lengths) for lengths in (first, second)]

    def axes(self, tensor: Tensor) -> Axes:
        return self._matched(
            tensor, (probe.get(tensor.name, tensor).dims for probe in self._probes)
        )

    def entries(self, sizes: Tensor) -> Axes:
        """The flat entries of a result of shape arithmetic."""
        found = (probe[sizes.name].constant.ravel().tolist() for probe in self._probes)
        return self._matched(sizes, found)

    def _matched(self, tensor: Tensor, found: Iterable[Sequence[Any]]) -> Axes:
        first, second = found
        pairs = list(zip(first, second, strict=False))
        if len(first) != len(second) or any(
            a != b and (a, b) not in self._lengths for a, b in pairs
        ):
            raise Unpaddable(f"{tensor.name!r} has a size that is neither fixed nor an input's")
        return tuple(self._lengths.get(pair, pair[0]) for pair in pairs)


def _tensors_at(graph: Graph, pattern: Pattern, lengths: Sequence[int]) -> dict[str, Tensor]:
    given = zip(graph.inputs, pattern, strict=True)
    tensors = {t.name: replace(t, shape=sized(axes, lengths)) for t, axes in given}
    for node in graph.nodes:
        bound = rebuilt(node, [tensors.get(tensor.name, tensor) for tensor in node.inputs])
        tensors.update((tensor.name, tensor) for tensor in bound.outputs)
    return tensors
