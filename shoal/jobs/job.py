"""A batch job from start to end."""

import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from time import monotonic
from typing import Any

from shoal.api.arguments import (
    ModelSource,
    Priority,
    as_model,
    check_count,
    check_hook_timeout,
    several,
)
from shoal.api.network import Network
from shoal.api.opening import NetworkOptions, open_network
from shoal.backends.host.hook_pool import HOOK_TIMEOUT
from shoal.destinations import check_inputs_survive, check_writable, network_files
from shoal.graph.errors import InputError, ItemError, ShoalError
from shoal.graph.model import Model
from shoal.jobs.evaluation.mean_ap import BoxTruth
from shoal.jobs.evaluation.truth import Truth
from shoal.jobs.families.description import Description
from shoal.jobs.families.recognition import describe, reads_text
from shoal.jobs.options import FileName, FormatName, JobOptions, flag
from shoal.jobs.output_choice import OutputChooser
from shoal.jobs.postprocess.detection.task import Detect
from shoal.jobs.postprocess.tasks import Answer, Classify, Raw
from shoal.jobs.preprocessor_choice import choose_preprocessor
from shoal.jobs.reporter import new_status, reporting
from shoal.jobs.settings import FAMILY, Settings
from shoal.jobs.sinks.paths import Paths
from shoal.jobs.sinks.record import Entry, Record
from shoal.jobs.sinks.results import Results, State
from shoal.jobs.sinks.saver import Saver
from shoal.jobs.sinks.stream import Stream
from shoal.jobs.sources.inputs import find_inputs
from shoal.jobs.sources.items import Id, Item
from shoal.jobs.sources.tables.rows import Columns
from shoal.jobs.summary import Progress, Summary
from shoal.jobs.task_choice import TaskChooser
from shoal.scheduler.plan import Route
from shoal.scheduler.stats import Stats
from shoal.trace import tracing
from shoal.wording import Notify, count, listing

ERRORS_SHOWN = 3


def run_job(
    model: ModelSource,
    inputs: FileName | Sequence[FileName],
    results: FileName,
    *,
    format: FormatName | None = None,
    draw: FileName | None = None,
    crops: FileName | None = None,
    truth: FileName | None = None,
    limit: int | None = None,
    overwrite: bool = False,
    retry_failed: bool = False,
    keep_rows: bool = False,
    prune: bool = False,
    redo: str | Sequence[str] = (),
    hook_timeout: float = HOOK_TIMEOUT,
    priority: Priority = "medium",
    job_id: str | None = None,
    trace: FileName | None = None,
    backends: Sequence[str] | None = None,
    address: str | None = None,
    in_process: bool = False,
    plugin_dirs: Sequence[FileName] = (),
    notify: Notify | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Summary:
    """Does what `shoal run` does, with its flags as keywords. Calling it again resumes.

    It prints nothing. `notify` gets the lines that the command would print before the work
    starts, and `progress` is called a few times a second, from another thread. A cluster lists
    the job as `job_id`.
    """
    check_count(limit, "--limit")
    check_hook_timeout(hook_timeout, "--hook-timeout")
    if overwrite and redo:
        raise InputError("--overwrite and --redo exclude each other")
    paths, chosen = Paths.of(results, format, draw, crops), JobOptions(**options)
    if overwrite and keep_rows:
        raise InputError("--overwrite and --keep-rows exclude each other")
    if paths.is_stream:
        _refuse_for_stream(
            format=format, draw=draw, crops=crops, truth=truth,
            retry_failed=retry_failed, keep_rows=keep_rows, prune=prune, redo=redo,
        )  # fmt: skip
    paths.check_apart(trace)
    check_writable([trace])
    where = NetworkOptions(
        backends, address, in_process, plugin_dirs, priority=priority, fp16=chosen.fp16
    )
    notices = Notices(notify)
    job = Job(as_model(model), inputs, paths, format, chosen, notices.add, resumes=not overwrite)
    check_inputs_survive(
        chain(paths.files(), [trace]),
        chain([truth, chosen.labels], network_files(job.model, plugin_dirs), job.files()),
    )
    scorer = None if truth is None else job.read_truth(Path(truth))
    total = min(limit or len(job.inputs), len(job.inputs))
    layout, folders = job.outputs.format(), job.outputs.folders()
    if paths.is_stream and folders:
        raise InputError("masks are kept beside the results, so they need a file, not -o -")
    store = (
        Stream(len(job.inputs))
        if paths.is_stream
        else Results(
            paths, job.inputs, layout, folders, job.settings, overwrite=overwrite, prune=prune
        )
    )
    # What a hook prints must not land among the rows.
    with closing(store), redirect_stdout(sys.stderr) if paths.is_stream else nullcontext():
        if isinstance(store, Results) and not overwrite:
            store.resume(total, retry_failed=retry_failed, keep_rows=keep_rows, redo=several(redo))
            if redo:
                notices.add(
                    f"redoing {count(store.redone, 'row')} made by {' or '.join(several(redo))}"
                )
        run = Run(job, store, total, progress)
        stats, operators = None, {}
        if run.left:
            with open_network(job.model, where, wait_for_gpus=False) as network:
                notices.release()
                status = new_status(job.model.name, paths.results, priority, job_id)
                reporter = address and reporting(address, status, run.progress, network.close)
                with reporter or nullcontext(), tracing(network, trace):
                    run.stream(network, hook_timeout)
                stats = network.stats()
                operators = _operators(network.model, stats)
                # An embedded Ray ends with the job, so short jobs alone would never fill the cache.
                gpus = {stage.backend for stage in network.loading if stage.device_type == "gpu"}
                for gpu in () if address else sorted(gpus):
                    notices.add(
                        f"the job ended before {gpu} was ready; if this model is new to it, "
                        "`shoal plan MODEL` compiles it for later jobs"
                    )
        else:
            notices.release()
            store.start()
            store.finish()
        accuracy = mean_ap = None
        if isinstance(store, Results):
            accuracy = scorer.score(store.rankings(total)) if isinstance(scorer, Truth) else None
            mean_ap = scorer.score(store.rows(total)) if isinstance(scorer, BoxTruth) else None
    end = run.progress()
    return Summary(
        Path(results), end.total, end.failed, end.ran, run.seconds, tuple(run.errors),
        stats, operators, accuracy, tuple(notices.lines), dict(job.inputs.skipped), mean_ap,
    )  # fmt: skip


def _refuse_for_stream(**flags: object) -> None:
    if given := [name for name, value in flags.items() if value]:
        raise InputError(f"{flag(given[0])} needs results in a file, not -o -")


class Notices:
    """Holds lines back until the job can no longer be refused, so that a refusal stands alone."""

    def __init__(self, notify: Notify | None) -> None:
        self.lines: list[str] = []
        self._notify = notify or (lambda line: None)
        self._released = False

    def add(self, line: str) -> None:
        self.lines.append(line)
        if self._released:
            self._notify(line)

    def release(self) -> None:
        self._released = True
        for line in self.lines:
            self._notify(line)


class Job:
    """The items and what is done to each, checked against the model."""

    def __init__(
        self,
        model: Model,
        inputs: FileName | Sequence[FileName],
        paths: Paths,
        format: FormatName | None,
        options: JobOptions,
        notify: Notify,
        *,
        resumes: bool,
    ) -> None:
        self.model, self.notify = model, notify
        given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        names = [os.fspath(name) for name in given]
        any_file = options.preprocess is not None or reads_text(model, options)
        columns = None
        if options.column is not None:
            columns = Columns(options.column, options.id_column, options.column_type)
        self.inputs = find_inputs(
            names, any_file=any_file, own=paths.own(), notify=notify, columns=columns
        )
        described = describe(model, options, notify, arrays=self.inputs.has_only_arrays)
        is_old = resumes and _predates_families(paths)
        if is_old and described.family and not options.decoder:
            notify(
                f"ignoring {described.origin}, as the job did when it began; --overwrite uses it"
            )
            described = Description()
        self._tasks = TaskChooser(model, described, options, notify)
        classifier = self._tasks.scores is not None
        self.preprocessor = choose_preprocessor(
            model, described, self.inputs, options, classifier=classifier, notify=notify
        )
        self.task = self._tasks.task(paths.suffix)
        if is_old and isinstance(self.task, Detect):  # new rows match those that it has
            self.task = replace(self.task, gives_size=False)
        self.outputs = OutputChooser(paths, format, self.task, self.preprocessor, self.inputs)
        self.outputs.tell(notify)
        self.preprocessor = replace(self.preprocessor, keeps_photo=self.outputs.has_pictures)
        self.settings = Settings(
            model,
            described.family,
            self.inputs,
            self.preprocessor,
            self.task,
            paths.results.parent,
            notify,
            fp16=options.fp16,
            outputs=self.outputs.settings(),
        )

    def files(self) -> Iterator[FileName | None]:
        yield from (file for hook in self.settings.hooks.values() for file in hook.files)
        yield from self.inputs.files()

    def read_truth(self, path: Path) -> Truth | BoxTruth:
        if isinstance(self.task, Detect):
            if self.inputs.has_arrays:
                raise InputError("--truth scores a detector on photos, not on arrays")
            return BoxTruth(path, self.inputs, self.task, self.notify)
        if isinstance(self.task, Classify):
            labels = self.task.labels
        elif isinstance(self.task, Raw) and self.task.scores:
            labels = self._tasks.class_labels()
            self.task = replace(self.task, has_truth=True)
        else:
            raise InputError("--truth scores classifiers, which give one vector, and detectors")
        return Truth(path, self.inputs, labels, self.notify)


def _predates_families(paths: Paths) -> bool:
    """Whether the job was begun by a version of Shoal that read no model's description."""
    if not (paths.results.exists() and paths.record.exists()):
        return False
    with closing(Record(paths.record, overwrite=False)) as record:
        return not record.is_blank and FAMILY not in record.settings()


class Run:
    """One go at what is left among a job's first `total` items."""

    def __init__(
        self,
        job: Job,
        store: Results | Stream,
        total: int,
        report: Callable[[Progress], None] | None,
    ) -> None:
        self.total = total
        self.left = store.states.count(State.LEFT, 0, total)
        self.errors: list[tuple[Id, str]] = []
        self.seconds = 0.0
        self._job = job
        self._store = store
        self._report = report
        self._sent: deque[tuple[int, Item]] = deque()
        self._started = monotonic()
        self._backends: set[str] = set()
        self._unreadable: list[Id] = []  # items that kept their earlier rows
        self._tell_of_missing(store.missing)
        if kept := len(store.states) - total - store.states.count(State.LEFT, total):
            outdated = f" ({store.outdated:,} changed since)" if store.outdated else ""
            job.notify(f"kept {count(kept, 'earlier row')} beyond --limit{outdated}")
        if self.left < total or store.changed:
            changed = f" ({store.changed:,} changed since)" if store.changed else ""
            job.notify(f"resuming: {total - self.left:,} done, {self.left:,} left{changed}")

    def _tell_of_missing(self, ids: Sequence[Id]) -> None:
        if not ids:
            return
        rows = f"{count(len(ids), 'earlier row')} whose input is gone or out of reach"
        rows += f" ({listing(list(map(str, ids)))})"
        self._job.notify(
            f"dropped {rows}" if self._store.prune else f"kept {rows}: --prune drops such rows"
        )

    def progress(self) -> Progress:
        left, failed = (
            self._store.states.count(s, 0, self.total) for s in (State.LEFT, State.FAILED)
        )
        seconds = monotonic() - self._started
        return Progress(self.total, self.total - left, failed, self.left - left, seconds)

    def stream(self, network: Network, hook_timeout: float) -> None:
        job, store, self._backends = self._job, self._store, set(network.backends)
        store.start()
        self._started = monotonic()
        try:
            with Saver(store.save, partial(self._tick, network)) as saver:
                answers = network.map(
                    self._read(),
                    errors="return",
                    preprocess=job.preprocessor,
                    postprocess=job.outputs.postprocess(job.task),
                    hook_timeout=hook_timeout,
                    with_routes=True,
                )
                with closing(answers):
                    for answer, route in answers:
                        position, item = self._sent.popleft()
                        saver.add(position, self._entry(item, answer, route))
        except BaseException:
            with suppress(ShoalError):  # a full disk, say: the first error is the one to tell
                store.finish()
            raise
        self.seconds = monotonic() - self._started
        store.finish()
        self._tell_of_missing(self._unreadable)

    def _read(self) -> Iterator[Any]:
        for position, item in enumerate(islice(self._job.inputs, self.total)):
            if self._store.states[position] != State.LEFT:
                continue
            try:
                content = item.read()
            except InputError as error:
                content = InputError(str(error))  # it goes in the item's place, to keep the order
                if isinstance(error.__cause__, OSError):  # out of reach, whatever it holds
                    if self._store.keep(position):
                        self._unreadable.append(item.id)
                        self.left -= 1
                        continue
                    item = item._replace(stamp="")  # so it is run once it is back
            self._sent.append((position, item))
            yield content

    def _entry(self, item: Item, answer: Answer | ItemError, route: Route) -> Entry:
        if isinstance(answer, ItemError):
            answer = Answer.failure(answer)
        try:
            entry = self._store.entry(item, answer, route)
        except (TypeError, ValueError) as error:
            answer = Answer.failure(f"the result cannot be stored: {error}")
            entry = self._store.entry(item, answer, route)
        if answer.failed and len(self.errors) < ERRORS_SHOWN:
            self.errors.append((item.id, answer.fields["error"]))
        return entry

    def _tick(self, network: Network) -> None:
        before, self._backends = self._backends, set(network.backends)
        for name in sorted(before ^ self._backends):
            self._job.notify(f"{name} {'left' if name in before else 'joined'}")
        if self._report:
            self._report(self.progress())


def _operators(model: Model, stats: Stats) -> dict[str, dict[str, int]]:
    nodes: dict[str, set[int]] = defaultdict(set)
    for device in stats.backends:
        nodes[device.backend].update(device.nodes)
    return {
        backend: dict(Counter(model.graph.nodes[at].op.kind for at in sorted(ran)).most_common())
        for backend, ran in nodes.items()
    }
