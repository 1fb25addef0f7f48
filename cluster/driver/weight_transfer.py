"""Sends an actor the weights that its board lacks, a few chunks at a time."""

from collections import deque
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from shoal.cluster.protocol.state import Seat
from shoal.graph.weights import Blob, chunks

# Under 1 MiB, a chunk travels inside its call, and takes no room in any object store.
CHUNK_BYTES = 960 << 10
CHUNKS_IN_FLIGHT = 4

Result = TypeVar("Result")
Calls = Generator[Future[Any], None, Result]
"""Calls to an actor, one after another. It yields each answer, and is resumed if that succeeds."""


def answer_to(reference: Any) -> Calls[Any]:
    yield (answer := reference.future())
    return answer.result()


class WeightTransfers:
    """Those of one network. Actors on one board share its cache, so they are served in turn."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, str], Future[None]] = {}  # by board and digest

    def send(self, seat: Seat, key: str, blobs: Mapping[str, Blob]) -> Calls[None]:
        """The actor keeps them until `key` is released."""
        places = [(seat.board, digest) for digest in blobs]
        while other := next(filter(None, map(self._running.get, places)), None):
            yield other
        self._running |= dict.fromkeys(places, ended := Future[None]())
        try:
            yield from _send(seat.actor, key, blobs) if blobs else ()
        finally:
            for place in places:
                del self._running[place]
            ended.set_result(None)


def _send(actor: Any, key: str, blobs: Mapping[str, Blob]) -> Calls[None]:
    sizes = {digest: blob.nbytes for digest, blob in blobs.items()}
    in_flight: deque[Future[None]] = deque()
    for digest in (yield from answer_to(actor.expect_weights.remote(key, sizes))):
        for number, chunk in enumerate(chunks(np.asarray(blobs[digest]), CHUNK_BYTES)):
            if len(in_flight) == CHUNKS_IN_FLIGHT:
                yield in_flight.popleft()
            written = actor.write_weights.remote(key, digest, number * CHUNK_BYTES, bytes(chunk))
            in_flight.append(written.future())
    yield from in_flight
