"""The messages between a driver and its relay: pickles on a private socket."""

import io
import pickle
import socket
from collections.abc import Hashable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayError

JOIN = "join"  # the key of the relay's function that joins a head

held: dict[Hashable, Any] = {}
"""In the relay, its actor handles and the outcomes of calls, by the driver's keys for them."""


class Payload(NamedTuple):
    """A pickle inside a message, so that one which does not load fails only its own call."""

    body: bytes
    buffers: list[Any]  # its arrays, which are not copied on their way to the socket

    @classmethod
    def of(cls, value: object, pickler: Any = cloudpickle.Pickler) -> "Payload":
        file, buffers = io.BytesIO(), list[Any]()
        pickler(file, 5, buffer_callback=buffers.append).dump(value)
        return cls(file.getvalue(), buffers)

    def load(self) -> Any:
        return pickle.loads(self.body, buffers=self.buffers)


def send(channel: socket.socket, message: object) -> None:
    """It raises no SIGPIPE, which the program may have set to end it."""
    file = SimpleNamespace(write=lambda data: channel.sendall(data, socket.MSG_NOSIGNAL))
    pickle.dump(message, file, 5)


def messages(channel: socket.socket) -> Iterator[Any]:
    """Until the other side has gone."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), channel.makefile("rb") as file:
        while True:
            yield pickle.load(file)


def look_up(key: Hashable) -> Any:
    """What an earlier relay held is a lost object, as Ray would report it."""
    if key not in held:
        return put(RayError("the connection that held it has ended"))
    if isinstance(value := held[key], Exception):
        raise value
    return value


def put(value: object) -> Any:
    return ray.put(value)


def call_actor(actor_id: bytes, name: str, options: dict[str, Any], *arguments: Any) -> Any:
    if actor_id not in held:
        raise RayActorError(actor_id.hex())
    method = getattr(held[actor_id], name)
    return (method.options(**options) if options else method).remote(*arguments)
