"""`map` on actors: reads ahead by a bounded window, and yields the results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.api.chunks import Chunk, Take, read_chunk
from shoal.backends.host.failures import Failure
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.scheduler.dispatch.checks import MAX_UNCONFIRMED_BYTES
from shoal.scheduler.dispatch.state import WorkItem
from shoal.scheduler.plan import Route
from shoal.scheduler.planning.cost_model import BATCH_BYTES
from shoal.scheduler.stats import Trip

LANE_BYTES = 4 * BATCH_BYTES  # of inputs that may be in flight, for each lane
MAX_BYTES = 512 << 20
STRIDES = 8  # to a window. Reading and yielding take turns by the stride, so that neither stalls.
_PENDING = object()


@dataclass(eq=False, slots=True)
class MapItem(WorkItem):
    result: Any = _PENDING


class MapWindow:
    """The items that have been read and not yet yielded. It reads on the caller's thread."""

    def __init__(self, deployment: Deployment) -> None:
        self.items: deque[MapItem] = deque()
        self._deployment = deployment
        self._nbytes = 0
        self._received = threading.Event()

    def receive(self, items: Sequence[MapItem], results: Sequence[Any], _: Trip | None) -> None:
        for item, result in zip(items, results, strict=True):
            item.result = result
        self._received.set()

    def results(
        self, source: Iterator[Any], take: Take, submit: Callable[[list[MapItem]], None]
    ) -> Iterator[tuple[Any, Route]]:
        items, chunk = self.items, Chunk()
        while items or not chunk.is_last:
            check_not_forked()
            self._received.clear()
            window = self._deployment.window
            stride = max(window // STRIDES, 1)
            if not chunk.is_last and (room := self._room(window)) >= stride:
                chunk = read_chunk(source, room, take)
                submit(self._add(chunk))
            elif items[0].result is _PENDING:
                self._received.wait()
            for _ in range(max(stride, len(chunk.items))):
                if not items or items[0].result is _PENDING:
                    break
                item = items.popleft()
                self._nbytes -= item.nbytes
                yield item.result, item.lane.route if item.lane else ()
        chunk.finish()

    def _room(self, window: int) -> int:
        lanes = self._deployment.network.lanes
        unconfirmed = MAX_UNCONFIRMED_BYTES * any(lane.checks.passes for lane in lanes)
        limit = min(LANE_BYTES * max(len(lanes), 1) + unconfirmed, MAX_BYTES)
        is_full = self._nbytes >= limit and len(self.items) > 1
        return 0 if is_full else window - len(self.items)

    def _add(self, chunk: Chunk) -> list[MapItem]:
        items = list(map(MapItem, chunk.items, chunk.sizes))
        self.items.extend(items)
        self._nbytes += sum(chunk.sizes)
        for item in items:
            if type(item.payload) is Failure:
                item.result, item.ended = item.payload, True
        return items
