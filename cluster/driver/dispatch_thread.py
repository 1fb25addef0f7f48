"""The dispatch shell: it tells the pure scheduler what happens on Ray, and does what that says."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from time import monotonic, thread_time
from typing import Any, cast

import ray

from shoal.backends.failures import Blame, Failure, describe
from shoal.cluster.driver.batch_call import BatchCall, ItemStream
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.driver.event_loop import EventLoop
from shoal.cluster.driver.link_probe import measured_link
from shoal.cluster.protocol.state import Seat, SeatState
from shoal.cluster.ray_runtime.errors import cause_of, culprit, is_crash, is_loss
from shoal.graph.errors import ClusterError
from shoal.scheduler.dispatch.dispatcher import Deliver, Dispatcher, FailItem, Send
from shoal.scheduler.dispatch.state import Batch, WorkItem
from shoal.scheduler.planning.cost_model import Link

log = logging.getLogger(__name__)

BENCH_SECONDS = 1.0  # an actor that fails a call is left alone, until the roster has caught up
SENDING_SHARE = 1 / 3  # of what a call costs the driver: the rest is mostly on Ray's threads
GRACE_SECONDS = 2.0  # for Ray to say how a batch ended, once one of its actors is gone


class DispatchThread:
    """Only `close` may be called from outside. All else is posted to `loop`."""

    def __init__(self, controller: ControllerClient, lane_timeout: float) -> None:
        self.controller = controller
        self.dispatcher = Dispatcher(lane_timeout)
        self.links: dict[str, Link] = {}
        self._view = controller.view
        self._node = ray.get_runtime_context().get_node_id()
        self._deployments: dict[Deployment, None] = {}
        self._flights: dict[Batch, BatchCall] = {}
        self._benched: set[Any] = set()
        self._probed: set[str] = set()
        self._prober = ThreadPoolExecutor(1)
        self._error: ClusterError | None = None
        self.loop = EventLoop(self._step, self._break)
        controller.changed = lambda: self.loop.post(self._follow)
        controller.changed()

    def add(self, deployment: Deployment) -> None:
        self._deployments[deployment] = None
        if self._error:
            self.remove(deployment, self._error)
        else:
            deployment.follow(self._view)

    def remove(self, deployment: Deployment, error: ClusterError) -> None:
        """Fails what it has not finished, and frees it on the boards."""
        if deployment in self._deployments:
            del self._deployments[deployment]
            self.dispatcher.fail_network(deployment.network, Failure(Blame.CLUSTER, str(error)))
            self.dispatcher.set_lanes(deployment.network, ())
            deployment.close()
            if not deployment.ready.done():
                deployment.ready.set_exception(error)

    def submit(self, stream: ItemStream, tickets: Sequence[WorkItem]) -> None:
        """Tickets that have ended already are those whose items could not be read."""
        live = [ticket for ticket in tickets if not ticket.ended]
        stream.deployment.tally.failed += len(tickets) - len(live)
        if stream.deployment in self._deployments:
            self.dispatcher.submit(stream, live)
        else:
            failure = Failure(Blame.CLUSTER, str(self._error or "the network is closed"))
            stream.settle(live, [failure] * len(live), None)

    def flights(self, deployment: Deployment) -> Iterator[Batch]:
        return (batch for batch in self._flights if batch.queue.network is deployment.network)

    def resize_window(self, deployment: Deployment) -> None:
        deployment.window = self.dispatcher.window(deployment.network, monotonic())

    def bench(self, seat: Seat) -> None:
        def recall() -> None:
            self._benched.discard(seat.actor)
            self._follow()

        if seat.actor not in self._benched:
            self._benched.add(seat.actor)
            self.loop.later(BENCH_SECONDS, recall)
            self._follow()

    def close(self) -> None:
        self.loop.post(self._end, ClusterError("the runtime is closed"))
        self.loop.stop()
        self._prober.shutdown(cancel_futures=True)

    def _follow(self) -> None:
        if self.controller.error:
            return self._end(self.controller.error)
        view = self.controller.view
        self.links.update((b.name, Link()) for b in view.boards if b.node == self._node)
        self._view = replace(view, seats=tuple(map(self._as_it_serves, view.seats)))
        for deployment in self._deployments:
            deployment.follow(self._view)
        alive = {seat.actor for seat in view.seats}
        stranded = [
            b for b, f in self._flights.items() if any(s.actor not in alive for s in f.seats)
        ]
        return self.loop.later(GRACE_SECONDS, lambda: self._give_up(stranded)) if stranded else None

    def _as_it_serves(self, seat: Seat) -> Seat:
        if seat.state is not SeatState.READY:
            return seat
        if seat.actor in self._benched:
            return replace(seat, state=SeatState.RESTARTING, reason="it does not answer")
        if seat.board not in self.links and seat.board not in self._probed:
            self._probed.add(seat.board)
            self._prober.submit(self._probe, seat)
        return seat if seat.board in self.links else replace(seat, state=SeatState.STARTING)

    def _probe(self, seat: Seat) -> None:
        self.loop.post(self.links.setdefault, seat.board, measured_link(seat))
        self.loop.post(self._follow)

    def _step(self, now: float) -> float:
        for deployment in self._deployments:
            deployment.step(now)
        for instruction in self.dispatcher.step(now):
            match instruction:
                case Send(batch):
                    self._send(batch)
                case Deliver(batch, positions):
                    self._deliver(batch, self._flights.pop(batch), positions)
                case FailItem(ItemStream() as stream, ticket, failure):
                    stream.deployment.tally.failed += 1
                    stream.settle([ticket], [failure], None)
        return self.dispatcher.next_step

    def _send(self, batch: Batch) -> None:
        start = thread_time()
        self._flights[batch] = flight = BatchCall(batch, cast(ItemStream, batch.queue))
        self.loop.when(flight.reference, self._landed, batch)
        if len(batch.items) == 1:
            cost = (thread_time() - start) / SENDING_SHARE / len(flight.stages)
            self.dispatcher.call_seconds += 0.1 * (cost - self.dispatcher.call_seconds)

    def _landed(self, batch: Batch, answer: Future[Any]) -> None:
        if batch not in self.dispatcher.in_flight:
            return
        flight = self._flights[batch]
        if error := answer.exception():
            self._mishap(batch, flight, error)
            return
        flight.land(answer.result())
        reconciler, failures = flight.stream.deployment.reconciler, flight.parcel.failures
        fault = next((f for f in failures.values() if f.blame is Blame.BACKEND), None)
        if fault and reconciler.doubt(flight.stages[fault.stage], fault.message):
            self._lose(batch)
            return
        for at, (stage, span) in enumerate(zip(flight.stages, flight.trip.spans, strict=True)):
            if span.items and not failures:
                hooks = flight.parcel.hook_seconds.get(at, 0.0)
                reconciler.measured(stage, span.compute, span.items, hooks)
        self.dispatcher.returned(batch, failures, monotonic(), flight.trip.transfer)

    def _deliver(self, batch: Batch, flight: BatchCall, positions: Sequence[int]) -> None:
        deployment = flight.stream.deployment
        deployment.tally.add(flight.trip, len(positions))
        for stage in flight.stages:
            deployment.tally.nodes[stage.board, stage.backend].update(stage.nodes)
        deployment.tally.reissued = deployment.network.reissued
        self.resize_window(deployment)
        for observer in deployment.observers:
            observer(flight.trip._replace(items=len(positions)))  # a copy may have won the rest
        tickets = [batch.items[at] for at in positions]
        flight.stream.settle(tickets, flight.results(positions), flight.trip)

    def _mishap(self, batch: Batch, flight: BatchCall, error: BaseException) -> None:
        actor_id, crash = culprit(error), None
        for stage, seat in zip(flight.stages, flight.seats, strict=True):
            if actor_id == seat.actor._actor_id.hex():
                self.bench(seat)
                if is_crash(error):
                    crash = f"{seat.backend} crashed on it"
                    if batch.is_alone and flight.stream.deployment.crashed(stage, cause_of(error)):
                        crash = None
                break
        if not actor_id and not is_loss(error):
            crash = cause_of(error)
        self._lose(batch, crash)

    def _give_up(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            if batch in self.dispatcher.in_flight:
                self._lose(batch)

    def _lose(self, batch: Batch, crash: str | None = None) -> None:
        del self._flights[batch]
        self.dispatcher.lost(batch, monotonic(), crash)

    def _break(self, error: Exception) -> None:
        """Better that all work fails, than that any waits for ever."""
        if self._error:
            return
        if ray.is_initialized():
            log.error("the dispatch thread failed", exc_info=error)
            self.loop.post(self._end, ClusterError(f"dispatch failed: {describe(error)}"))
        else:
            self.loop.post(self._end, ClusterError("Ray was shut down"))

    def _end(self, error: ClusterError) -> None:
        self._error = self._error or error
        for deployment in list(self._deployments):
            self.remove(deployment, self._error)
