"""`map` in this process: it runs two batches at a time, and yields the results in order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

from shoal.api.chunks import Take, read_chunk
from shoal.api.local_deployment import Attempt, LocalDeployment
from shoal.scheduler.dispatch.checks import MAX_UNCONFIRMED_BYTES
from shoal.scheduler.plan import Route
from shoal.scheduler.planning.cost_model import BATCH_SECONDS, batch_size


class LocalMap:
    """One batch is decoded while the other is computed. `start` makes an attempt at some items."""

    def __init__(
        self,
        deployment: LocalDeployment,
        start: Callable[[Sequence[Any]], Attempt],
        width: int,
        fixed_size: int | None,
    ) -> None:
        self._deployment, self._start = deployment, start
        self._width, self._fixed_size = width, fixed_size
        self._attempts: deque[Attempt] = deque()  # whose results have not been yielded

    def results(
        self, source: Iterator[Any], take: Take, batches: ThreadPoolExecutor
    ) -> Iterator[tuple[Any, Route]]:
        size = self._fixed_size or 1
        pending: deque[Future[tuple[Attempt, float]]] = deque()
        while True:
            chunk = read_chunk(source, size, take)
            if chunk.items:
                pending.append(batches.submit(self._timed, chunk.items))
            while pending and (chunk.is_last or len(pending) > 1 or pending[0].done()):
                attempt, seconds = pending.popleft().result()
                fitting = batch_size(BATCH_SECONDS, seconds / attempt.batch.count, self._width)
                size = self._fixed_size or min(fitting, 4 * size)
                self._attempts.append(attempt)
                yield from self._confirmed(is_last=False)
            if chunk.is_last:
                yield from self._confirmed(is_last=True)
                return chunk.finish()

    def _timed(self, items: Sequence[Any]) -> tuple[Attempt, float]:
        start = perf_counter()
        attempt = self._start(items)
        if not attempt.needs_check:
            self._deployment.finish(attempt)
        return attempt, perf_counter() - start

    def _confirmed(self, is_last: bool) -> Iterator[tuple[Any, Route]]:
        """Where no later check can confirm a batch, it runs again with a check of its own."""
        attempts, deployment = self._attempts, self._deployment
        while attempts:
            if (first := attempts[0]).results is None:
                is_stale = first.stages != deployment.stages
                is_confirmed = not is_stale and first.ended <= deployment.confirmed_until
                is_full = sum(attempt.nbytes for attempt in attempts) > MAX_UNCONFIRMED_BYTES
                if not (is_confirmed or is_stale or is_full or is_last):
                    return
                deployment.finish(first, redo=not is_confirmed)
            yield from attempts.popleft().results or ()
