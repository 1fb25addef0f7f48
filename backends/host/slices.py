"""Items that are slices: many calls of the model, which the hooks treat together.

Each tensor of such an item is a `Slice`. A call that fails fails the whole item.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from shoal.backends.host.batch import Column, stacked
from shoal.backends.host.device import Executable
from shoal.backends.host.failures import Failure, FailureKind
from shoal.graph.ir import Array

PARTLY_SLICED = Failure(FailureKind.INPUT, "an earlier stage ran once for the whole slice")


@dataclass(frozen=True)
class Slice:
    rows: Column  # the tensor in each call

    @property
    def nbytes(self) -> int:
        return len(self.rows) * int(self.rows[0].nbytes)


class PreparedSlices(NamedTuple):
    """What `preprocess` returns for such an item. The inputs are not checked again."""

    inputs: Sequence[Slice]
    context: Any


def last_call(value: Array | Slice) -> Array:
    return value.rows[-1] if isinstance(value, Slice) else value


def run_slices(
    executable: Executable, items: Sequence[Sequence[Slice]]
) -> tuple[list[list[Slice] | Failure], int]:
    """Each item's outputs, and the number of calls. They go to the device as one batch."""
    if not all(isinstance(value, Slice) for value in items[0]):
        return [PARTLY_SLICED] * len(items), 0
    calls = [list(zip(*(value.rows for value in item), strict=True)) for item in items]
    results = iter(executable.run(list(chain.from_iterable(calls))))
    return [_joined(list(islice(results, len(own)))) for own in calls], sum(map(len, calls))


def _joined(results: Sequence[Any]) -> list[Slice] | Failure:
    if Failure in set(map(type, results)):
        return next(result for result in results if isinstance(result, Failure))
    return [Slice(stacked(column)) for column in zip(*results, strict=True)]
