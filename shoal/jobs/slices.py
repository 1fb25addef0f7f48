"""Rows of arrays travel in slices, and come back encoded, so that little is done for each row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shoal.api.network import Network
from shoal.backends.host.slices import PreparedSlices, Slice
from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.jobs.postprocess.tasks import RANKED, Classify, Task, real
from shoal.jobs.preprocess.preprocessor import Preprocessor, quantized
from shoal.jobs.sinks.formats import ranked_lines
from shoal.jobs.sinks.sink import EncodedRows, State
from shoal.jobs.sources.arrays import ArraySource
from shoal.jobs.sources.items import Id

FEWEST_ROWS = 2000  # of a job: a shorter one gains nothing
SLOWEST_CALL = 0.02  # seconds: beside that, what is done for each row is nothing
SLICE_SECONDS = 0.1  # on the slowest lane
SLICE_BYTES = 1 << 20
SLICE_ROWS = 1024


class Rows(NamedTuple):
    """Some that follow each other in one file."""

    position: int  # of the first, in the job
    source: ArraySource
    numbers: range

    def read(self) -> "tuple[Sequence[Id], Array | dict[str, Array]] | InputError":
        try:
            return self.source.ids(self.numbers), self.source.rows(self.numbers)
        except InputError as error:
            return error


def call_seconds(network: Network) -> float:
    return max((lane.seconds for lane in network.plan.lanes), default=SLOWEST_CALL)


def cut(
    sources: Sequence[ArraySource], states: bytearray, total: int, network: Network
) -> Iterator[Rows]:
    """What is left of the first `total` rows. The first slices are short, to time the lanes."""
    size, first = 1, 0
    for source in sources:
        at, end = first, min(first + len(source), total)
        most = min(SLICE_ROWS, 1 + SLICE_BYTES // source.row_bytes)
        while (start := states.find(State.LEFT, at, end)) >= 0:
            stop = min(start + size, first + source.block_end(start - first), end)
            at = stop - len(states[start:stop].lstrip(bytes([State.LEFT])))
            yield Rows(start, source, range(start - first, at - first))
            size = min(4 * size, 1 + int(SLICE_SECONDS / call_seconds(network)), most)
        first += len(source)


@dataclass(frozen=True)
class SliceHooks:
    """They run on the boards. Any error fails the slice, whose rows then run one by one."""

    preprocessor: Preprocessor
    task: Task
    encode: Callable[[Id, Mapping[str, Any]], bytes]
    is_json: bool

    def before(self, item: tuple[Sequence[Id], Any] | InputError) -> PreparedSlices:
        """The first row's check holds for all, since they share their types and shapes."""
        if isinstance(item, InputError):
            raise item
        (ids, arrays), check = item, self.preprocessor.check
        columns, inputs = check.values(arrays), []
        checked = check(self.preprocessor([column[0, ...] for column in columns]).inputs)
        for column, first, tensor in zip(columns, checked, self.preprocessor.tensors, strict=True):
            rows = quantized(column, tensor).astype(first.dtype, order="C")
            rows = rows.reshape(len(ids), *first.shape)
            inputs.append(Slice(rows if first.ndim else list(map(np.asarray, rows))))
        return PreparedSlices(inputs, ids)

    def after(self, outputs: Mapping[str, Any], ids: Sequence[Id]) -> EncodedRows:
        task, columns = self.task, {name: value.rows for name, value in outputs.items()}
        if self.is_json and isinstance(task, Classify):
            scores = real(task.scores, {task.scores.name: np.asarray(columns[task.scores.name])})
            ranked = task.ranked(scores.reshape(len(ids), -1))
            best = list(map(tuple, ranked.indices[:, :RANKED].tolist()))
            return EncodedRows(best, ranked_lines(ids, ranked, task.labels))
        fields, rankings, _ = zip(*task.many(columns), strict=True)
        return EncodedRows(rankings, list(map(self.encode, ids, fields)))
