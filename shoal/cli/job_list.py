"""Finds and shows the jobs of a cluster, and the detached jobs of this machine."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from shoal.cli.display import print_table, say
from shoal.cluster.protocol.job_status import JobState, JobStatus
from shoal.graph.errors import InputError
from shoal.jobs.detached import cancel_local, local_jobs

if TYPE_CHECKING:
    from shoal.cluster.driver.controller_client import ControllerClient


class JobList:
    def __init__(self, controller: "ControllerClient | None") -> None:
        self._controller = controller

    def all(self) -> list[JobStatus]:
        """The oldest first. This machine knows its own best."""
        remote = self._controller.ask("jobs") if self._controller else []
        jobs = {job.id: job for job in (*remote, *local_jobs())}
        return sorted(jobs.values(), key=lambda job: job.started)

    def find(self, id: str) -> JobStatus | None:
        return next((job for job in self.all() if job.id == id), None)

    def get(self, id: str) -> JobStatus:
        if job := self.find(id):
            return job
        raise InputError(f"there is no job {id}: `shoal jobs` lists them")

    def cancel(self, id: str) -> None:
        if is_local(id):
            cancel_local(id)
        elif self._controller:
            self._controller.ask("cancel_job", id)


def is_local(id: str) -> bool:
    return any(job.id == id for job in local_jobs())


@contextmanager
def job_list(address: str | None, wait_seconds: float = 0.0) -> Iterator[JobList]:
    """It waits that long for a head that is lost."""
    with ExitStack() as held:
        if address:
            from shoal.cluster.driver.status import controller_at

        yield JobList(held.enter_context(controller_at(address, wait_seconds)) if address else None)


def print_jobs(jobs: Sequence[JobStatus]) -> None:
    header = ("job", "state", "done", "failed", "items/s", "left", "priority", "model", "results")
    print_table(header, map(_row, jobs), numbers=header[2:6])
    for job in jobs:
        if job.state == JobState.FAILED:
            say(f"{job.id} failed: {job.error}")


def _row(job: JobStatus) -> list[str]:
    left = job.seconds_left if job.is_running else None
    return [
        job.id,
        job.state,
        f"{job.finished:,} of {job.total:,}" if job.total else "-",
        f"{job.failed:,}",
        f"{job.rate:,.1f}" if job.rate else "-",
        "-" if left is None else str(timedelta(seconds=round(left))),
        job.priority,
        job.model,
        f"{job.host}:{job.results}",
    ]
