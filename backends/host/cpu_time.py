"""The processor time of this process's hooks, and that which it spends for its device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import clock_gettime, process_time, pthread_getcpuclockid, thread_time
from typing import NamedTuple


class CpuSeconds(NamedTuple):
    """Processor time over the board's cores: so long would it keep all of them busy."""

    hooks: float = 0.0
    device: float = 0.0  # the backend and its driver, while the device computes


class ThreadsClock:
    """The sum for some threads. Reading it is a system call for each, so not for every item."""

    def __init__(self) -> None:
        self._starts: dict[int, float] = {}  # by each thread's clock
        self._ended = 0.0

    def read(self) -> float:
        seconds = self._ended
        for clock, start in self._starts.copy().items():
            with suppress(OSError):  # it has just ended, or belongs to the parent of a fork
                seconds += clock_gettime(clock) - start
        return seconds

    def add(self, seconds: float) -> None:
        """What another process has spent for one of them."""
        self._ended += seconds

    @contextmanager
    def counting(self) -> Iterator[None]:
        """This thread's time counts meanwhile."""
        clock = pthread_getcpuclockid(threading.get_ident())
        self._starts[clock] = thread_time()
        try:
            yield
        finally:
            spent = thread_time() - self._starts.pop(clock)
            self._ended += spent


HOOKS_AND_CHECKS = ThreadsClock()


def device_time() -> float:
    """All the rest, since a device's driver may have threads of its own."""
    return process_time() - HOOKS_AND_CHECKS.read()
