"""The cluster's backend actors, as one driver may use them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.event_loop import EventLoop
from shoal.cluster.driver.link_probe import measured_link
from shoal.cluster.protocol.state import Hang, Seat, SeatState
from shoal.cluster.ray_runtime.errors import actor_id
from shoal.scheduler.planning.cost_model import Link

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
        self._probed: set[str] = set()
        self._prober = ThreadPoolExecutor(1)
        controller.changed = lambda: loop.post(self.refresh)
        controller.changed()

    def refresh(self) -> None:
        view = self.controller.view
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
            self.loop.later(SUSPEND_SECONDS, resume)
            self.refresh()

    def hang_of(self, seat: Seat) -> Hang | None:
        """If that is why the controller ended this actor."""
        hangs = (known.hang for known in self.controller.view.seats)
        return next((hang for hang in hangs if hang and hang.actor == actor_id(seat.actor)), None)

    def close(self) -> None:
        self._prober.shutdown(cancel_futures=True)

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
