"""Orders the loads of a stage, so that boards of one kind compile it once between them.

A board that lacks the code is sent another's, or waits for one that may soon have it, or else
compiles. Each then loads in the usual way, so a transfer that fails costs only time.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from shoal.cluster.driver.event_loop import EventLoop, wake
from shoal.cluster.driver.model_loader import ModelLoader
from shoal.cluster.protocol.state import Seat
from shoal.scheduler.plan import Stage


class Phase(Enum):
    CHECKING = auto()  # its cache
    WAITING = auto()  # for another board
    RECEIVING = auto()
    LOADING = auto()  # which compiles, unless the code is cached
    DONE = auto()


# The longest that a board is kept waiting by another board's call.
WAIT_SECONDS = {Phase.CHECKING: 5.0, Phase.RECEIVING: 30.0, Phase.LOADING: 60.0}

Key = tuple[str, tuple[int, ...]]
"""A kind of code, and a stage's nodes."""


@dataclass
class _Request:
    seat: Seat
    stage: Stage
    phase: Phase = Phase.WAITING
    answer: Future[Any] = field(default_factory=Future)
    deadline: float = 0.0


class CodeSharing:
    """For one deployment. `seats` are its current ones, and `load` has an actor load a stage."""

    def __init__(
        self,
        loader: ModelLoader,
        loop: EventLoop,
        seats: Mapping[str, Seat],
        load: Callable[[Seat, Stage], Future[Any]],
    ) -> None:
        self._loader, self._loop, self._seats, self._load = loader, loop, seats, load
        self._requests: dict[Key, dict[str, _Request]] = defaultdict(dict)  # by actor
        self._holders: dict[Key, list[Seat]] = defaultdict(list)  # that have it, the latest last

    @property
    def is_busy(self) -> bool:
        """Whether `step` is to be called on each turn of the loop."""
        return bool(self._requests)

    def load(self, stage: Stage) -> None:
        seat = self._seats[stage.actor]
        if (kind := _kind(seat)) is None:
            self._load(seat, stage)
            return
        request = self._requests[kind, stage.nodes][seat.name] = _Request(seat, stage)
        if any(_kind(other) == kind for other in self._seats.values() if other is not seat):
            self._begin(request, Phase.CHECKING, self._loader.lacks_code(seat, stage).future())

    def step(self, now: float) -> None:
        for key, requests in list(self._requests.items()):
            holders = self._holders[key]
            for name, request in list(requests.items()):
                if self._is_current(request.seat):
                    self._advance(request, holders, now)
                if request.phase is Phase.DONE or not self._is_current(request.seat):
                    del requests[name]
            self._serve_waiting(list(requests.values()), holders, now)
            if not requests:
                del self._requests[key]

    def _advance(self, request: _Request, holders: list[Seat], now: float) -> None:
        answer = request.answer
        match request.phase:
            case Phase.CHECKING if answer.done():
                if answer.exception():  # the load meets the same error, and reports it
                    self._start_load(request)
                elif answer.result():
                    request.phase = Phase.WAITING
                else:
                    holders.append(request.seat)
                    self._start_load(request)
            case Phase.RECEIVING if answer.done() or now >= request.deadline:
                self._start_load(request)
            case Phase.LOADING if answer.done():
                request.phase = Phase.DONE
                if not answer.exception():
                    holders.append(request.seat)

    def _serve_waiting(self, requests: list[_Request], holders: list[Seat], now: float) -> None:
        waiting = [request for request in requests if request.phase is Phase.WAITING]
        if not waiting:
            return
        lacking = {request.seat.name for request in waiting}
        holders[:] = [s for s in holders if self._is_current(s) and s.name not in lacking]
        if holders:
            code = self._loader.read_code(holders[-1], waiting[0].stage)
            for request in waiting:
                written = request.seat.actor.write_code.remote(code)
                self._begin(request, Phase.RECEIVING, written.future())
        elif all(r.phase is Phase.WAITING or now >= r.deadline for r in requests):
            self._start_load(waiting[0])

    def _start_load(self, request: _Request) -> None:
        self._begin(request, Phase.LOADING, self._load(request.seat, request.stage))

    def _begin(self, request: _Request, phase: Phase, answer: Future[Any]) -> None:
        request.phase, request.answer = phase, answer
        request.deadline = self._loop.now() + WAIT_SECONDS[phase]
        self._loop.when(answer, wake)
        self._loop.later(WAIT_SECONDS[phase], wake)

    def _is_current(self, seat: Seat) -> bool:
        return self._seats.get(seat.name) is seat


def _kind(seat: Seat) -> str | None:
    return seat.advert.code_kind if seat.advert else None
