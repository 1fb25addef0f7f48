"""The jobs that drivers have reported to the controller."""

from time import monotonic

from shoal.cluster.protocol.job_status import JobState, JobStatus

SILENCE_SECONDS = 10.0  # after which a job is shown as lost, until it reports again
MAX_ENDED = 50


class JobTable:
    def __init__(self) -> None:
        self._jobs: dict[str, tuple[JobStatus, float]] = {}  # with the time of its last report
        self._cancelled: set[str] = set()

    def report(self, job: JobStatus) -> bool:
        """Returns whether the job is to stop."""
        self._jobs[job.id] = job, monotonic()
        if not job.is_running:
            self._cancelled.discard(job.id)
        for ended in [known for known in self.jobs() if not known.is_running][:-MAX_ENDED]:
            del self._jobs[ended.id]
        return job.id in self._cancelled

    def cancel(self, id: str) -> None:
        self._cancelled.add(id)

    def jobs(self) -> list[JobStatus]:
        overdue = monotonic() - SILENCE_SECONDS
        return [
            job._replace(state=JobState.LOST) if job.is_running and seen < overdue else job
            for job, seen in self._jobs.values()
        ]
