"""Items that are many calls of the model, such as a piece of a video.

Their parts run in rounds, each an ordinary batch, so that only one round's inputs are in memory.
An item's result is a list of `(label, result or Failure)`, one for each part.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import monotonic, time
from typing import Any

from shoal.backends.host.batch import BatchData, StageTask, stacked
from shoal.backends.host.cpu_time import CpuSeconds
from shoal.backends.host.failures import Failure, FailureKind
from shoal.backends.host.hook_pool import HookPool
from shoal.backends.host.hooks import Part, Parts

ROUND_BYTES = 16 << 20
ROUND_PARTS = 1024
ROUND_SECONDS = 0.25  # of preprocessing, so that a hook's time limit is about that of one part
OPEN_ITEMS = 64  # each may hold a decoder
# Any other failure is the whole item's, so that another backend may take it.
OWN_FAULTS = (FailureKind.INPUT, FailureKind.HOOK)

RunRound = Callable[[BatchData, StageTask], None]


def run_parts(batch: BatchData, task: StageTask, pool: HookPool, run: RunRound) -> None:
    """Does for a batch of such items what `run` does for an ordinary one."""
    arrived = time()
    rounds = _new_rounds(batch, task, pool) if task.preprocess else _earlier_rounds(batch)
    results: list[list[tuple[Any, Any]]] = [[] for _ in range(batch.count)]
    passed_on = []
    for parts, is_last in rounds:
        run(parts, task._replace(preprocess=None, fans_out=False, samples=task.samples * is_last))
        _add_times(batch, parts, task.stage, arrived)
        for position, failure in parts.failures.items():
            if failure.kind not in OWN_FAULTS:
                at, _ = parts.owners[position]
                hit = batch.live if at is None or failure.kind is FailureKind.WRONG else [at]
                batch.failures |= dict.fromkeys(hit, failure)
        if task.postprocess:
            for position, (at, label) in enumerate(parts.owners):
                if at is not None:
                    result = parts.failures.get(position) or parts.objects[position]
                    results[at].append((label, result))
        else:
            parts.columns = {n: stacked(list(parts.columns.get(n, ()))) for n in task.outputs}
            passed_on.append(parts)
    batch.rounds, batch.objects = passed_on, results if task.postprocess else ()


def _earlier_rounds(batch: BatchData) -> Iterator[tuple[BatchData, bool]]:
    return ((parts, parts is batch.rounds[-1]) for parts in batch.rounds)


class _Reader:
    """It stays one part ahead, so that the last round, which a check covers, is known as such."""

    def __init__(self, parts: Parts) -> None:
        self.ready = deque[Part]()
        self.has_ended = False
        self._parts = parts.parts

    def read(self, most_bytes: int, most_parts: int) -> None:
        until = monotonic() + ROUND_SECONDS
        for part in self._parts:
            self.ready.append(part)
            if not isinstance(part.made, Failure):
                most_bytes -= sum(array.nbytes for array in part.made.inputs)
            is_full = most_bytes <= 0 or len(self.ready) > most_parts or monotonic() > until
            if is_full and len(self.ready) > 1:
                break
        else:
            self.has_ended = True

    def take(self) -> list[Part]:
        return [self.ready.popleft() for _ in range(len(self.ready) - (not self.has_ended))]


def _new_rounds(
    batch: BatchData, task: StageTask, pool: HookPool
) -> Iterator[tuple[BatchData, bool]]:
    """There is at least one, so that every stage has its times."""
    readers, blank, live = {}, None, batch.live
    opened = pool.apply("preprocess", task.preprocess, [batch.objects[at] for at in live])
    for at, parts in zip(live, opened, strict=True):
        if isinstance(parts, Failure):
            batch.failures[at] = parts
        else:
            readers[at], blank = _Reader(parts), parts.blank
    while True:
        chosen = list(readers)[:OPEN_ITEMS]
        taken = _read({at: readers[at] for at in chosen}, pool)
        readers = {at: r for at, r in readers.items() if not (r.has_ended or at in batch.failures)}
        is_idle = all(isinstance(part.made, Failure) for _, part in taken)
        if task.samples and blank and is_idle and not readers:
            taken.append((None, Part(None, blank())))  # a check needs something to compute
        yield _round(taken, task), not readers
        if not readers:
            return


def _read(readers: dict[int, _Reader], pool: HookPool) -> list[tuple[int | None, Part]]:
    share = max(len(readers), 1)

    def read(reader: _Reader) -> None:
        reader.read(ROUND_BYTES // share, ROUND_PARTS // share)

    taken: list[tuple[int | None, Part]] = []
    failures = pool.apply("preprocess", read, list(readers.values()))
    for (at, reader), failure in zip(readers.items(), failures, strict=True):
        if failure:  # it timed out, or the `map` has ended
            reader.ready.append(Part(None, failure))
            reader.has_ended = True
        taken += ((at, part) for part in reader.take())
    return taken


def _round(taken: Sequence[tuple[int | None, Part]], task: StageTask) -> BatchData:
    parts = BatchData(len(taken), owners=[(at, part.label) for at, part in taken])
    columns: list[list[Any]] = [[None] * parts.count for _ in task.inputs]
    for position, (_, (_, made)) in enumerate(taken):
        if isinstance(made, Failure):
            parts.failures[position] = replace(made, stage=task.stage)
            continue
        parts.contexts[position] = made.context
        for column, array in zip(columns, made.inputs, strict=True):
            column[position] = array
    parts.columns = dict(zip(task.inputs, columns, strict=True))
    return parts


def _add_times(batch: BatchData, parts: BatchData, first: int, arrived: float) -> None:
    """A stage's rounds count as one wait and one computation, which end with the last round's."""
    for stage, span in parts.spans.items():
        before = batch.spans.get(stage)
        began = span.began - (before.compute if before else 0.0)
        batch.spans[stage] = span._replace(
            items=span.items + (before.items if before else 0),
            arrived=before.arrived if before else arrived if stage == first else span.arrived,
            decoded=began - span.queue - (before.queue if before else 0.0),
            began=began,
            wholes=batch.count,
        )
    for stage, (hooks, device) in parts.cpu_seconds.items():
        spent = batch.cpu_seconds.get(stage, CpuSeconds())
        batch.cpu_seconds[stage] = CpuSeconds(spent.hooks + hooks, spent.device + device)
    batch.check_seconds |= parts.check_seconds
    parts.spans, parts.cpu_seconds, parts.check_seconds = {}, {}, {}
