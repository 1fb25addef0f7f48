"""A timeline of batches, in the Trace Event format that Perfetto and Chromium open."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shoal.api.network import Network
from shoal.scheduler.stats import Trip

MOST_BATCHES = 50_000  # a longer timeline is more than the viewers can open
SHORTEST_HOOK = 2e-4  # seconds: anything less is only the packing of a batch
DRIVER = "driver", "in flight"


class TraceSlice(NamedTuple):
    start: float
    end: float
    track: tuple[str, str]  # a group of tracks, and the name of one
    name: str
    details: dict[str, Any]


@contextmanager
def tracing(network: Network, path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Writes the timeline of the batches that come back meanwhile, however the work ends."""
    if path is None:
        yield
        return
    trips: list[Trip] = []

    def keep(trip: Trip) -> None:
        if len(trips) < MOST_BATCHES:
            trips.append(trip)

    network.observe(keep)
    try:
        yield
    finally:
        Path(path).write_text(json.dumps({"traceEvents": events(trips[:])}))


def events(trips: Sequence[Trip]) -> list[dict[str, Any]]:
    """Slices that would overlap on one track go on further rows of it."""
    slices = sorted(_slices(sorted(trips, key=lambda trip: trip.sent)), key=lambda s: s[:2])
    ends: dict[tuple[str, str], list[float]] = defaultdict(list)
    rows = []
    for piece in slices:
        used = ends[piece.track]
        row = next((at for at, end in enumerate(used) if end <= piece.start), len(used))
        used[row : row + 1] = [piece.end]
        rows.append((*piece.track, row))

    groups = sorted({group for group, _ in ends}, key=lambda group: (group != DRIVER[0], group))
    pids = {group: pid for pid, group in enumerate(groups, 1)}
    found = [event for group in groups for event in _name_events("process", group, pids[group], 0)]
    ids = {}
    by_first_use = [(*track, row) for track, used in ends.items() for row in range(len(used))]
    for tid, (group, name, row) in enumerate(by_first_use, len(pids) + 1):
        ids[group, name, row] = {"pid": pids[group], "tid": tid}
        found += _name_events("thread", f"{name} ({row + 1})" if row else name, pids[group], tid)
    for piece, place in zip(slices, rows, strict=True):
        start, end = (round((time - slices[0].start) * 1e6) for time in piece[:2])
        timed = {"ph": "X", "name": piece.name, "ts": start, "dur": end - start}
        found.append({**timed, **ids[place], "args": piece.details})
    return found


def _name_events(kind: str, name: str, pid: int, tid: int) -> list[dict[str, Any]]:
    common = {"ph": "M", "pid": pid, "tid": tid}
    return [
        {**common, "name": f"{kind}_name", "args": {"name": name}},
        {**common, "name": f"{kind}_sort_index", "args": {"sort_index": tid or pid}},
    ]


def _slices(trips: Sequence[Trip]) -> Iterator[TraceSlice]:
    offsets = _clock_offsets(trips)
    for number, trip in enumerate(trips, 1):
        name = f"batch {number}"
        yield TraceSlice(trip.sent, trip.returned, DRIVER, name, {"items": trip.items})
        for stage, span in enumerate(trip.spans, 1):
            times = span.arrived, span.decoded, span.began, span.computed, span.left
            arrived, decoded, began, computed, left = (t + offsets[span.board] for t in times)
            group = f"board {span.board}"
            details = {"items": span.items, "stage": stage, "queued_ms": span.queue * 1e3}
            yield TraceSlice(began, computed, (group, span.backend), name, details)
            for what, start, end in ("decode", arrived, decoded), ("finish", computed, left):
                if end - start >= SHORTEST_HOOK:
                    yield TraceSlice(start, end, (group, f"{span.backend} {what}"), name, details)


def _clock_offsets(trips: Sequence[Trip]) -> dict[str, float]:
    """What to add to each board's clock, so that its work lies between sending and returning."""
    bounds: dict[str, tuple[float, float]] = {}
    for trip in trips:
        for span in trip.spans:
            least, most = bounds.get(span.board, (-math.inf, math.inf))
            early, late = trip.sent - span.arrived, trip.returned - span.left
            bounds[span.board] = max(least, early), min(most, late)
    return {
        board: 0.0 if least <= 0 <= most else (least + most) / 2
        for board, (least, most) in bounds.items()
    }
