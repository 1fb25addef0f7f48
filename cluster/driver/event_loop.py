"""The event loop of the dispatch thread. Other threads post work to it."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

MAX_EVENTS = 1024  # in one turn, after which it steps even if more are waiting

Step = Callable[[float], float]
"""Takes the time, and returns the latest time at which to call it again."""


class EventLoop:
    """Each turn runs the posted events, the timers that are due, and then `step`.

    If any of these raises, `on_error` is called and the loop goes on.
    """

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.now = clock
        self._events: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]]] = SimpleQueue()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._lock = threading.Lock()
        self._is_open, self._is_stopped = True, False

    def start(self, step: Step, on_error: Callable[[BaseException], None]) -> None:
        def run() -> None:
            due = math.inf
            while not self._is_stopped:
                due = self.turn(step, on_error, due)

        self._thread = threading.Thread(target=run, name="shoal-dispatch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns when all that was posted before has run."""
        with self._lock:
            self._is_open = False
        self.post(setattr, self, "_is_stopped", True)
        self._thread.join()

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        self._events.put((function, arguments))

    def try_post(self, function: Callable[..., object], *arguments: Any) -> bool:
        """False if the loop has been stopped, and so would never run it."""
        with self._lock:
            if self._is_open:
                self.post(function, *arguments)
            return self._is_open

    def when(self, future: Future[Any], function: Callable[..., None], *arguments: Any) -> None:
        """Posts `function(*arguments, future)` once the future is done."""
        future.add_done_callback(lambda done: self.post(function, *arguments, done))

    def later(self, seconds: float, function: Callable[[], None]) -> None:
        """Only for the loop's own thread."""
        heapq.heappush(self._timers, (self.now() + seconds, next(self._serials), function))

    def turn(self, step: Step, on_error: Callable[[BaseException], None], due: float) -> float:
        """Waits for an event until `due` at most. Returns when the next turn is due."""
        try:
            self._run_events(min(due, self._timers[0][0]) if self._timers else due)
            while self._timers and self._timers[0][0] <= self.now():
                heapq.heappop(self._timers)[2]()
            return step(self.now())
        except BaseException as error:
            on_error(error)
            return math.inf

    def _run_events(self, due: float) -> None:
        timeout = min(max(due - self.now(), 0.0), threading.TIMEOUT_MAX)
        for count in range(MAX_EVENTS):
            try:
                function, arguments = self._events.get(block=not count, timeout=timeout)
            except Empty:
                return
            function(*arguments)


def wake(*_: object) -> None:
    """Makes the loop take a turn. A timer that held a method would keep a closed network alive."""
