"""Which backends did a network's work, and where its time went."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from shoal.backends.host.batch import Span
from shoal.scheduler.plan import Route, Stage

log = logging.getLogger(__name__)

Key = TypeVar("Key")


class Timing(NamedTuple):
    """One request's seconds: waiting on the driver and the boards, travelling, and computing."""

    queue: float = 0.0
    transfer: float = 0.0
    compute: float = 0.0


class Trip(NamedTuple):
    """One batch's times. `sent` and `returned` are since the epoch, on the driver's clock."""

    items: int
    sent: float
    returned: float
    spans: tuple[Span, ...]

    @property
    def transfer(self) -> float:
        """The time that it spent at no stage."""
        at_stages = sum(span.left - span.arrived for span in self.spans)
        return max(self.returned - self.sent - at_stages, 0.0)

    def timing(self, waited: float) -> Timing:
        """That of one of its items, which waited so long on the driver. Hooks count as compute."""
        queue = waited + sum(span.queue for span in self.spans)
        return Timing(queue, self.transfer, sum(span.compute + span.hooks for span in self.spans))


@dataclass
class BackendStats:
    """One backend on one board. Times are seconds, summed over its batches."""

    board: str
    backend: str
    items: int = 0
    batches: int = 0
    queue: float = 0.0  # batches waited for the device
    transfer: float = 0.0
    compute: float = 0.0
    hooks: float = 0.0  # preprocessing and postprocessing
    nodes: tuple[int, ...] = field(default=(), repr=False)  # that it ran, by position in the graph


@dataclass(frozen=True)
class Stats:
    """A network's work so far. An item counts once for each backend, and board, that it met."""

    items: int
    failed: int
    backends: tuple[BackendStats, ...]
    items_by_board: dict[str, int]
    items_by_backend: dict[str, int]
    reissued: int = 0  # items that were sent out again

    @property
    def timing(self) -> Timing:
        """The totals over all backends."""
        return Timing(*(sum(getattr(b, name) for b in self.backends) for name in Timing._fields))


class StatsCollector:
    """Adds up a network's batches, and reports each to the observers."""

    def __init__(self) -> None:
        self.items: dict[Route, int] = defaultdict(int)
        self.nodes: dict[tuple[str, str], set[int]] = defaultdict(set)  # by board and backend
        self.failed = 0
        self.reissued = 0
        self.observers: list[Callable[[Trip], None]] = []
        self._backends: dict[tuple[str, str], BackendStats] = {}

    def of(self, board: str, backend: str) -> BackendStats:
        """Its `items` are those that it ran by itself, outside any batch."""
        if (board, backend) not in self._backends:
            self._backends[board, backend] = BackendStats(board, backend)
        return self._backends[board, backend]

    def add(self, trip: Trip, stages: Sequence[Stage], delivered: int) -> None:
        if trip.spans and (last := trip.spans[-1]).wholes:
            delivered = round(last.items * delivered / last.wholes)
        for stage in stages:
            self.nodes[stage.board, stage.backend].update(stage.nodes)
        self.items[tuple((span.board, span.backend) for span in trip.spans)] += delivered
        for span in trip.spans:
            stats = self.of(span.board, span.backend)
            stats.batches += 1
            stats.queue += span.queue
            stats.transfer += trip.transfer / len(trip.spans)
            stats.compute += span.compute
            stats.hooks += span.hooks
        for observer in self.observers:
            try:
                observer(trip._replace(items=delivered))
            except Exception:
                log.exception("an observer of the network's batches failed")

    def snapshot(self) -> Stats:
        lone = Counter[Route]({(at,): stats.items for at, stats in self._backends.copy().items()})
        routes = Counter(self.items.copy()) + lone
        by_device = _count(routes, lambda route: route)
        backends = (
            replace(self.of(*at), items=by_device.get(at, 0), nodes=tuple(sorted(self.nodes[at])))
            for at in dict.fromkeys([*by_device, *self._backends])
        )
        return Stats(
            items=sum(routes.values()),
            failed=self.failed,
            backends=tuple(backends),
            items_by_board=_count(routes, lambda route: (board for board, _ in route)),
            items_by_backend=_count(routes, lambda route: (backend for _, backend in route)),
            reissued=self.reissued,
        )


def _count(routes: Counter[Route], keys: Callable[[Route], Iterable[Key]]) -> dict[Key, int]:
    counts: Counter[Key] = Counter()
    for route, items in routes.items():
        counts.update(dict.fromkeys(keys(route), items))
    return dict(+counts)
