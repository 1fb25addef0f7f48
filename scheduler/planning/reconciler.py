"""Keeps one network's plan in step with its actors, and says which stages to load and unload."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shoal.backends.advert import Advert
from shoal.backends.device import Refusals
from shoal.graph.errors import PlacementError
from shoal.scheduler.plan import Candidate, Lane, Plan, Preference, Stage
from shoal.scheduler.planning.cost_model import CostModel
from shoal.scheduler.planning.offers import Constraints, Offer, settled
from shoal.scheduler.planning.planner import Planner

REVIEW_SECONDS = 1.0
# A review looks at every node on every candidate. Large ones are made rarer.
REVIEW_SECONDS_EACH = 5e-4
DEATHS = 2  # on one task, before the task is taken to be the cause

Objections = dict[str, dict[tuple[int, ...], str]]
"""By actor, the nodes that it is not to have after all, and why."""


class Load(NamedTuple):
    stage: Stage


class Unload(NamedTuple):
    stage: Stage


class Reconciler:
    """`lanes` are those that can take work now. Old ones serve until the whole new plan can."""

    def __init__(
        self,
        costs: CostModel,
        order: Sequence[str] | None = None,
        preference: Preference = "throughput",
        constraints: Constraints | None = None,
    ) -> None:
        self.costs = costs
        self.plan = Plan(preference=preference)
        self.lanes: tuple[Lane, ...] = ()
        self.loading: tuple[Stage, ...] = ()  # of the plan
        self.error: PlacementError | None = None  # why the plan is empty
        self._planner = Planner(costs, order, preference)
        self._first = order[0] if order else None
        self._constraints = constraints or Constraints()
        self._candidates: dict[str, Candidate] = {}
        self._stages: dict[Stage, bool] = {}  # whether each has finished loading
        self._refused: Objections = defaultdict(dict)
        self._doubted: Objections = defaultdict(dict)  # these hold only if there is another way
        self._deaths: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._is_stale = self._is_stirred = True
        self._was_hopeful = self._has_learnt = False
        self._next_review = -math.inf

    def joined(self, actor: str, advert: Advert, refusals: Refusals) -> None:
        or_whole = advert.reads_files and advert.takes_models
        offer = Offer(advert.backend, refusals, advert.whole_only, or_whole)
        offer = self._constraints.applied(self.costs.graph, offer)
        self._candidates[actor] = Candidate(actor, advert, offer)
        self._is_stale = True

    def left(self, actor: str) -> None:
        self._is_stale |= self._candidates.pop(actor, None) is not None
        self._stages = {stage: done for stage, done in self._stages.items() if stage.actor != actor}

    def forget(self, actor: str) -> None:
        """Another backend has taken this one's name."""
        self._refused.pop(actor, None)
        self._doubted.pop(actor, None)
        self._deaths = Counter({task: n for task, n in self._deaths.items() if task[0] != actor})
        self.costs.forget(actor)

    def loaded(self, stage: Stage, seconds: float | None) -> None:
        """`seconds` is for each item, if the actor tried it out."""
        if stage in self._stages:
            self._stages[stage] = self._is_stirred = True
        if seconds is not None and not self.costs.meter(stage).batches:
            self.costs.meter(stage).add(seconds, 1)
            self._has_learnt = True
        # Calibration underrates a GPU. Once tried, it may make a lane that still loads needless.
        if all(self._stages.values()) or stage.backend == "GpuAcc":
            self._next_review = -math.inf

    def measured(self, stage: Stage, seconds: float, items: int, hooks: float = 0.0) -> None:
        """`hooks` is the CPU time of its decoding and post-processing, over the board's cores."""
        self.costs.meter(stage).add(seconds, items)
        candidate = self._candidates.get(stage.actor)
        if candidate and candidate.advert.device_type != "cpu":
            self.costs.hook_meter(stage.actor).add(hooks, items)
        self._deaths.pop((stage.actor, stage.nodes), None)
        self._has_learnt = True

    def refuse(self, stage: Stage, reason: str) -> None:
        """The stage did not compile."""
        self._stages.pop(stage, None)
        self._refused[stage.actor][stage.nodes] = reason
        self._is_stale = True

    def has_refused(self, stage: Stage) -> bool:
        return stage.nodes in self._refused.get(stage.actor, ())

    def doubt(self, stage: Stage, reason: str) -> bool:
        """The stage does not run. Says whether its items may yet fare better elsewhere."""
        if stage.nodes not in self._doubted[stage.actor]:
            self._doubted[stage.actor][stage.nodes] = reason
            self._is_stale = True
        return self._is_stale or not any(stage in lane.stages for lane in self.plan.lanes)

    def died(self, stage: Stage) -> bool:
        """Its actor died on it. Says whether that has become a habit."""
        self._deaths[stage.actor, stage.nodes] += 1
        return self._deaths[stage.actor, stage.nodes] >= DEATHS

    def covered_boards(self) -> set[str]:
        """Those on which one actor takes the whole network."""
        candidates = self._objected(self._refused, self._doubted)
        return {advert.board for _, advert, offer in candidates if not any(offer.refusals)}

    @property
    def is_complete(self) -> bool:
        """Whether there is a plan, and all its lanes can take work."""
        return bool(self.plan.lanes) and not self.loading

    @property
    def is_complete_but_for_gpus(self) -> bool:
        """Whether some lane can take work, and none waits for anything but a GPU's compiler."""
        kinds = {self._candidates[stage.actor].advert.device_type for stage in self.loading}
        return bool(self.lanes) and kinds <= {"gpu"}

    def is_due(self, now: float) -> bool:
        """Whether `step` has anything to do."""
        return self._is_stale or self._is_stirred or (self._has_learnt and now >= self._next_review)

    def step(
        self, now: float, in_use: Collection[Stage] = (), hopeful: bool = False
    ) -> list[Load | Unload]:
        """Stages `in_use` stay loaded. `hopeful` says that more actors are on their way."""
        self._is_stale |= self._was_hopeful and not hopeful and self.error is not None
        self._was_hopeful = hopeful
        if self._is_stale or (self._has_learnt and now >= self._next_review):
            self._review(now, hopeful)
        planned = dict.fromkeys(stage for lane in self.plan.lanes for stage in lane.stages)
        loads = [stage for stage in planned if stage not in self._stages]
        self._stages.update(dict.fromkeys(loads, False))
        self.loading = tuple(stage for stage in planned if not self._stages[stage])
        ready = list(self._usable(self.plan.lanes))
        if not self.is_complete:
            ready += [old for old in self._usable(self.lanes) if self._may_linger(old, ready)]
        self.lanes = tuple(ready)
        needed = {*planned, *in_use, *(stage for lane in ready for stage in lane.stages)}
        unloads = [stage for stage, done in self._stages.items() if done and stage not in needed]
        for stage in unloads:
            del self._stages[stage]
        self._is_stirred = False
        return [*map(Unload, unloads), *map(Load, loads)]

    def _review(self, now: float, hopeful: bool) -> None:
        running = None if self._is_stale else self.plan
        self._is_stale = self._has_learnt = False
        size = len(self._candidates) * len(self.costs.work)
        self._next_review = now + max(REVIEW_SECONDS, REVIEW_SECONDS_EACH * size)
        self.error = None
        attempts = [[self._refused, self._doubted]]
        if any(self._doubted.values()) and not hopeful:
            attempts.append([self._refused])
        for objections in attempts:
            try:
                self.plan, self.error = (
                    self._planner.plan(self._objected(*objections), running),
                    None,
                )
                return
            except PlacementError as error:
                self.plan, self.error = Plan(preference=self.plan.preference), error

    def _objected(self, *objections: Objections) -> list[Candidate]:
        candidates = []
        for actor, advert, offer in self._candidates.values():
            for by_actor in objections:
                for nodes, reason in by_actor.get(actor, {}).items():
                    offer = offer.refusing(nodes, reason)
            candidates.append(Candidate(actor, advert, offer))
        offers = settled([candidate.offer for candidate in candidates], self._first)
        return [c._replace(offer=offer) for c, offer in zip(candidates, offers, strict=True)]

    def _usable(self, lanes: Iterable[Lane]) -> Iterable[Lane]:
        return (lane for lane in lanes if all(self._stages.get(stage) for stage in lane.stages))

    def _may_linger(self, lane: Lane, ready: Collection[Lane]) -> bool:
        is_doubted = any(s.nodes in self._doubted.get(s.actor, ()) for s in lane.stages)
        return lane not in ready and not is_doubted
