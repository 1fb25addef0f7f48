"""Cuts what is left of a job into slices, and encodes their rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.api.network import Network
from shoal.backends.host.hook_process import call_unlocked
from shoal.backends.host.slices import PreparedSlices, Slice
from shoal.jobs.postprocess.tasks import RANKED, Classify, Task, real
from shoal.jobs.preprocess.preprocessor import Preprocessor
from shoal.jobs.sinks.formats import ranked_lines
from shoal.jobs.sinks.sink import EncodedRows, State
from shoal.jobs.sources.items import Id, Item
from shoal.scheduler.dispatch.state import PROBES
from shoal.scheduler.plan import Lane

SLICE_SECONDS = 0.1
SLICE_BYTES = 1 << 20  # of what is read
UNREAD = "it was not read"  # such an input runs alone, which finds out why


class SlicedSource(Protocol):
    def __len__(self) -> int: ...

    def item(self, number: int) -> Item: ...

    def ids(self, numbers: range) -> Sequence[Id]: ...

    def stamps(self, numbers: range) -> Sequence[str]: ...

    def slice_end(self, start: int, nbytes: int) -> int:
        """Where a slice from `start` ends, if it is to have about that many bytes at most."""


class Cut(NamedTuple):
    """Some inputs that follow each other in one source."""

    position: int  # of the first, in the job
    source: Any
    numbers: range


class Made(NamedTuple):
    """What comes back for a slice."""

    encoded: EncodedRows  # of the inputs that did not fail
    errors: Mapping[int, str]  # by their place in the slice


def call_seconds(network: Network) -> dict[Lane, float]:
    """As measured, or else as predicted."""
    backends = network.stats().backends
    measured = {(b.board, b.backend): b.compute / b.items for b in backends if b.items}
    return {
        lane: max(measured.get((s.board, s.backend)) or lane.seconds for s in lane.stages)
        for lane in network.plan.lanes
    }


def _has_untimed_stage(network: Network) -> bool:
    """It may be very slow. A GPU is not, and may compile for long."""
    timed = {(b.board, b.backend) for b in network.stats().backends if b.batches >= PROBES}
    stages = (stage for lane in network.plan.lanes for stage in lane.stages)
    return any(s.device_type != "gpu" and (s.board, s.backend) not in timed for s in stages)


def without(places: Collection[int], values: Sequence[Any]) -> Sequence[Any]:
    return [value for at, value in enumerate(values) if at not in places] if places else values


@dataclass(frozen=True)
class Slicer:
    """An error in `before` or `after` fails the slice, whose inputs then run one by one."""

    preprocessor: Preprocessor
    task: Task
    encode: Callable[[Id, Mapping[str, Any]], bytes]
    is_json: bool

    def longest(self, network: Network) -> int:
        """The most inputs in a slice, at the lanes' present speeds."""
        raise NotImplementedError

    def read(self, cut: Cut) -> Any:
        """What travels."""
        raise NotImplementedError

    def before(self, item: Any) -> PreparedSlices:
        raise NotImplementedError

    def after(self, outputs: Mapping[str, Any], context: Any) -> Made:
        raise NotImplementedError

    def cuts(
        self, sources: Sequence[SlicedSource], states: bytearray, total: int, network: Network
    ) -> Iterator[Cut]:
        """What is left of the first `total`. The first slices are short, to time the lanes."""
        size = longest = 1
        first, due = 0, 0.0
        for source in sources:
            at, end = first, min(first + len(source), total)
            while (start := states.find(State.LEFT, at, end)) >= 0:
                stop = min(start + size, first + source.slice_end(start - first, SLICE_BYTES), end)
                at = stop - len(states[start:stop].lstrip(bytes([State.LEFT])))
                yield Cut(start, source, range(start - first, at - first))
                if size < longest or monotonic() > due:
                    longest = 1 if _has_untimed_stage(network) else self.longest(network)
                    due = monotonic() + SLICE_SECONDS
                size = min(4 * size, longest)
            first += len(source)

    def encoded(
        self, outputs: Mapping[str, Slice], ids: Sequence[Id], contexts: Sequence[Any] = ()
    ) -> EncodedRows:
        if sum(value.nbytes for value in outputs.values()) > SLICE_BYTES:  # too much to copy
            return self._encoded(outputs, ids, contexts)
        return call_unlocked(self._encoded, outputs, ids, contexts)

    def _encoded(
        self, outputs: Mapping[str, Slice], ids: Sequence[Id], contexts: Sequence[Any]
    ) -> EncodedRows:
        task, columns = self.task, {name: value.rows for name, value in outputs.items()}
        if self.is_json and isinstance(task, Classify):
            scores = real(task.scores, {task.scores.name: np.asarray(columns[task.scores.name])})
            ranked = task.ranked(scores.reshape(len(ids), -1))
            best = list(map(tuple, ranked.indices[:, :RANKED].tolist()))
            return EncodedRows(best, ranked_lines(ids, ranked, task.labels))
        fields, rankings, _ = zip(*task.many(columns, contexts), strict=True)
        return EncodedRows(rankings, list(map(self.encode, ids, fields)))
