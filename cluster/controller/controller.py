"""The one actor in a cluster that knows its boards, plug-ins and adverts, and owns the backends."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic

import ray

from shoal.backends.plugins import Plugin
from shoal.backends.registry import SHIPPED
from shoal.cluster.controller.plugin_registry import Owner, PluginEntry, PluginRegistry
from shoal.cluster.controller.plugin_store import StoredPlugins, write_plugins
from shoal.cluster.controller.supervisor import Supervisor
from shoal.cluster.protocol.host_status import HostStatus
from shoal.cluster.protocol.state import (
    ActorSpec,
    BackendSettings,
    Board,
    ClusterView,
    Seat,
    SeatState,
)
from shoal.cluster.ray_runtime.node import ended_jobs
from shoal.graph.errors import BackendError, ClusterError

PATROL_SECONDS = 0.5
WATCH_SECONDS = 1.0  # a driver hears from the roster at least this often
IDLE_SECONDS = 5.0  # with nobody to serve for so long, it leaves: the Ray may not be Shoal's


@dataclass
class Lease:
    job: str
    settings: BackendSettings
    wanted: dict[str, bool] = field(default_factory=dict)
    heard: float = field(default_factory=monotonic)


class Controller:
    """A shipped backend starts when a driver first wants it. A plug-in starts at once."""

    def __init__(self) -> None:
        self._actor = ray.get_runtime_context().current_actor
        self._boards: dict[str, Board] = {}  # by node
        self._leaving: set[str] = set()
        self._vitals: dict[str, HostStatus] = {}
        self._leases: dict[str, Lease] = {}
        self._registry = PluginRegistry()
        self._record: Path | None = None
        self._lasting: StoredPlugins = []
        self._supervisors: dict[tuple[Board, ActorSpec], Supervisor] = {}
        self._retiring: set[Supervisor] = set()
        self._version = 0
        self._news = asyncio.Event()
        self._farewell = ""
        self._patrolling: asyncio.Task[None] | None = None

    async def open(self, lease: str, job: str, settings: BackendSettings) -> ClusterView:
        self._patrolling = self._patrolling or asyncio.create_task(self._patrol())
        self._leases[lease] = Lease(job, settings)
        # An earlier driver's items may be why a built-in backend was set aside.
        for key, supervisor in list(self._supervisors.items()):
            if supervisor.is_set_aside and not supervisor.seat.plugin:
                del self._supervisors[key]
        self._count_boards()
        self._reconcile()
        return self._view(lease)

    async def close(self, lease: str) -> None:
        """Frees the driver's networks and plug-ins."""
        self._leases.pop(lease, None)
        for supervisor in self._supervisors.values():
            if supervisor.seat.state is SeatState.READY:
                supervisor.seat.actor.release.remote(lease)
        self._registry.disown(lambda owner: owner.lease == lease)
        self._reconcile()

    async def watch(self, lease: str, version: int) -> ClusterView | None:
        """The next view after that version, or None if there is none for a while."""
        self._lease(lease).heard = monotonic()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: self._version > version), WATCH_SECONDS)
        return self._view(lease) if self._version > version else None

    async def want(self, lease: str, backends: Mapping[str, bool]) -> None:
        wanted = self._lease(lease).wanted
        wanted.update({name: named or wanted.get(name, False) for name, named in backends.items()})
        self._reconcile()

    async def plug(
        self, plugin: Plugin, lease: str | None, settings: BackendSettings, may_replace: bool
    ) -> tuple[int, list[Seat]]:
        """The version that shows it, and each board's outcome."""
        entry = self._registry.add(plugin, settings, Owner(lease), may_replace)
        await self._settle([entry])
        if not entry.is_admitted:
            entry.owners.clear()
            self._reconcile()
            raise BackendError(entry.complaint)
        return self._version, list(entry.seats)

    async def offer(self, lease: str, slots: Mapping[str, Plugin | None]) -> tuple[int, list[str]]:
        """Fills, swaps or empties each slot. Gives the version that shows it, and complaints."""
        settings, entries = self._lease(lease).settings, list[PluginEntry]()
        for slot, plugin in slots.items():
            if plugin:
                entries.append(self._registry.offer(plugin, settings, Owner(lease, slot), entries))
            else:
                self._registry.disown(Owner(lease, slot).__eq__)
        await self._settle(entries)
        failed = [e for e in entries if not e.is_admitted and (e.owners or e.refusal)]
        return self._version, [entry.complaint for entry in failed]

    async def unplug(self, backend: str | None) -> int:
        """Drains the plug-in that has this backend, or all. Gives the version that shows it."""
        if backend is None:
            self._registry.disown(lambda _: True)
        else:
            self._registry.remove(backend)
        await self._drained()
        return self._version

    async def restore(self, record: Path, lasting: StoredPlugins) -> None:
        """Plugs what a head had before it stopped, and keeps its record from now on."""
        self._record, self._lasting = record, lasting
        for slot, (plugin, seconds) in enumerate(lasting):
            self._registry.add(
                plugin, BackendSettings(start_timeout=seconds), Owner(None, str(slot)), False
            )
        await self._settle(list(self._registry.entries))

    async def report(self, node: str, vitals: HostStatus) -> None:
        self._vitals[node] = vitals

    async def vitals(self) -> dict[str, HostStatus]:
        return self._vitals

    async def leave(self, node: str) -> None:
        """Drains a board. If that is the head, it drains them all, and the cluster is over."""
        is_head = node in self._boards and self._boards[node].is_head
        self._leaving.update(self._boards if is_head else [node])
        self._boards = {n: board for n, board in self._boards.items() if n not in self._leaving}
        await self._drained()
        if is_head:
            self._farewell = "the cluster was shut down"
            self._reconcile()

    async def _settle(self, entries: list[PluginEntry]) -> None:
        self._reconcile()
        await self._until(lambda: all(entry.is_settled for entry in entries))

    async def _drained(self) -> None:
        self._reconcile()
        draining = set(self._retiring)
        await self._until(lambda: not draining & self._retiring)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._news.wait()

    def _lease(self, lease: str) -> Lease:
        if self._farewell or lease not in self._leases:
            raise ClusterError(self._farewell or "the head gave this machine up for lost")
        return self._leases[lease]

    def _view(self, lease: str) -> ClusterView:
        held = self._lease(lease)
        wanted = {ActorSpec.shipped(backend, held.settings) for backend in held.wanted}
        seats = [s.seat for s in self._supervisors.values() if s.spec.first in wanted]
        for entry in self._registry.entries:
            seats += [s for s in entry.seats if entry.is_admitted or s.state is SeatState.ABSENT]
        seats += [s.seat for s in self._retiring if s.seat.state is SeatState.DRAINING]
        return ClusterView(
            self._version, tuple(self._boards.values()), tuple(seats), dict(held.wanted)
        )

    def _reconcile(self) -> None:
        """Brings all else in line with the boards, the leases and what the supervisors know."""
        for entry in self._registry.entries:
            entry.ids = entry.ids or next((s.ids for s in self._supervisors_of(entry) if s.ids), ())
        self._staff()
        for entry in self._registry.entries:
            entry.seats = [supervisor.seat for supervisor in self._supervisors_of(entry)]
        self._registry.judge()
        self._staff()
        self._remember()
        self._version += 1
        self._news.set()
        self._news = asyncio.Event()

    def _supervisors_of(self, entry: PluginEntry) -> list[Supervisor]:
        key = entry.specs[0].key
        return [s for s in self._supervisors.values() if s.spec.key == key]

    def _demand(self) -> dict[ActorSpec, bool]:
        """What each board should run, and whether that is asked for by name."""
        # Built-in backends with no settings stay for the next driver.
        demand = {r.first: False for _, r in self._supervisors if r.key in SHIPPED}
        for lease in self._leases.values():
            for backend, named in lease.wanted.items():
                spec = ActorSpec.shipped(backend, lease.settings)
                demand[spec] = named or demand.get(spec, False)
        return demand | {r: True for entry in self._registry.entries for r in entry.specs}

    def _staff(self) -> None:
        """Starts and ends supervisors, until each device of each board in demand has one."""
        demand = self._demand()
        for (board, spec), supervisor in list(self._supervisors.items()):
            is_absent, named = supervisor.seat.state is SeatState.ABSENT, demand.get(spec.first)
            if named is None or board.node in self._leaving:
                self._retire(self._supervisors.pop((board, spec)))
            elif board.node not in self._boards or (is_absent and named and not supervisor.named):
                self._supervisors.pop((board, spec)).stop()
        for board, (first, named) in itertools.product(self._boards.values(), demand.items()):
            leader = self._supervisors.get((board, first))
            for device in range(leader.device_count if leader else 1):
                spec = replace(first, device=device)
                if (board, spec) not in self._supervisors:
                    supervisor = Supervisor(board, spec, named, self._reconcile)
                    self._supervisors[board, spec] = supervisor

    def _retire(self, supervisor: Supervisor) -> None:
        def retired(_: object) -> None:
            self._retiring.remove(supervisor)
            self._reconcile()

        self._retiring.add(supervisor)
        supervisor.retire().add_done_callback(retired)

    def _remember(self) -> None:
        lasting = [
            (entry.plugin, entry.settings.start_timeout)
            for entry in self._registry.entries
            if any(not lease and (entry.is_admitted or slot) for lease, slot in entry.owners)
        ]
        if self._record and lasting != self._lasting:
            write_plugins(self._record, lasting)
        self._lasting = lasting

    async def _patrol(self) -> None:
        needed = monotonic()
        while monotonic() - needed < IDLE_SECONDS:
            await asyncio.sleep(PATROL_SECONDS)
            self._count_boards()
            await self._close_dead_leases()
            if self._leases or self._registry.entries or self._retiring:
                needed = monotonic()
        self._farewell = "the roster has left"
        ray.kill(self._actor)  # and Ray ends the actors that it owns

    async def _close_dead_leases(self) -> None:
        """Silence alone ends no lease: the driver may be at a breakpoint."""
        overdue = monotonic() - 2 * WATCH_SECONDS
        silent = {name: lease.job for name, lease in self._leases.items() if lease.heard < overdue}
        ended = ended_jobs() if silent else set()
        for name, job in silent.items():
            if job in ended:
                await self.close(name)

    def _count_boards(self) -> None:
        nodes = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        self._leaving &= nodes.keys()
        present = nodes.keys() - self._leaving
        if present == self._boards.keys():
            return
        self._boards = {node: board for node, board in self._boards.items() if node in present}
        self._vitals = {node: vitals for node, vitals in self._vitals.items() if node in present}
        for node in sorted(present - self._boards.keys()):
            self._boards[node] = Board.of(nodes[node], {b.name for b in self._boards.values()})
        self._reconcile()
