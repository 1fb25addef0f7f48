"""The log and the status file of each detached job. A job's log is locked while it runs."""

import fcntl
import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from time import monotonic

from shoal.backends.files import write_private
from shoal.cluster.auth.token import home, private_folder
from shoal.cluster.protocol.job_status import JobState, JobStatus
from shoal.jobs.reporter import ended, with_progress
from shoal.jobs.summary import Progress

STATUS_VERSION = 1
WRITE_SECONDS = 2.0
MAX_ENDED = 50


def log_path(id: str) -> Path:
    return private_folder("jobs") / f"{id}.log"


class StatusFile:
    """It is the job's `progress`."""

    def __init__(self, status: JobStatus, pid: int) -> None:
        self.status, self._pid = status, pid
        self._next_write = 0.0

    def __call__(self, progress: Progress) -> None:
        self.status = with_progress(self.status, progress)
        if monotonic() >= self._next_write:
            self._next_write = monotonic() + WRITE_SECONDS
            with suppress(OSError):  # a full home need not end a job that writes elsewhere
                self.write()

    def end(self, error: BaseException | None) -> None:
        self.status = ended(self.status, error)
        self.write()

    def write(self) -> None:
        record = {"version": STATUS_VERSION, "pid": self._pid, "job": self.status._asdict()}
        write_private(log_path(self.status.id).with_suffix(".json"), json.dumps(record).encode())


def local_jobs() -> list[JobStatus]:
    """This user's detached jobs on this machine, the oldest first."""
    jobs = []
    for path in home().glob("jobs/*.json"):
        with suppress(FileNotFoundError, ValueError):  # just removed, or emptied by a power cut
            is_alive = _is_alive(path.stem)  # first, since a job writes its status as it ends
            job = JobStatus(**json.loads(path.read_bytes())["job"])
            is_lost = job.is_running and not is_alive
            jobs.append(job._replace(state=JobState.LOST) if is_lost else job)
    return sorted(jobs, key=lambda job: job.started)


def cancel_local(id: str) -> None:
    if _is_alive(id):
        with suppress(ProcessLookupError):
            os.kill(
                json.loads(log_path(id).with_suffix(".json").read_bytes())["pid"], signal.SIGTERM
            )


def remove_old_jobs() -> None:
    for job in [job for job in local_jobs() if not job.is_running][:-MAX_ENDED]:
        for suffix in (".json", ".log"):
            log_path(job.id).with_suffix(suffix).unlink(missing_ok=True)


def _is_alive(id: str) -> bool:
    with log_path(id).open() as log:
        try:
            fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
