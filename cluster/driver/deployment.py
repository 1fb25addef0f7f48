"""One network on the cluster: it asks actors for offers, and has them load the plan's stages."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shoal.backends.device import Refusals
from shoal.backends.registry import BUILT_IN, SHIPPED
from shoal.cluster.driver.model_loader import ModelLoader
from shoal.cluster.protocol.state import ClusterView, Seat, SeatState
from shoal.cluster.ray_runtime.errors import cause_of, culprit, is_crash
from shoal.graph.errors import BackendError, PlacementError, ShoalError
from shoal.scheduler.dispatch.state import NetworkState
from shoal.scheduler.plan import Lane, Preference, Stage
from shoal.scheduler.planning.cost_model import CostModel
from shoal.scheduler.planning.offers import Constraints
from shoal.scheduler.planning.reconciler import Load, Reconciler
from shoal.scheduler.stats import StatsCollector, Trip

if TYPE_CHECKING:
    from shoal.cluster.driver.dispatch_thread import DispatchThread

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlacementOptions:
    """What the user asks of a network's placement."""

    backends: Sequence[str] | None = None
    preference: Preference = "throughput"
    constraints: Constraints = field(default_factory=Constraints)
    boards: Collection[str] | None = None
    wait_for_gpus: bool = True

    def admits(self, seat: Seat) -> bool:
        if self.boards is not None and seat.board not in self.boards:
            return False
        return seat.backend in self.backends if self.backends else not seat.only_named

    def shipped(self, with_reserve: bool) -> dict[str, bool]:
        """The backends to ask the roster for. CpuRef, if it comes last, is kept in reserve."""
        names = list(self.backends or BUILT_IN)
        if names[1:] and names[-1] == "CpuRef" and not with_reserve:
            names.pop()
        return {name: bool(self.backends) for name in names if name in SHIPPED}


class Deployment:
    """All its methods run on the shell's thread. `ready` is done when the first plan is loaded."""

    def __init__(
        self,
        shell: "DispatchThread",
        loader: ModelLoader,
        wishes: PlacementOptions,
        network: NetworkState,
    ) -> None:
        self.loader, self.wishes, self.network = loader, wishes, network
        costs = CostModel(loader.graph, shell.links)
        self.reconciler = Reconciler(costs, wishes.backends, wishes.preference, wishes.constraints)
        self.ready: Future[None] = Future()
        self.tally = StatsCollector()
        self.observers: list[Callable[[Trip], None]] = []
        self.window = 1  # items that a `map` should have out
        self.seats: dict[str, Seat] = {}  # the live ones that it uses
        self._shell = shell
        self._view = ClusterView()
        self._asking: set[str] = set()
        self._specs: dict[str, str] = {}
        self._wanted: dict[str, bool] = {}
        self._with_reserve = self._has_planned = self._is_stirred = False

    def follow(self, view: ClusterView) -> None:
        self._view, self._is_stirred = view, True
        ready = {
            s.name: s for s in view.seats if s.state is SeatState.READY and self.wishes.admits(s)
        }
        for name, seat in list(self.seats.items()):
            if name not in ready or ready[name].actor != seat.actor:
                del self.seats[name]
                self._asking.discard(name)
                self.reconciler.left(name)
        for name in ready.keys() - self.seats.keys():
            self.seats[name] = seat = ready[name]
            if self._specs.setdefault(name, seat.spec) != seat.spec:
                self._specs[name] = seat.spec
                self.reconciler.forget(name)
            self._ask(seat)

    def step(self, now: float) -> None:
        reconciler = self.reconciler
        if not (self._is_stirred or reconciler.is_due(now)):
            return
        self._is_stirred = False
        is_hopeful = self._awaits_backends()
        if not self._has_planned and self._is_gathering():
            return
        self._has_planned = True
        in_use = {s for batch in self._shell.flights(self) for s in batch.lane.planned.stages}
        for instruction in reconciler.step(now, in_use, hopeful=is_hopeful):
            stage, seat = instruction.stage, self.seats[instruction.stage.actor]
            if isinstance(instruction, Load):
                self._shell.loop.when(self.loader.load(seat, stage), self._loaded, seat, stage)
            else:
                self.loader.unload(seat, stage)
        self._publish(reconciler.lanes, self._error(), is_hopeful or self._awaits_backends())

    def crashed(self, stage: Stage, cause: str) -> bool:
        """Its actor died on a batch. Says whether the backend, and no item, looks to blame."""
        has_choice = len(self.wishes.backends or BUILT_IN) > 1
        return self.reconciler.died(stage) and has_choice and self.reconciler.doubt(stage, cause)

    def close(self) -> None:
        while self.seats:
            self.loader.unload(self.seats.popitem()[1])

    def _publish(self, lanes: Sequence[Lane], error: ShoalError | None, hopeful: bool) -> None:
        self._shell.dispatcher.set_lanes(self.network, lanes, str(error) if error else None)
        self._shell.resize_window(self)
        if self.ready.done():
            return
        if error and not hopeful:
            self.ready.set_exception(error)
        elif self._is_loaded():
            self.ready.set_result(None)

    def _is_gathering(self) -> bool:
        """Whether a backend is starting that the first plan must know of."""
        seats = [*self._seats_in(SeatState.STARTING), *(self.seats[name] for name in self._asking)]
        if not self.wishes.wait_for_gpus and not self.wishes.backends:  # an order would be broken
            seats = [seat for seat in seats if seat.backend != "GpuAcc"]
        return bool(seats) or not self._view.has_heard(self._wanted)

    def _is_loaded(self) -> bool:
        if self.wishes.wait_for_gpus:
            return self.reconciler.is_complete
        return self.reconciler.is_complete_but_for_gpus

    def _awaits_backends(self) -> bool:
        """Whether any is on its way. It asks for the reserve on boards where none is."""
        awaited = {seat.board for seat in self._seats_in(SeatState.RESTARTING, SeatState.STARTING)}
        awaited.update(self.seats[name].board for name in self._asking)
        boards = {board.name for board in self._view.boards}
        boards.intersection_update(boards if self.wishes.boards is None else self.wishes.boards)
        if self._view.version >= 0 and self._view.has_heard(self.wishes.shipped(False)):
            uncovered = boards - awaited - self.reconciler.covered_boards()
            self._with_reserve |= bool(uncovered or (self.reconciler.error and not awaited))
        wanted = self.wishes.shipped(self._with_reserve)
        if wanted != self._wanted:
            self._wanted = wanted
            self._shell.controller.want(wanted)
        return bool(awaited) or not self._view.has_heard(wanted)

    def _seats_in(self, *states: SeatState) -> list[Seat]:
        seats = self._view.seats
        return [s for state in states for s in seats if s.state is state and self.wishes.admits(s)]

    def _error(self) -> ShoalError | None:
        if self.reconciler.error is None:
            return None
        gone = self._seats_in(SeatState.ABSENT, SeatState.RESTARTING)
        reasons = "; ".join(dict.fromkeys(f"{seat.backend}: {seat.reason}" for seat in gone))
        if not self.seats:
            names = ", ".join(self.wishes.backends or ["any backend"])
            return BackendError(f"no board has {names}" + (f" ({reasons})" if reasons else ""))
        message = f"{self.reconciler.error}" + (f"; {reasons}" if reasons else "")
        return PlacementError(message, self.reconciler.error.operators)

    def _ask(self, seat: Seat) -> None:
        """One that has failed on the whole graph is not shown it again: it may have died of it."""
        everything = Stage(seat.name, tuple(range(len(self.loader.graph.nodes))))

        def join(refusals: Refusals) -> None:
            if self.seats.get(seat.name) is seat and seat.advert:
                self._asking.discard(seat.name)
                self.reconciler.joined(seat.name, seat.advert, refusals)

        def offered(answer: Future[Any]) -> None:
            if self._is_good(seat, everything, answer):
                join(answer.result())
            elif self.reconciler.has_refused(everything):
                join([None] * len(everything.nodes))

        if self.reconciler.has_refused(everything):
            join([None] * len(everything.nodes))
        else:
            self._asking.add(seat.name)
            self._shell.loop.when(self.loader.offer(seat), offered)

    def _loaded(self, seat: Seat, stage: Stage, answer: Future[Any]) -> None:
        if self._is_good(seat, stage, answer):
            self.reconciler.loaded(stage, answer.result())

    def _is_good(self, seat: Seat, stage: Stage, answer: Future[Any]) -> bool:
        """Deals with a failure. The actor gets another go, unless the task looks to be why."""
        error = answer.exception()
        if error is None:
            return self.seats.get(seat.name) is seat
        if culprit(error):
            self._shell.bench(seat)
        if not culprit(error) or (is_crash(error) and self.reconciler.died(stage)):
            log.warning("%s gives up %d node(s): %s", seat.name, len(stage.nodes), cause_of(error))
            self.reconciler.refuse(stage, cause_of(error))
        return False
