"""Processes that work for the hooks' threads, since Python's lock keeps only a few cores busy."""

import importlib
import pickle
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from time import monotonic, process_time
from typing import Any, TypeVar

import numpy as np

from shoal.backends.host.cpu_time import ThreadsClock
from shoal.backends.host.processes import pipe_to_parent, spawn
from shoal.backends.host.resources import available_memory, reuse_large_blocks, usable_cores

FEWEST_THREADS = 5  # fewer seldom wait for the lock
START_AFTER_SECONDS = 0.1  # of a thread's own work, so that a short job starts none
PROCESS_BYTES = 128 << 20  # that must be available for each

Result = TypeVar("Result")

_own = threading.local()


def call_unlocked(function: Callable[..., Result], *arguments: Any) -> Result:
    """In this thread's process, if it has one. All that passes must be picklable.

    The function travels once, so it should be the same for many calls.
    """
    process: HookProcess | None = getattr(_own, "process", None)
    return process.call(function, *arguments) if process else function(*arguments)


@contextmanager
def hook_process(threads: int, clock: ThreadsClock) -> Iterator[None]:
    """Lets this thread, one of `threads`, have a process. Its time counts on `clock`."""
    with ExitStack() as held:
        is_wide = threads >= FEWEST_THREADS and usable_cores() >= FEWEST_THREADS
        if is_wide and available_memory() >= threads * PROCESS_BYTES:
            _own.process = HookProcess(clock)
            held.callback(_own.process.close)
        yield


class HookProcess:
    """Until it is ready, and once it has died, the thread does the work itself."""

    def __init__(self, clock: ThreadsClock) -> None:
        self._clock, self._held = clock, ExitStack()
        self._pipe: Connection | None = None
        self._is_ready = self._has_started = False
        self._worked = 0.0
        self._numbers: dict[Callable[..., Any], int] = {}  # of the functions that it has

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            if self._pipe and (self._is_ready or (self._pipe.poll() and self._pipe.recv())):
                self._is_ready = True
                return self._ask(self._pipe, function, arguments)  # type: ignore[no-any-return]
        except (EOFError, ConnectionError):
            self.close()
        began = monotonic()
        result = function(*arguments)
        self._worked += monotonic() - began
        if not self._has_started and self._worked >= START_AFTER_SECONDS:
            self._start(function)
        return result

    def close(self) -> None:
        self._pipe = None
        self._held.close()

    def _start(self, function: Callable[..., Any]) -> None:
        self._has_started = True
        with suppress(OSError):  # no more processes or files are allowed
            process, pipe = spawn(__name__, stdout=subprocess.DEVNULL)
            self._held.enter_context(process)
            self._held.callback(process.kill)
            self._held.enter_context(pipe)
            self._socket = self._held.enter_context(_socket_of(pipe))
            pipe.send(function.__module__)
            self._pipe = pipe

    def _ask(self, pipe: Connection, function: Callable[..., Any], arguments: Any) -> Any:
        pipe.send((self._numbers.get(function, function), arguments))
        self._numbers.setdefault(function, len(self._numbers))
        data, sizes, seconds = pipe.recv()
        self._clock.add(seconds)
        result, error = pickle.loads(data, buffers=[self._receive(size) for size in sizes])
        if error:
            raise error
        return result

    def _receive(self, size: int) -> memoryview:
        """In one system call, as a rule. A `Connection` would take the lock for each part."""
        whole = left = np.empty(size, np.uint8).data
        while left:
            if not (count := self._socket.recv_into(left, len(left), socket.MSG_WAITALL)):
                raise EOFError
            left = left[count:]
        return whole


def _socket_of(pipe: Connection) -> socket.socket:
    duplicate = socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    duplicate.setblocking(True)  # whatever default the program has set
    return duplicate


def _serve(parent: Connection) -> None:
    reuse_large_blocks()
    importlib.import_module(parent.recv())
    parent.send(True)
    line, functions = _socket_of(parent), list[Callable[..., Any]]()
    while True:
        function, arguments = parent.recv()
        if isinstance(function, int):
            function = functions[function]
        else:
            functions.append(function)
        began, arrays = process_time(), list[pickle.PickleBuffer]()
        outcome: tuple[Any, Exception | None]
        try:
            outcome = function(*arguments), None
        except Exception as error:
            outcome = None, error
        data = pickle.dumps(outcome, 5, buffer_callback=arrays.append)
        parent.send((data, [array.raw().nbytes for array in arrays], process_time() - began))
        for array in arrays:
            line.sendall(array.raw())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent has ended
        _serve(pipe_to_parent())
