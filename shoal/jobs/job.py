"""A batch job from start to end."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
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
from shoal.api.opening import NetworkOptions, is_local, open_network, open_runtime, prepare_network
from shoal.backends.host.hook_pool import HOOK_TIMEOUT
from shoal.destinations import check_inputs_survive, check_writable, network_files
from shoal.graph.errors import InputError
from shoal.graph.model import Model
from shoal.jobs.evaluation.mean_ap import BoxTruth
from shoal.jobs.evaluation.truth import Truth
from shoal.jobs.options import FileName, FormatName, JobOptions, flag
from shoal.jobs.reporter import new_status, reporting
from shoal.jobs.run import Run
from shoal.jobs.sinks.paths import Paths
from shoal.jobs.sinks.results import Results
from shoal.jobs.sinks.sink import Resuming, Sink
from shoal.jobs.sinks.stream import Stream
from shoal.jobs.steps import Job
from shoal.jobs.summary import Progress, Summary
from shoal.jobs.then import SHARED_OPTIONS, Then
from shoal.scheduler.stats import Stats
from shoal.trace import tracing
from shoal.wording import Notify, count


def run_job(
    model: ModelSource,
    inputs: FileName | Sequence[FileName],
    results: FileName,
    *,
    format: FormatName | None = None,
    draw: FileName | None = None,
    crops: FileName | None = None,
    then: ModelSource | None = None,
    then_options: Mapping[str, Any] | None = None,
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
    the job as `job_id`. `then_options` are the keywords of the second model, such as `labels`.
    """
    check_count(limit, "--limit")
    check_hook_timeout(hook_timeout, "--hook-timeout")
    if overwrite and (redo or keep_rows):
        raise InputError(
            f"--overwrite and {'--redo' if redo else '--keep-rows'} exclude each other"
        )
    resuming = Resuming(overwrite, retry_failed, keep_rows, prune, several(redo))
    paths, notices = Paths.of(results, format, draw, crops), Notices(notify)
    if paths.is_stream:
        _refuse_for_stream(
            format=format, draw=draw, crops=crops, truth=truth,
            retry_failed=retry_failed, keep_rows=keep_rows, prune=prune, redo=redo,
        )  # fmt: skip
    paths.check_apart(trace)
    check_writable([trace])
    second, options = _second_model(then, then_options, options, notices.add)
    chosen = JobOptions(**options)
    where = NetworkOptions(
        backends, address, in_process, plugin_dirs, priority=priority, fp16=chosen.fp16
    )
    job = Job(
        as_model(model), inputs, paths, format, chosen, notices.add,
        then=second, resumes=not overwrite, has_truth=truth is not None,
    )  # fmt: skip
    check_inputs_survive(
        chain(paths.files(), [trace]),
        chain([truth, chosen.labels], network_files(job.model, plugin_dirs), job.files()),
    )
    scorer = None if truth is None else job.read_truth(Path(truth))
    total = min(limit or len(job.inputs), len(job.inputs))
    with _open_sink(job, paths, resuming) as sink:
        sink.resume(total)
        if redo:
            notices.add(f"redoing {count(sink.redone, 'row')} made by {' or '.join(resuming.redo)}")
        run, stats = Run(job, sink, total, progress, prune=prune), None
        if run.left:
            with _open_networks(job, where) as networks:
                notices.release()
                status = new_status(job.model.name, paths.results, priority, job_id)
                stop = partial(_close_all, networks)
                reporter = address and reporting(address, status, run.progress, stop)
                with reporter or nullcontext(), tracing(networks[0], trace):
                    run.stream(networks, hook_timeout, is_local=is_local(where))
                stats = replace(networks[0].stats(), failed=run.failures)  # slices hide theirs
                if not address:
                    _tell_of_unready_gpus(networks, notices.add)
        else:
            notices.release()
            sink.start()
            sink.finish()
        accuracy = scorer.score(sink.rankings(total)) if isinstance(scorer, Truth) else None
        mean_ap = scorer.score(sink.rows(total)) if isinstance(scorer, BoxTruth) else None
    end, operators = run.progress(), _operators(job.model, stats) if stats else {}
    return Summary(
        Path(results), end.total, end.failed, end.ran, run.seconds, tuple(run.errors),
        stats, operators, accuracy, tuple(notices.lines), dict(job.inputs.skipped), mean_ap,
        end.rows, end.rows_made,
    )  # fmt: skip


def _second_model(
    then: ModelSource | None,
    given: Mapping[str, Any] | None,
    options: dict[str, Any],
    notify: Notify,
) -> tuple[Then | None, dict[str, Any]]:
    """Also returns the options that are left for the first."""
    if then is None:
        if given:
            raise InputError("--then-options does not apply: no --then is given")
        return None, options
    shared = {name: value for name, value in options.items() if name in SHARED_OPTIONS}
    left = {name: value for name, value in options.items() if name not in shared}
    return Then.choose(as_model(then), {**shared, **(given or {})}, notify), left


def _open_sink(job: Job, paths: Paths, resuming: Resuming) -> Sink:
    format, folders = job.outputs.format(), job.outputs.folders()
    if paths.is_stream:
        return Stream(len(job.inputs), folders)
    return Results(paths, job.inputs, format, folders, job.settings, resuming)


@contextmanager
def _open_networks(job: Job, where: NetworkOptions) -> Iterator[list[Network]]:
    """They share one scheduler."""
    wanted = [(job.model, where)]
    if job.then:
        wanted.append(
            (job.then.model, replace(where, backends=job.then.backends or where.backends))
        )
    with ExitStack() as opened:
        if where.in_process:
            yield [opened.enter_context(open_network(*each)) for each in wanted]
        else:
            runtime = opened.enter_context(open_runtime(where))
            yield [prepare_network(runtime, *each, wait_for_gpus=False) for each in wanted]


def _close_all(networks: Sequence[Network]) -> None:
    for network in networks:
        network.close()


def _tell_of_unready_gpus(networks: Sequence[Network], notify: Notify) -> None:
    """An embedded Ray ends with the job, so short jobs alone would never fill the cache."""
    loading = (stage for network in networks for stage in network.loading)
    for gpu in sorted({stage.backend for stage in loading if stage.device_type == "gpu"}):
        notify(
            f"the job ended before {gpu} was ready; if this model is new to it, "
            "`shoal plan MODEL` compiles it for later jobs"
        )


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


def _operators(model: Model, stats: Stats) -> dict[str, dict[str, int]]:
    nodes: dict[str, set[int]] = defaultdict(set)
    for device in stats.backends:
        nodes[device.backend].update(device.nodes)
    return {
        backend: dict(Counter(model.graph.nodes[at].op.kind for at in sorted(ran)).most_common())
        for backend, ran in nodes.items()
    }
