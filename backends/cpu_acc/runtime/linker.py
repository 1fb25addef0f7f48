"""Loads a recipe's code and constants, and lays its plans out as the driver's tables."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.runtime import task_runner
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.backends.cpu_acc.scheduling.recipe import KernelCall, Recipe
from shoal.backends.cpu_acc.scheduling.row_tiling import Move, Piece, Task
from shoal.graph.ir import Array

_BASES = {
    "arena": task_runner.ARENA,
    "read": task_runner.LINK_READ,
    "written": task_runner.LINK_WRITTEN,
}


class Tables(NamedTuple):
    address: int
    arrays: list[Array]  # which must outlive every use of the address


class Linked:
    def __init__(self, recipe: Recipe, store: CodeCache) -> None:
        self.recipe = recipe
        calls = [call for chain, _ in recipe.chains for call in chain]
        keys = {recipe.mover, *(call.function for call in calls)}
        self._functions = {key: store.function(key) for key in keys}
        self._constants = [store.constant(key) for key in recipe.constants]
        self._starts = [constant.ctypes.data for constant in self._constants]
        self._arguments = {id(call): self._pairs(call) for call in calls}
        self._addresses = {key: pairs.ctypes.data for key, pairs in self._arguments.items()}

    def tables(self, phases: Sequence[Sequence[Task]]) -> Tables:
        arrays: list[Array] = []

        def keep(words: Sequence[object]) -> int:
            arrays.append(np.array(words, np.int64))
            return arrays[-1].ctypes.data

        recipe, tasks = self.recipe, [task for phase in phases for task in phase]
        words = {
            task_runner.PlanField.PHASES: len(phases),
            task_runner.PlanField.FIRST_TASKS: keep([*accumulate(map(len, phases), initial=0)]),
            task_runner.PlanField.FIRST_CALLS: keep([*accumulate(map(len, tasks), initial=0)]),
            task_runner.PlanField.CALLS: keep(
                [self._words(piece) for task in tasks for piece in task]
            ),
            task_runner.PlanField.ARRAYS: len(recipe.input_bytes) + len(recipe.outputs),
            task_runner.PlanField.ARENA_BYTES: recipe.arena_bytes,
            task_runner.PlanField.FRAME_WORDS: max(map(len, self._arguments.values()), default=0),
            task_runner.PlanField.FLUSHES: recipe.flushes,
        }
        return Tables(keep([words[word] for word in task_runner.PlanField]), arrays)

    def _words(self, piece: Piece | Move) -> tuple[int, ...]:
        if isinstance(piece, Move):
            return self._functions[self.recipe.mover].address, *piece, *[0] * 5
        call, rows, parts, links = piece
        arguments = len(call.arguments), self._addresses[id(call)]
        return self._functions[call.function].address, *rows, *parts, *arguments, *links

    def _pairs(self, call: KernelCall) -> Array:
        pairs = [
            (task_runner.ABSOLUTE, self._starts[number] + offset)
            if place == "constant"
            else (_BASES.get(place, number), offset)
            for place, number, offset in call.arguments
        ]
        return np.array(pairs, np.int64)
