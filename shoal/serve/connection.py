"""HTTP connections, bounded where uvicorn's are not: in their headers, and in time."""

import asyncio
import os
import socket
from concurrent.futures import Future
from typing import Any, TypeVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shoal.graph.errors import InputError, ShoalError
from shoal.serve.errors import HungUp

MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED = 256  # requests that wait behind the one being answered
STALL_SECONDS = 30  # for which a client may neither send its request nor take its answer
IDLE_SECONDS = 75  # between requests. Longer than proxies keep a connection, so they close it.
BACKLOG = 2048

Result = TypeVar("Result")
Address = tuple[socket.AddressFamily, tuple[str, int]]


def resolve(host: str, port: int) -> Address:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host!r} is not an address: {error}") from error
    return family, (str(address[0]), port)


def listen(address: Address) -> socket.socket:
    family, (host, port) = address
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise ShoalError(f"cannot listen on {host}, port {port}: {cause}") from error
    # Connections inherit it. It closes one whose client has stopped reading, or has vanished.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


class Connection(HttpToolsProtocol):
    """Closes itself if its client sends nothing for long, or too much that is not a body."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}  # each request's scope gets it
        self._awaited: Future[Any] | None = None
        self._header_bytes = 0
        self._heard = self.loop.time()
        self._timer = self.loop.call_later(STALL_SECONDS, self._check_stalled)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.app_state = {}
        if self._awaited:
            self._awaited.cancel()
        super().connection_lost(exc)

    async def result(self, future: Future[Result]) -> Result:
        """The work is cancelled if the client hangs up."""
        if self.transport.is_closing():
            future.cancel()
        self.flow.resume_reading()  # or a hang-up would go unnoticed
        self._awaited, ended = future, self.loop.create_future()
        # A `Request` would call this from a thread of its own, which costs two more switches.
        Future.add_done_callback(future, lambda _: self.loop.call_soon_threadsafe(_wake, ended))
        try:
            await ended
        finally:
            self._awaited = None
            future.cancel()  # if the server is made to stop at once
        if future.cancelled():
            raise HungUp
        return future.result()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES or len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes, self._heard = 0, self.loop.time()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._heard = 0, self.loop.time()
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._heard = self.loop.time()
        super().on_response_complete()

    def _check_stalled(self) -> None:
        is_idle = self.cycle is None or self.cycle.response_complete
        limit = IDLE_SECONDS if is_idle else STALL_SECONDS
        if self._awaited is None and self.loop.time() - self._heard >= limit:
            self.transport.close()
        else:
            self._timer = self.loop.call_later(STALL_SECONDS / 4, self._check_stalled)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.cancelled():
        waiter.set_result(None)
