"""One HTTP request and its response, over ASGI."""

import json
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple, Self
from urllib.parse import parse_qsl

from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

from shoal.graph.errors import InputError, ShoalError
from shoal.serve.connection import Connection
from shoal.serve.errors import HungUp, Refused, error_body, status_of
from shoal.serve.queue import Slot

ENCODINGS = ("identity", "gzip", "deflate")
ERROR_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}


class Request:
    def __init__(self, scope: HTTPScope, receive: ASGIReceiveCallable) -> None:
        self.method, self.path = scope["method"], scope["path"]
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        self.connection: Connection = scope["state"]["connection"]
        self._query, self._receive = scope["query_string"], receive

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._query.decode(errors="replace")))

    async def body(self, slot: Slot) -> bytes:
        """Bytes count as they arrive, so that a Content-Length alone cannot fill the queue."""
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in ENCODINGS:
            cause = f"Content-Encoding must be gzip or deflate, not {encoding}"
            raise Refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, cause)
        slot.check(int(self.headers.get("content-length", 0)))
        chunks: list[bytes] = []
        nbytes, has_more = 0, True
        while has_more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise HungUp
            chunks.append(message["body"])
            nbytes, has_more = nbytes + len(message["body"]), message["more_body"]
            slot.hold(nbytes)
        body = b"".join(chunks)
        return body if encoding == "identity" else _decompressed(body, encoding, slot)


def _decompressed(data: bytes, encoding: str, slot: Slot) -> bytes:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        body = decompressor.decompress(data, slot.max_body + 1)
    except zlib.error as error:
        raise InputError(f"the body is not {encoding}: {error}") from error
    slot.hold(len(body))
    if not decompressor.eof or decompressor.unused_data:
        raise InputError(f"the body is not one whole {encoding} stream")
    return body


class Response(NamedTuple):
    body: bytes
    media_type: str = "application/json"
    status: int = 200
    headers: Mapping[str, str] = {}

    @classmethod
    def json(cls, value: object, status: int = 200) -> Self:
        return cls(json.dumps(value).encode(), status=status)

    @classmethod
    def error(cls, error: ShoalError) -> Self:
        status = status_of(error)
        return cls.json(error_body(error), status)._replace(headers=ERROR_HEADERS.get(status, {}))

    async def send(self, send: ASGISendCallable) -> None:
        named = {"content-type": self.media_type, "content-length": str(len(self.body))}
        headers = [(k.encode(), v.encode()) for k, v in {**named, **self.headers}.items()]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})
