"""Loads a schedule's code and constants, and writes its task lists as the task runner's tables."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.runtime import task_runner
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.backends.cpu_acc.scheduling.row_tiling import Move, Piece, Task
from shoal.backends.cpu_acc.scheduling.schedule import KernelCall, Schedule
from shoal.graph.ir import Array

_BASES = {
    "arena": task_runner.ARENA,
    "read": task_runner.WINDOW_READ,
    "written": task_runner.WINDOW_WRITTEN,
}


class Tables(NamedTuple):
    address: int
    arrays: list[Array]  # which must outlive every use of the address


class LinkedSchedule:
    def __init__(self, schedule: Schedule, cache: CodeCache) -> None:
        self.schedule = schedule
        calls = [call for chain, *_ in schedule.chains for call in chain]
        keys = {call.function for call in calls}
        self._move = cache.function_for(task_runner.move(cache.target))
        self._functions = {key: cache.function(key) for key in keys}
        self._constants = [cache.constant(key) for key in schedule.constants]
        self._starts = [constant.ctypes.data for constant in self._constants]
        self._arguments = {id(call): self._pairs(call) for call in calls}
        self._addresses = {key: pairs.ctypes.data for key, pairs in self._arguments.items()}

    def kernels(self) -> list[tuple[int, Sequence[str]]]:
        """Each function's address, with the nodes of a call to it."""
        calls = (call for chain, *_ in self.schedule.chains for call in chain)
        return [(self._functions[call.function].address, call.nodes) for call in calls]

    def tables(self, phases: Sequence[Sequence[Task]]) -> Tables:
        arrays: list[Array] = []

        def keep(words: Sequence[object]) -> int:
            arrays.append(np.array(words, np.int64))
            return arrays[-1].ctypes.data

        schedule, tasks = self.schedule, [task for phase in phases for task in phase]
        outputs = (math.prod(shape) * np.dtype(name).itemsize for shape, name in schedule.outputs)
        sizes = [*schedule.input_bytes, *outputs]
        words = {
            task_runner.TaskListField.PHASES: len(phases),
            task_runner.TaskListField.FIRST_TASKS: keep([*accumulate(map(len, phases), initial=0)]),
            task_runner.TaskListField.FIRST_CALLS: keep([*accumulate(map(len, tasks), initial=0)]),
            task_runner.TaskListField.CALLS: keep(
                [self._words(piece) for task in tasks for piece in task]
            ),
            task_runner.TaskListField.ARRAYS: len(sizes),
            task_runner.TaskListField.ARENA_BYTES: schedule.arena_bytes,
            task_runner.TaskListField.FRAME_WORDS: max(
                map(len, self._arguments.values()), default=0
            ),
            task_runner.TaskListField.FLUSHES: schedule.flushes,
            task_runner.TaskListField.SIZES: keep(sizes),
        }
        return Tables(keep([words[word] for word in task_runner.TaskListField]), arrays)

    def _words(self, piece: Piece | Move) -> tuple[int, ...]:
        if isinstance(piece, Move):
            return self._move.address, *piece, *[0] * 5
        call, rows, parts, intermediates = piece
        arguments = len(call.arguments), self._addresses[id(call)]
        return self._functions[call.function].address, *rows, *parts, *arguments, *intermediates

    def _pairs(self, call: KernelCall) -> Array:
        pairs = [
            (task_runner.ABSOLUTE, self._starts[number] + offset)
            if place == "constant"
            else (_BASES.get(place, number), offset)
            for place, number, offset in call.arguments
        ]
        return np.array(pairs, np.int64)
