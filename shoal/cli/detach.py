"""Runs `shoal run` in a process of its own, which outlives the terminal."""

import fcntl
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from shoal.backends.host.processes import pipe_to_parent, spawn
from shoal.cli.display import remark
from shoal.cli.report import ProgressLine, print_summary
from shoal.cli.status import Status, explain
from shoal.cluster.protocol.job_status import JobStatus
from shoal.graph.errors import InputError, ShoalError
from shoal.jobs import Progress, run_job
from shoal.jobs.detached import StatusFile, log_path, remove_old_jobs
from shoal.jobs.reporter import new_status

REFUSAL_SECONDS = 3.0  # for which the command waits to hear whether the job is refused


def start(flags: Mapping[str, Any]) -> JobStatus:
    remove_old_jobs()
    status = new_status(Path(flags["model"]).name, Path(flags["results"]), flags["priority"])
    with log_path(status.id).open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # the lock stays with the child's streams
        process, pipe = spawn(__name__, stdout=log, stderr=log)
    with pipe:
        StatusFile(status, process.pid).write()
        pipe.send((status, dict(flags)))
        with suppress(EOFError):
            if pipe.poll(REFUSAL_SECONDS):
                code, cause = pipe.recv()
                raise (InputError if code == Status.BAD_USAGE else ShoalError)(cause)
    return status


def _run(parent: Connection) -> Status:
    """Closing the pipe tells the parent that the job has begun."""
    status, flags = parent.recv()
    file = StatusFile(status, os.getpid())

    def report(progress: Progress) -> None:
        parent.close()
        line(progress)
        file(progress)

    try:
        with ProgressLine() as line:
            summary = run_job(notify=remark, progress=report, job_id=status.id, **flags)
    except (ShoalError, OSError) as error:
        code, cause = explain(error)
        remark(f"shoal: {cause}")
        file.end(error)
        with suppress(OSError):
            parent.send((code, cause))
        return code
    except BaseException as error:
        file.end(error)
        if isinstance(error, KeyboardInterrupt):
            return Status.INTERRUPTED
        raise
    file(Progress(summary.total, summary.total, summary.failed, summary.ran, summary.seconds))
    file.end(None)
    return print_summary(summary)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(_run(pipe_to_parent()))
