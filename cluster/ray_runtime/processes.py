"""Runs one of Shoal's modules in a process of its own, with a pipe to its parent."""

import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any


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
