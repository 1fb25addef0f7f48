"""Orders a schedule's calls: as one task for one thread, or as phases of tasks for many."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.backends.cpu_acc.scheduling.row_tiling import Piece, Task, in_strips, ranges
from shoal.backends.cpu_acc.scheduling.schedule import KernelCall, Schedule

MOST_TASKS = 1024  # of one phase
_TASKS_A_THREAD = 4  # so that a thread that is ahead finds work to take
_BARRIER = 1000  # cycles, after each phase
_SMALLEST_TASK = 6 * _BARRIER
_MOST_REPEATED = 1.08  # tasks of a chain each compute the rows that they share


class TaskList(NamedTuple):
    phases: list[list[Task]]
    scratch_bytes: int

    def cycles(self, threads: int) -> float:
        """A rough estimate of the time from start to end."""
        phases = ([_cycles(task) for task in phase] for phase in self.phases)
        return sum(max(*tasks, sum(tasks) / threads) + _BARRIER for tasks in phases)


def make_task_list(schedule: Schedule, threads: int) -> TaskList:
    phases: list[list[Task]] = []
    scratch_bytes = schedule.scratch_bytes
    for calls, strip, room in schedule.chains:
        wanted = int(sum(call.cycles for call in calls) // _SMALLEST_TASK)
        wanted = min(wanted, _TASKS_A_THREAD * threads, MOST_TASKS) if threads > 1 else 1
        wanted = wanted - wanted % threads if wanted > threads else max(wanted, 1)
        if len(calls) == 1:
            tasks: list[Task] = [[piece] for piece in _cut(calls[0], wanted)]
        else:
            tasks, ends = _cut_chain(calls, strip, room, wanted, threads, schedule.scratch_bytes)
            scratch_bytes = max(scratch_bytes, *ends)
        if len(tasks) == 1 and phases and len(phases[-1]) == 1:
            phases[-1][0] += tasks[0]
        else:
            phases.append(tasks)
    return TaskList(phases or [[[]]], scratch_bytes)


def _cycles(task: Task) -> float:
    return sum(
        call.cycles * (rows[1] - rows[0]) / call.rows * (parts[1] - parts[0]) / call.parts
        for call, rows, parts, _ in (piece for piece in task if isinstance(piece, Piece))
    )


def _cut(call: KernelCall, count: int) -> Iterator[Piece]:
    by_parts = min(count, call.parts)
    by_rows = max(min(count // by_parts, call.rows // call.grain), 1)
    for parts in ranges((0, call.parts), by_parts, 1):
        for rows in ranges((0, call.rows), by_rows, call.grain):
            yield Piece(call, rows, parts)


def _cut_chain(
    calls: Sequence[KernelCall], strip: int, room: int, count: int, threads: int, start: int
) -> tuple[list[Task], list[int]]:
    last = calls[-1]
    spans = ranges((0, last.rows), min(count, last.rows // last.grain), last.grain)
    cuts = [in_strips(calls, rows, strip, start, room) for rows in spans]
    cycles = sum(_cycles(task) for task, _ in cuts)
    if count > threads and cycles > _MOST_REPEATED * sum(call.cycles for call in calls):
        return _cut_chain(calls, strip, room, max(count // 2, threads), threads, start)
    return [task for task, _ in cuts], [end for _, end in cuts]
