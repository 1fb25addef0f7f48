"""Triton's sequences, for a stateful model: each is a stream, so that no two share state."""

from concurrent.futures import Future
from http import HTTPStatus
from time import monotonic

from shoal.api.items import Outputs
from shoal.api.remote import PreparedNetwork, RemoteStream
from shoal.graph.errors import InputError
from shoal.serve.errors import Refused
from shoal.serve.messages import RequestParameters
from shoal.serve.metadata import SEQUENCE_IDLE_SECONDS

MAX_SEQUENCES = 1024


class Sequence:
    def __init__(self, stream: RemoteStream) -> None:
        self.stream = stream
        self._pending: set[Future[Outputs]] = set()
        self._has_failed = False
        self._used = monotonic()

    @property
    def is_over(self) -> bool:
        """After a failure, its client cannot know whether that request changed the state."""
        is_idle = not self._pending and monotonic() - self._used > SEQUENCE_IDLE_SECONDS
        return self._has_failed or is_idle

    def add(self, future: Future[Outputs]) -> None:
        self._pending.add(future)
        Future.add_done_callback(future, self._ended)  # at once, before its client is answered

    def _ended(self, future: Future[Outputs]) -> None:
        if future.cancelled() or future.exception():
            self._has_failed = True
        self._used = monotonic()
        self._pending.discard(future)


class Sequences:
    def __init__(self, network: PreparedNetwork) -> None:
        self._network = network
        self._open: dict[int | str, Sequence] = {}

    def submit(self, inputs: Outputs, asked: RequestParameters) -> Future[Outputs]:
        """A request that is refused here leaves its sequence as it was."""
        if not (id := asked.sequence_id):
            raise InputError(
                "the model keeps state between calls, so a request needs the parameter "
                "sequence_id, and the first of a sequence needs sequence_start"
            )
        sequence = self._start(id) if asked.sequence_start else self._find(id)
        future = sequence.stream.submit(inputs, asked.level, asked.deadline)
        sequence.add(future)
        self._open[id] = sequence
        if asked.sequence_end:
            self._close(id)
        return future

    def _start(self, id: int | str) -> Sequence:
        for other in [other for other, sequence in self._open.items() if sequence.is_over]:
            self._close(other)
        if id in self._open:  # Triton would start it anew, under the client that has it
            raise Refused(HTTPStatus.CONFLICT, f"sequence {id!r} is open: choose another id")
        if len(self._open) >= MAX_SEQUENCES:
            raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, f"{MAX_SEQUENCES:,} sequences are open")
        return Sequence(self._network.stream())

    def _find(self, id: int | str) -> Sequence:
        if id in self._open and not self._open[id].is_over:
            return self._open[id]
        raise InputError(
            f"sequence {id!r} is not open: it needs sequence_start, and ends with sequence_end, "
            f"with a request that fails, or after {SEQUENCE_IDLE_SECONDS} s with none"
        )

    def _close(self, id: int | str) -> None:
        self._open.pop(id).stream.close()
