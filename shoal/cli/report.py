"""Shows a batch job: one progress line while it runs, then its summary."""

from datetime import timedelta
from typing import Self

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from shoal.cli.display import err, print_table, remark, say
from shoal.cli.status import Status
from shoal.cluster.protocol.job_status import JobStatus
from shoal.destinations import STANDARD_OUTPUT
from shoal.jobs import Accuracy, MeanAP, Progress, Summary
from shoal.jobs.sources.inputs import describe_skipped
from shoal.wording import count

BAR_WIDTH = 24
# In a log, lines thin out: each waits a fifth of the time so far, within these bounds.
LOG_SECONDS = (2.0, 60.0)


class ProgressLine:
    """Redraws one line in a terminal. Elsewhere it prints a plain line now and then."""

    def __init__(self, resumes: bool = True) -> None:
        self._resumes = resumes
        self._live = Live("starting", console=err, auto_refresh=False, transient=True)
        self._latest: Progress | None = None
        self._next_log = 0.0

    def __enter__(self) -> Self:
        if err.is_interactive:
            self._live.start(refresh=True)
        return self

    def __call__(self, progress: Progress) -> None:
        self._latest = progress
        self.show(progress, progress.seconds)

    def show(self, progress: Progress | JobStatus, seconds: float) -> None:
        if err.is_interactive:
            line = Table.grid(padding=(0, 1))
            line.add_column(no_wrap=True)
            line.add_column(no_wrap=True)
            done = progress.finished + (progress.share if isinstance(progress, Progress) else 0)
            line.add_row(ProgressBar(progress.total, done, BAR_WIDTH), _words(progress))
            self._live.update(line, refresh=True)
        elif progress.rate and seconds >= self._next_log:
            remark(_words(progress))
            least, most = LOG_SECONDS
            self._next_log = seconds + min(max(seconds / 5, least), most)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._live.stop()
        if kind and self._resumes and (latest := self._latest):
            left = latest.total - latest.finished
            remark(f"{latest.finished:,} done, {left:,} left: run it again to continue")


def _words(progress: Progress | JobStatus) -> str:
    words = [f"{progress.finished:,} of {progress.total:,}"]
    if isinstance(progress, Progress) and progress.rows != progress.finished:
        words.append(count(progress.rows, "row"))
    if progress.failed:
        words.append(f"{progress.failed:,} failed")
    if progress.rate:
        words.append(_rate(progress.rate))
    if (seconds := progress.seconds_left) is not None:
        words.append(f"{timedelta(seconds=round(seconds))} left")
    return ", ".join(words)


def _rate(rate: float) -> str:
    return f"{rate:,.0f} items/s" if rate >= 100 else f"{rate:.3g} items/s"


def print_summary(summary: Summary) -> Status:
    if summary.stats:
        rate = _rate(summary.rows_made / summary.seconds)
        say(f"{count(summary.rows_made, 'item')} in {summary.seconds:.1f} s: {rate}")
        rows = [
            (b.board, b.backend, f"{b.items:,}", f"{b.compute:.1f} s", _kinds(summary, b.backend))
            for b in summary.stats.backends
            if b.items
        ]
        if rows:
            print_table(("board", "backend", "items", "compute", "ran"), rows, ("items", "compute"))
    if summary.accuracy:
        say(_accuracy(summary.accuracy))
    if summary.mean_ap:
        say(_mean_ap(summary.mean_ap))
    if summary.skipped:
        say(f"skipped: {describe_skipped(summary.skipped)}")
    for id, cause in summary.errors:
        say(f"failed: {id}: {cause}")
    streamed = str(summary.results) == STANDARD_OUTPUT
    name = "standard output" if streamed else summary.results
    hint = "" if streamed else " (--retry-failed tries again)"
    failed = f", {summary.failed:,} failed{hint}" if summary.failed else ""
    say(f"{name}: {count(summary.rows, 'row')}{failed}")
    return Status.ITEMS_FAILED if summary.failed else Status.DONE


def _kinds(summary: Summary, backend: str) -> str:
    kinds = summary.operators.get(backend, {})
    return ", ".join(f"{number} {kind}" for kind, number in kinds.items())


def _mean_ap(ap: MeanAP) -> str:
    unused = f"; {count(ap.unused, 'image')} of the truth unused" if ap.unused else ""
    return (
        f"box mAP {ap.overall:.3f} ({ap.at_50:.3f} at IoU 0.5, {ap.at_75:.3f} at 0.75) "
        f"of {ap.scored:,} scored; {ap.failed:,} failed, {ap.unmatched:,} unmatched{unused}"
    )


def _accuracy(accuracy: Accuracy) -> str:
    unused = f"; {count(accuracy.unused, 'row')} of the truth unused" if accuracy.unused else ""
    return (
        f"top-1 {accuracy.top_1:.1%}, top-5 {accuracy.top_5:.1%} of {accuracy.scored:,} scored; "
        f"{accuracy.failed:,} failed, {accuracy.unmatched:,} unmatched{unused}"
    )
