"""This process's one connection to Ray, which all its runtimes share."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from shoal.cluster.auth.address import LOOPBACK, Address
from shoal.cluster.auth.token import Token
from shoal.cluster.ray_runtime import prestart, relay_client
from shoal.cluster.ray_runtime.fork import check_not_forked, is_forked, leak
from shoal.cluster.ray_runtime.handshake import using_token
from shoal.cluster.ray_runtime.node import Role, attached, running_node
from shoal.cluster.ray_runtime.relay_client import Relay
from shoal.cluster.ray_runtime.resources import node_resources
from shoal.graph.errors import ClusterError

JOIN_SECONDS = 120.0  # on a slow board, Ray is first imported from a cold SD card
REJOIN_SECONDS = 30.0


class _Connection:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self.is_embedded = False
        self._resources = ExitStack()
        leak(self)  # or a forked child would stop its parent's node as it exits

    @contextmanager
    def use(self, address: str | None) -> Iterator[None]:
        """Joins `address`, or starts an embedded Ray. One that was here before stays on."""
        check_not_forked()
        head = Address.parse(address).resolved() if address else None
        with self._lock:
            if (current := head_address()) is None:
                self._resources = _join(head) if head else _start_embedded()
                self.is_embedded = not head
            elif head and str(head) != current:
                raise ClusterError(f"cannot join {address}: this process is in {current} already")
            self._users += 1
        try:
            yield
        finally:
            if not is_forked():
                self._release()

    def joined_relay(self) -> Relay | None:
        """The relay, if this process uses one. One that has ended is replaced first."""
        with self._lock:
            if (relay := relay_client.current) and relay.has_ended:
                relay.close()
                relay = relay_client.current = Relay(relay.head)
        if relay:
            relay.join(REJOIN_SECONDS)
        return relay

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.is_embedded = False
                self._resources.close()


def head_address() -> str | None:
    """That of the cluster which this process is in, if any."""
    if relay := relay_client.current:
        return str(relay.head)
    return ray.get_runtime_context().gcs_address if ray.is_initialized() else None


def is_embedded() -> bool:
    """Whether this process uses a Ray of its own, which no other machine can join."""
    return _connection.is_embedded


def run_in_ray(function: Callable[[], Any]) -> Future[Any]:
    """Calls a function that uses Ray, in whichever process is connected for this one."""
    if relay := relay_client.current:
        return relay.run(function)
    outcome = Future[Any]()
    try:
        outcome.set_result(function())
    except Exception as error:
        outcome.set_exception(error)
    return outcome


def _join(head: Address) -> ExitStack:
    head.connect().close()  # a dead address is refused before the relay has imported Ray
    with ExitStack() as held:
        held.callback(_close_relay)
        relay_client.current = Relay(head)
        relay_client.current.join(JOIN_SECONDS)
        return held.pop_all()


def _close_relay() -> None:
    relay, relay_client.current = relay_client.current, None
    if relay:
        relay.close()


def _start_embedded() -> ExitStack:
    with ExitStack() as held:
        if prestart.current and prestart.current.endpoint:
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


_connection = _Connection()
connected, joined_relay = _connection.use, _connection.joined_relay
