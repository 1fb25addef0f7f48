"""Loads a schedule's code and constants, and writes its task lists as the task runner's tables."""

import math
from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.runtime import task_runner
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.backends.cpu_acc.scheduling.row_tiling import Move, Piece, Task
from shoal.backends.cpu_acc.scheduling.schedule import Schedule
from shoal.graph.ir import Array

_BASES = {
    "size": task_runner.ABSOLUTE,
    "arena": task_runner.ARENA,
    "read": task_runner.WINDOW_READ,
    "written": task_runner.WINDOW_WRITTEN,
}


class Tables(NamedTuple):
    """The arrays must outlive every use of the address."""

    address: int
    pieces: Sequence[Piece | Move]  # one for each row of `calls`
    first_tasks: Array
    first_calls: Array
    calls: Array
    array_bytes: Array
    fields: Array


class LinkedSchedule:
    def __init__(self, schedule: Schedule, cache: CodeCache) -> None:
        keys = {call.function for call in schedule.calls}
        self._move = cache.function_for(task_runner.move(cache.target))
        self._functions = {key: cache.function(key) for key in keys}
        self._constants = [cache.constant(key) for key in schedule.constants]
        self._starts = [constant.ctypes.data for constant in self._constants]
        self.schedule = schedule
        if not schedule.sizing:
            self._place_arguments()

    def with_numbers(self, schedule: Schedule) -> "LinkedSchedule":
        """For a schedule of symbolic sizes, the same one at some shape."""
        other = copy(self)
        other.schedule = schedule
        other._place_arguments()
        return other

    def kernels(self) -> list[tuple[int, Sequence[str]]]:
        """Each function's address, with the nodes of a call to it."""
        return [(self._functions[c.function].address, c.nodes) for c in self.schedule.calls]

    def tables(self, phases: Sequence[Sequence[Task]]) -> Tables:
        arrays: list[Array] = []

        def keep(words: Sequence[object]) -> int:
            arrays.append(np.array(words, np.int64))
            return arrays[-1].ctypes.data

        schedule, tasks = self.schedule, [task for phase in phases for task in phase]
        outputs = (math.prod(shape) * np.dtype(name).itemsize for shape, name in schedule.outputs)
        pieces = [piece for task in tasks for piece in task]
        sizes = [*schedule.input_bytes, *outputs]
        words = {
            task_runner.TaskListField.PHASES: len(phases),
            task_runner.TaskListField.FIRST_TASKS: keep([*accumulate(map(len, phases), initial=0)]),
            task_runner.TaskListField.FIRST_CALLS: keep([*accumulate(map(len, tasks), initial=0)]),
            task_runner.TaskListField.CALLS: keep(list(map(self._words, pieces))),
            task_runner.TaskListField.ARRAYS: len(sizes),
            task_runner.TaskListField.ARENA_BYTES: schedule.arena_bytes,
            task_runner.TaskListField.FRAME_WORDS: max(
                (len(call.arguments) for call in schedule.calls), default=0
            ),
            task_runner.TaskListField.FLUSHES: schedule.flushes,
            task_runner.TaskListField.SIZES: keep(sizes),
        }
        return Tables(keep([words[word] for word in task_runner.TaskListField]), pieces, *arrays)

    def _words(self, piece: Piece | Move) -> tuple[int, ...]:
        if isinstance(piece, Move):
            return self._move.address, *piece, *[0] * 5
        call, rows, parts, intermediates = piece
        arguments = len(call.arguments), self._addresses[id(call)]
        return self._functions[call.function].address, *rows, *parts, *arguments, *intermediates

    def _place_arguments(self) -> None:
        """`pairs` has the base and the offset of every argument of every call."""
        calls = self.schedule.calls
        pairs = [
            (task_runner.ABSOLUTE, self._starts[number] + offset)
            if place == "constant"
            else (_BASES.get(place, number), offset)
            for call in calls
            for place, number, offset in call.arguments
        ]
        self.pairs = np.array(pairs, np.int64).reshape(-1, 2)
        sizes = (len(call.arguments) * self.pairs.strides[0] for call in calls)
        starts = accumulate(sizes, initial=self.pairs.ctypes.data)
        self._addresses = dict(zip(map(id, calls), starts, strict=False))
