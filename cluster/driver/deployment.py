"""One network on the cluster: it asks actors for offers, and has them load the plan's stages."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shoal.backends.host.advert import Room
from shoal.backends.host.device import Refusals
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.registry import BUILT_IN, SHIPPED
from shoal.cluster.driver.actor_pool import ActorPool
from shoal.cluster.driver.code_sharing import CodeSharing
from shoal.cluster.driver.model_loader import ModelLoader, release
from shoal.cluster.driver.room_watcher import RoomWatcher
from shoal.cluster.driver.weight_transfer import Calls, answer_to
from shoal.cluster.protocol.state import Crash, Seat, SeatState
from shoal.cluster.ray_runtime.errors import cause_of, failed_actor, is_crash, is_object_lost
from shoal.graph.errors import BackendError, ClusterError, PlacementError, ShoalError
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.state import NetworkState
from shoal.scheduler.plan import Preference, Stage
from shoal.scheduler.planning.cost_model import BATCH_SECONDS, CostModel
from shoal.scheduler.planning.memory import NoRoom
from shoal.scheduler.planning.offers import Constraints
from shoal.scheduler.planning.reconciler import Load, Reconciler
from shoal.scheduler.stats import StatsCollector, Trip

log = logging.getLogger(__name__)

PLUGIN_WAIT_SECONDS = 5.0  # that `prepare` gives a plug-in to compile, once another lane is ready
MEMORY_RETRY_SECONDS = 5.0  # doubles with each kill, which costs the actor's other networks too
STARTED = SeatState.STARTING, SeatState.RESTARTING, SeatState.READY


@dataclass(frozen=True)
class PlacementOptions:
    backends: Sequence[str] | None = None
    preference: Preference = "throughput"
    constraints: Constraints = field(default_factory=Constraints)
    boards: Collection[str] | None = None
    wait_for_gpus: bool = True
    batch_size: int | None = None

    def allows(self, seat: Seat) -> bool:
        if self.boards is not None and seat.board not in self.boards:
            return False
        return seat.backend in self.backends if self.backends else not seat.only_named

    def shipped(self, with_last_resort: bool) -> dict[str, bool]:
        """The shipped backends to ask the controller for, and whether the user named them."""
        names = list(self.backends or BUILT_IN)
        last = SHIPPED.get(names[-1])
        if names[1:] and last and last.last_resort and not with_last_resort:
            names.pop()
        return {name: bool(self.backends) for name in names if name in SHIPPED}


class Deployment:
    """Its methods run on the dispatch thread. `ready` is done when the first plan is loaded."""

    def __init__(
        self,
        loader: ModelLoader,
        options: PlacementOptions,
        actors: ActorPool,
        dispatcher: Dispatcher,
        stats: StatsCollector,
    ) -> None:
        self.loader, self.stats = loader, stats
        batch_seconds = 0.0 if options.preference == "latency" else BATCH_SECONDS
        self.network = NetworkState(batch_seconds, options.batch_size)
        costs = CostModel(loader.graph, actors.links)
        self.reconciler = Reconciler(
            costs, options.backends, options.preference, options.constraints
        )
        self.ready: Future[None] = Future()
        self.closed_by: ClusterError | None = None
        self.has_no_plan = False  # and no backend is starting that could change that
        self.window = 1  # items that a `map` should have in flight
        self.seats: dict[str, Seat] = {}  # the ready ones that it may use, by name
        self._options, self._actors, self._dispatcher = options, actors, dispatcher
        self._rooms = RoomWatcher(loader, actors.loop, self.seats, self.reconciler)
        self._sharing = CodeSharing(loader, actors.loop, self.seats, self._load)
        self._fallbacks: dict[tuple[str, tuple[int, ...]], Deployment] = {}
        self._asking: set[str] = set()
        self._crashed: set[str] = set()  # as they loaded this network
        self._troubles: dict[str, str] = {}  # by board that it does not use
        self._memory_kills = defaultdict[str, set[Crash]](set)  # by actor, since its last load
        self._short_of_memory: dict[str, str] = {}  # the reason, by actor that it does not use now
        self._specs: dict[str, str] = {}
        self._wanted: dict[str, bool] = {}
        self._with_last_resort = self._has_planned = self._is_dirty = False

    def view_changed(self) -> None:
        if not self.closed_by:
            with self._closing_on_error():
                self._update_seats()
            self.fail_if_closed()
        for fallback in self._fallbacks.values():
            fallback.view_changed()

    def step(self, now: float) -> None:
        if self._rooms.is_busy:
            with self._closing_on_error():
                self._is_dirty |= self._rooms.step(now)
        if not self.closed_by and (self._is_dirty or self.reconciler.is_due(now)):
            with self._closing_on_error():
                self._reconcile(now)
        if self._sharing.is_busy:
            with self._closing_on_error():
                self._sharing.step(now)
        for fallback in self._fallbacks.values():
            fallback.step(now)

    def without(self, stage: Stage, reason: str) -> "Deployment":
        """The deployment for the items whose shapes this stage refuses."""
        key = stage.backend, stage.nodes
        if key not in self._fallbacks:
            loader = self.loader.nested(f"fallback {len(self._fallbacks)}")
            constraints = self.reconciler.refused_shape(stage, reason)
            options = replace(self._options, constraints=constraints)
            fallback = Deployment(loader, options, self._actors, self._dispatcher, self.stats)
            self._fallbacks[key] = fallback
            fallback.view_changed()
        return self._fallbacks[key]

    def delivered(self, trip: Trip, stages: Sequence[Stage], count: int) -> None:
        self.stats.reissued += self.network.reissued
        self.network.reissued = 0
        self._resize_window()
        self.stats.add(trip, stages, count)

    def crashed(self, stage: Stage, cause: str) -> bool:
        """Its actor died on a batch. Returns whether the backend, not an item, is the cause."""
        has_choice = len(self._options.backends or BUILT_IN) > 1
        return self.reconciler.died(stage) and has_choice and self.reconciler.avoid(stage, cause)

    def set_aside(self, board: str, trouble: str, seconds: float = math.inf) -> bool:
        """Leaves a board out for that long, or until a `map` ends. False if no other is left."""
        if all(seat.board == board for seat in self._seats_in(*STARTED)):
            return False
        if board not in self._troubles:
            log.warning("%s takes no items: %s", board, trouble)
            self._troubles[board] = trouble
            if seconds < math.inf:
                self._actors.loop.later(seconds, self._use_all_boards)
            self.view_changed()
        return True

    def release_hooks(self, key: str) -> None:
        for seat in self._actors.view.seats:
            if seat.state is SeatState.READY:
                release(seat, key)
        self._use_all_boards()

    def _use_all_boards(self) -> None:
        if self._troubles:
            self._troubles.clear()
            self.view_changed()

    def close(self, error: ClusterError) -> None:
        """Fails its unfinished items, and frees it on the boards."""
        if self.closed_by:
            return
        self.closed_by = error
        self.fail_if_closed()
        self._dispatcher.set_lanes(self.network, ())
        if not self.ready.done():
            self.ready.set_exception(error)
        for fallback in self._fallbacks.values():
            fallback.close(error)
        while self.seats:
            self.loader.unload(self.seats.popitem()[1])

    def fail_if_closed(self) -> None:
        """Also while the head has been lost for too long."""
        if error := self.closed_by or self._actors.controller.error:
            failure = Failure(FailureKind.CLUSTER, str(error))
            self._dispatcher.fail_network(self.network, failure)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            controller = self._actors.controller
            if controller.is_connected():
                log.error("a network failed on the driver", exc_info=error)
            self.close(controller.error or ClusterError(f"the network failed: {describe(error)}"))

    def _update_seats(self) -> None:
        self._is_dirty = True
        ready = {seat.name: seat for seat in self._seats_in(SeatState.READY)}
        for name, seat in list(self.seats.items()):
            if name not in ready or ready[name].actor != seat.actor:
                del self.seats[name]
                self._asking.discard(name)
                self.reconciler.left(name)
        for name in sorted(ready.keys() - self.seats.keys()):
            self.seats[name] = seat = ready[name]
            if self._specs.setdefault(name, seat.spec) != seat.spec:
                self._specs[name] = seat.spec
                self.reconciler.forget(name, seat.backend)
            self._ask_for_offer(seat)

    def _reconcile(self, now: float) -> None:
        self._is_dirty = False
        expects_actors = self._request_backends()
        if not self._has_planned and self._must_wait_to_plan():
            return
        self._has_planned = True
        batches = (b for b in self._dispatcher.in_flight if b.queue.network is self.network)
        in_use = {stage for batch in batches for stage in batch.lane.planned.stages}
        for instruction in self.reconciler.step(now, in_use, expects_actors):
            if isinstance(instruction, Load):
                self._provide(self.seats[instruction.stage.actor], instruction.stage)
            else:
                self.loader.unload(self.seats[instruction.stage.actor], instruction.stage)
        self._rooms.watch(now)
        self._publish(expects_actors or self._request_backends())

    def _publish(self, expects_actors: bool) -> None:
        error, reconciler = self._placement_error(), self.reconciler
        # The controller client times the wait for a lost head.
        reason = str(error) if error and self._actors.view.version >= 0 else None
        has_no_room = isinstance(reconciler.error, NoRoom)
        if reason and has_no_room and not self.network.no_lane_reason and self.ready.done():
            log.warning("a network waits for memory: %s", reason)
        self._dispatcher.set_lanes(self.network, reconciler.lanes, reason)
        self._resize_window()
        is_unsure = has_no_room and not self._rooms.has_asked_again
        self.has_no_plan = error is not None and not expects_actors and not is_unsure
        if self.ready.done():
            return
        waits_for_gpus = self._options.wait_for_gpus
        if error and self.has_no_plan:
            self.ready.set_exception(error)
        elif reconciler.is_complete if waits_for_gpus else reconciler.is_complete_but_for_gpus:
            self.ready.set_result(None)
        elif (
            reconciler.lanes
            and reconciler.loading
            and all(stage.is_checked for stage in reconciler.loading)
        ):
            self._actors.loop.later(PLUGIN_WAIT_SECONDS, self._stop_waiting)

    def _stop_waiting(self) -> None:
        if self.reconciler.lanes and not self.ready.done():
            self.ready.set_result(None)

    def _resize_window(self) -> None:
        self.window = self._dispatcher.window(self.network, self._actors.loop.now())

    def _must_wait_to_plan(self) -> bool:
        """Whether a backend is starting that the first plan must know of."""
        options = self._options
        seats = [*self._seats_in(SeatState.STARTING), *(self.seats[name] for name in self._asking)]
        if not options.wait_for_gpus and not options.backends:  # the user's order must hold
            seats = [seat for seat in seats if seat.device_type != "gpu"]
        return bool(seats) or not self._actors.view.includes(self._wanted)

    def _request_backends(self) -> bool:
        """Asks for the last resort too if a board needs it. Returns whether any is starting."""
        view, options = self._actors.view, self._options
        starting = self._seats_in(SeatState.RESTARTING, SeatState.STARTING)
        awaited = {seat.board for seat in starting if seat.name not in self._crashed}
        awaited.update(self.seats[name].board for name in self._asking)
        boards = {board.name for board in view.boards} - self._troubles.keys()
        boards.intersection_update(boards if options.boards is None else options.boards)
        if view.includes(options.shipped(with_last_resort=False)):
            # One more process would not help a board that is out of memory.
            spared = awaited | {seat.board for seat in view.seats if seat.waits_for_memory}
            uncovered = boards - spared - self.reconciler.covered_boards()
            is_stuck = self.reconciler.is_stuck and not self.reconciler.lacks_board_memory
            self._with_last_resort |= bool(uncovered or (is_stuck and not spared))
        wanted = options.shipped(self._with_last_resort)
        if wanted != self._wanted:
            self._wanted = wanted
            self._actors.controller.want(wanted)
        return bool(starting or awaited) or not view.includes(wanted)

    def _seats_in(self, *states: SeatState) -> list[Seat]:
        allows = self._options.allows
        seats = [s for s in self._actors.view.seats if allows(s) and s.board not in self._troubles]
        seats = [seat for seat in seats if seat.name not in self._short_of_memory]
        return [seat for state in states for seat in seats if seat.state is state]

    def _placement_error(self) -> ShoalError | None:
        if (error := self.reconciler.error) is None:
            return None
        gone = self._seats_in(SeatState.ABSENT, SeatState.RESTARTING)
        causes = [*((seat.backend, seat.reason) for seat in gone), *self._troubles.items()]
        causes += self._short_of_memory.items()
        reasons = "; ".join(dict.fromkeys(f"{name}: {cause}" for name, cause in causes))
        if not self.seats and self._short_of_memory:
            return PlacementError(f"no board has the memory for it ({reasons})")
        if not self.seats:
            names = ", ".join(self._options.backends or ["any backend"])
            return BackendError(f"no board has {names}" + (f" ({reasons})" if reasons else ""))
        return PlacementError(f"{error}" + (f"; {reasons}" if reasons else ""), error.operators)

    def _ask_for_offer(self, seat: Seat) -> None:
        """An actor that has failed on the whole graph is not shown it again: it may crash."""
        whole = Stage(seat.name, tuple(range(len(self.loader.graph.nodes))))

        def join(refusals: Refusals, room: Room | None = None) -> None:
            if self.seats.get(seat.name) is seat and seat.advert:
                self._asking.discard(seat.name)
                self.reconciler.joined(seat.name, replace(seat.advert, room_left=room), refusals)

        def join_if_refused() -> None:
            if self.reconciler.has_refused(whole):
                join([None] * len(whole.nodes))

        def ask() -> Calls[None]:
            room = self.loader.room(seat)
            refusals = yield from self.loader.ask(seat)
            join(refusals, (yield from answer_to(room)))

        if self.reconciler.has_refused(whole):
            join_if_refused()
        else:
            self._asking.add(seat.name)
            self._make_calls(seat, whole, ask(), join_if_refused)

    def _provide(self, seat: Seat, stage: Stage) -> None:
        def provide() -> Calls[None]:
            if room := (yield from self.loader.provide(seat, stage)):
                self.reconciler.found_room(seat.name, room, refused=stage)
            else:
                self._sharing.load(stage)

        self._make_calls(seat, stage, provide())

    def _make_calls(
        self,
        seat: Seat,
        stage: Stage,
        calls: Calls[None],
        failed: Callable[[], None] = lambda: None,
    ) -> None:
        """They end at the first that fails, or when the actor is no longer this network's."""
        asked = self._actors.loop.now()

        def answered(answer: Future[Any]) -> None:
            if self._succeeded(seat, stage, answer, asked):
                self._make_calls(seat, stage, calls, failed)
            else:
                calls.close()
                failed()

        if answer := next(calls, None):
            self._when(answer, answered)

    def _load(self, seat: Seat, stage: Stage) -> Future[Any]:
        asked = self._actors.loop.now()

        def loaded(answer: Future[Any]) -> None:
            if self._succeeded(seat, stage, answer, asked):
                self._memory_kills.pop(seat.name, None)
                self.reconciler.loaded(stage, answer.result())

        answer: Future[Any] = self.loader.load(seat, stage).future()
        self._when(answer, loaded)
        return answer

    def _when(self, answer: Future[Any], function: Callable[[Future[Any]], None]) -> None:
        self._actors.loop.when(answer, self._closing_on_error()(function))

    def _succeeded(self, seat: Seat, stage: Stage, answer: Future[Any], asked: float) -> bool:
        """After a failure the call is retried, unless the stage seems to be the cause."""
        error = answer.exception()
        if error is None:
            if self.closed_by:  # its release may have overtaken this call
                self.loader.unload(seat)
            return self.seats.get(seat.name) is seat
        if is_transient := bool(failed_actor(error)) or is_object_lost(error):
            self._actors.suspend(seat)
        if is_crash(error):
            self._crashed.add(seat.name)
        hang = self._actors.hang_of(seat)
        if hang and self._actors.loop.now() - asked >= hang.seconds:
            self.reconciler.refuse(stage, hang.reason)
        elif is_crash(error):
            self._actors.explain(seat, self._closing_on_error()(partial(self._load_crashed, stage)))
        elif not is_transient:
            self.reconciler.refuse(stage, cause_of(error))
            self.loader.unload(seat, stage)
        return False

    def _load_crashed(self, stage: Stage, crash: Crash) -> None:
        """A lack of memory is no refusal: from the second kill, the actor is left for a while."""
        if not crash.is_out_of_memory:
            if self.reconciler.died(stage):
                self.reconciler.refuse(stage, crash.reason)
            return
        self._memory_kills[stage.actor].add(crash)
        kills = len(self._memory_kills[stage.actor])
        if kills > 1 and stage.actor not in self._short_of_memory:
            log.warning("%s cannot load a network for now: %s", stage.actor, crash.reason)
            self._short_of_memory[stage.actor] = crash.reason
            self._actors.loop.later(
                MEMORY_RETRY_SECONDS * 2**kills, partial(self._retry, stage.actor)
            )

    def _retry(self, actor: str) -> None:
        self._short_of_memory.pop(actor, None)
        self.view_changed()
