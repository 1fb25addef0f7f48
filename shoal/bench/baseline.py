"""Compares a benchmark with an earlier one, allowing for the noise of both."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from shoal.bench.files import VERSION
from shoal.bench.result import Benchmark
from shoal.graph.errors import MISFITS, InputError
from shoal.jobs.text import read_text

STANDARD_ERRORS = 3
RATE = "items_per_second"


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error of its windows' mean, as a part of that mean


class Change(NamedTuple):
    metric: str  # RATE, or a percentile of latency
    old: float
    new: float
    allowed: float  # by how large a part the time for an item may grow

    @property
    def is_regression(self) -> bool:
        slowdown = self.old / self.new if self.metric == RATE else self.new / self.old
        return slowdown > 1 + self.allowed


class Baseline:
    """It is read before the work starts, and refused unless it has a run for each point."""

    def __init__(
        self, path: Path, scenario: str, points: Sequence[Mapping[str, Any]], tolerance: float
    ) -> None:
        self._tolerance = tolerance
        try:
            document = json.loads(read_text(path))
            if document.get("version", VERSION) != VERSION:
                raise InputError(f"{path} is of version {document['version']}, not {VERSION}")
            self._runs = {_key(run["point"]): run for run in document.get("sweep", ())}
            self._runs[_key({})] = document
            for point in points:
                if (run := self._runs.get(_key(point))) is None:
                    raise InputError(f"{path} has no run with {_key(point)}")
                if run.get("scenario", scenario) != scenario:
                    raise InputError(f"{path} is of the {run['scenario']} scenario, not {scenario}")
                for metric in (RATE, "p90", "p99"):
                    _estimate(run, metric)
                self._facts(run)
        except (AttributeError, RecursionError, *MISFITS) as error:
            raise InputError(f"{path} is not what `shoal bench --json` writes") from error

    def changes(self, result: Benchmark) -> list[Change]:
        """Of the figures that matter in its scenario."""
        metrics = [RATE, "p90"] if result.scenario == "single-stream" else [RATE]
        if result.settings["rate"]:  # then the rate is only that of the arrivals
            metrics = ["p99"]
        changes, runs = [], (self._runs[_key(result.point)], asdict(result))
        for metric in metrics:
            old, new = (_estimate(run, metric) for run in runs)
            noise = STANDARD_ERRORS * math.hypot(old.error, new.error)
            changes.append(Change(metric, old.value, new.value, max(noise, self._tolerance)))
        return changes

    def differences(self, result: Benchmark) -> list[str]:
        """What, other than Shoal, may explain a change."""
        old = self._facts(self._runs[_key(result.point)])
        new = self._facts(json.loads(json.dumps(asdict(result))))
        return [name for name in new if old.get(name, new[name]) != new[name]]

    @staticmethod
    def _facts(run: Mapping[str, Any]) -> dict[str, Any]:
        named = {"model": "sha256", "hardware": "hardware"}
        facts = {name: run[key] for name, key in named.items() if key in run}
        return {**facts, **run.get("settings", {})}


def _key(point: Mapping[str, Any]) -> str:
    return json.dumps(point, sort_keys=True)


def _estimate(run: Mapping[str, Any], metric: str) -> Estimate:
    def value(figures: Mapping[str, Any]) -> float:
        return float(figures[RATE] if metric == RATE else figures["latency_ms"][metric])

    if not 0 < value(run) < math.inf:
        raise ValueError(metric)
    windows = [value(w) for w in run.get("windows", ()) if metric == RATE or w["latency_ms"]]
    if len(windows) < 2:
        return Estimate(value(run), 0.0)
    error = statistics.stdev(windows) / math.sqrt(len(windows)) / statistics.mean(windows)
    return Estimate(value(run), error)
