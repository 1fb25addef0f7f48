"""Records the signal that ends a worker, for the next worker on its board to report.

Ray's own log will not do: it passes through a thread of the dying process, and may lose its end.
"""

import faulthandler
import os
import signal
from contextlib import suppress
from pathlib import Path

from ray._private import worker

FATAL_SIGNALS = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT


def record_crashes() -> None:
    faulthandler.enable(_log_of(os.getpid()).open("w"), all_threads=False)


def fatal_signal(pid: int) -> str | None:
    """The signal that ended a worker of this node. A SIGKILL leaves no record."""
    with suppress(FileNotFoundError):
        # Python words a signal as the C library does, but for a hyphen.
        log = _log_of(pid).read_text(errors="replace").replace("-", " ")
        for fatal in FATAL_SIGNALS:
            if f"Fatal Python error: {signal.strsignal(fatal)}" in log:
                return fatal.name
    return None


def node_file(name: str) -> Path:
    """One that the workers of this node share, and that goes with the node."""
    node = worker.global_worker.node
    return Path(node.get_logs_dir_path(), f"{name}-{node.node_id}")


def _log_of(pid: int) -> Path:
    return node_file(f"crash-{pid}")
