"""Starts the embedded Ray on another core, while a command loads and checks its job.

Importing Ray takes a second, and its workers then take as long again. In a process of its own,
neither delays a usage error. That process imports as little as it can, and so does this module.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection
from subprocess import DEVNULL

from shoal.backends.host.processes import pipe_to_parent, spawn
from shoal.cluster.auth.address import LOOPBACK, Address
from shoal.cluster.auth.token import Token


class PrestartedNode:
    def __init__(self, pipe: Connection) -> None:
        self.token = Token.new()
        self._line = pipe

    @cached_property
    def endpoint(self) -> tuple[str, str] | None:
        """Its address and folder, once it is up. If it failed, an ordinary start will say why."""
        with suppress(EOFError, ConnectionError):
            address, folder = self._line.recv()
            return address, folder
        return None


current: PrestartedNode | None = None


@contextmanager
def prestarted_node() -> Iterator[None]:
    """Meanwhile, a runtime that would start an embedded Ray takes this one."""
    global current
    if "ray" in sys.modules:  # there is nothing to gain, and it may be running
        yield
        return
    process, pipe = spawn("shoal.cluster.ray_runtime.prestart", stdout=DEVNULL, stderr=DEVNULL)
    try:
        from shoal.cluster.ray_runtime.resources import node_resources

        current = PrestartedNode(pipe)
        with suppress(ConnectionError):
            pipe.send((current.token, node_resources()))
        yield
    finally:
        current = None
        pipe.close()
        process.terminate()
        process.wait()


def _serve(parent: Connection) -> None:
    """Runs until the parent closes the pipe. A signal ends it only before the node starts."""
    from shoal.cluster.ray_runtime.handshake import using_token
    from shoal.cluster.ray_runtime.node import Role, running_node

    token, node_resources = parent.recv()
    signal.signal(signal.SIGTERM, lambda *_: None)
    head = Address(LOOPBACK, 0)
    with (
        using_token(token, LOOPBACK),
        running_node(Role.EMBEDDED, head, node_resources) as node,
        suppress(ConnectionError),
    ):
        parent.send(node.endpoint)
        parent.poll(None)


if __name__ == "__main__":
    _serve(pipe_to_parent())
    os._exit(0)  # the parent is waiting, and Python would take a while to unload Ray
