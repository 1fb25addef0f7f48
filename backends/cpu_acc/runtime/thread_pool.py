"""A group's threads and their working memory, which all of its programs share."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from shoal.backends.backend import RepeatedCall
from shoal.backends.cpu_acc.codegen.kernel import BAD_INDEX, OUT_OF_RANGE
from shoal.backends.cpu_acc.codegen.views import aligned_bytes
from shoal.backends.cpu_acc.cores import ThreadGroup, stay_on
from shoal.backends.cpu_acc.runtime import repeated_call, task_runner
from shoal.backends.cpu_acc.runtime.builtin import builtin
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.backends.cpu_acc.runtime.repeated_call import Specs
from shoal.backends.cpu_acc.scheduling.tasks import MOST_TASKS
from shoal.graph.errors import InputError
from shoal.graph.ir import Array

_WORD = ctypes.c_void_p
_HUGE_PAGE = 2 << 20


class ThreadPool:
    """Workers start when they are first needed, and then live in native code, without the GIL."""

    def __init__(self, group: ThreadGroup, cache: CodeCache) -> None:
        self.group, self.threads = group, group.threads
        generators = task_runner.dispatch, task_runner.work, task_runner.worker_loop
        self._code = [cache.function_for(generate(cache.target)) for generate in generators]
        dispatch, work, worker_loop = self._code
        self._dispatch = builtin(dispatch)
        self._repeated = partial(
            repeated_call.repeated_call,
            cache.function_for(repeated_call.source(cache.target)),
            dispatch,
        )
        self._worker_loop = ctypes.CFUNCTYPE(None, _WORD, _WORD)(worker_loop.address)
        words = task_runner.PoolField.CLAIMS + MOST_TASKS * task_runner.LINE
        self._state = aligned_bytes(8 * words).view(np.int64)
        self._starts = np.zeros(group.threads, np.int64)
        self._state[:] = 0
        self._state[:3] = work.address, group.threads, self._starts.ctypes.data
        self._state[task_runner.PoolField.ARRAY_TYPE] = id(np.ndarray)
        self._address = self._state.ctypes.data
        self._workspaces = [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) for _ in self._starts]
        self._starts[:] = list(map(_address, self._workspaces))
        self._workers: list[threading.Thread] = []
        self._lock = threading.Lock()
        kept = self._code, self._state  # for as long as a worker may run
        self.close = weakref.finalize(
            self, _stop_workers, self._worker_loop, self._address, self._workers, kept
        )

    def reserve(self, nbytes: int) -> None:
        """Pages that a thread never touches cost nothing. Growing keeps those that it has."""
        with self._lock:
            for thread, workspace in enumerate(self._workspaces):
                if nbytes > len(workspace):
                    _grow(workspace, nbytes)
                    self._starts[thread] = _address(workspace)

    def run(self, task_list: int, arrays: tuple[Array, ...], items: int) -> bool:
        """Each item on one thread or, with `items` of 0, one item on all.

        False if Winograd's method met values that it cannot take, and the results are wrong.
        """
        with self._lock:
            if items != 1 and not self._workers:
                self._start_workers()
            failure = self._dispatch(self._address, task_list, arrays, items)
        if not failure:
            return True
        if failure == task_runner.NOT_DENSE:
            return self.run(task_list, tuple(map(np.ascontiguousarray, arrays)), items)
        if failure == task_runner.WRONG_SIZE:
            raise InputError("the inputs do not have the shapes and types of the subgraph's")
        if failure == BAD_INDEX:
            raise InputError("an index is out of range")
        if failure != OUT_OF_RANGE:
            raise InputError(ctypes.string_at(failure).decode())
        return False

    def repeated(
        self, task_list: int, items: int, inputs: Specs, outputs: Specs, kept: object
    ) -> RepeatedCall:
        """For a task list that has been `run`. The result keeps `kept` alive."""
        return self._repeated(self._lock, (self._address, task_list, kept, items), inputs, outputs)

    def _start_workers(self) -> None:
        for number in range(1, self.threads):
            arguments = self._worker_loop, self._address, number, self.group.cpus
            worker = threading.Thread(target=_work, args=arguments, name="CpuAcc", daemon=True)
            worker.start()
            self._workers.append(worker)


def _address(workspace: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(workspace))


def _grow(workspace: mmap.mmap, nbytes: int) -> None:
    is_large = nbytes >= 2 * _HUGE_PAGE
    try:
        workspace.resize(nbytes + -nbytes % (_HUGE_PAGE if is_large else mmap.PAGESIZE))
    except OSError as error:
        raise MemoryError(f"cannot get {nbytes:,} bytes of working memory") from error
    if is_large:
        with suppress(OSError):  # a kernel without huge pages
            workspace.madvise(mmap.MADV_HUGEPAGE)


def _work(
    worker_loop: Callable[[int, int], None], pool: int, number: int, cpus: frozenset[int]
) -> None:
    stay_on(cpus)
    worker_loop(pool, number)


def _stop_workers(
    worker_loop: Callable[[int, int], None], pool: int, workers: list[threading.Thread], _: object
) -> None:
    worker_loop(pool, 0)
    for worker in workers:
        worker.join()
