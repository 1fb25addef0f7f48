"""A job's progress while it runs, and its summary when it ends."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shoal.jobs.evaluation.mean_ap import MeanAP
from shoal.jobs.evaluation.truth import Accuracy
from shoal.jobs.sources.items import Id
from shoal.scheduler.stats import Stats


class Progress(NamedTuple):
    total: int  # inputs
    finished: int  # those with all their rows, error rows and those of earlier runs included
    failed: int  # error rows
    ran: int  # of the finished, those of this run
    seconds: float  # since this run's first item was sent
    rows: int = 0  # one for each finished input, or many for a recording or a video
    rows_made: int = 0  # of those, in this run
    share: float = 0.0  # how much of such a file is done, if one is under way
    seconds_left: float | None = None  # once the job has run for long enough to tell

    @property
    def rate(self) -> float:
        """Rows a second."""
        return (self.rows_made or self.ran) / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Summary:
    results: Path
    total: int  # inputs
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
    rows: int = 0  # more than `total` where an input gives many
    rows_made: int = 0  # of those, in this run
