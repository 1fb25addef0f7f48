"""A job's progress while it runs, and its summary when it ends."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shoal.jobs.evaluation.mean_ap import MeanAP
from shoal.jobs.evaluation.truth import Accuracy
from shoal.jobs.sources.items import Id
from shoal.scheduler.stats import Stats


class Progress(NamedTuple):
    total: int
    finished: int  # items with a row, error rows and those of earlier runs included
    failed: int
    ran: int  # of the finished, those of this run
    seconds: float  # since this run's first item was sent

    @property
    def rate(self) -> float:
        """Items a second."""
        return self.ran / self.seconds if self.seconds else 0.0

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.finished) / self.rate if self.rate else None


@dataclass(frozen=True)
class Summary:
    results: Path
    total: int
    failed: int  # error rows, those of earlier runs included
    ran: int
    seconds: float
    errors: tuple[tuple[Id, str], ...]  # the first few of this run
    stats: Stats | None  # None if nothing was left to run
    operators: dict[str, dict[str, int]]  # by backend, how many nodes of each kind it ran
    accuracy: Accuracy | None
    notices: tuple[str, ...]
    skipped: dict[str, int] = field(default_factory=dict)  # by extension, or by kind: "hidden"
    mean_ap: MeanAP | None = None  # a detector's, in place of `accuracy`
