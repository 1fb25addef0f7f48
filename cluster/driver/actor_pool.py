"""The cluster's backend actors, as one driver may use them."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.event_loop import EventLoop
from shoal.cluster.driver.link_probe import measured_link
from shoal.cluster.protocol.state import ClusterView, Crash, Hang, Seat, SeatState
from shoal.cluster.ray_runtime.errors import actor_id
from shoal.scheduler.planning.cost_model import Link

log = logging.getLogger(__name__)

SUSPEND_SECONDS = 1.0  # long enough for the controller to notice the actor's failure too


class ActorPool:
    """`view` is the controller's, except that an actor is not ready while it is suspended, or
    until the link to its board is measured. `changed` is called after each refresh.
    """

    def __init__(
        self, controller: ControllerClient, loop: EventLoop, changed: Callable[[], None]
    ) -> None:
        self.controller, self.loop = controller, loop
        self.view = controller.view
        self.links: dict[str, Link] = {}  # by board
        self._changed = changed
        self._suspended: set[Any] = set()
        self._failed: set[str] = (
            set()
        )  # ids of actors that failed a call, and were not reported yet
        self._unexplained: list[tuple[Seat, Callable[[Crash], None]]] = []
        self._probed: set[str] = set()
        self._prober = ThreadPoolExecutor(1)
        controller.changed = lambda: loop.post(self.refresh)
        controller.changed()

    def refresh(self) -> None:
        view = self.controller.view
        self._explain_crashes(view)
        self.links.update((b.name, Link()) for b in view.boards if b.node == self.controller.node)
        self.view = replace(view, seats=tuple(map(self._adjusted, view.seats)))
        self._changed()

    def suspend(self, seat: Seat) -> None:
        """Leaves an actor that failed a call out of all plans for a while."""

        def resume() -> None:
            self._suspended.discard(seat.actor)
            self.refresh()

        if seat.actor not in self._suspended:
            self._suspended.add(seat.actor)
            self._failed.add(actor_id(seat.actor))
            self.loop.later(SUSPEND_SECONDS, resume)
            self.refresh()

    def hang_of(self, seat: Seat) -> Hang | None:
        """If that is why the controller ended this actor."""
        hangs = (known.hang for known in self.controller.view.seats)
        return next((hang for hang in hangs if hang and hang.actor == actor_id(seat.actor)), None)

    def explain(self, seat: Seat, function: Callable[[Crash], None]) -> None:
        """Calls the function once the controller knows why this actor died, or never will."""
        self._unexplained.append((seat, function))
        self.loop.post(self.refresh)

    def close(self) -> None:
        self._prober.shutdown(cancel_futures=True)

    def _explain_crashes(self, view: ClusterView) -> None:
        for seat in view.seats:
            if seat.crash and seat.crash.is_out_of_memory and seat.crash.actor in self._failed:
                self._failed.remove(seat.crash.actor)
                log.warning("%s: %s", seat.name, seat.crash.reason)
        waiting, self._unexplained = self._unexplained, []
        for seat, function in waiting:
            if crash := _crash_in(view, seat):
                function(crash)
            else:
                self._unexplained.append((seat, function))

    def _adjusted(self, seat: Seat) -> Seat:
        if seat.state is not SeatState.READY:
            return seat
        if seat.actor in self._suspended:
            return replace(seat, state=SeatState.RESTARTING, reason="it does not answer")
        if seat.board not in self.links and seat.board not in self._probed:
            self._probed.add(seat.board)
            self._prober.submit(self._probe, seat)
        return seat if seat.board in self.links else replace(seat, state=SeatState.STARTING)

    def _probe(self, seat: Seat) -> None:
        link = Link()
        try:
            link = measured_link(seat)
        finally:  # or every `prepare` would wait for this board for ever
            self.loop.post(self.links.setdefault, seat.board, link)
            self.loop.post(self.refresh)


def _crash_in(view: ClusterView, dead: Seat) -> Crash | None:
    """None while the controller has yet to notice the death, or to find its cause."""
    actor = actor_id(dead.actor)
    for seat in view.seats:
        if (seat.name, seat.spec) != (dead.name, dead.spec):
            continue
        if seat.crash and seat.crash.actor == actor:
            return seat.crash
        if seat.actor == dead.actor or seat.state is SeatState.RESTARTING:
            return None
    return Crash(actor)
