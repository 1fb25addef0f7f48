"""Keeps this machine in its cluster: it starts the board's process, and again whenever that ends.

Ray may end any process that it is in, so this one stays out of it.
"""

import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from shoal.cluster.auth.address import Address
from shoal.cluster.auth.token import Token, home, private_folder
from shoal.cluster.daemon.pidfile import check_vacant, register
from shoal.cluster.ray_runtime.processes import line_to_parent, spawn
from shoal.graph.errors import ClusterError, ShoalError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
REFUSED_SECONDS = 5.0
STOP_SECONDS = 45.0  # longer than a backend may take to drain


class BoardConfig(NamedTuple):
    """This machine's place in a cluster."""

    name: str
    head: Address
    is_head: bool
    token: Token
    plugin_dirs: tuple[Path, ...] = ()

    @property
    def log(self) -> Path:
        return private_folder("boards") / f"{self.name}.log"


def keep(post: BoardConfig, joined: Callable[[], None]) -> None:
    """Until an interrupt. Failing to get in the first time is an error; later it tries again."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    register(post.name, str(post.head), post.is_head)
    with suppress(KeyboardInterrupt):
        if not post.is_head:
            post.head.dial().close()
        _serve(post, joined)
        while True:
            time.sleep(RETRY_SECONDS)
            if post.is_head or _answers(post.head):
                try:
                    _serve(post, lambda: log.info("back in the cluster at %s", post.head))
                except ClusterError as error:
                    log.warning("%s", error)
                    time.sleep(REFUSED_SECONDS)


def keep_in_background(post: BoardConfig) -> None:
    """Returns once the board is in its cluster."""
    check_vacant(post.name)
    with post.log.open("w") as output:
        keeper, line = _spawn("shoal.cluster.daemon.service", post, stdout=output, stderr=output)
    try:
        _await_joining(line, post)
    except BaseException:
        keeper.terminate()
        keeper.wait()
        raise


def as_child(work: Callable[[BoardConfig, Connection], None]) -> None:
    """Takes a post from the parent. `work` sends None once it has joined, or fails."""
    line = line_to_parent()
    try:
        work(line.recv(), line)
    except (ShoalError, OSError) as error:
        with suppress(BrokenPipeError):
            line.send(str(error))


def _serve(post: BoardConfig, joined: Callable[[], None]) -> None:
    """One life of the board's process. Closing the line tells it to drain and leave."""
    with tempfile.TemporaryDirectory(prefix="shoal-", ignore_cleanup_errors=True) as scratch:
        board, line = _spawn("shoal.cluster.daemon.agent", post, {"TMPDIR": scratch})
        try:
            with line:
                _await_joining(line, post)
                joined()
                log.warning("out of the cluster: %s", _last_word(line, "Ray ended the process"))
        finally:
            with suppress(subprocess.TimeoutExpired):
                board.wait(STOP_SECONDS)
            board.kill()
            board.wait()


def _spawn(
    module: str, post: BoardConfig, variables: dict[str, str] | None = None, **streams: Any
) -> tuple["subprocess.Popen[bytes]", Connection]:
    environment = {**os.environ, "SHOAL_HOME": str(home()), **(variables or {})}
    process, line = spawn(module, cwd=private_folder(), env=environment, **streams)
    line.send(post)
    return process, line


def _await_joining(line: Connection, post: BoardConfig) -> None:
    if refusal := _last_word(line, f"the board failed to start: see {post.log}"):
        raise ClusterError(refusal)


def _last_word(line: Connection, otherwise: str) -> str | None:
    try:
        word: str | None = line.recv()
    except (EOFError, ConnectionError):
        return otherwise
    return word


def _answers(head: Address) -> bool:
    with suppress(ClusterError), head.dial():
        return True
    return False


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    as_child(lambda post, line: keep(post, lambda: line.send(None)))
