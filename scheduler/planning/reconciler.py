"""Keeps one network's plan in step with its actors, and says which stages to load and unload."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shoal.backends.host.advert import Advert, Room
from shoal.backends.host.cpu_time import CpuSeconds
from shoal.backends.host.device import Refusals
from shoal.backends.host.failures import Failure, FailureKind
from shoal.graph.errors import PlacementError
from shoal.graph.ops.custom import unknown_operators
from shoal.scheduler.plan import Fallback, Lane, Plan, Preference, Stage
from shoal.scheduler.planning.cost_model import CostModel
from shoal.scheduler.planning.memory import NoRoom
from shoal.scheduler.planning.offers import Candidate, Constraints, Offer, resolve_whole_offers
from shoal.scheduler.planning.planner import Planner

log = logging.getLogger(__name__)

REPLAN_SECONDS = 1.0
# Planning looks at every node on every candidate, so a large plan is made less often.
REPLAN_SECONDS_EACH = 5e-4
# After a lane is left out, the others first warm up at their new pace, or it would come back.
SETTLE_SECONDS = 4.0
MAX_CRASHES = 2  # on one task, before the task is taken to be the cause

Exclusions = dict[str, dict[tuple[int, ...], str]]
"""By actor, the nodes that it is not to have after all, and why."""


class Load(NamedTuple):
    stage: Stage


class Unload(NamedTuple):
    stage: Stage


class Reconciler:
    """`lanes` are those that can take work now. Old ones serve until the whole new plan can.

    Plug-ins are checked unless the user named them: in a pin, or in an `order` that `is_named`.
    """

    def __init__(
        self,
        costs: CostModel,
        order: Sequence[str] | None = None,
        preference: Preference = "throughput",
        constraints: Constraints | None = None,
        is_named: bool = True,
    ) -> None:
        self.costs = costs
        self.plan = Plan(preference=preference)
        self.lanes: tuple[Lane, ...] = ()
        self.loading: tuple[Stage, ...] = ()  # of the plan
        self.error: PlacementError | None = None  # why the plan is empty
        self._planner = Planner(costs, order, preference)
        self._first = order[0] if order else None
        self._constraints = constraints or Constraints()
        self._trusted = {*(order if order and is_named else ()), *self._constraints.pins.values()}
        self._rejected: dict[str, tuple[tuple[int, ...], str]] = {}  # by backend: where, and why
        self._candidates: dict[str, Candidate] = {}
        self._stages: dict[Stage, bool] = {}  # whether each has finished loading
        self._refused: Exclusions = defaultdict(dict)
        self._avoided: Exclusions = defaultdict(dict)  # these hold only if there is another way
        self._refused_shapes: dict[tuple[str, tuple[int, ...]], str] = {}  # by backend and nodes
        self._crashes: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._is_stale = self._is_dirty = True
        self._expected_actors = self._has_measured = False
        self._next_replan = -math.inf

    def joined(self, actor: str, advert: Advert, refusals: Refusals) -> None:
        offer = self._constraints.applied(self.costs.graph, Offer.of(advert, refusals))
        self._candidates[actor] = Candidate(actor, advert, offer)
        self._is_stale = True

    def left(self, actor: str) -> None:
        self._is_stale |= self._candidates.pop(actor, None) is not None
        self._stages = {stage: done for stage, done in self._stages.items() if stage.actor != actor}

    def forget(self, actor: str, backend: str) -> None:
        """Another backend has taken this one's name."""
        self._rejected.pop(backend, None)
        self._refused.pop(actor, None)
        self._avoided.pop(actor, None)
        self._crashes = Counter({task: n for task, n in self._crashes.items() if task[0] != actor})
        self.costs.forget(actor)

    def loaded(self, stage: Stage, seconds: float | None) -> None:
        """`seconds` is for each item, if the actor measured it."""
        if stage in self._stages:
            self._stages[stage] = self._is_dirty = True
        if seconds is not None and not self.costs.meter(stage).batches:
            self.costs.meter(stage).add(seconds, 1)
            self._has_measured = True
        # Calibration underrates a GPU. Once measured, it may make a lane that still loads needless.
        if all(self._stages.values()) or stage.device_type == "gpu":
            self._next_replan = -math.inf

    def measured(
        self, stage: Stage, seconds: float, items: int, cpu: CpuSeconds, hooks: float = 0.0
    ) -> None:
        self.costs.hook_meter(stage.actor).add(hooks, items)
        self.costs.meter(stage).add(seconds, items)
        self.costs.add_cpu_seconds(stage, cpu, items)
        self._crashes.pop((stage.actor, stage.nodes), None)
        self._has_measured = True

    def refuse(self, stage: Stage, reason: str) -> None:
        """The stage did not compile."""
        log.warning("%s cannot load %d node(s): %s", stage.actor, len(stage.nodes), reason)
        self._stages.pop(stage, None)
        self._refused[stage.actor][stage.nodes] = reason
        self._is_stale = True

    def found_room(self, actor: str, room: Room, refused: Stage | None = None) -> None:
        """The actor's room has changed. `refused` is a stage that it therefore did not load."""
        if refused:
            self._stages.pop(refused, None)
        if candidate := self._candidates.get(actor):
            self._candidates[actor] = candidate._replace(
                advert=replace(candidate.advert, room_left=room)
            )
            self._is_stale = True

    def short_of_room(self) -> dict[str, Room]:
        """The actors that cannot hold the whole network, on boards that have no part of it."""
        used = {stage.board for lane in self.plan.lanes for stage in lane.stages}
        return {
            actor: advert.room
            for actor, advert, _ in self._candidates.values()
            if advert.board not in used and self.costs.memory.shortage(advert)
        }

    @property
    def lacks_board_memory(self) -> bool:
        """Whether there is no plan for that cause, so that no other backend there would help."""
        rooms = (
            advert.room for _, advert, offer in self._candidates.values() if not any(offer.refusals)
        )
        return isinstance(self.error, NoRoom) and any(
            r.device >= min(r.board, r.free) for r in rooms
        )

    def has_refused(self, stage: Stage) -> bool:
        return stage.nodes in self._refused.get(stage.actor, ())

    def avoid(self, stage: Stage, reason: str) -> bool:
        """The stage does not run. Returns whether its items may yet succeed elsewhere."""
        if stage.nodes not in self._avoided[stage.actor]:
            log.warning("%s cannot run %d node(s): %s", stage.actor, len(stage.nodes), reason)
            self._avoided[stage.actor][stage.nodes] = reason
            self._is_stale = True
        return self._is_stale or not any(stage in lane.stages for lane in self.plan.lanes)

    def should_retry(self, stages: Sequence[Stage], failures: Mapping[int, Failure]) -> bool:
        """Whether a batch failed through one of its backends, and a new plan may avoid that."""
        if wrong := next((f for f in failures.values() if f.kind is FailureKind.WRONG), None):
            self._reject(stages[wrong.stage], wrong.message)
        if self._rejected and any(stage.backend in self._rejected for stage in stages):
            return True
        fault = next((f for f in failures.values() if f.kind is FailureKind.BACKEND), None)
        return fault is not None and self.avoid(stages[fault.stage], fault.message)

    def _reject(self, stage: Stage, reason: str) -> None:
        if stage.backend not in self._rejected:
            log.warning(
                "%s is taken off this network: on %s, %s", stage.backend, stage.board, reason
            )
            self._rejected[stage.backend] = stage.nodes, reason
            self._is_stale = True

    @property
    def rejected(self) -> dict[str, str]:
        """Why each plug-in that failed a check did. It gets no more work, on any board."""
        return {backend: reason for backend, (_, reason) in self._rejected.copy().items()}

    def refused_shape(self, stage: Stage, reason: str) -> Constraints:
        """Records it among the fallbacks, and returns the constraints of a plan for such items."""
        log.warning("%s refuses a shape for %d node(s): %s", stage.actor, len(stage.nodes), reason)
        refusal = {(stage.backend, stage.nodes): reason}
        self._refused_shapes = refusal | self._refused_shapes
        return replace(self._constraints, excluded={**self._constraints.excluded, **refusal})

    @property
    def fallbacks(self) -> list[Fallback]:
        """The plan's, and those from some shapes, failed checks and actors that have ended."""
        nodes = self.costs.graph.nodes
        rejected = {(backend, at): why for backend, (at, why) in self._rejected.copy().items()}
        ended = {
            (Stage(actor, at).backend, at): why
            for actor in self._refused.keys() - self._candidates.keys()
            for at, why in self._refused.get(actor, {}).copy().items()
        }
        others = (
            Fallback(nodes[at].name, nodes[at].op.kind, backend, reason)
            for (backend, positions), reason in (self._refused_shapes | rejected | ended).items()
            for at in positions
        )
        return list(dict.fromkeys([*self.plan.fallbacks, *others]))

    def died(self, stage: Stage) -> bool:
        """Its actor died on it. True from the second crash in a row."""
        self._crashes[stage.actor, stage.nodes] += 1
        return self._crashes[stage.actor, stage.nodes] >= MAX_CRASHES

    @property
    def actors(self) -> list[str]:
        return list(self._candidates)

    def covered_boards(self) -> set[str]:
        """Those on which one actor takes the whole network."""
        candidates = self._candidates_with(self._refused, self._avoided)
        return {advert.board for _, advert, offer in candidates if not any(offer.refusals)}

    @property
    def is_stuck(self) -> bool:
        """Whether there is no plan, and nothing has changed that the next step could use."""
        return self.error is not None and not self._is_stale

    @property
    def is_complete(self) -> bool:
        """Whether there is a plan, and all its lanes can take work."""
        return bool(self.plan.lanes) and not self.loading

    @property
    def is_complete_but_for_gpus(self) -> bool:
        """Whether some lane can take work, and none waits for anything but a GPU's compiler."""
        kinds = {stage.device_type for stage in self.loading}
        return bool(self.lanes) and kinds <= {"gpu"}

    def is_due(self, now: float) -> bool:
        """Whether `step` has anything to do."""
        return self._is_stale or self._is_dirty or (self._has_measured and now >= self._next_replan)

    def step(
        self, now: float, in_use: Collection[Stage] = (), expects_actors: bool = False
    ) -> list[Load | Unload]:
        """Stages `in_use` stay loaded. `expects_actors` says that more actors are starting."""
        self._is_stale |= self._expected_actors and not expects_actors and self.error is not None
        self._expected_actors = expects_actors
        if self._is_stale or (self._has_measured and now >= self._next_replan):
            self._replan(now, expects_actors)
        planned = dict.fromkeys(stage for lane in self.plan.lanes for stage in lane.stages)
        loads = [stage for stage in planned if stage not in self._stages]
        self._stages.update(dict.fromkeys(loads, False))
        self.loading = tuple(stage for stage in planned if not self._stages[stage])
        ready = list(self._usable(self.plan.lanes))
        if not self.is_complete:
            ready += [old for old in self._usable(self.lanes) if self._may_keep_serving(old, ready)]
        self.lanes = tuple(ready)
        needed = {*planned, *in_use, *(stage for lane in ready for stage in lane.stages)}
        unloads = [stage for stage, done in self._stages.items() if done and stage not in needed]
        for stage in unloads:
            del self._stages[stage]
        self._is_dirty = False
        return [*map(Unload, unloads), *map(Load, loads)]

    def _replan(self, now: float, expects_actors: bool) -> None:
        running = None if self._is_stale else self.plan
        self._is_stale = self._has_measured = False
        size = len(self._candidates) * len(self.costs.work)
        self._next_replan = now + max(REPLAN_SECONDS, REPLAN_SECONDS_EACH * size)
        self.error = None
        attempts = [[self._refused, self._avoided]]
        if any(self._avoided.values()) and not expects_actors:
            attempts.append([self._refused])
        for exclusions in attempts:
            try:
                plan = self._planner.plan(self._candidates_with(*exclusions), running)
                lanes = (replace(t, stages=tuple(map(self._marked, t.stages))) for t in plan.lanes)
                if running and len(plan.lanes) < len(running.lanes):
                    self._next_replan = max(self._next_replan, now + SETTLE_SECONDS)
                self.plan, self.error = replace(plan, lanes=tuple(lanes)), None
                return
            except PlacementError as error:
                self.plan, self.error = Plan(preference=self.plan.preference), error

    def _marked(self, stage: Stage) -> Stage:
        """No built-in backend can check an operator that Shoal lacks."""
        if self._candidates[stage.actor].advert.is_built_in or stage.backend in self._trusted:
            return stage
        nodes = self.costs.graph.nodes
        is_known = not any(unknown_operators(nodes[at]) for at in stage.nodes)
        if not is_known and not any(stage.backend == other.backend for other in self._stages):
            log.warning("%s is not checked: it runs an operator that Shoal lacks", stage.backend)
        return replace(stage, is_checked=is_known)

    def _candidates_with(self, *exclusions: Exclusions) -> list[Candidate]:
        candidates = []
        for actor, advert, offer in self._candidates.values():
            if rejection := self._rejected.get(advert.backend):
                offer = Offer(advert.backend, [rejection[1]] * len(offer.refusals))
            for by_actor in exclusions:
                for nodes, reason in by_actor.get(actor, {}).items():
                    offer = offer.refusing(nodes, reason)
            candidates.append(Candidate(actor, advert, offer))
        offers = resolve_whole_offers([candidate.offer for candidate in candidates], self._first)
        return [c._replace(offer=offer) for c, offer in zip(candidates, offers, strict=True)]

    def _usable(self, lanes: Iterable[Lane]) -> Iterable[Lane]:
        return (lane for lane in lanes if all(self._stages.get(stage) for stage in lane.stages))

    def _may_keep_serving(self, lane: Lane, ready: Collection[Lane]) -> bool:
        is_avoided = any(s.nodes in self._avoided.get(s.actor, ()) for s in lane.stages)
        is_rejected = any(stage.backend in self._rejected for stage in lane.stages)
        return lane not in ready and not is_avoided and not is_rejected
