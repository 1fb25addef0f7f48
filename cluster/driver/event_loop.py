"""The driver's one thread of decisions. Whatever other threads want done, they post to it."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

LONGEST_TURN = 1024  # events, after which it steps even if more are waiting


class EventLoop:
    """Runs what is posted, and after each burst `step`, which says when to call it at the latest.

    Should either raise, `failed` is told, and the loop goes on.
    """

    def __init__(self, step: Callable[[float], float], failed: Callable[[Exception], None]) -> None:
        self._step, self._failed = step, failed
        self._events: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]]] = SimpleQueue()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._door = threading.Lock()
        self._is_open, self._is_stopped = True, False
        self._thread = threading.Thread(target=self._run, name="shoal-dispatch", daemon=True)
        self._thread.start()

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        self._events.put((function, arguments))

    def offer(self, function: Callable[..., object], *arguments: Any) -> bool:
        """Posts it and says so, unless it would never run."""
        with self._door:
            if self._is_open:
                self.post(function, *arguments)
            return self._is_open

    def when(self, reference: Any, function: Callable[..., None], *arguments: Any) -> None:
        """Posts `function(*arguments, future)` once the object's value, or its error, is here."""

        def arrived(future: Future[Any]) -> None:
            self.post(function, *arguments, future)

        reference.future().add_done_callback(arrived)

    def later(self, seconds: float, function: Callable[[], None]) -> None:
        """Only for the loop's own thread."""
        heapq.heappush(self._timers, (monotonic() + seconds, next(self._serials), function))

    def stop(self) -> None:
        """Returns when all that was posted before has run."""
        with self._door:
            self._is_open = False
        self.post(setattr, self, "_is_stopped", True)
        self._thread.join()

    def _run(self) -> None:
        due = math.inf
        while not self._is_stopped:
            try:
                self._run_events(min(due, self._timers[0][0]) if self._timers else due)
                while self._timers and self._timers[0][0] <= monotonic():
                    heapq.heappop(self._timers)[2]()
                due = self._step(monotonic())
            except Exception as error:
                due = math.inf
                self._failed(error)

    def _run_events(self, due: float) -> None:
        timeout = min(max(due - monotonic(), 0.0), threading.TIMEOUT_MAX)
        for turn in range(LONGEST_TURN):
            try:
                function, arguments = self._events.get(block=not turn, timeout=timeout)
            except Empty:
                return
            function(*arguments)
