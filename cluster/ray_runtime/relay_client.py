"""A driver's side of its relay, with stand-ins for Ray's actor handles and object references.

Ray ends a process whose node is dead, from native code and with no setting against it. So a
program that joins a cluster is never in Ray itself: a child, the relay, makes its calls.
"""

import itertools
import os
import socket
import struct
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayActorError, RayError

from shoal.backends.files import scratch_folder
from shoal.backends.host.failures import describe
from shoal.backends.host.processes import spawn
from shoal.cluster.auth.address import Address
from shoal.cluster.ray_runtime import fork
from shoal.cluster.ray_runtime.relay_protocol import (
    JOIN,
    Payload,
    call_actor,
    look_up,
    messages,
    put,
    send,
)
from shoal.graph.errors import ClusterError, ShoalError

CLOSE_SECONDS = 5.0
SEND_TIMEOUT = struct.pack("ll", 30, 0)  # a relay that reads nothing for 30 s counts as ended

_keys = itertools.count()
_freed: deque[Hashable] = deque()  # they go with the next message


class Relay:
    """When its process ends, for any cause, all unfinished calls fail, and so do later ones."""

    def __init__(self, head: Address) -> None:
        self.head = head
        self.has_ended = False
        self._awaited: dict[int, tuple[Future[Any], str | None]] = {}
        self._sending, self._awaiting = threading.Lock(), threading.Lock()
        self._resources = ExitStack()
        self._process, pipe = spawn(
            "shoal.cluster.ray_runtime.relay_server",
            env={**os.environ, "TMPDIR": str(self._resources.enter_context(scratch_folder()))},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        with pipe:
            self._channel = socket.socket(fileno=os.dup(pipe.fileno()))
        self._channel.setblocking(True)  # whatever the program's default timeout is
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, SEND_TIMEOUT)
        fork.relay_channels.add(self._channel)
        self._reader = threading.Thread(target=self._read, name="shoal-relay", daemon=True)
        self._reader.start()

    def join(self, seconds: float) -> None:
        """Has it join the head, unless it has. After a refusal it can be asked again."""
        try:
            self.run(_Held(JOIN), self.head).result(seconds)
        except ShoalError:
            raise
        except Exception as error:
            self.kill()
            is_silent = isinstance(error, RayActorError | TimeoutError)
            cause = "Ray gave no answer" if is_silent else describe(error)
            raise ClusterError(f"cannot join the cluster at {self.head}: {cause}") from None

    def run(self, function: Any, *arguments: Any) -> Future[Any]:
        """The result of a function that is called in the relay."""
        reference = RelayedReference()
        self.call([reference], function, *arguments)
        return self.fetch(reference)

    def call(self, results: Sequence["RelayedReference"], function: Any, *arguments: Any) -> None:
        """The relay holds what the function returns, until `results` are dropped."""
        self._send([result.key for result in results], Payload.of((function, arguments)))

    def fetch(self, reference: "RelayedReference") -> Future[Any]:
        answer, serial = Future[Any](), next(_keys)
        with self._awaiting:
            self._awaited[serial] = answer, reference.actor_id
        if self.has_ended:
            self._fail_awaited()
        self._send([reference.key], serial)
        return answer

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.has_ended = True

    def close(self) -> None:
        """Lets it leave the cluster in good order, if that is quick."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._channel.shutdown(socket.SHUT_WR)
            self._process.wait(CLOSE_SECONDS)
        self.kill()
        self._reader.join()
        fork.relay_channels.discard(self._channel)
        with self._sending:
            self._channel.close()
        self._resources.close()

    def _send(self, keys: list[Hashable], request: Payload | int) -> None:
        with self._sending, suppress(OSError):  # the reader sees that it has ended
            try:
                send(self._channel, (keys, request, [_freed.pop() for _ in range(len(_freed))]))
            except BaseException:  # even Ctrl-C: half a message may have gone
                self._channel.shutdown(socket.SHUT_RDWR)
                raise

    def _read(self) -> None:
        for message in messages(self._channel):
            self._resolve(*message)
        self.has_ended = True
        self._fail_awaited()

    def _resolve(self, serial: int, has_failed: bool, payload: Payload) -> None:
        with self._awaiting:
            answer, _ = self._awaited.pop(serial, (Future(), None))
        try:
            value = payload.load()
        except Exception as error:
            has_failed, value = True, RayError(f"an answer cannot be read: {describe(error)}")
        if answer.set_running_or_notify_cancel():
            answer.set_exception(value) if has_failed else answer.set_result(value)

    def _fail_awaited(self) -> None:
        with self._awaiting:
            awaited, self._awaited = self._awaited, {}
        for answer, actor_id in awaited.values():
            if answer.set_running_or_notify_cancel():
                answer.set_exception(RayActorError(actor_id))


current: Relay | None = None
"""The latest, for as long as this process is in a cluster through a relay."""


def _relay() -> Relay:
    if (relay := current) is None:
        raise ClusterError("the runtime is closed")
    return relay


@dataclass(frozen=True)
class _Held:
    """Arrives in the relay as what that holds under the key."""

    key: Hashable

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return look_up, (self.key,)


class RelayedReference:
    """A call's result. It is lost with its relay."""

    def __init__(self, actor_id: str | None = None) -> None:
        self.key, self.actor_id = next(_keys), actor_id

    def future(self) -> Future[Any]:
        return _relay().fetch(self)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return look_up, (self.key,)

    def __del__(self, free: Callable[[Hashable], None] = _freed.append) -> None:
        free(self.key)


class StoredValue:
    """A value for the object store. Each relay puts it there when a call first needs it."""

    def __init__(self, value: object) -> None:
        self.value = value
        self._put: tuple[Relay, RelayedReference] | None = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        relay = _relay()
        if self._put is None or self._put[0] is not relay:
            relay.call([reference := RelayedReference()], put, self.value)
            self._put = relay, reference
        return self._put[1].__reduce__()


@dataclass(frozen=True)
class RelayedActor:
    _actor_id: bytes

    def __getattr__(self, name: str) -> "_RelayedMethod":
        if name.startswith("_"):
            raise AttributeError(name)
        return _RelayedMethod(self._actor_id, name)


@dataclass
class _RelayedMethod:
    actor_id: bytes
    name: str
    chosen: dict[str, Any] = field(default_factory=dict)

    def options(self, **chosen: Any) -> "_RelayedMethod":
        return _RelayedMethod(self.actor_id, self.name, chosen)

    def remote(self, *arguments: Any) -> Any:
        count = self.chosen.get("num_returns", 1)
        results = [RelayedReference(self.actor_id.hex()) for _ in range(count)]
        _relay().call(results, call_actor, self.actor_id, self.name, self.chosen, *arguments)
        return results if count > 1 else results[0]
