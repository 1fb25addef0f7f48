"""A job as `shoal jobs` shows it."""

from enum import StrEnum
from typing import NamedTuple


class JobState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"  # its driver has died, or cannot be reached


class JobStatus(NamedTuple):
    id: str
    host: str
    model: str
    results: str
    priority: str
    started: float  # seconds since 1970
    state: str = JobState.RUNNING
    total: int = 0
    finished: int = 0
    failed: int = 0
    rate: float = 0.0  # items a second
    seconds_left: float | None = None
    error: str = ""

    @property
    def is_running(self) -> bool:
        return self.state == JobState.RUNNING
