"""From the answers of a run to its rate and percentiles, over the whole and over windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shoal.bench.traffic import Completion
from shoal.graph.ir import Array

WINDOWS = 10
MOST_TRIALS = 12
PRECISION = 0.05  # of the highest rate


@dataclass(frozen=True)
class Latency:
    """Milliseconds. A percentile is the least latency that so many of the items did not exceed."""

    min: float
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class TimeWindow:
    items_per_second: float
    latency_ms: Latency | None  # None if no item came back in it


@dataclass(frozen=True)
class Spread:
    """Of the windows' items each second."""

    min: float
    max: float
    stdev: float


@dataclass(frozen=True)
class Figures:
    items_per_second: float
    latency_ms: Latency
    items: int
    seconds: float  # until the last item was back
    spread: Spread
    windows: tuple[TimeWindow, ...]


def figures(answers: Sequence[Completion], least_seconds: float = 0.0) -> Figures:
    """A server's run lasts `least_seconds`, even if nothing arrives towards its end."""
    at, latency, items = np.array(sorted(answers), np.float64).T
    seconds = max(float(at[-1]), least_seconds)
    edges = np.linspace(0, seconds, min(WINDOWS, len(at)) + 1)
    # A batch is spread over the time since the last, or its size alone would make windows differ.
    done = np.interp(edges, [0, *at], [0, *np.cumsum(items)])
    rates = np.diff(done) / np.diff(edges)
    cuts = np.searchsorted(at, edges[1:-1], side="right")
    latencies = zip(np.split(latency, cuts), np.split(items, cuts), strict=True)
    windows = [
        TimeWindow(float(rate), _latency(each, counts) if len(each) else None)
        for rate, (each, counts) in zip(rates, latencies, strict=True)
    ]
    stdev = rates.std(ddof=1) if len(rates) > 1 else 0.0
    return Figures(
        items_per_second=float(items.sum() / seconds),
        latency_ms=_latency(latency, items),
        items=int(items.sum()),
        seconds=seconds,
        spread=Spread(float(rates.min()), float(rates.max()), float(stdev)),
        windows=tuple(windows),
    )


def _latency(seconds: Array, items: Array) -> Latency:
    ms = seconds * 1e3
    ranked = np.percentile(ms, [50, 90, 99], weights=items, method="inverted_cdf")
    return Latency(*map(float, (ms.min(), np.average(ms, weights=items), *ranked, ms.max())))


def highest_rate(attempt: Callable[[float], Latency], capacity: float, max_p99: float) -> None:
    """Bisects the rates up to the capacity. It gives up if even the quickest item was too slow."""
    good, bad = 0.0, capacity
    for _ in range(MOST_TRIALS):
        rate = (good + bad) / 2
        latency = attempt(rate)
        good, bad = (rate, bad) if latency.p99 <= max_p99 else (good, rate)
        if bad - good <= PRECISION * bad or (not good and latency.min > max_p99):
            return
