"""HTTP connections, bounded where uvicorn's are not: in their headers, and in time."""

import asyncio
import os
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shoal.graph.errors import InputError, ShoalError

MAX_HEADER_BYTES = 64 << 10
STALL_SECONDS = 30  # for which a client may neither send its request nor take its answer
IDLE_SECONDS = 75  # between requests. Longer than proxies keep a connection, so they close it.
BACKLOG = 2048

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
        self._header_bytes = 0
        self._heard = self.loop.time()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._check_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")

    def on_headers_complete(self) -> None:
        self._header_bytes, self._heard = 0, self.loop.time()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._heard = 0, self.loop.time()
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._heard = self.loop.time()
        super().on_response_complete()

    def _check_idle(self) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if not is_answering and self.loop.time() - self._heard >= IDLE_SECONDS:
            self.transport.close()
        else:
            self._timer = self.loop.call_later(IDLE_SECONDS, self._check_idle)
