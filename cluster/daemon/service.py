"""The service: it starts the board's agent, and starts it again whenever it ends.

Ray may end any process that is connected to it, so this one never is.
"""

import logging
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from shoal.backends.host.processes import pipe_to_parent, spawn
from shoal.cluster.auth.address import Address
from shoal.cluster.auth.token import Token, home, private_folder
from shoal.cluster.daemon.logs import trim_file
from shoal.cluster.daemon.pidfile import check_not_running, register
from shoal.graph.errors import ClusterError, ShoalError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
REFUSED_SECONDS = 5.0
STOP_SECONDS = 45.0  # longer than a backend may take to drain


class BoardConfig(NamedTuple):
    """How this machine joins a cluster, or leads one."""

    name: str
    head: Address
    is_head: bool
    token: Token
    plugin_dirs: tuple[Path, ...] = ()

    @property
    def log(self) -> Path:
        return private_folder("boards") / f"{self.name}.log"


def run_service(config: BoardConfig, joined: Callable[[], None]) -> None:
    """Runs until an interrupt. Failing to join the first time is an error; later it retries."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    register(config.name, str(config.head), config.is_head)
    with suppress(KeyboardInterrupt):
        if not config.is_head:
            config.head.connect().close()
        _serve(config, joined)
        while True:
            time.sleep(RETRY_SECONDS)
            trim_file(config.log)
            if config.is_head or _answers(config.head):
                try:
                    back = partial(log.info, "back in the cluster at %s", config.head)
                    _serve(_with_saved_tls(config), back)
                except ClusterError as error:
                    log.warning("%s", error)
                    time.sleep(REFUSED_SECONDS)


def run_in_background(config: BoardConfig) -> None:
    """Returns once the board is in its cluster."""
    check_not_running(config.name)
    with config.log.open("a") as output:
        service, pipe = _spawn("shoal.cluster.daemon.service", config, stdout=output, stderr=output)
    try:
        _wait_until_joined(pipe, config)
    except BaseException:
        service.terminate()
        service.wait()
        raise


def as_child(work: Callable[[BoardConfig, Connection], None]) -> None:
    """Reads the configuration from the parent. `work` sends None once it has joined, or fails."""
    pipe = pipe_to_parent()
    try:
        work(pipe.recv(), pipe)
    except (ShoalError, OSError) as error:
        with suppress(BrokenPipeError):
            pipe.send(str(error))


def _serve(config: BoardConfig, joined: Callable[[], None]) -> None:
    """Runs the agent once. Closing the pipe tells it to drain and leave."""
    with _run_folder(config.name) as scratch:
        board, pipe = _spawn("shoal.cluster.daemon.agent", config, {"TMPDIR": str(scratch)})
        try:
            with pipe:
                _wait_until_joined(pipe, config)
                joined()
                log.warning("out of the cluster: %s", _receive(pipe, "Ray ended the process"))
        finally:
            with suppress(subprocess.TimeoutExpired):
                board.wait(STOP_SECONDS)
            board.kill()
            board.wait()


@contextmanager
def _run_folder(name: str) -> Iterator[Path]:
    """For certificates, sockets and Ray's logs. Systems remove old files from their `/tmp`."""
    shutil.rmtree(private_folder("run") / name, ignore_errors=True)  # left by a power cut
    folder = private_folder("run", name)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _spawn(
    module: str, config: BoardConfig, variables: dict[str, str] | None = None, **streams: Any
) -> tuple["subprocess.Popen[bytes]", Connection]:
    environment = {**os.environ, "SHOAL_HOME": str(home()), **(variables or {})}
    process, pipe = spawn(module, cwd=private_folder(), env=environment, **streams)
    pipe.send(config)
    return process, pipe


def _wait_until_joined(pipe: Connection, config: BoardConfig) -> None:
    if refusal := _receive(pipe, f"the board failed to start: see {config.log}"):
        raise ClusterError(refusal)


def _receive(pipe: Connection, otherwise: str) -> str | None:
    try:
        word: str | None = pipe.recv()
    except (EOFError, ConnectionError):
        return otherwise
    return word


def _with_saved_tls(config: BoardConfig) -> BoardConfig:
    """Once its head has used TLS, a board never tries without."""
    secured = config.token.with_tls
    return config._replace(token=secured) if Token.stored() == secured else config


def _answers(head: Address) -> bool:
    with suppress(ClusterError), head.connect():
        return True
    return False


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    as_child(lambda config, pipe: run_service(config, lambda: pipe.send(None)))
