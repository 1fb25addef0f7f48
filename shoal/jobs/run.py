"""One go at what is left of a job: reads the inputs, runs the networks, and saves the rows."""

from bisect import insort
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from heapq import merge
from itertools import count as numbers
from itertools import islice
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple, cast

from shoal.api.network import Network
from shoal.backends.host.failures import Failure
from shoal.graph.errors import InputError, ItemError, ShoalError
from shoal.jobs.postprocess.tasks import Answer
from shoal.jobs.preprocess.splitter import Encoded
from shoal.jobs.sinks.record import Entry, PieceRows
from shoal.jobs.sinks.saver import Saver
from shoal.jobs.sinks.sink import EncodedRows, Saved, Sink, State
from shoal.jobs.slices.slicer import UNREAD, Cut, Made, SlicedSource, Slicer, without
from shoal.jobs.sources.items import FileSource, Id, Item
from shoal.jobs.sources.pieces import Cutter, pieces
from shoal.jobs.stateful import File, Step, Streams
from shoal.jobs.steps import Job
from shoal.jobs.summary import Progress
from shoal.jobs.then import Placed
from shoal.jobs.time_left import TimeLeft
from shoal.scheduler.plan import Route
from shoal.wording import count, listing

ERRORS_SHOWN = 3
STEP_ROWS = 256  # of an array or a table, that a stateful model runs between two saves

Entries = Generator[tuple[Saved, int]]  # some at a time, with the bytes of their rows


class Sent(NamedTuple):
    position: int
    item: Item
    piece: PieceRows | None = None  # None for an input that gives one row
    share: float = 0.0  # of the input, up to the end of this piece


class Run:
    """It covers the job's first `total` inputs."""

    def __init__(
        self,
        job: Job,
        sink: Sink,
        total: int,
        report: Callable[[Progress], None] | None,
        *,
        prune: bool,
    ) -> None:
        self.total = total
        self.left = sink.states.count(State.LEFT, 0, total)
        self.errors: list[tuple[Id, str]] = []
        self.failures = 0  # error rows that it has made
        self.seconds = 0.0
        self._job, self._sink, self._report, self._prune = job, sink, report, prune
        self._sent = deque[Sent]()
        self._started = monotonic()
        self._backends: set[str] = set()
        self._unreadable: list[Id] = []  # inputs that kept their earlier rows
        self._rows_made = 0
        self._whole = PieceRows(0, is_last=True) if job.preprocessor.yields else None
        self._resumed = _resumed_states(job, sink) if job.is_stateful else {}
        self._share, self._time_left = 0.0, TimeLeft()
        self._tell_of_missing(sink.missing)
        if kept := len(sink.states) - total - sink.states.count(State.LEFT, total):
            outdated = f" ({sink.outdated:,} changed since)" if sink.outdated else ""
            job.notify(f"kept {count(kept, 'earlier row')} beyond --limit{outdated}")
        begun = [finished for finished in sink.finished_pieces.values() if finished]
        if self.left < total or sink.changed or begun:
            changed = f" ({sink.changed:,} changed since)" if sink.changed else ""
            partly = f", {len(begun):,} of them in mid-file" if begun else ""
            job.notify(f"resuming: {total - self.left:,} done, {self.left:,} left{partly}{changed}")

    def _tell_of_missing(self, ids: Sequence[Id]) -> None:
        if not ids:
            return
        rows = f"{count(len(ids), 'earlier row')} whose input is gone or out of reach"
        rows += f" ({listing(list(map(str, ids)))})"
        self._job.notify(
            f"dropped {rows}" if self._prune else f"kept {rows}: --prune drops such rows"
        )

    def progress(self) -> Progress:
        sink, total = self._sink, self.total
        left, failed, many = (
            sink.states.count(state, 0, total) for state in (State.LEFT, State.FAILED, State.MANY)
        )
        seconds = monotonic() - self._started
        return Progress(
            total, total - left, failed + sink.piece_errors, self.left - left,
            seconds, total - left - many + sink.piece_rows, self._rows_made,
            self._share,
            self._time_left.estimate(seconds, max(left - self._share, 0), self._rows_made > 0),
        )  # fmt: skip

    def stream(self, networks: Sequence[Network], hook_timeout: float, *, is_local: bool) -> None:
        """`networks` are the job's model, and that of --then. They may be local to this machine."""
        sink, self._backends = self._sink, set(networks[0].backends)
        if slicer := self._job.slicer(networks[0], sink.format, self.left, is_local=is_local):
            made = self._in_slices(networks[0], hook_timeout, slicer)
        else:
            made = self._one_by_one(self._results(networks, hook_timeout))
        sink.start()
        self._started = monotonic()
        try:
            with Saver(sink.save, partial(self._tick, networks[0])) as saver, closing(made):
                for entries, nbytes in made:
                    saver.add(entries, nbytes)
        except BaseException:
            with suppress(ShoalError):  # a full disk, say: the first error is the one to tell
                sink.finish()
            raise
        self.seconds = monotonic() - self._started
        sink.finish()
        self._tell_of_missing(self._unreadable)

    def _one_by_one(self, results: Generator[tuple[Placed, Route]]) -> Entries:
        with closing(results):
            for placed, route in results:
                entry = self._entry(sent := self._sent.popleft(), placed, route)
                yield [(sent.position, entry)], sum(map(len, entry.rows))

    def _in_slices(self, network: Network, hook_timeout: float, slicer: Slicer) -> Entries:
        sent = deque[Cut]()

        def contents() -> Iterator[Any]:
            sources = cast(Sequence[SlicedSource], self._job.inputs.sources)
            for cut in slicer.cuts(sources, self._sink.states, self.total, network):
                sent.append(cut)
                yield slicer.read(cut)

        run = _mapper(network, hook_timeout)
        with closing(
            run(contents(), preprocess=slicer.before, postprocess=slicer.after)
        ) as results:
            for made, route in results:
                saved, again = self._slice_entries(sent.popleft(), made, route)
                if not again:
                    yield saved, sum(len(entry.row) for _, entry in saved)
                    continue
                alone = self._one_by_one(self._independently(network, hook_timeout, iter(again)))
                with closing(alone):
                    for pair in merge(saved, (pair for (pair,), _ in alone), key=itemgetter(0)):
                        yield [pair], len(pair[1].row)

    def _slice_entries(
        self, cut: Cut, made: Made | ItemError, route: Route
    ) -> tuple[Saved, list[tuple[int, Item]]]:
        """Also returns the inputs that must run one by one."""
        position, source, numbers = cut
        if isinstance(made, ItemError):
            cause = UNREAD if len(numbers) > 1 else str(made)
            made = Made(EncodedRows((), ()), dict.fromkeys(range(len(numbers)), cause))
        positions = range(position, position + len(numbers))
        columns = positions, source.ids(numbers), source.stamps(numbers)
        good, ids, stamps = (without(made.errors, column) for column in columns)
        saved = list(zip(good, self._sink.entries(ids, stamps, made.encoded, route), strict=True))
        self._rows_made += len(saved)
        again = []
        for at, cause in made.errors.items():
            sent = Sent(positions[at], source.item(numbers[at]))
            if cause == UNREAD:
                again.append(sent[:2])
            else:
                entry = self._entry(sent, [({}, Answer.failure(cause))], route)
                insort(saved, (sent.position, entry), key=itemgetter(0))
        return saved, again

    def _results(
        self, networks: Sequence[Network], hook_timeout: float
    ) -> Generator[tuple[Placed, Route]]:
        """In the order of `_sent`."""
        job = self._job
        items = enumerate(islice(job.inputs, self.total))
        run = self._in_streams if job.is_stateful else partial(self._independently, items=items)
        with closing(run(networks[0], hook_timeout)) as results:
            if job.then:
                yield from job.then.added(results, _mapper(networks[1], hook_timeout))
            else:
                yield from results

    def _independently(
        self, network: Network, hook_timeout: float, items: Iterator[tuple[int, Item]]
    ) -> Generator[tuple[Placed, Route]]:
        job, states = self._job, self._sink.states

        def contents() -> Iterator[Any]:
            for position, item in items:
                for sent, content in () if states[position] else self._read(position, item):
                    self._sent.append(sent)
                    yield content

        answers = _mapper(network, hook_timeout)(
            contents(),
            preprocess=job.fan_out() if job.splitting.places else job.preprocessor,
            postprocess=job.outputs.postprocess(job.task),
        )
        with closing(answers):
            yield from ((_placed(result), route) for result, route in answers)

    def _in_streams(self, network: Network, hook_timeout: float) -> Generator[tuple[Placed, Route]]:
        job, postprocess = self._job, self._job.outputs.postprocess(self._job.task)
        streams = Streams(network, job.feedback, job.fan_out(), postprocess, hook_timeout)
        width = len(network.plan.lanes) + 1 if self._sink.takes_any_order else 1
        with closing(streams.results(self._files(), width)) as results:
            for sent, parts, route, state in results:
                if sent is None:
                    continue
                if sent.piece and not sent.piece.is_last:
                    sent = sent._replace(piece=sent.piece._replace(state=state))
                self._sent.append(sent)
                yield _placed(parts), route

    def _files(self) -> Iterator[File]:
        """Each file that has work left, for a stateful model."""
        inputs, states, end = self._job.inputs, self._sink.states, 0
        for source in inputs.sources:
            start, end = end, end + len(source)
            stop = states.rfind(State.LEFT, start, min(end, self.total)) + 1
            items = zip(range(start, stop), source, strict=False)
            if not (isinstance(source, FileSource) or (inputs.table and inputs.has_files)):
                yield File(None, self._rows(items))
                continue
            for position, item in items:
                if states[position] == State.LEFT:
                    steps = ([pair] for pair in self._read(position, item))
                    yield File(self._resumed.get(position), steps)

    def _rows(self, items: Iterator[tuple[int, Item]]) -> Iterator[Step]:
        """A row that is done runs again, for the state that it leaves, but is not saved."""
        while chunk := list(islice(items, STEP_ROWS)):
            step: list[tuple[Sent | None, Any]] = []
            for position, item in chunk:
                if self._sink.states[position] == State.LEFT:
                    step += self._read(position, item)
                else:
                    with suppress(InputError):
                        step.append((None, item.read()))
            if step:
                yield step

    def _read(self, position: int, item: Item) -> Iterator[tuple[Sent, Any]]:
        """What travels for an input. An error goes in its place, to keep the order."""
        splitting = self._job.splitting
        if splitting.cut and splitting.is_cut(item):
            yield from self._pieces(position, item, splitting.cut)
            return
        try:
            content = item.read()
        except InputError as error:
            yield from self._unread(position, item, error)
        else:
            yield Sent(position, item, self._whole), content

    def _pieces(self, position: int, item: Item, cut: Cutter) -> Iterator[tuple[Sent, Any]]:
        finished, last = set(self._sink.finished_pieces.get(position, ())), -1
        try:
            for number, content, is_last, share in pieces(item, cut, finished):
                is_error, last = isinstance(content, InputError), number
                piece = None if is_error and not number else PieceRows(number, is_last)
                sent = Sent(position, item, piece, 0.0 if is_last else share)
                yield sent, content if is_error else Encoded(content)
        except InputError as error:
            number = next(number for number in numbers(last + 1) if number not in finished)
            yield from self._unread(position, item, error, number)

    def _unread(
        self, position: int, item: Item, error: InputError, piece: int = 0
    ) -> Iterator[tuple[Sent, InputError]]:
        is_out_of_reach = isinstance(error.__cause__, OSError)  # whatever it holds
        if is_out_of_reach and self._sink.keep(position, piece):
            self._unreadable.append(item.id)
            self.left -= 1
            return
        if piece:
            sent = Sent(position, item, PieceRows(piece, False, is_retried=True))
        else:  # with no stamp, it is run once it is back
            sent = Sent(position, item._replace(stamp="") if is_out_of_reach else item)
        yield sent, InputError(str(error))

    def _entry(self, sent: Sent, placed: Placed, route: Route) -> Entry:
        if sent.piece is None:
            entry, answer = self._sink.entry(sent.item, placed[-1][1], route)
            errors = [answer] if answer.failed else []
        else:
            entry, errors = self._sink.piece_entry(sent.item, sent.piece, placed, route)
            self._share = sent.share
        self._rows_made += len(placed)
        self.failures += len(errors)
        if errors:
            causes = ((sent.item.id, error.fields["error"]) for error in errors)
            self.errors += islice(causes, ERRORS_SHOWN - len(self.errors))
        return entry

    def _tick(self, network: Network) -> None:
        before, self._backends = self._backends, set(network.backends)
        for name in sorted(before ^ self._backends):
            self._job.notify(f"{name} {'left' if name in before else 'joined'}")
        if self._report:
            self._report(self.progress())


def _resumed_states(job: Job, sink: Sink) -> dict[int, bytes | None]:
    """By the position of each file that is partly done."""
    begun = sink.finished_pieces
    items = enumerate(islice(job.inputs, max(begun, default=-1) + 1))
    return {at: sink.state_after(item.id, max(begun[at])) for at, item in items if begun.get(at)}


def _mapper(network: Network, hook_timeout: float) -> Callable[..., Generator[Any]]:
    return partial(network.map, errors="return", hook_timeout=hook_timeout, with_routes=True)


def _placed(result: Answer | ItemError | list[tuple[Any, Any]]) -> Placed:
    if isinstance(result, list):
        return [(place or {}, _answer(made)) for place, made in result]
    return [({}, _answer(result))]


def _answer(made: Answer | ItemError | Failure) -> Answer:
    if isinstance(made, Answer):
        return made
    return Answer.failure(made.message if isinstance(made, Failure) else made)
