"""This process's one connection to Ray, which all its runtimes share."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from shoal.cluster.auth.address import LOOPBACK, Address
from shoal.cluster.auth.token import Token
from shoal.cluster.ray_runtime import prestart
from shoal.cluster.ray_runtime.fork import check_not_forked, is_forked, leak
from shoal.cluster.ray_runtime.handshake import authenticated, credentials, using_token
from shoal.cluster.ray_runtime.node import Role, attached, running_node
from shoal.cluster.ray_runtime.resources import node_resources
from shoal.graph.errors import ClusterError


class _Connection:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._resources = ExitStack()
        leak(self)  # or a forked child would stop its parent's node as it exits

    @contextmanager
    def use(self, address: str | None) -> Iterator[None]:
        """Joins `address`, or starts an embedded Ray. One that was here before stays on."""
        check_not_forked()
        head = Address.parse(address).resolved() if address else None
        with self._lock:
            if not ray.is_initialized():
                self._resources = _connect(head)
            elif head and str(head) != (current := ray.get_runtime_context().gcs_address):
                raise ClusterError(f"cannot join {address}: this process is in {current} already")
            self._users += 1
        try:
            yield
        finally:
            if not is_forked():
                self._release()

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._resources.close()


def _connect(head: Address | None) -> ExitStack:
    """Ray ends a driver whose node dies. So each has a node of its own, even on a board."""
    with ExitStack() as held:
        if head:
            ip = held.enter_context(authenticated(head, credentials()))
            endpoint = held.enter_context(
                running_node(Role.DRIVER, head, node_resources(), ip)
            ).endpoint
        elif prestart.current and prestart.current.endpoint:
            held.enter_context(using_token(prestart.current.token, LOOPBACK))
            endpoint = prestart.current.endpoint
        else:
            held.enter_context(using_token(Token.new(), LOOPBACK))
            anywhere = Address(LOOPBACK, 0)
            endpoint = held.enter_context(
                running_node(Role.EMBEDDED, anywhere, node_resources())
            ).endpoint
        held.enter_context(attached(*endpoint))
        return held.pop_all()


connected = _Connection().use
