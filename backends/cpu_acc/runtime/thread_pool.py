"""A backend's threads and their working memory, which all of its programs share."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from shoal.backends.cpu_acc.codegen.kernel import BAD_INDEX
from shoal.backends.cpu_acc.runtime import task_runner
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache, aligned_bytes
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.errors import InputError
from shoal.graph.ir import Array

_WORD = ctypes.c_void_p


class ThreadPool:
    """Helpers start when they are first needed, and then live in native code, without the GIL."""

    def __init__(self, threads: int, target: Target, store: CodeCache) -> None:
        self.threads = threads
        generators = task_runner.lead, task_runner.work, task_runner.serve
        self._code = [store.function(store.add_function(make(target))) for make in generators]
        lead, work, serve = (function.address for function in self._code)
        self._lead = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, ctypes.py_object, _WORD)(lead)
        self._serve = ctypes.CFUNCTYPE(None, _WORD, _WORD)(serve)
        words = task_runner.PoolField.CLAIMS + task_runner.MOST_TASKS * task_runner.LINE
        self._state = aligned_bytes(8 * words).view(np.int64)
        self._starts = np.zeros(threads, np.int64)
        self._state[:] = 0
        self._state[:3] = work, threads, self._starts.ctypes.data
        self._address = self._state.ctypes.data
        self._workspaces: Sequence[Array] = [aligned_bytes(0)]
        self._helpers: list[threading.Thread] = []
        self._lock = threading.Lock()
        kept = self._code, self._state  # for as long as a helper may run
        self.close = weakref.finalize(
            self, _disband, self._serve, self._address, self._helpers, kept
        )

    def reserve(self, nbytes: int) -> None:
        """Pages that a thread never touches cost nothing."""
        with self._lock:
            if nbytes > len(self._workspaces[0]):
                self._workspaces = [aligned_bytes(nbytes) for _ in range(self.threads)]
                self._starts[:] = [workspace.ctypes.data for workspace in self._workspaces]

    def run(self, plan: int, arrays: tuple[Array, ...], items: int) -> bool:
        """Each item on one thread or, with `items` of 0, one item on all.

        False if Winograd's method met values that it cannot take, which spoils the results.
        """
        with self._lock:
            if items != 1 and not self._helpers:
                self._hire()
            failure = self._lead(self._address, plan, arrays, items)
        if failure == BAD_INDEX:
            raise InputError("an index is out of range")
        return not failure

    def _hire(self) -> None:
        for number in range(1, self.threads):
            arguments = self._address, number
            helper = threading.Thread(
                target=self._serve, args=arguments, name="CpuAcc", daemon=True
            )
            helper.start()
            self._helpers.append(helper)


def _disband(
    serve: Callable[[int, int], None], team: int, helpers: list[threading.Thread], _: object
) -> None:
    serve(team, 0)
    for helper in helpers:
        helper.join()
