"""Decides when a lane with a plug-in has items checked against a built-in backend."""

import math
from dataclasses import dataclass

from shoal.scheduler.planning.cost_model import BATCH_SECONDS, LARGEST_BATCH

FIRST_CHECKS = 4  # batches in a row
MAX_SAMPLES = 8  # of one batch
CHECK_SHARE = 0.01  # of one core's time, for later checks
MAX_INTERVAL = 10.0
# A `map` keeps its items until a check has confirmed them. Beyond these, one is due at once.
MAX_UNCONFIRMED_ITEMS = 2 * LARGEST_BATCH
MAX_UNCONFIRMED_BYTES = 256 << 20


@dataclass
class CheckSchedule:
    passes: int = 0
    seconds: float = 0.0  # that the built-in backend takes for one item
    last_check: float = -math.inf

    @property
    def interval(self) -> float:
        return min(self.seconds / CHECK_SHARE, MAX_INTERVAL)

    def take(self, now: float, is_forced: bool = False) -> int:
        """How many items to check of a batch that starts now."""
        most = max(min(int(BATCH_SECONDS / self.seconds), MAX_SAMPLES), 1) if self.seconds else 1
        if self.passes < FIRST_CHECKS or now - self.last_check >= most * self.interval:
            count = most
        else:
            count = max(int((now - self.last_check) / self.interval), int(is_forced))
        if count:
            self.last_check = now
        return count

    def passed(self, seconds: float) -> None:
        """One slow check, as of a shape that had to be compiled, does not put off the next."""
        self.passes += 1
        self.seconds = min(seconds, 1.5 * self.seconds) if self.seconds else seconds
