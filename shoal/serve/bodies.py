"""Reads a request's body into its slot, and waits for its result while the client does."""

import asyncio
import zlib
from concurrent.futures import Future
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import Request

from shoal.graph.errors import InputError
from shoal.serve import connection
from shoal.serve.errors import CLIENT_CLOSED, Refused
from shoal.serve.queue import Slot

Result = TypeVar("Result")
ENCODINGS = ("identity", "gzip", "deflate")


async def read_body(request: Request, slot: Slot) -> bytes:
    """Bytes count as they arrive, so that a client cannot fill the queue with a promise."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ENCODINGS:
        cause = f"Content-Encoding must be gzip or deflate, not {encoding}"
        raise Refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, cause)
    slot.check(int(request.headers.get("content-length", 0)))
    chunks: list[bytes] = []
    nbytes, has_more = 0, True
    while has_more:
        try:
            async with asyncio.timeout(connection.STALL_SECONDS):
                message = await request.receive()
        except TimeoutError:
            raise Refused(HTTPStatus.REQUEST_TIMEOUT, "the body stopped arriving") from None
        if message["type"] == "http.disconnect":
            raise _hung_up()
        chunks.append(message.get("body", b""))
        nbytes, has_more = nbytes + len(chunks[-1]), message.get("more_body", False)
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


async def result_for(request: Request, future: Future[Result]) -> Result:
    """Cancels the work if the client hangs up. The body has been read."""
    result = asyncio.wrap_future(future)
    hang_up = asyncio.ensure_future(request.receive())
    hang_up.add_done_callback(lambda _: result.cancel())
    try:
        return await result
    except asyncio.CancelledError:
        if hang_up.done():
            raise _hung_up() from None
        raise
    finally:
        hang_up.cancel()


def _hung_up() -> Refused:
    return Refused(CLIENT_CLOSED, "the client hung up")
