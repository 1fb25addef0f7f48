"""Tells a cluster's head how a job is going, and hears if it is cancelled."""

import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shoal.cluster.protocol.job_status import JobState, JobStatus
from shoal.graph.errors import ClusterError, ShoalError
from shoal.jobs.summary import Progress

REPORT_SECONDS = 1.0


class JobCancelled(ShoalError):
    pass


def new_status(model: str, results: Path, priority: str, id: str | None = None) -> JobStatus:
    id, host = id or secrets.token_hex(3), socket.gethostname()
    return JobStatus(id, host, model, str(results.absolute()), priority, time.time())


def with_progress(status: JobStatus, progress: Progress) -> JobStatus:
    total, finished, failed, *_ = progress
    status = status._replace(total=total, finished=finished, failed=failed)
    return status._replace(rate=progress.rate, seconds_left=progress.seconds_left)


def ended(status: JobStatus, error: BaseException | None) -> JobStatus:
    status = status._replace(seconds_left=None)
    if isinstance(error, JobCancelled | KeyboardInterrupt):
        return status._replace(state=JobState.CANCELLED)
    return status._replace(
        state=JobState.FAILED if error else JobState.DONE, error=str(error or "")
    )


@contextmanager
def reporting(
    address: str, status: JobStatus, progress: Callable[[], Progress], stop: Callable[[], None]
) -> Iterator[None]:
    """`stop` is called, on another thread, to end a job that is cancelled."""
    from shoal.cluster.driver.status import controller_at

    is_over, is_cancelled = threading.Event(), threading.Event()

    def send(status: JobStatus) -> Future[Any]:
        return controller.send("report_job", status)

    def report() -> None:
        while not is_over.is_set():
            answer = send(with_progress(status, progress()))
            wait([answer], REPORT_SECONDS)
            if answer.done() and not answer.exception() and answer.result():
                is_cancelled.set()
                stop()
            is_over.wait(REPORT_SECONDS)

    with controller_at(address) as controller:
        with suppress(ClusterError):  # it reports once the head is back
            controller.current()
        thread = threading.Thread(target=report, name="shoal-reporter", daemon=True)
        thread.start()
        error: BaseException | None = None
        try:
            yield
        except BaseException as raised:
            error = raised
            if is_cancelled.is_set() and isinstance(raised, ShoalError):
                error = JobCancelled(f"job {status.id} was cancelled")
                raise error from None
            raise
        finally:
            is_over.set()
            thread.join()
            wait([send(ended(with_progress(status, progress()), error))], REPORT_SECONDS)
