"""The ways of sending items to a network, and the record of when each came back."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from shoal.scheduler.stats import Trip

Stream = Callable[[Iterable[Any]], Iterable[Any]]
Submit = Callable[[Any], Future[Any]]


class Clock(NamedTuple):
    now: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], None] = time.sleep


class Completion(NamedTuple):
    """Items that came back together."""

    at: float  # seconds from the start
    latency: float
    items: int = 1


@dataclass
class Traffic:
    """It repeats the items until it has sent `count`, or `seconds` have passed: at least one."""

    items: Sequence[Any]
    seconds: float = math.inf
    count: int | None = None
    clock: Clock = field(default_factory=Clock)

    def one_by_one(self, run: Callable[[Any], object]) -> list[Completion]:
        now, answers = self.clock.now, []
        start = now()
        for item in self._due(start):
            sent = now()
            run(item)
            done = now()
            answers.append(Completion(done - start, done - sent))
        return answers

    def in_batches(self, stream: Stream, recorder: "Recorder") -> list[Completion]:
        """Every item is there from the start, so latency counts from the sending of its batch."""
        now, answers = self.clock.now, []
        start = now()

        def record(trip: Trip) -> None:
            if trip.items:
                answers.append(Completion(now() - start, trip.returned - trip.sent, trip.items))

        recorder.listener = record
        for _ in stream(self._due(start)):
            pass
        recorder.listener = None
        return answers

    def peak_rate(self, stream: Stream) -> float:
        """Only the items each second, for which it needs no observer."""
        start = self.clock.now()
        return sum(1 for _ in stream(self._due(start))) / (self.clock.now() - start)

    def in_flight(self, submit: Submit, concurrency: int) -> list[Completion]:
        """Each answer makes room for one more request."""
        requests = _Requests(submit, concurrency, self.clock)
        for item in self._due(requests.start):
            requests.send(item)
        return requests.finish()

    def arriving(
        self, submit: Submit, arrivals: Iterable[float], most_out: int
    ) -> list[Completion]:
        """Latency counts from each arrival's time, even if its request had to be sent late."""
        requests = _Requests(submit, most_out, self.clock)
        for item, arrival in zip(self._due(requests.start), arrivals, strict=False):
            if arrival >= self.seconds:
                break
            due = requests.start + arrival
            if (early := due - self.clock.now()) > 0:
                self.clock.sleep(early)
            requests.send(item, due)
        return requests.finish()

    def _due(self, start: float) -> Iterator[Any]:
        now, until = self.clock.now, start + self.seconds
        for sent, item in enumerate(cycle(self.items), 1):
            yield item
            if sent == self.count or now() >= until:
                return


def poisson(rate: float, seed: int) -> Iterator[float]:
    """Times of arrival, from 0."""
    random, at = np.random.default_rng(seed), 0.0
    while True:
        yield at
        at += random.exponential(1 / rate)


class Recorder:
    """An observer of a network's batches that can be turned off."""

    listener: Callable[[Trip], None] | None = None

    def __call__(self, trip: Trip) -> None:
        if listener := self.listener:
            listener(trip)


class _Requests:
    """Those in flight. The first to fail ends the measurement."""

    def __init__(self, submit: Submit, most: int, clock: Clock) -> None:
        self._submit, self._most, self._now = submit, most, clock.now
        self._room = threading.Semaphore(most)
        self._answers: list[Completion] = []
        self._error: BaseException | None = None
        self.start = clock.now()

    def send(self, item: Any, due: float | None = None) -> None:
        self._wait_for_room()
        since = self._now() if due is None else due
        self._submit(item).add_done_callback(partial(self._answered, since))

    def finish(self) -> list[Completion]:
        for _ in range(self._most):
            self._wait_for_room()
        return self._answers

    def _wait_for_room(self) -> None:
        self._room.acquire()
        if self._error:
            raise self._error

    def _answered(self, since: float, request: Future[Any]) -> None:
        done = self._now()
        if not request.cancelled() and (error := request.exception()):
            self._error = error
        self._answers.append(Completion(done - self.start, done - since))
        self._room.release()
