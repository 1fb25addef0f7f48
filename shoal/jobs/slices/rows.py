"""Slices of an array's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.api.network import Network
from shoal.backends.host.slices import PreparedSlices, Slice
from shoal.graph.errors import InputError
from shoal.jobs.preprocess.preprocessor import quantized
from shoal.jobs.slices.slicer import SLICE_SECONDS, UNREAD, Cut, Made, Slicer, call_seconds
from shoal.jobs.sources.items import Id

FEWEST_ROWS = 2000  # of a job: a shorter one gains nothing
SLOWEST_CALL = 0.02  # seconds: beside that, what is done for each row is nothing
SLICE_ROWS = 1024


def are_worth_slicing(count: int, network: Network) -> bool:
    return count >= FEWEST_ROWS and _slowest_call(network) < SLOWEST_CALL


def _slowest_call(network: Network) -> float:
    return max(call_seconds(network).values(), default=SLOWEST_CALL)


@dataclass(frozen=True)
class RowSlicer(Slicer):
    def longest(self, network: Network) -> int:
        return min(1 + int(SLICE_SECONDS / _slowest_call(network)), SLICE_ROWS)

    def read(self, cut: Cut) -> tuple[Sequence[Id], Any] | None:
        try:
            return cut.source.ids(cut.numbers), cut.source.rows(cut.numbers)
        except InputError:
            return None

    def before(self, item: tuple[Sequence[Id], Any] | None) -> PreparedSlices:
        """The first row's check holds for all, since they share their types and shapes."""
        if item is None:
            raise InputError(UNREAD)
        (ids, arrays), check = item, self.preprocessor.check
        columns, inputs = check.values(arrays), []
        checked = check(self.preprocessor([column[0, ...] for column in columns]).inputs)
        for column, first, tensor in zip(columns, checked, self.preprocessor.tensors, strict=True):
            rows = quantized(column, tensor).astype(first.dtype, order="C")
            rows = rows.reshape(len(ids), *first.shape)
            inputs.append(Slice(rows if first.ndim else list(map(np.asarray, rows))))
        return PreparedSlices(inputs, ids)

    def after(self, outputs: Mapping[str, Any], ids: Sequence[Id]) -> Made:
        return Made(self.encoded(outputs, ids), {})
