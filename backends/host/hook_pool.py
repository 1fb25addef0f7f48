"""The threads that run one `map`'s hooks, each call within a time limit."""

import ctypes
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, PriorityQueue, SimpleQueue
from time import time
from typing import Any

from shoal.backends.host.cpu_time import HOOKS_AND_CHECKS, ThreadsClock
from shoal.backends.host.failures import Failure, FailureKind
from shoal.backends.host.hook_process import hook_process

HOOK_TIMEOUT = 60.0
TICK = 0.25
CANCELLED = Failure(FailureKind.CANCELLED, "its `map` has ended")


class _Stopped(BaseException):
    """Raised in a thread whose hook has overrun, once that runs Python code."""


def _stop_thread(thread: int) -> None:
    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
    raise_in(ctypes.c_ulong(thread), ctypes.py_object(_Stopped))
    # Until some thread takes such an exception, Python 3.11 hangs under a profiler or a debugger.
    with suppress(_Stopped):
        raise_in(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_Stopped))
        while True:
            pass


@dataclass(order=True)
class _Turn:
    """The oldest batch goes first, or its results would wait until later ones are decoded."""

    since: float
    calls: "_Calls | None" = field(compare=False)  # None ends the thread that takes it


_END = _Turn(math.inf, None)


class _Calls:
    """One hook on the items of one batch. The first result for a position stands."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> None:
        self.function, self.arguments = function, arguments
        self.waiting = iter(range(len(arguments)))
        self.running: dict[int, int] = {}  # the thread, by position
        self.results: dict[int, tuple[Any]] = {}
        self.ended = SimpleQueue[BaseException | None]()

    def end(self, at: int, result: Any) -> bool:
        own = (result,)
        is_first = self.results.setdefault(at, own) is own
        if len(self.results) == len(self.arguments):
            self.ended.put(None)
        return is_first

    def stop(self, at: int, failure: Failure) -> bool:
        """Python cannot end a thread that is in native code. Such a one is left behind."""
        thread = self.running.get(at)
        if is_stopped := thread is not None and self.end(at, failure):
            _stop_thread(thread or 0)
        return is_stopped


class HookPool:
    """Each `map` has its own, so that hooks which hang hold up no other."""

    def __init__(self, threads: int, timeout: float = HOOK_TIMEOUT) -> None:
        self._threads, self._timeout = threads, timeout
        self._queue = PriorityQueue[_Turn]()
        self._is_closed = False
        self._clock, self._reported = ThreadsClock(), 0.0
        for _ in range(threads):
            self._add_thread()

    def apply(
        self,
        name: str,
        function: Callable[..., Any],
        *columns: Sequence[Any],
        at_least: float = 0.0,
        arrived: float | None = None,
    ) -> list[Any]:
        """As `map`, with a `Failure` for each call that overruns both the limit and `at_least`.

        `arrived` is when the batch did, if that was before now.
        """
        calls = _Calls(function, list(zip(*columns, strict=True)))
        turn = _Turn(arrived or time(), calls)
        count, timeout = len(calls.arguments), max(self._timeout, at_least)
        for _ in range(min(self._threads, count)):
            self._queue.put(turn)
        # It counts ticks, so that time in which this process was suspended does not count.
        tick, ticks = min(TICK, timeout), Counter[int]()
        while len(calls.results) < count and not self._is_closed:
            with suppress(Empty):
                if error := calls.ended.get(timeout=tick):
                    raise error
            ticks.update(list(calls.running))
            for at in [at for at in list(calls.running) if ticks[at] * tick > timeout]:
                message = f"{name} timed out after {timeout:g} s"
                if calls.stop(at, Failure(FailureKind.HOOK, message)):
                    self._queue.put(turn)
                    self._add_thread()
        for at in list(calls.running):
            calls.stop(at, CANCELLED)
        return [calls.results.get(at, (CANCELLED,))[0] for at in range(count)]

    def take_cpu_seconds(self) -> float:
        """Those of its threads since the last call."""
        before, self._reported = self._reported, self._clock.read()
        return max(self._reported - before, 0.0)

    def close(self) -> None:
        """Calls that have not ended are cancelled."""
        self._is_closed = True
        self._queue.put(_END)

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, name="shoal-hooks", daemon=True).start()

    def _work(self) -> None:
        with (
            suppress(_Stopped),
            HOOKS_AND_CHECKS.counting(),
            self._clock.counting(),
            hook_process(self._threads, self._clock),
        ):
            while (turn := self._queue.get()).calls:
                if not self._take_part(turn, turn.calls):
                    return
                del turn  # or an idle thread would keep a batch's memory
            self._queue.put(_END)  # for the next thread

    def _take_part(self, turn: _Turn, calls: _Calls) -> bool:
        """False if this thread has been replaced."""
        for at in calls.waiting:
            if self._is_closed:
                break
            calls.running[at] = threading.get_ident()
            try:
                if not calls.end(at, calls.function(*calls.arguments[at])):
                    return False
            except _Stopped:
                raise
            except BaseException as error:
                calls.ended.put(error)
            finally:
                del calls.running[at]
            if any(first < turn for first in self._queue.queue[:1]):
                self._queue.put(turn)
                break
        return True


NO_HOOKS = HookPool(0)
