"""Chooses a network's lanes: replicas, splits within a board, and pipelines across boards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, zip_longest

from shoal.graph.errors import PlacementError
from shoal.scheduler.plan import Fallback, Lane, Plan, Preference
from shoal.scheduler.planning.allocation import allocate
from shoal.scheduler.planning.cost_model import CostModel, PricedLane
from shoal.scheduler.planning.cpu_contention import without_contention
from shoal.scheduler.planning.offers import Candidate, placement_error
from shoal.scheduler.planning.search import LaneSearch

SMALL_CLUSTER = 6  # up to this many actors are also planned as one group, across boards
SMALL_GRAPH = 12  # up to this many nodes, lanes are also improved a node or two at a time
ROUNDS = 12
GAIN = 0.02  # a lane is worth compiling only if it is this much better
HYSTERESIS = 0.1  # a running plan is replaced only by one that is this much better
LATENCY_SLACK = 1.25

Group = Sequence[Candidate]


class Planner:
    """Plans one graph, again and again as members and speeds change.

    With `order`, the backends that the user named, each node goes to the first that takes it.
    Without, nodes go where they cost least.
    """

    def __init__(
        self,
        costs: CostModel,
        order: Sequence[str] | None = None,
        preference: Preference = "throughput",
    ) -> None:
        self._costs = costs
        self._order = order
        self._preference = preference
        self._speeds: dict[str, float] = {}  # as they were at the last search
        self._places: dict[str, int] = {}  # of each board in its lane, in the last plan

    def plan(self, candidates: Sequence[Candidate], running: Plan | None = None) -> Plan:
        """The best plan. `running` is one that these same candidates are following now."""
        self._costs.refresh(candidates, batched=self._preference != "latency")
        ranked = sorted(candidates, key=self._rank)
        speeds = {candidate.actor: self._costs.speed(candidate) for candidate in ranked}
        speeds |= {f"{actor} cores": self._costs.all_cpu_seconds(actor) for actor in speeds}
        lanes = _rated([self._repriced(lane, ranked) for lane in running.lanes]) if running else []
        if not lanes or any(_has_moved(speeds[at], self._speeds[at]) for at in speeds):
            self._speeds, found = speeds, self._search(ranked)
            if not lanes or self._score(found, ranked) > self._to_beat(lanes, ranked):
                lanes = found
        lanes = sorted(without_contention(lanes, ranked, self._costs), key=lambda lane: -lane.rate)
        orders = (dict.fromkeys(stage.board for stage in lane.stages) for lane in lanes)
        self._places = {board: at for order in orders for at, board in enumerate(order)}
        fallbacks = tuple(dict.fromkeys(self._fallbacks(lanes, ranked)))
        return Plan(tuple(lanes), self._preference, fallbacks, self._unused(lanes, ranked))

    def _rank(self, candidate: Candidate) -> tuple[int, float]:
        place = self._order.index(candidate.advert.backend) if self._order else 0
        return place, -self._costs.speed(candidate)

    def _search(self, ranked: Group) -> list[Lane]:
        plans = [self._preferred(list(self._board_by_board(ranked)), ranked)]
        is_small = len(ranked) <= SMALL_CLUSTER and len({c.advert.board for c in ranked}) > 1
        if is_small and not self._order:
            plans.append(self._preferred(self._serve(ranked), ranked))
        if not any(plans):
            raise self._why_not(ranked)
        return max(filter(None, plans), key=lambda lanes: self._score(lanes, ranked))

    def _score(self, lanes: Sequence[Lane], ranked: Group) -> tuple[float, ...]:
        if self._preference == "low_power":
            return tuple(-part for part in _power(lanes[0], ranked))
        if self._preference == "latency":
            return (1 / min(lane.latency for lane in lanes),)
        return (sum(lane.rate for lane in lanes),)

    def _to_beat(self, running: Sequence[Lane], ranked: Group) -> tuple[float, ...]:
        *strict, measured = self._score(running, ranked)
        return *strict, measured + HYSTERESIS * abs(measured)

    def _board_by_board(self, ranked: Group) -> Iterator[Lane]:
        """Each board that can serve alone does. The others are grouped until they can."""
        boards: dict[str, list[Candidate]] = defaultdict(list)
        for candidate in ranked:
            boards[candidate.advert.board].append(candidate)
        lacking: dict[tuple[str, ...], list[Group]] = defaultdict(list)
        for board in boards.values():
            if lanes := self._serve(board):
                yield from lanes
            else:
                lacking[tuple(sorted(c.advert.backend for c in board))].append(board)
        group: list[Candidate] = []
        for unlike in chain.from_iterable(zip_longest(*lacking.values(), fillvalue=())):
            group = sorted([*group, *unlike], key=self._rank)
            if unlike and (lanes := self._serve(group)):
                yield from lanes
                group = []

    def _serve(self, group: Group) -> list[Lane]:
        if not group:
            return []
        if self._preference == "low_power":
            return self._lowest_power(group)
        search = LaneSearch(self._costs, group)
        options = self._first_options(search, group)
        if not options:
            return []
        if self._preference == "latency":
            return _rated([self._best(search, options, lambda option: option.lane.latency)])
        if not self._order and len({candidate.resource for candidate in group}) > 1:
            self._improve(search, group, options)
        while not search.fit(lanes := _rated(options)):
            weakest = min(lanes, key=lambda lane: lane.rate)
            options = [
                option for option in options if option.lane in lanes and option.lane != weakest
            ]
        return lanes

    def _first_options(self, search: LaneSearch, group: Group) -> list[PricedLane]:
        """A lane led by each candidate that may lead, and the one that takes least time in all."""
        everyone = range(len(group))
        able = [
            at
            for at in everyone
            if not group[at].offer.refusals or None in group[at].offer.refusals
        ]
        if self._order:
            able = [at for at in able if group[at].advert.backend == group[able[0]].advert.backend]
        options = [
            search.in_order([lead, *everyone[:lead], *everyone[lead + 1 :]]) for lead in able
        ]
        if not self._order and len(group) > 1:
            options.append(search.cheapest({candidate.resource: 1.0 for candidate in group}))
        if not any(options):
            options.append(search.spread(self._pipeline_order(group)))
        return list({option.lane: option for option in options if option}.values())

    def _pipeline_order(self, group: Group) -> list[int]:
        """Boards keep their places and new ones fill the gaps, so that few weights must move."""
        boards = {candidate.advert.board for candidate in group}
        places = {board: at for board, at in self._places.items() if board in boards}
        gaps = sorted(set(range(len(boards))) - set(places.values()))
        places |= dict(zip(sorted(boards - places.keys()), gaps, strict=False))
        keys = [(self._rank(c)[0], c.advert.last_resort, places[c.advert.board]) for c in group]
        return sorted(range(len(group)), key=keys.__getitem__)

    def _improve(self, search: LaneSearch, group: Group, options: list[PricedLane]) -> None:
        """Column generation: adds lanes that make use of what the best mix so far leaves idle."""
        for _ in range(ROUNDS):
            rates, worth = allocate([option.loads for option in options])
            floor = 1e-6 * sum(rates)  # even an idle device is not given work for nothing
            prices = {c.resource: max(worth.get(c.resource, 0.0), floor) for c in group}
            cost = partial(_cost, prices=prices)
            best = self._best(search, [*options, *filter(None, [search.cheapest(prices)])], cost)
            if cost(best) > 1 - GAIN:
                return
            options.append(best)

    def _best(
        self,
        search: LaneSearch,
        options: Sequence[PricedLane],
        score: Callable[[PricedLane], float],
    ) -> PricedLane:
        if not self._order and len(self._costs.work) <= SMALL_GRAPH:
            options = [search.improved(option, score) for option in options]
        return min(options, key=score)

    def _lowest_power(self, group: Group) -> list[Lane]:
        """The best lane of the fewest devices that can form one."""
        if placement_error(self._costs.graph, [candidate.offer for candidate in group]):
            return []
        for count in range(1, min(len(group), SMALL_CLUSTER) + 1):
            options = [
                option
                for few in ([group] if self._order else combinations(group, count))
                for option in self._first_options(LaneSearch(self._costs, few), few)
            ]
            if options:
                return _rated([min(options, key=lambda option: _power(option.lane, group))])
        return []

    def _preferred(self, lanes: list[Lane], ranked: Group) -> list[Lane]:
        if self._preference == "latency":
            least = min((lane.latency for lane in lanes), default=0.0)
            return [lane for lane in lanes if lane.latency <= LATENCY_SLACK * least]
        if self._preference == "low_power":
            return sorted(lanes, key=lambda lane: _power(lane, ranked))[:1]
        return lanes

    def _repriced(self, lane: Lane, ranked: Group) -> PricedLane:
        group = [candidate for candidate in ranked if candidate.actor in lane.actors]
        position = {candidate.actor: at for at, candidate in enumerate(group)}
        owners = sorted((node, position[s.actor]) for s in lane.stages for node in s.nodes)
        return self._costs.price(group, tuple((owner,) for _, owner in owners))

    def _fallbacks(self, lanes: Sequence[Lane], ranked: Group) -> Iterator[Fallback]:
        """For each node, why the backends of its board that rank above its owner do not have it."""
        nodes = self._costs.graph.nodes
        above: dict[str, list[Candidate]] = {}
        boards: dict[str, list[Candidate]] = defaultdict(list)
        for candidate in ranked:
            above[candidate.actor] = list(boards[candidate.advert.board])
            boards[candidate.advert.board].append(candidate)
        for lane in lanes:
            for stage in lane.stages:
                for actor, advert, offer in above[stage.actor]:
                    is_main_cpu = advert.device_type == "cpu" and not advert.last_resort
                    if self._order or actor in lane.actors or is_main_cpu:
                        for at in stage.nodes:
                            reason = offer.refusals[at] or "moving it there would not pay"
                            yield Fallback(
                                nodes[at].name, nodes[at].op.kind, advert.backend, reason
                            )

    def _unused(self, lanes: Sequence[Lane], ranked: Group) -> dict[str, str]:
        used = {actor for lane in lanes for actor in lane.actors}
        not_chosen = (
            "others come before it" if self._order else f"it would not improve {self._preference}"
        )
        return {
            f"{advert.board}/{advert.backend}": self._costs.memory.shortage(advert) or not_chosen
            if None in offer.refusals
            else next(filter(None, offer.refusals), not_chosen)
            for actor, advert, offer in ranked
            if actor not in used
        }

    def _why_not(self, ranked: Group) -> PlacementError:
        error = placement_error(self._costs.graph, [candidate.offer for candidate in ranked])
        able = [c.advert for c in ranked if not c.offer.refusals or None in c.offer.refusals]
        return error or self._costs.memory.no_room(able)


def _rated(options: Sequence[PricedLane]) -> list[Lane]:
    """The lanes of the best mix, each with its rate."""
    if len({resource for option in options for resource in option.loads}) == sum(
        len(option.loads) for option in options
    ):
        rates = [1 / option.lane.seconds for option in options]  # they share nothing
    else:
        rates = allocate([option.loads for option in options]).rates
    return [
        replace(option.lane, rate=rate)
        for option, rate in zip(options, rates, strict=True)
        if rate > 0 and (len(option.lane.stages) == 1 or rate > GAIN / 2 * max(rates))
    ]


def _has_moved(speed: float, before: float) -> bool:
    return abs(speed - before) > HYSTERESIS * before


def _cost(option: PricedLane, prices: Mapping[str, float]) -> float:
    """The items that the others would lose for each one that this lane does."""
    return sum(seconds * prices[resource] for resource, seconds in option.loads.items())


def _power(lane: Lane, group: Group) -> tuple[int, int, float]:
    """Orders lanes by how many devices they keep awake, then by those devices' classes."""
    classes = {c.resource: c.advert.power_class for c in group if c.actor in lane.actors}
    return len(classes), sum(classes.values()), lane.seconds
