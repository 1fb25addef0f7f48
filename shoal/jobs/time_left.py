"""Estimates when a job will end."""

SETTLING_SECONDS = 1.0  # after the first result, in which lanes load and batches grow
SHORTEST_SECONDS = 3.0  # that an estimate is made from


class TimeLeft:
    """From the pace since the job has settled. Work is counted in inputs, or in shares of one."""

    def __init__(self) -> None:
        self._first_result: float | None = None
        self._settled: tuple[float, float] | None = None  # the time, and the work left then

    def estimate(self, now: float, left: float, has_results: bool) -> float | None:
        if not has_results:
            return None
        if self._first_result is None:
            self._first_result = now
        if not self._settled and now >= self._first_result + SETTLING_SECONDS:
            self._settled = now, left
        since, before = self._settled or (now, left)
        if now - since < SHORTEST_SECONDS or before <= left:
            return None
        return left * (now - since) / (before - left)
