"""The processor time that this process spends for its device: all but hooks and checks.

It takes in a driver's own threads, which no clock of the calling thread would.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import clock_gettime, process_time, pthread_getcpuclockid, thread_time
from typing import NamedTuple


class CpuSeconds(NamedTuple):
    """Processor time over the board's cores: so long would it keep all of them busy."""

    hooks: float = 0.0
    device: float = 0.0  # the backend and its driver, while the device computes


class DeviceClock:
    def __init__(self) -> None:
        self._starts: dict[int, float] = {}  # of the threads that are set apart, by their clocks
        self._ended = 0.0

    def read(self) -> float:
        apart = self._ended
        for clock, start in self._starts.copy().items():
            with suppress(OSError):  # it has just ended, or belongs to the parent of a fork
                apart += clock_gettime(clock) - start
        return process_time() - apart

    @contextmanager
    def apart(self) -> Iterator[None]:
        """This thread's time does not count meanwhile."""
        clock = pthread_getcpuclockid(threading.get_ident())
        self._starts[clock] = thread_time()
        try:
            yield
        finally:
            spent = thread_time() - self._starts.pop(clock)
            self._ended += spent


DEVICE_CLOCK = DeviceClock()
