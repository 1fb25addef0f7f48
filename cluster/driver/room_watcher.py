"""Asks again the actors that lacked the memory for a network, since others may free some."""

import math
from collections.abc import Mapping
from concurrent.futures import Future

from shoal.backends.host.advert import Room
from shoal.cluster.driver.event_loop import EventLoop, wake
from shoal.cluster.driver.model_loader import ModelLoader
from shoal.cluster.protocol.state import Seat
from shoal.scheduler.planning.memory import NoRoom
from shoal.scheduler.planning.reconciler import Reconciler

FIRST_SECONDS = 0.5  # a network that was closed just now may not have been freed yet
LATER_SECONDS = 3.0
GROWTH = 1.02  # of a room, that is worth a new plan


class RoomWatcher:
    """For one deployment. `seats` are its current ones."""

    def __init__(
        self,
        loader: ModelLoader,
        loop: EventLoop,
        seats: Mapping[str, Seat],
        reconciler: Reconciler,
    ) -> None:
        self._loader, self._loop, self._seats, self._reconciler = loader, loop, seats, reconciler
        self.has_asked_again = False
        self._due = math.inf
        self._answers: dict[str, tuple[Room, Future[Room]]] = {}  # by actor, with the room before

    @property
    def is_busy(self) -> bool:
        """Whether `step` is to be called on each turn of the loop."""
        return self._due < math.inf or bool(self._answers)

    def watch(self, now: float) -> None:
        """After each new plan."""
        is_short = isinstance(self._reconciler.error, NoRoom) or self._reconciler.short_of_room()
        if is_short and self._seats and not self.is_busy:
            seconds = LATER_SECONDS if self.has_asked_again else FIRST_SECONDS
            self._due = now + seconds
            self._loop.later(seconds, wake)

    def step(self, now: float) -> bool:
        """Returns whether a round of questions has ended."""
        if now >= self._due:
            self._due = math.inf
            for actor, room in self._reconciler.short_of_room().items():
                if seat := self._seats.get(actor):
                    self._answers[actor] = room, (answer := self._loader.room(seat).future())
                    self._loop.when(answer, wake)
        if self._due < math.inf or not all(answer.done() for _, answer in self._answers.values()):
            return False
        while self._answers:
            actor, (before, answer) = self._answers.popitem()
            room = before if answer.exception() else answer.result()
            if any(new > GROWTH * max(old, 0) for new, old in zip(room, before, strict=True)):
                self._reconciler.found_room(actor, room)
        self.has_asked_again = True
        return True
