"""Runs one of Shoal's modules in a process of its own, and waits for processes to end."""

import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

EXIT_SECONDS = 5.0  # a process that is stuck in a device driver never ends


def spawn(module: str, **options: Any) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Ctrl-C does not reach the child. The pipe is private, so a token may go by it."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            **options,
        )
    return process, ours


def pipe_to_parent() -> Connection:
    return Connection(int(sys.argv[1]))


def await_exit(pids: Iterable[int]) -> None:
    """For processes that are ending, and need not be children."""
    due = time.monotonic() + EXIT_SECONDS
    for pid in pids:
        while not _has_ended(pid) and time.monotonic() < due:
            time.sleep(0.005)


def _has_ended(pid: int) -> bool:
    """A process is a zombie once its first thread has ended, though others may still run."""
    with suppress(FileNotFoundError, ProcessLookupError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        return b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status
    return True
