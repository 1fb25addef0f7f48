"""What the driver knows of a stream's state, so that any lane can carry the stream on.

A small state travels with each batch, and comes back with it. A large one stays on the lane's
actors, and comes back only now and then. The driver logs the inputs since that checkpoint, and
has them computed again if the lane is lost.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from shoal.backends.host.batch import BatchData, StreamTask
from shoal.backends.host.failures import Failure, FailureKind
from shoal.cluster.driver.model_loader import release
from shoal.cluster.protocol.state import Seat
from shoal.graph.ir import Array
from shoal.scheduler.dispatch.state import StreamOrder, WorkItem
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.cost_model import BATCH_BYTES
from shoal.scheduler.planning.stage_io import StageIO

SMALL_STATE = 64 << 10  # bytes: well within what Ray sends inside a call
# A checkpoint is due after so many seconds of computing for each byte of it. Gigabit Ethernet
# then spends a twentieth of the stream's time on checkpoints.
SECONDS_PER_BYTE = 20 / 117e6


class StreamState(StreamOrder):
    """It is used on the dispatch thread, with one batch in flight at most."""

    def __init__(self, key: str, state: Mapping[str, Array], feedback: Mapping[str, str]) -> None:
        super().__init__()
        self.checkpoint, self.feedback = dict(state), feedback
        self.log: list[WorkItem] = []
        self.failure: Failure | None = None  # why it cannot go on
        self._prefix, self._key, self._uploads = key, "", 0
        self._sizes = {name: array.nbytes for name, array in state.items()}
        self._holders: Sequence[Seat] = ()  # one for each stage of `lane`
        self._log_seconds, self._log_bytes = 0.0, 0

    def is_on(self, lane: Lane, seats: Sequence[Seat]) -> bool:
        """Whether these actors hold the present state."""
        same = self.lane and self.lane.planned == lane
        return bool(same) and [s.actor for s in seats] == [s.actor for s in self._holders]

    def tasks(
        self, seats: Sequence[Seat], ios: Sequence[StageIO], must_return: bool
    ) -> list[StreamTask]:
        """For the batch in flight. Its lane holds the present state, or else the log is empty."""
        assert self.batch
        lane = self.batch.lane
        is_there = self.is_on(lane.planned, seats)
        stays = is_there or (sum(self._sizes.values()) > SMALL_STATE and self._is_local(ios))
        if not is_there:
            self.release()
            self._uploads += 1
            self._key = f"{self._prefix}{self._uploads}/" if stays else ""
            if stays:
                self._holders = seats
                self.pin(lane)
        returns = must_return or not stays or self._is_due()
        parts = ({n: a for n, a in self.checkpoint.items() if n in io.inputs} for io in ios)
        return [
            StreamTask(self.feedback, self._key, None if is_there else p, returns) for p in parts
        ]

    def returned(
        self, data: BatchData, items: Sequence[WorkItem], task: StreamTask, stages: int
    ) -> None:
        """`items` are copies of the batch's, for the log. Postprocessing leaves the state alone."""
        failures = {at: f for at, f in data.failures.items() if f.stage < stages}
        is_gone = any(f.kind is FailureKind.STATE for f in failures.values())
        if is_gone or any(s.items != data.count - len(failures) for s in data.spans.values()):
            # An item that failed has gone into the state, so the batch's other results are void.
            skipped = Failure(FailureKind.SKIPPED, "its stream goes back to a checkpoint")
            data.failures = dict.fromkeys(range(data.count), skipped) | failures
            return self.release()
        self._sizes |= data.state_bytes
        if task.returns:
            self.checkpoint |= data.state
            self.take_log()
        else:
            computed = [item for at, item in enumerate(items) if at not in failures]
            self.log += computed
            self._log_bytes += sum(item.nbytes for item in computed)
            self._log_seconds += sum(span.compute for span in data.spans.values())
        return None

    def take_log(self) -> list[WorkItem]:
        log, self.log, self._log_seconds, self._log_bytes = self.log, [], 0.0, 0
        return log

    def release(self) -> None:
        """Frees the actors' copy, which is no longer wanted, or no longer known to be right."""
        for seat in self._holders:
            release(seat, self._key)
        self._holders = ()
        self.pin(None)

    def replayed(self, _: object, results: Sequence[Any], __: object) -> None:
        """Receives the results of logged items."""
        if failure := next((r for r in results if isinstance(r, Failure)), None):
            message = f"the stream's state was lost, and could not be rebuilt: {failure.message}"
            self.failure = self.failure or Failure(FailureKind.CLUSTER, message)

    def _is_local(self, ios: Sequence[StageIO]) -> bool:
        """Whether each output that is fed back is read only by the stage that makes it."""
        return all(
            name in io.outputs
            for name, target in self.feedback.items()
            for io in ios
            if target in io.inputs
        )

    def _is_due(self) -> bool:
        nbytes = sum(self._sizes[name] for name in self.feedback.values())
        is_log_full = self._log_bytes >= max(nbytes, BATCH_BYTES)
        return (
            nbytes <= SMALL_STATE or is_log_full or self._log_seconds >= nbytes * SECONDS_PER_BYTE
        )
