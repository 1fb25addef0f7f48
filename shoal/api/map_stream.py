"""`map` through actors: reads ahead by a bounded window, and gives the results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.api.chunks import Chunk, Take, read_chunk
from shoal.backends.failures import Failure
from shoal.cluster.driver.batch_call import ItemStream
from shoal.scheduler.dispatch.state import BATCH_BYTES, WorkItem
from shoal.scheduler.stats import Trip

LANE_BYTES = 4 * BATCH_BYTES  # of inputs that may be out, for each lane
MOST_BYTES = 512 << 20
STRIDES = 8  # to a window. Reading and yielding take turns by the stride, so that neither stalls.
_PENDING = object()


@dataclass(eq=False, slots=True)
class MapItem(WorkItem):
    result: Any = _PENDING


@dataclass(eq=False, kw_only=True)
class MapStream(ItemStream):
    """The source is read on the caller's thread, as an ordinary loop would read it."""

    _slots: deque[MapItem] = field(default_factory=deque)
    _nbytes: int = 0
    _news: threading.Event = field(default_factory=threading.Event)

    def settle(self, tickets: Sequence[MapItem], results: Sequence[Any], trip: Trip | None) -> None:
        for slot, result in zip(tickets, results, strict=True):
            slot.result = result
        self._news.set()

    @property
    def unfinished(self) -> list[MapItem]:
        return list(self._slots)

    def results(
        self, source: Iterator[Any], take: Take, submit: Callable[[ItemStream, list[MapItem]], None]
    ) -> Iterator[Any]:
        slots, chunk = self._slots, Chunk()
        while slots or not chunk.is_last:
            self._news.clear()
            window = self.deployment.window
            stride = max(window // STRIDES, 1)
            if not chunk.is_last and (room := self._room(window)) >= stride:
                chunk = read_chunk(source, room, take)
                submit(self, self._enter(chunk))
            elif slots[0].result is _PENDING:
                self._news.wait()
            for _ in range(max(stride, len(chunk.items))):
                if not slots or slots[0].result is _PENDING:
                    break
                slot = slots.popleft()
                self._nbytes -= slot.nbytes
                yield slot.result
        chunk.finish()

    def _room(self, window: int) -> int:
        limit = min(LANE_BYTES * max(len(self.network.lanes), 1), MOST_BYTES)
        is_heavy = self._nbytes >= limit and len(self._slots) > 1
        return 0 if is_heavy else window - len(self._slots)

    def _enter(self, chunk: Chunk) -> list[MapItem]:
        slots = list(map(MapItem, chunk.items, chunk.sizes))
        self._slots.extend(slots)
        self._nbytes += sum(chunk.sizes)
        for slot in slots:
            if type(slot.payload) is Failure:
                slot.result, slot.ended = slot.payload, True
        return slots
