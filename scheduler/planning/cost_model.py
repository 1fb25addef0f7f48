"""Predicts what a lane costs. It starts from calibrated speeds, and learns from every batch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from shoal.backends.host.cpu_time import CpuSeconds
from shoal.graph.ir import Graph
from shoal.graph.work import nbytes, work
from shoal.scheduler.plan import Lane, Stage
from shoal.scheduler.planning.memory import MemoryModel
from shoal.scheduler.planning.offers import Candidate
from shoal.scheduler.planning.partition import Partitioner

BATCH_SECONDS = 0.08  # long enough that an actor call is a small share of it
LARGEST_BATCH = 1024
BATCH_BYTES = 16 << 20
# A backend that has run nothing yet is taken to be this much faster than the best, so it is tried.
OPTIMISM = 4.0
DEFAULT_SPEED = 1e10
# Whatever was measured, a last resort is taken to be this much slower than the best other backend
# on the same device. Once out of the plan, that one would never be measured again.
LAST_RESORT_SLOWNESS = 4.0
OUTLIER_FACTOR = 4.0
DECAY = 0.7  # the weight that past batches keep when a new one is measured

Assignment = tuple[tuple[int, ...], ...]
"""For each node, the candidates that may have it, by their position in a group."""


def batch_size(target_seconds: float, item_seconds: float, width: int) -> int:
    """The multiple of `width` that takes about the target time."""
    return min(max(round(target_seconds / item_seconds / width), 1) * width, LARGEST_BATCH)


@dataclass
class Link:
    """What it costs to reach a board."""

    call_seconds: float = 1e-3
    bandwidth: float = 1e9  # bytes each second


LOCAL = Link()


@dataclass
class MovingAverage:
    """Seconds for each item, over recent batches."""

    seconds: float = 0.0
    items: float = 0.0
    batches: int = 0
    was_outlier: bool = False

    def add(self, seconds: float, items: int) -> None:
        """One very slow batch may have met a compile or a pause. Two in a row count in full."""
        limit = OUTLIER_FACTOR * items * self.each if self.batches > 1 else math.inf
        self.was_outlier, was_outlier = seconds > limit, self.was_outlier
        seconds = seconds if was_outlier else min(seconds, limit)
        kept = DECAY if self.batches > 1 else 0.0  # the first batch pays for warming up
        self.seconds = kept * self.seconds + seconds
        self.items = kept * self.items + items
        self.batches += 1

    @property
    def each(self) -> float:
        return max(self.seconds / self.items, 1e-9)


class PricedLane(NamedTuple):
    """A lane, and the seconds for which each of its items keeps each resource busy."""

    lane: Lane
    loads: dict[str, float]


class _Piece(NamedTuple):
    owner: int
    nodes: tuple[int, ...]
    work: int
    weights: int
    live: int
    reads: dict[int, int]  # bytes, by the earlier piece that makes them


class CostModel:
    """The costs of one graph."""

    def __init__(self, graph: Graph, links: dict[str, Link] | None = None) -> None:
        self.graph = graph
        self.links = {} if links is None else links  # by board
        self.work = [work(node) for node in graph.nodes]
        item = sum(tensor.least_bytes for tensor in graph.inputs + graph.outputs)
        self.memory = MemoryModel(graph, max(min(LARGEST_BATCH * item, BATCH_BYTES), item))
        self.crossing = _crossing_bytes(graph)
        self._total_work = sum(self.work)
        self._whole = self._piece(0, tuple(range(len(graph.nodes))), {})
        self.partitioner = Partitioner(graph)
        self._pieces: dict[Assignment, list[_Piece]] = {}
        self._measured: dict[str, dict[tuple[int, ...], MovingAverage]] = {}  # by actor, then nodes
        self._measured_speeds: dict[str, float] = {}
        # As `_measured`, with a meter for each field of `CpuSeconds`.
        self._cpu: dict[str, dict[tuple[int, ...], list[MovingAverage]]] = {}
        self._hooks: dict[str, MovingAverage] = {}  # by actor
        self._ceilings: dict[str, float] = {}  # of a last resort's speed, by resource
        self._fallback_speed = DEFAULT_SPEED
        self._calls_per_item = 1.0

    def meter(self, stage: Stage) -> MovingAverage:
        """Where the stage's batches are to be recorded."""
        meters = self._measured.setdefault(stage.actor, {})
        return meters.setdefault(stage.nodes, MovingAverage())

    def hook_meter(self, actor: str) -> MovingAverage:
        """Where the time that its batches spend in hooks is to be recorded, waiting included."""
        return self._hooks.setdefault(actor, MovingAverage())

    def add_cpu_seconds(self, stage: Stage, spent: CpuSeconds, items: int) -> None:
        stages = self._cpu.setdefault(stage.actor, {})
        meters = stages.setdefault(stage.nodes, [MovingAverage() for _ in spent])
        for meter, seconds in zip(meters, spent, strict=True):
            meter.add(seconds, items)

    def cpu_seconds(self, stage: Stage) -> CpuSeconds | None:
        """For each item. The first batch does not count, since it imports the hooks."""
        meters = self._cpu.get(stage.actor, {}).get(stage.nodes)
        return CpuSeconds(*(m.each for m in meters)) if meters and meters[0].batches > 1 else None

    def all_cpu_seconds(self, actor: str) -> float:
        measured = (self.cpu_seconds(Stage(actor, nodes)) for nodes in self._cpu.get(actor, ()))
        return sum(map(sum, filter(None, measured)))

    def forget(self, actor: str) -> None:
        self._measured.pop(actor, None)
        self._cpu.pop(actor, None)
        self._measured_speeds.pop(actor, None)

    def refresh(self, candidates: Sequence[Candidate], batched: bool) -> None:
        """Updates the speeds from what has been measured, before a round of planning."""
        self._pieces.clear()
        for actor, _, _ in candidates:
            meters = [(n, m) for n, m in list(self._measured.get(actor, {}).items()) if m.batches]
            if meters:
                done = sum(self.work[at] for nodes, _ in meters for at in nodes)
                self._measured_speeds[actor] = max(done, 1) / sum(meter.each for _, meter in meters)
        known = [
            s for c in candidates if (s := self._measured_speeds.get(c.actor) or c.advert.speed)
        ]
        self._fallback_speed = OPTIMISM * max(known, default=DEFAULT_SPEED)
        others = [c for c in candidates if not c.advert.last_resort and None in c.offer.refusals]
        self._ceilings = {
            c.resource: self.speed(c) / LAST_RESORT_SLOWNESS for c in sorted(others, key=self.speed)
        }
        item_seconds = self._total_work / max(known, default=DEFAULT_SPEED)
        share = min(max(item_seconds / BATCH_SECONDS, 1 / LARGEST_BATCH), 1.0)
        self._calls_per_item = share if batched else 1.0

    def speed(self, candidate: Candidate) -> float:
        speed = (
            self._measured_speeds.get(candidate.actor)
            or candidate.advert.speed
            or self._fallback_speed
        )
        return min(speed, self._ceiling(candidate))

    def call_seconds(self, candidate: Candidate) -> float:
        """An item's share of the call that brings its batch."""
        return self.links.get(candidate.advert.board, LOCAL).call_seconds * self._calls_per_item

    def byte_seconds(self, sender: Candidate, receiver: Candidate) -> float:
        """What handing over one byte costs each of the two."""
        boards = {sender.advert.board, receiver.advert.board}
        links = [self.links.get(board, LOCAL) for board in boards if len(boards) > 1]
        return 1 / min(link.bandwidth for link in (LOCAL, *links))

    def price(self, group: Sequence[Candidate], owners: Assignment) -> PricedLane:
        if owners not in self._pieces:
            self._pieces[owners] = self._cut(owners)
        pieces = self._pieces[owners]
        seconds = [self._own_seconds(group[piece.owner], piece) for piece in pieces]
        for at, piece in enumerate(pieces):
            for feed, size in piece.reads.items():
                handing = size * self.byte_seconds(group[pieces[feed].owner], group[piece.owner])
                seconds[at] += handing
                seconds[feed] += handing
        stages: list[Stage] = []
        finishes: list[float] = []
        loads: dict[str, float] = {}
        for (owner, nodes, _, weights, live, reads), taken in zip(pieces, seconds, strict=True):
            actor, advert, _ = candidate = group[owner]
            place = advert.backend, advert.board, advert.device_type
            needs = weights, taken, self.memory.working(live, advert)
            stages.append(Stage(actor, nodes, *place, (*reads,), sum(reads.values()), *needs))
            finishes.append(max((finishes[feed] for feed in reads), default=0.0) + taken)
            loads[candidate.resource] = (
                loads.get(candidate.resource, 0) + taken / advert.concurrency
            )
        used = [group[owner] for owner in dict.fromkeys(piece.owner for piece in pieces)]
        home = max(used, key=lambda c: (loads[c.resource], c.advert.threads))
        lane = Lane(
            tuple(stages),
            home.actor,
            loads[home.resource],
            latency=max(finishes),
            # A host-driven device's batch is copied while one is decoded and one is computed.
            depth=len(used) + home.advert.concurrency + home.advert.host_driven,
            width=home.advert.threads,
            cores=used[0].advert.cores,
        )
        return PricedLane(lane, loads)

    def _own_seconds(self, candidate: Candidate, piece: _Piece) -> float:
        meter = self._measured.get(candidate.actor, {}).get(piece.nodes)
        computing = meter.each if meter and meter.batches else piece.work / self.speed(candidate)
        return max(computing, piece.work / self._ceiling(candidate)) + self.call_seconds(candidate)

    def _ceiling(self, candidate: Candidate) -> float:
        ceiling = self._ceilings.get(candidate.resource, math.inf)
        return ceiling if candidate.advert.last_resort else math.inf

    def _cut(self, owners: Assignment) -> list[_Piece]:
        if len(set(owners)) <= 1:
            return [self._whole._replace(owner=owners[0][0] if owners else 0)]
        made_in: dict[str, int] = {}
        pieces: list[_Piece] = []
        for owner, positions in self.partitioner.parts(owners):
            nodes = [self.graph.nodes[at] for at in positions]
            reads: Counter[int] = Counter()
            for tensor in {
                t.name: t for n in nodes for t in n.inputs if t.name in made_in
            }.values():
                reads[made_in[tensor.name]] += nbytes(tensor)
            made_in.update((tensor.name, len(pieces)) for node in nodes for tensor in node.outputs)
            pieces.append(self._piece(owner, positions, reads))
        return pieces

    def _piece(self, owner: int, nodes: tuple[int, ...], reads: dict[int, int]) -> _Piece:
        load = sum(self.work[at] for at in nodes)
        return _Piece(
            owner, nodes, load, self.memory.weights(nodes), self.memory.live(nodes), reads
        )


def _crossing_bytes(graph: Graph) -> list[int]:
    """For each node, the bytes that a cut just before it would have to carry."""
    last_read = {t.name: at for at, node in enumerate(graph.nodes) for t in node.inputs}
    changes = [0] * (len(graph.nodes) + 1)
    for at, node in enumerate(graph.nodes):
        for tensor in node.outputs:
            changes[at + 1] += nbytes(tensor)
            changes[last_read.get(tensor.name, at) + 1] -= nbytes(tensor)
    return list(accumulate(changes[:-1]))
