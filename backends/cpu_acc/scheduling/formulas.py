"""Evaluates the formulas that stand for numbers in a schedule of symbolic sizes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shoal.backends.cpu_acc.scheduling.schedule import KernelCall, Schedule
from shoal.graph.ir import Array
from shoal.graph.shapes.symbolic import evaluator


class Formulas:
    """Each distinct number or formula of the schedule has a place in what `evaluate` gives."""

    def __init__(self, schedule: Schedule) -> None:
        assert schedule.sizing
        self.schedule, self.sizing = schedule, schedule.sizing
        outputs = (
            "*".join(f"({size})" for size in (*shape, np.dtype(name).itemsize))
            for shape, name in schedule.outputs
        )
        self.array_bytes = [*schedule.input_bytes, *outputs]
        entries: list[Any] = [self.sizing.cycles, schedule.arena_bytes, schedule.scratch_bytes]
        entries += self.array_bytes
        entries += (size for shape, _ in schedule.outputs for size in shape)
        entries += (size for *_, sizes in self.sizing.tables for size in sizes)
        for call in schedule.calls:
            entries += call.rows, call.parts, *(offset for *_, offset in call.arguments)
        formulas = [entry for entry in dict.fromkeys(entries) if isinstance(entry, str)]
        numbers = [entry for entry in dict.fromkeys(entries) if not isinstance(entry, str)]
        self._places = {entry: place for place, entry in enumerate(formulas + numbers)}
        self._numbers = np.array([0] * len(formulas) + numbers).astype(np.int64)
        self._evaluator = evaluator(self.sizing.symbols, formulas, self.sizing.definitions)
        self.cycles = self._places[self.sizing.cycles]

    def places(self, entries: Iterable[object]) -> Array:
        return np.array([self._places[entry] for entry in entries], np.intp)

    def evaluate(self, values: Sequence[int]) -> Array:
        numbers, computed = self._numbers.copy(), self._evaluator(*values)
        numbers[: len(computed)] = computed
        return numbers

    def at(self, values: Sequence[int]) -> Schedule:
        """With numbers for these values. A call that has no rows or parts gets one, to stretch."""
        schedule, numbers = self.schedule, self.evaluate(values).tolist()
        cycles = evaluator(self.sizing.symbols, (call.cycles for call in schedule.calls))(*values)

        def number(entry: object) -> int:
            return int(numbers[self._places[entry]])

        def fixed(call: KernelCall, cycles: float) -> KernelCall:
            return call._replace(
                arguments=[(place, at, number(offset)) for place, at, offset in call.arguments],
                rows=max(number(call.rows), 1),
                parts=max(number(call.parts), 1),
                cycles=cycles,
            )

        return schedule._replace(
            chains=[([call], call.rows, 0) for call in map(fixed, schedule.calls, cycles)],
            arena_bytes=number(schedule.arena_bytes),
            scratch_bytes=number(schedule.scratch_bytes),
            input_bytes=list(map(number, schedule.input_bytes)),
            outputs=[(list(map(number, shape)), name) for shape, name in schedule.outputs],
            sizing=None,
        )
