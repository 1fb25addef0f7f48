"""Runs a chain of calls strip by strip. Each intermediate is a sliding window in scratch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.row_access import Range
from shoal.backends.cpu_acc.codegen.views import ALIGNMENT, aligned
from shoal.backends.cpu_acc.scheduling.schedule import KernelCall


class Piece(NamedTuple):
    """Ranges of a call's rows and parts.

    `intermediates` are where, in scratch memory, its input and its output would begin if they
    were whole.
    """

    call: KernelCall
    rows: Range
    parts: Range
    intermediates: tuple[int, int] = (0, 0)


class Move(NamedTuple):
    """Takes what the next strip still needs to the start of a window that is full."""

    source: int
    destination: int
    nbytes: int


Task = list[Piece | Move]


def in_strips(
    calls: Sequence[KernelCall], rows: Range, strip: int, start: int, room: int
) -> tuple[Task, int]:
    """The work for some of the last call's rows, and the end of windows that begin at `start`.

    Windows take `room` bytes between them, or more if a strip needs that.
    """
    count = -(-((rows[1] - rows[0]) // calls[-1].grain) // max(strip // calls[-1].grain, 1))
    work = list(_rows_by_strip(calls, ranges(rows, count, calls[-1].grain)))
    windows = [list(_windows(calls, work, intermediate)) for intermediate in range(len(calls) - 1)]
    places = list(accumulate(_sizes(windows, room), initial=start))
    firsts = [window[0][0] for window in windows]  # the byte that lies at each one's start
    task: Task = []
    for number, spans in enumerate(work):
        for at, (window, (place, end)) in enumerate(zip(windows, pairwise(places), strict=True)):
            (_, filled), (low, high) = window[max(number - 1, 0)], window[number]
            if low >= filled:
                firsts[at] = low
            elif high - firsts[at] > end - place:
                task.append(Move(place + low - firsts[at], place, filled - low))
                firsts[at] = low
        origins = [0, *(place - first for place, first in zip(places, firsts, strict=False)), 0]
        task += [
            Piece(call, span, (0, call.parts), intermediates)
            for call, span, intermediates in zip(calls, spans, pairwise(origins), strict=True)
            if span
        ]
    return task, places[-1]


def _sizes(windows: Sequence[Sequence[Range]], room: int) -> list[int]:
    """Spare room goes to the windows that keep most from strip to strip, so that they fill late."""
    least = [aligned(max(high - low for low, high in window)) for window in windows]
    kept = [sum(max(filled - low, 0) for (_, filled), (low, _) in pairwise(w)) for w in windows]
    spare = max(room - sum(least), 0)
    return [
        aligned(min(size + spare * own // max(sum(kept), 1), window[-1][1] - window[0][0]))
        for size, own, window in zip(least, kept, windows, strict=True)
    ]


def ranges(whole: Range, count: int, grain: int) -> Iterator[Range]:
    """Even pieces of whole grains. The last takes what is left over."""
    first, end = whole
    grains = (end - first) // grain
    return pairwise([*(first + n * grains // count * grain for n in range(count)), end])


def _rows_by_strip(
    calls: Sequence[KernelCall], strips: Iterator[Range]
) -> Iterator[list[Range | None]]:
    """For each strip, the rows that each call must do: those that are needed and not yet there."""
    done = [(0, 0)] * len(calls)
    for strip in strips:
        spans: list[Range | None] = [None] * len(calls)
        spans[-1] = strip
        for at in reversed(range(len(calls) - 1)):
            call, reads, wanted = calls[at], calls[at + 1].reads, spans[at + 1]
            if not (wanted and reads and call.writes):
                break
            low, high = reads.touched(wanted)
            first, end = low // call.writes.pitch, min(-(-high // call.writes.pitch), call.rows)
            oldest, first = done[at] if done[at][0] <= first <= done[at][1] else (first, first)
            if first < end:
                end = min(end + (first - end) % call.grain, call.rows)
                spans[at] = min(first, end - call.grain), end
                done[at] = oldest, end
        yield spans


def _windows(
    calls: Sequence[KernelCall], work: Sequence[Sequence[Range | None]], intermediate: int
) -> Iterator[Range]:
    """For each strip, the bytes of an intermediate that are in use, or that a later strip needs."""
    accesses = calls[intermediate].writes, calls[intermediate + 1].reads
    uses = [
        [
            s.touched(rows)
            for s, rows in zip(accesses, spans[intermediate:], strict=False)
            if s and rows
        ]
        for spans in work
    ]
    highs = list(accumulate((max((high for _, high in use), default=0) for use in uses), max))
    lows = (min((low for low, _ in use), default=highs[-1]) for use in reversed(uses))
    for low, high in zip(reversed(list(accumulate(lows, min))), highs, strict=True):
        yield low - low % ALIGNMENT, max(high, low)
