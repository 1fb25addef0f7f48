"""Bounds the requests that the server holds for a model, in number and in bytes."""

from http import HTTPStatus
from typing import Self

from shoal.serve.errors import Refused
from shoal.serve.options import ServeOptions

QUEUE_BYTES = 256 << 20  # or one body, if that may be larger


class Queue:
    """It only counts: the dispatcher keeps the order."""

    def __init__(self, options: ServeOptions) -> None:
        self.requests = self.nbytes = 0
        self.max_requests, self.max_body = options.max_queue, options.max_body_bytes
        self.max_bytes = max(QUEUE_BYTES, self.max_body)


class Slot:
    """One request's place in a queue, from its first byte until its answer is ready."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._nbytes = queue, 0
        self.max_body = queue.max_body

    def __enter__(self) -> Self:
        if self._queue.requests >= self._queue.max_requests:
            raise _full(f"{self._queue.requests:,} requests")
        self._queue.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.requests -= 1
        self._queue.nbytes -= self._nbytes

    def check(self, nbytes: int) -> None:
        """Refuses a request of this size, unless there is room for it now."""
        if nbytes > self.max_body:
            limit = f"the limit of {self.max_body / 2**20:g} MiB, which --max-body raises"
            raise Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the request is over {limit}")
        if self._queue.nbytes - self._nbytes + nbytes > self._queue.max_bytes:
            raise _full(f"{self._queue.nbytes / 2**20:,.0f} MiB")

    def hold(self, nbytes: int) -> None:
        """The request now has this size."""
        self.check(nbytes)
        self._queue.nbytes += nbytes - self._nbytes
        self._nbytes = nbytes


def _full(contents: str) -> Refused:
    return Refused(HTTPStatus.SERVICE_UNAVAILABLE, f"the queue is full, with {contents}")
