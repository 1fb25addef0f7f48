"""Tells the scheduler what happens on Ray, and carries out its instructions.

An exception here fails the smallest thing that it can: an item, a batch or a network.
"""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from time import thread_time
from typing import Any, cast

from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.cluster.driver.actor_pool import ActorPool
from shoal.cluster.driver.batch_call import BatchCall
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.driver.event_loop import EventLoop
from shoal.cluster.driver.remote_queue import RemoteQueue, Role
from shoal.cluster.driver.stream_state import StreamState
from shoal.cluster.protocol.state import Crash
from shoal.cluster.ray_runtime.errors import (
    actor_id,
    cause_of,
    failed_actor,
    is_crash,
    is_object_lost,
    is_store_full,
)
from shoal.graph.errors import ClusterError
from shoal.scheduler.dispatch.dispatcher import (
    Deliver,
    Dispatcher,
    FailItem,
    Instruction,
    Reroute,
    Send,
)
from shoal.scheduler.dispatch.state import Batch, WorkItem
from shoal.scheduler.plan import Stage

log = logging.getLogger(__name__)

SENDING_SHARE = 1 / 3  # of what a call costs the driver: the rest is mostly on Ray's threads
FULL_STORE_SECONDS = 60.0  # before such a board is tried again
GRACE_SECONDS = 2.0  # for Ray to report how a batch ended, once one of its actors is gone


class DispatchThread:
    """Other threads call only `close`. All else is posted to `loop`."""

    def __init__(self, controller: ControllerClient, lane_timeout: float, loop: EventLoop) -> None:
        self.controller, self.loop = controller, loop
        self.dispatcher = Dispatcher(lane_timeout)
        self.actors = ActorPool(controller, loop, self._view_changed)
        self._deployments: list[Deployment] = []
        self._calls: dict[Batch, BatchCall] = {}
        self._crashed: set[Batch] = set()  # lost, once the cause is known
        self._error: ClusterError | None = None  # why it takes no more networks
        loop.start(self._step, self._recover)

    def add(self, deployment: Deployment) -> None:
        self._deployments.append(deployment)
        if self._error:
            deployment.close(self._error)
        else:
            deployment.view_changed()

    def submit(self, queue: RemoteQueue, items: Sequence[WorkItem]) -> None:
        """Items that have ended already are those that could not be read."""
        live = [item for item in items if not item.ended]
        queue.deployment.stats.failed += len(items) - len(live)
        self.dispatcher.submit(queue, live)
        queue.deployment.fail_if_closed()

    def close(self) -> None:
        self.loop.post(self._close_all, ClusterError("the runtime is closed"))
        self.loop.stop()
        self.actors.close()

    def _view_changed(self) -> None:
        if self.controller.error and self.controller.has_ended:
            self._close_all(self.controller.error)
        for deployment in self._deployments:
            deployment.view_changed()
        alive = {seat.actor for seat in self.controller.view.seats}
        calls = self._calls.items()
        if orphans := [b for b, call in calls if any(s.actor not in alive for s in call.seats)]:
            self.loop.later(GRACE_SECONDS, lambda: self._give_up(orphans))

    def _step(self, now: float) -> float:
        for deployment in self._deployments:
            deployment.step(now)
        self._deployments = [d for d in self._deployments if not d.closed_by]
        self._execute(self.dispatcher.step(now))
        return self.dispatcher.next_step

    def _execute(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Send(batch):
                    self._send(batch)
                case Deliver(batch, positions):
                    self._deliver(batch, positions)
                case Reroute():
                    self.loop.post(self._reroute, instruction)
                case FailItem(RemoteQueue() as queue, item, failure):
                    if queue.options.role is Role.ITEMS:
                        queue.deployment.stats.failed += failure.kind is not FailureKind.CANCELLED
                    queue.options.receiver([item], [failure], None)

    def _send(self, batch: Batch) -> None:
        start, queue = thread_time(), cast(RemoteQueue, batch.queue)
        try:
            if (stream := queue.options.stream) and not _can_be_sent(batch, queue, stream):
                self.loop.post(self._settle_unsent, batch, queue, stream)
                return
            self._calls[batch] = call = BatchCall(batch, queue)
            self.loop.when(call.reference.future(), self._returned, batch)
        except Exception as error:
            self._abort(batch, error)
            return
        if len(batch.items) == 1:
            cost = (thread_time() - start) / SENDING_SHARE / len(call.stages)
            self.dispatcher.call_seconds += 0.1 * (cost - self.dispatcher.call_seconds)

    def _settle_unsent(self, batch: Batch, queue: RemoteQueue, stream: StreamState) -> None:
        if batch not in self.dispatcher.in_flight:
            return
        role, items = queue.options.role, [item for item in batch.items if not item.ended]
        if role is Role.CLOSE:
            self.dispatcher.discard(items)
            stream.release()
        elif stream.failure:
            for item in items:
                self.dispatcher.fail(queue, item, stream.failure)
        elif stream.log:
            stream.release()
            stream.prepend(log := stream.take_log())
            queue.network.reissued += len(log)
            self.submit(queue.for_replay(stream), log)
        elif items:
            self.dispatcher.discard(items)
            queue.options.receiver(items, [dict(stream.checkpoint)], None)
        self.dispatcher.lost(batch, self.loop.now())

    def _returned(self, batch: Batch, answer: Future[Any]) -> None:
        if batch not in self.dispatcher.in_flight:
            return
        try:
            if (error := answer.exception()) is None:
                self._accept(batch, self._calls[batch], answer)
            elif is_store_full(error):
                self._set_aside(batch, -1, cause_of(error), FULL_STORE_SECONDS)
            else:
                self._failed(batch, error)
        except Exception as error:
            self._abort(batch, error)

    def _accept(self, batch: Batch, call: BatchCall, answer: Future[Any]) -> None:
        call.returned(answer.result())
        reconciler, data = call.queue.deployment.reconciler, call.data
        if trouble := next(
            (f for f in data.failures.values() if f.kind is FailureKind.BOARD), None
        ):
            self._set_aside(batch, min(trouble.stage, len(call.stages) - 1), trouble.message)
            return
        if reconciler.should_retry(call.stages, data.failures):
            self._lose(batch)
            return
        call.advance_stream()
        if (stream := call.queue.options.stream) and call.queue.options.role is Role.READ:
            del self._calls[batch]
            self._settle_unsent(batch, call.queue, stream)
            return
        if not data.failures:
            for at, (stage, span) in enumerate(zip(call.stages, call.trip.spans, strict=True)):
                if span.items:  # items with parts may have none
                    reconciler.measured(
                        stage, span.compute, span.items, data.cpu_seconds[at], span.hooks
                    )
            computing = max(span.compute for span in call.trip.spans) / len(batch.items)
            batch.lane.device_seconds = computing if call.queue.options.preprocess else math.inf
        if batch.lane.first_checked is not None:
            batch.result_bytes = data.nbytes
        checked = sum(data.check_seconds.values()) if data.check_seconds else None
        self.dispatcher.returned(batch, data.failures, self.loop.now(), call.trip.transfer, checked)

    def _set_aside(self, batch: Batch, stage: int, trouble: str, seconds: float = math.inf) -> None:
        """The batch goes to another board. With none left its items fail, but not as bad items."""
        call = self._calls[batch]
        board = call.seats[stage].board
        if not call.queue.deployment.set_aside(board, trouble, seconds):
            failure = Failure(FailureKind.CLUSTER, f"no board can run it; {board}: {trouble}")
            for item in batch.items:
                self.dispatcher.fail(batch.queue, item, failure)
        self._lose(batch)

    def _failed(self, batch: Batch, error: BaseException) -> None:
        """Suspends the actor that failed, and loses the batch."""
        call, failed = self._calls[batch], failed_actor(error)
        if not failed:
            return self._lose(batch, None if is_object_lost(error) else cause_of(error))
        for stage, seat in zip(call.stages, call.seats, strict=True):
            if failed != actor_id(seat.actor):
                continue
            self.actors.suspend(seat)
            if not is_crash(error):
                break
            if not batch.is_alone:  # nothing is blamed yet, so the cause does not matter
                return self._lose(batch, cause_of(error))
            if hang := self.actors.hang_of(seat):
                return self._blame(batch, stage, "failed", hang.reason)
            self._crashed.add(batch)
            return self.actors.explain(seat, partial(self._explained, batch, stage))
        return self._lose(batch)

    def _explained(self, batch: Batch, stage: Stage, crash: Crash) -> None:
        self._crashed.discard(batch)
        if batch not in self.dispatcher.in_flight:
            return
        if crash.is_out_of_memory:  # another backend would have no more of it
            self._lose(batch, f"{stage.backend} failed on it: {crash.reason}")
        else:
            self._blame(batch, stage, "crashed", crash.reason)

    def _blame(self, batch: Batch, stage: Stage, verb: str, cause: str) -> None:
        """Holds a lone item's failure against either the backend or the item."""
        is_backend = self._calls[batch].queue.deployment.crashed(stage, cause)
        self._lose(batch, None if is_backend else f"{stage.backend} {verb} on it: {cause}")

    def _deliver(self, batch: Batch, positions: Sequence[int]) -> None:
        call, items = self._calls.pop(batch), [batch.items[at] for at in positions]
        deployment = call.queue.deployment
        try:
            results = call.results(positions)
            count = len(items) if call.queue.options.role is Role.ITEMS else 0
            deployment.delivered(call.trip, call.stages, count)
        except BaseException as error:  # an observer may even raise SystemExit
            results = [self._failure(error)] * len(items)
        call.queue.options.receiver(items, results, call.trip)

    def _reroute(self, instruction: Reroute, _: object = None) -> None:
        """Hands an item whose shape a stage refused to a plan without that stage."""
        queue, (_, item, stage, failure) = cast(RemoteQueue, instruction.queue), instruction
        if item.ended:
            return
        try:
            fallback = queue.deployment.without(stage, failure.message)
        except Exception as error:
            self.dispatcher.fail(queue, item, self._failure(error))
            return
        if not fallback.ready.done():
            self.loop.when(fallback.ready, self._reroute, instruction)
        elif fallback.has_no_plan:
            self.dispatcher.fail(queue, item, failure)
        else:
            self.submit(queue.on(fallback), [item])

    def _give_up(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            if batch in self.dispatcher.in_flight and batch not in self._crashed:
                self._lose(batch)

    def _lose(self, batch: Batch, crash: str | None = None) -> None:
        self._calls.pop(batch, None)
        if isinstance(batch.queue.stream, StreamState):
            batch.queue.stream.release()
        self.dispatcher.lost(batch, self.loop.now(), crash)

    def _abort(self, batch: Batch, error: BaseException) -> None:
        failure = self._failure(error)
        for item in batch.items:
            self.dispatcher.fail(batch.queue, item, failure)
        if batch in self.dispatcher.in_flight:
            self._lose(batch)

    def _failure(self, error: BaseException) -> Failure:
        if not self.controller.is_connected():
            return Failure(FailureKind.CLUSTER, str(self.controller.error))
        log.error("a batch failed on the driver", exc_info=error)
        return Failure(FailureKind.ITEM, f"its batch failed on the driver: {describe(error)}")

    def _recover(self, error: BaseException) -> None:
        """The scheduler's own state may be damaged. All networks fail, and later ones work."""
        log.error("the dispatch thread failed", exc_info=error)
        for deployment in self._deployments:
            deployment.close(ClusterError(f"dispatch failed: {describe(error)}"))
        self._execute([i for i in self.dispatcher.reset() if not isinstance(i, Send)])
        self._calls.clear()

    def _close_all(self, error: ClusterError) -> None:
        self._error = self._error or error
        for deployment in self._deployments:
            deployment.close(self._error)


def _can_be_sent(batch: Batch, queue: RemoteQueue, stream: StreamState) -> bool:
    """Whether a stream's batch needs its lane, and finds the state there or in the checkpoint."""
    if stream.failure or queue.options.role is Role.CLOSE:
        return False
    if not stream.log:
        return queue.options.role is not Role.READ
    lane = batch.lane.planned
    return stream.is_on(lane, [queue.deployment.seats[stage.actor] for stage in lane.stages])
