"""Times an actor's calls into its backend, and answers its supervisor's heartbeat calls."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, sleep
from typing import NamedTuple

from shoal.backends.host.resources import oom_kills

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 15.0  # from a built-in backend, whose native code never holds the GIL
QUIET_SECONDS = 0.3  # with no batch for so long, the drivers know that it is draining


class Heartbeat(NamedTuple):
    has_worked: bool = False  # whether it has had a good batch
    timeout: float = SILENCE_SECONDS  # for the next, which a call that holds the GIL delays
    task: str = ""  # the call in progress that has that limit
    has_hung: bool = False
    loss: str = ""  # why the device is gone
    oom_kills: int = 0  # on its board so far


class _Call(NamedTuple):
    task: str
    began: float


class Watchdog:
    def __init__(self) -> None:
        self.limits: Mapping[str, float] = {}  # seconds, by the tasks of `Device`
        self.loss = ""
        self._has_worked = False
        self._batches = 0
        self._last_batch = 0.0
        self._calls: dict[int, _Call] = {}  # by thread
        self._condition = threading.Condition()
        # Events that cannot wait for the next heartbeat: those so far, those sent, those received.
        self._events = self._sent = self._received = 0

    def heartbeat(self) -> Heartbeat:
        """Returns each second, or at once after an event."""
        with self._condition:
            self._received = self._sent
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._events > self._sent, HEARTBEAT_SECONDS)
            self._sent = self._events
        calls, limits, now = list(self._calls.values()), self.limits, monotonic()
        hung = [task for task, began in calls if now - began > limits.get(task, math.inf)]
        task = max(hung or [call.task for call in calls], key=self._limit, default="")
        timeout = self._limit(task or "run")
        if not hung:  # a run may begin before the next heartbeat
            timeout = max(timeout, self._limit("run"))
        return Heartbeat(self._has_worked, timeout, task, bool(hung), self.loss, oom_kills())

    @contextmanager
    def watch(self, task: str) -> Iterator[None]:
        """Times a call into the backend. A run that compiles for a new shape is timed anew."""
        thread = threading.get_ident()
        outer = self._calls.get(thread)
        self._calls[thread] = _Call(task, monotonic())
        if task == "compile":
            self._signal(wait=True)
        try:
            yield
        finally:
            del self._calls[thread]
            if outer:
                self._calls[thread] = _Call(outer.task, monotonic())
            if task == "compile":
                self._signal()

    @contextmanager
    def batch(self) -> Iterator[None]:
        with self._condition:
            self._batches += 1
        try:
            yield
        finally:
            with self._condition:
                self._batches -= 1
                self._last_batch = monotonic()

    def worked(self) -> None:
        if not self._has_worked:
            self._has_worked = True
            self._signal()

    def lost(self, reason: str) -> None:
        self.loss = reason
        self._signal()

    def wait_until_quiet(self) -> None:
        self._last_batch = monotonic()
        while self._batches or monotonic() - self._last_batch < QUIET_SECONDS:
            sleep(QUIET_SECONDS / 4)

    def _limit(self, task: str) -> float:
        return self.limits.get(task, SILENCE_SECONDS)

    def _signal(self, wait: bool = False) -> None:
        """With `wait`, until the supervisor has it: the next call may hold the GIL for long."""
        with self._condition:
            self._events = event = self._events + 1
            self._condition.notify_all()
            self._condition.wait_for(lambda: not wait or self._received >= event, HEARTBEAT_SECONDS)
