"""Cuts what is left of a job into slices, and encodes their rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.api.network import Network
from shoal.backends.host.hook_process import call_unlocked
from shoal.backends.host.registry import BUILT_IN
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
FREE_STEPS = 6  # in which the size of slices grows at once
STEP_BATCHES = 5  # of each lane, between later steps: `map` reads about that far ahead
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


def _has_untimed_plug_in(network: Network) -> bool:
    timed = {(b.board, b.backend) for b in network.stats().backends if b.batches >= PROBES}
    stages = (stage for lane in network.plan.lanes for stage in lane.stages)
    return any(s.backend not in BUILT_IN and (s.board, s.backend) not in timed for s in stages)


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
        """What is left of the first `total`."""
        first, sizes = 0, self._sizes(network)
        for source in sources:
            at, end = first, min(first + len(source), total)
            while (start := states.find(State.LEFT, at, end)) >= 0:
                fitting = first + source.slice_end(start - first, SLICE_BYTES)
                stop = min(start + next(sizes), fitting, end)
                at = stop - len(states[start:stop].lstrip(bytes([State.LEFT])))
                yield Cut(start, source, range(start - first, at - first))
            first += len(source)

    def _sizes(self, network: Network) -> Iterator[int]:
        """A plug-in may be very slow, so it is timed on single inputs.

        Batches are sized by the pace of earlier slices. So after the first few, the size grows
        only once enough have run for that pace to have followed.
        """

        def allowed() -> int:
            return 1 if _has_untimed_plug_in(network) else self.longest(network)

        size, grown_at = 1, 0
        for _ in range(FREE_STEPS):
            yield size
            size = min(4 * size, allowed())
        while True:
            due = monotonic() + SLICE_SECONDS
            while monotonic() < due:
                yield size
            batches = sum(backend.batches for backend in network.stats().backends)
            longest = allowed()
            if longest > size and batches >= grown_at + STEP_BATCHES * len(network.plan.lanes):
                size, grown_at = 4 * size, batches
            size = min(size, longest)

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
