"""Searches for lanes through a small group of devices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.cost_model import Assignment, CostModel, PricedLane
from shoal.scheduler.planning.memory import Usage
from shoal.scheduler.planning.offers import Candidate, first_takers

BALANCING_STEPS = 12


class LaneSearch:
    """Makes lanes for one group. Each is priced, and fits the memory of its devices and boards."""

    def __init__(self, costs: CostModel, group: Sequence[Candidate]) -> None:
        self._costs = costs
        self._group = group
        self._adverts = {candidate.actor: candidate.advert for candidate in group}
        self._in_parts = [at for at, c in enumerate(group) if not c.offer.whole_only]
        self._seen: dict[Assignment, PricedLane | None] = {}

    def in_order(self, order: Sequence[int]) -> PricedLane | None:
        """Each node goes to the first of these candidates that takes it."""
        first = self._group[order[0]]
        if not any(first.offer.refusals):
            return self._priced(((order[0],),) * len(self._costs.work))
        offers = [replace(self._group[at].offer, backend=str(at)) for at in order]
        takers = first_takers(self._costs.graph, offers)
        return self._priced(tuple(tuple(map(int, names)) for names in takers))

    def cheapest(self, prices: Mapping[str, float]) -> PricedLane | None:
        """The lane that costs least at these prices for a second of each resource.

        It is a shortest path along the nodes, in which moving to another device pays for the
        hand-over. So a few nodes that would save less than that stay where they are.
        """
        costs, group = self._costs, [self._group[at] for at in self._in_parts]
        unit_prices = [prices[c.resource] / c.advert.concurrency for c in group]
        per_work = [price / costs.speed(c) for price, c in zip(unit_prices, group, strict=True)]
        per_call = [
            price * costs.call_seconds(c) for price, c in zip(unit_prices, group, strict=True)
        ]
        devices = range(len(group))
        per_byte = [
            [
                (unit_prices[a] + unit_prices[b]) * costs.byte_seconds(group[a], group[b])
                for a in devices
            ]
            for b in devices
        ]
        totals = list(per_call)
        came_from: list[list[int]] = []
        for at, (work, crossing) in enumerate(zip(costs.work, costs.crossing, strict=True)):
            before, totals, sources = totals, [math.inf] * len(group), list(devices)
            for here in devices:
                if group[here].offer.refusals[at]:
                    continue
                best = before[here]
                for there in devices:
                    moved = before[there] + per_call[here] + crossing * per_byte[here][there]
                    if moved < best:
                        best, sources[here] = moved, there
                totals[here] = best + work * per_work[here]
            came_from.append(sources)
        if min(totals, default=math.inf) == math.inf:
            return None
        path = [totals.index(min(totals))]
        for sources in came_from[:0:-1]:
            path.append(sources[path[-1]])
        return self._priced(tuple((self._in_parts[device],) for device in reversed(path)))

    def improved(self, start: PricedLane, score: Callable[[PricedLane], float]) -> PricedLane:
        """Moves a few nodes at a time, for as long as that lowers the score."""
        while score(best := min([start, *self._neighbours(start.lane)], key=score)) < score(start):
            start = best
        return start

    def _neighbours(self, lane: Lane) -> Iterator[PricedLane]:
        """The lanes that differ in where one node, one node and its reader, or one stage runs."""
        position = {candidate.actor: at for at, candidate in enumerate(self._group)}
        owners = {node: position[stage.actor] for stage in lane.stages for node in stage.nodes}
        if not set(owners.values()).issubset(self._in_parts):
            return
        moves = [*zip(owners), *self._costs.partitioner.edges, *(s.nodes for s in lane.stages)]
        for nodes, other in product(dict.fromkeys(moves), self._in_parts):
            moved = owners | dict.fromkeys(nodes, other)
            if moved != owners and not any(self._group[other].offer.refusals[n] for n in nodes):
                priced = self._priced(tuple((moved[node],) for node in range(len(moved))))
                yield from [priced] if priced else ()

    def spread(self, order: Sequence[int]) -> PricedLane | None:
        """A pipeline for weights that fit no one device, as even as their memory allows."""
        order = [at for at in order if at in self._in_parts]
        best = self._filled(order, math.inf)
        if not best:
            return None
        low, high = 0.0, sum(self._costs.work) / min(map(self._costs.speed, self._group))
        for _ in range(BALANCING_STEPS):
            middle = (low + high) / 2
            if owners := self._filled(order, middle):
                best, high = owners, middle
            else:
                low = middle
        return self._priced(best)

    def fit(self, lanes: Iterable[Lane]) -> bool:
        """Whether there is room for these lanes together. They share their equal stages."""
        usage = Usage()
        for stage in {stage for lane in lanes for stage in lane.stages}:
            usage.add(stage.actor, stage.board, stage.weights, stage.working)
        return all(usage.fits(a, advert) for a, advert in self._adverts.items() if a in usage)

    def _filled(self, order: Sequence[int], limit: float) -> Assignment | None:
        """Fills one device after another, each to its memory or to `limit` seconds."""
        memory, usage = self._costs.memory, Usage()
        busy = dict.fromkeys((candidate.resource for candidate in self._group), 0.0)
        held: dict[int, set[str]] = defaultdict(set)  # the names of each one's constants
        owners: list[tuple[int, ...]] = []
        full: set[int] = set()
        for node, work in enumerate(self._costs.work):
            constants, live = memory.constants[node], memory.live([node])
            for at in order:
                actor, advert, offer = candidate = self._group[at]
                if at in full or offer.refusals[node]:
                    continue
                seconds = busy[candidate.resource] + work / self._costs.speed(candidate)
                weights = sum(size for name, size in constants.items() if name not in held[at])
                needs = weights, memory.working(live, advert)
                if seconds <= limit and usage.fits(actor, advert, *needs):
                    break
                if actor in usage:
                    full.add(at)
            else:
                return None
            busy[candidate.resource] = seconds
            held[at].update(constants)
            usage.add(actor, advert.board, *needs)
            owners.append((at,))
        return tuple(owners)

    def _priced(self, owners: Assignment) -> PricedLane | None:
        if not all(owners):
            return None
        if owners not in self._seen:
            priced = self._costs.price(self._group, owners)
            self._seen[owners] = priced if self.fit([priced.lane]) else None
        return self._seen[owners]
