"""The relay: it joins a cluster for the program that started it, and makes that program's calls.

It has a Ray node of its own, even on a board, and ends when the head no longer knows that node.
"""

import os
import select
import socket
import sys
import threading
import time
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import ray
from ray import cloudpickle

from shoal.backends.host.failures import describe
from shoal.cluster.auth.address import Address
from shoal.cluster.ray_runtime.errors import root_of
from shoal.cluster.ray_runtime.handshake import authenticated, credentials
from shoal.cluster.ray_runtime.node import QuietNode, Role, attached, running_node
from shoal.cluster.ray_runtime.relay_client import CLOSE_SECONDS, RelayedActor
from shoal.cluster.ray_runtime.relay_protocol import JOIN, Payload, held, look_up, messages, send
from shoal.cluster.ray_runtime.resources import node_resources
from shoal.graph.errors import ClusterError

CHECK_SECONDS = 1.0


class _AnswerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, ray.actor.ActorHandle):
            return super().reducer_override(value)
        held[actor_id := value._actor_id.binary()] = value
        return RelayedActor, (actor_id,)


class RelayServer:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._node: QuietNode | None = None
        self._resources = ExitStack()
        # Ray's own thread must not wait for a driver that is suspended.
        self._answers: SimpleQueue[tuple[int, Any, Future[Any]]] = SimpleQueue()

    def serve(self) -> None:
        """Until the driver closes the socket, or dies."""
        held[JOIN] = self._join
        for work in (self._send_answers, self._watch):
            threading.Thread(target=work, daemon=True).start()
        with self._resources:
            for keys, request, freed in messages(self._channel):
                if isinstance(request, Payload):
                    _call(keys, request)
                else:
                    self._fetch(keys[0], request)
                for key in freed:
                    held.pop(key, None)
            self._node = None

    def _join(self, head: Address) -> None:
        if self._node:
            return
        with ExitStack() as joining:
            ip, _ = joining.enter_context(authenticated(head, credentials()))
            node = joining.enter_context(running_node(Role.DRIVER, head, node_resources(), ip))
            joining.enter_context(attached(*node.endpoint))
            self._resources.push(joining.pop_all())
        self._node = node

    def _fetch(self, key: Hashable, serial: int) -> None:
        value = held[key] if key in held else look_up(key)
        if isinstance(value, ray.ObjectRef):
            answer = value.future()
        else:
            answer = Future()
            (answer.set_exception if isinstance(value, Exception) else answer.set_result)(value)
        answer.add_done_callback(lambda done: self._answers.put((serial, value, done)))

    def _send_answers(self) -> None:
        with suppress(OSError):
            while True:
                send(self._channel, _answer(*self._answers.get()))

    def _watch(self) -> None:
        """Ends this process if the head or the driver has gone: `serve` may be waiting in Ray."""
        hang_up = select.poll()
        hang_up.register(self._channel, select.POLLRDHUP)
        while not hang_up.poll(1000 * CHECK_SECONDS):
            if (node := self._node) and not node.is_in_cluster() and self._node:
                os._exit(1)
        time.sleep(CLOSE_SECONDS)
        os._exit(1)


def _call(keys: list[Hashable], request: Payload) -> None:
    try:
        function, arguments = request.load()
        result = function(*arguments)
        held.update(zip(keys, result if keys[1:] else [result], strict=True))
    except Exception as error:
        held.update(dict.fromkeys(keys, error))


def _answer(serial: int, _: object, done: Future[Any]) -> tuple[int, bool, Payload]:
    try:
        error = done.exception()
        value = done.result() if error is None else root_of(error)
        return serial, error is not None, Payload.of(value, _AnswerPickler)
    except Exception as error:
        return serial, True, Payload.of(ClusterError(f"cannot pickle an answer: {describe(error)}"))


if __name__ == "__main__":
    RelayServer(socket.socket(fileno=int(sys.argv[1]))).serve()
    with suppress(OSError):
        Path(os.environ["TMPDIR"]).rmdir()  # a driver that was killed could not
    os._exit(0)  # the driver is waiting, and Python would take a while to unload Ray
