"""Holds an actor's batches back while another driver has more urgent ones.

A driver orders its own batches. Only the actor sees those of several.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from shoal.backends.host.batch import BatchData

MAX_WAIT = 1.0  # so that no driver starves
MAX_GAP = 0.05  # between a driver's batches, within which it still counts as busy


class DriverPriorities:
    def __init__(self) -> None:
        # Both by driver and priority.
        self._running = Counter[tuple[str, int]]()
        self._busy_until: dict[tuple[str, int], float] = {}
        self._lock = threading.Condition()

    @contextmanager
    def turn(self, driver: str, priority: int, batch: BatchData) -> Iterator[None]:
        """The time that the batch waits is taken from its deadlines."""
        key, arrived = (driver, priority), monotonic()
        with self._lock:
            self._running[key] += 1
            while (wait := min(self._free_at(*key), arrived + MAX_WAIT) - monotonic()) > 0:
                self._lock.wait(min(wait, MAX_GAP))
        began = monotonic()
        batch.seconds_left = {at: s - (began - arrived) for at, s in batch.seconds_left.items()}
        try:
            yield
        finally:
            with self._lock:
                now = monotonic()
                self._running -= Counter([key])
                self._busy_until = {k: t for k, t in self._busy_until.items() if t > now}
                self._busy_until[key] = now + min(now - began, MAX_GAP)
                self._lock.notify_all()

    def _free_at(self, driver: str, priority: int) -> float:
        busy = self._busy_until | dict.fromkeys(self._running, math.inf)
        ends = (end for (other, p), end in busy.items() if other != driver and p > priority)
        return max(ends, default=0.0)
