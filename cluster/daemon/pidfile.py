"""The pidfiles of the board services that this user runs on this machine."""

import fcntl
import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shoal.backends.host.processes import await_exit
from shoal.cluster.auth.token import home, private_folder
from shoal.graph.errors import ClusterError

RECORD_VERSION = 1


class BoardProcess(NamedTuple):
    """A service holds a lock on its pidfile, so a stale file is recognised."""

    path: Path
    pid: int
    head: str
    is_head: bool

    def stop(self) -> None:
        with self.path.open() as file:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
            fcntl.flock(file, fcntl.LOCK_SH)
        await_exit([self.pid])


def running() -> list[BoardProcess]:
    """This user's boards on this machine, the head last."""
    found = []
    for path in sorted(home().glob("boards/*.json")):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                with suppress(ValueError):  # it is being written
                    record = json.load(file)
                    found.append(
                        BoardProcess(path, record["pid"], record["head"], record["is_head"])
                    )
    return sorted(found, key=lambda board: board.is_head)


def check_not_running(name: str) -> None:
    for board in running():
        if board.path.stem == name:
            raise ClusterError(
                f"{name} is in the cluster at {board.head} already: "
                "run `shoal cluster down`, or give a second board another --name"
            )


def register(name: str, head: str, is_head: bool) -> None:
    """Until this process ends. The file is never closed, so that `stop` waits for that."""
    check_not_running(name)
    record = {"version": RECORD_VERSION, "pid": os.getpid(), "head": head, "is_head": is_head}
    file = os.open(private_folder("boards") / f"{name}.json", os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.flock(file, fcntl.LOCK_EX)
    os.ftruncate(file, 0)
    os.write(file, f"{json.dumps(record)}\n".encode())
