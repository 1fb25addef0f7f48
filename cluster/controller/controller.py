"""The controller: it tracks boards, plug-ins and adverts, and owns the backend actors."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import Any

import ray

from shoal.backends.host.plugins import Plugin
from shoal.backends.host.registry import SHIPPED
from shoal.cluster.controller.job_table import JobTable
from shoal.cluster.controller.plugin_registry import Owner, PluginEntry, PluginRegistry
from shoal.cluster.controller.plugin_store import StoredPlugins, write_plugins
from shoal.cluster.controller.supervisor import Supervisor
from shoal.cluster.protocol.host_status import HostStatus
from shoal.cluster.protocol.job_status import JobStatus
from shoal.cluster.protocol.state import (
    ActorSpec,
    BackendSettings,
    Board,
    ClusterView,
    OwnedPlugin,
    Seat,
    SeatState,
)
from shoal.cluster.ray_runtime import GPU_LABEL
from shoal.cluster.ray_runtime.node import HEAD_RESOURCE, ended_jobs
from shoal.cluster.ray_runtime.versions import refusals
from shoal.graph.errors import BackendError, ClusterError

MONITOR_SECONDS = 0.5
WATCH_SECONDS = 1.0  # a driver hears from the controller at least this often
IDLE_SECONDS = 5.0  # with no lease for so long it exits, since the Ray may not be Shoal's


@dataclass
class Lease:
    job: str
    settings: BackendSettings
    wanted: dict[str, bool] = field(default_factory=dict)
    last_seen: float = field(default_factory=monotonic)


class Controller:
    """A shipped backend starts when a driver first wants it. A plug-in starts at once."""

    def __init__(self) -> None:
        self._actor = ray.get_runtime_context().current_actor
        self._boards: dict[str, Board] = {}  # by node
        self._leaving: set[str] = set()
        self._host_status: dict[str, HostStatus] = {}
        self._leases: dict[str, Lease] = {}
        self._registry = PluginRegistry()
        self._jobs = JobTable()
        self._record: Path | None = None
        self._stored: StoredPlugins = []
        self._supervisors: dict[tuple[Board, ActorSpec], Supervisor] = {}
        self._draining: set[Supervisor] = set()
        self._version = 0
        self._condition = asyncio.Event()
        self._shutdown_reason = ""
        self._monitor_task: asyncio.Task[None] | None = None

    async def open(
        self, lease: str, job: str, settings: BackendSettings, plugins: Sequence[OwnedPlugin]
    ) -> ClusterView:
        """A driver that connects again starts afresh, with the plug-ins that it had."""
        self._monitor_task = self._monitor_task or asyncio.create_task(self._monitor())
        if lease in self._leases:
            await self.close(lease)
        self._leases[lease] = Lease(job, settings)
        # An earlier driver's items may be why a built-in backend was disabled.
        for key, supervisor in list(self._supervisors.items()):
            if supervisor.is_disabled and not supervisor.seat.plugin:
                del self._supervisors[key]
        self._update_boards()
        await self._settle([self._registry.restore(lease, owned) for owned in plugins])
        return self._view(lease)

    async def close(self, lease: str) -> None:
        """Frees the driver's networks and plug-ins."""
        self._leases.pop(lease, None)
        for supervisor in self._supervisors.values():
            if supervisor.seat.state is SeatState.READY:
                supervisor.seat.actor.release.remote(lease)
        self._registry.remove_owners(lambda owner: owner.lease == lease)
        self._reconcile()

    async def watch(self, lease: str, version: int) -> ClusterView | None:
        """The next view after that version, or None if there is none for a while."""
        self._lease(lease).last_seen = monotonic()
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
        """Returns the version of the first view that has it, and each board's outcome."""
        entry = self._registry.add(plugin, settings, Owner(lease), may_replace)
        await self._settle([entry])
        if not entry.is_admitted:
            entry.owners.clear()
            self._reconcile()
            raise BackendError(entry.error)
        return self._version, list(entry.seats)

    async def offer(self, lease: str, slots: Mapping[str, Plugin | None]) -> tuple[int, list[str]]:
        """Fills, swaps or empties each slot. Returns the version of that view, and the errors."""
        settings, entries = self._lease(lease).settings, list[PluginEntry]()
        for slot, plugin in slots.items():
            if plugin:
                entries.append(self._registry.offer(plugin, settings, Owner(lease, slot), entries))
            else:
                self._registry.remove_owners(Owner(lease, slot).__eq__)
        await self._settle(entries)
        failed = [e for e in entries if not e.is_admitted and (e.owners or e.refusal)]
        return self._version, [entry.error for entry in failed]

    async def unplug(self, backend: str | None) -> int:
        """Drains the plug-in that has this backend, or all. Returns the version of that view."""
        if backend is None:
            self._registry.remove_owners(lambda _: True)
        else:
            self._registry.remove(backend)
        await self._drained()
        return self._version

    async def restore(self, record: Path, persistent: StoredPlugins) -> None:
        """Plugs what a head had before it stopped, and stores the plug-ins from now on."""
        self._record, self._stored = record, persistent
        for slot, (plugin, seconds) in enumerate(persistent):
            self._registry.add(
                plugin, BackendSettings(start_timeout=seconds), Owner(None, str(slot)), False
            )
        await self._settle(list(self._registry.entries))

    async def report(self, node: str, host_status: HostStatus) -> None:
        self._host_status[node] = host_status

    async def host_status(self) -> dict[str, HostStatus]:
        return self._host_status

    async def report_job(self, job: JobStatus) -> bool:
        return self._jobs.report(job)

    async def cancel_job(self, id: str) -> None:
        self._jobs.cancel(id)

    async def jobs(self) -> list[JobStatus]:
        return self._jobs.jobs()

    async def refused_boards(self) -> dict[str, str]:
        """Why each was, but for those that have joined since."""
        names = {board.name for board in self._boards.values()}
        return {name: reason for name, reason in refusals().items() if name not in names}

    async def leave(self, node: str) -> None:
        """Drains a board. If that is the head, it drains them all, and the cluster ends."""
        is_head = node in self._boards and self._boards[node].is_head
        self._leaving.update(self._boards if is_head else [node])
        self._boards = {n: board for n, board in self._boards.items() if n not in self._leaving}
        await self._drained()
        if is_head:
            self._shutdown_reason = "the cluster was shut down"
            self._reconcile()

    async def _settle(self, entries: list[PluginEntry]) -> None:
        self._reconcile()
        await self._until(lambda: all(entry.is_settled for entry in entries))

    async def _drained(self) -> None:
        self._reconcile()
        draining = set(self._draining)
        await self._until(lambda: not draining & self._draining)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._condition.wait()

    def _lease(self, lease: str) -> Lease:
        if self._shutdown_reason or lease not in self._leases:
            raise ClusterError(
                self._shutdown_reason or "this machine's lease on the head has expired"
            )
        return self._leases[lease]

    def _view(self, lease: str) -> ClusterView:
        held = self._lease(lease)
        wanted = {ActorSpec.shipped(backend, held.settings) for backend in held.wanted}
        seats = [s.seat for s in self._supervisors.values() if s.spec.first in wanted]
        for entry in self._registry.entries:
            seats += [s for s in entry.seats if entry.is_admitted or s.state is SeatState.ABSENT]
        seats += [s.seat for s in self._draining if s.seat.state is SeatState.DRAINING]
        boards, plugins = tuple(self._boards.values()), self._registry.owned_by(lease)
        return ClusterView(self._version, boards, tuple(seats), dict(held.wanted), plugins)

    def _reconcile(self) -> None:
        """Updates the actors and plug-ins from the boards, the leases and the supervisors."""
        for entry in self._registry.entries:
            entry.ids = entry.ids or next((s.ids for s in self._supervisors_of(entry) if s.ids), ())
        self._reconcile_actors()
        for entry in self._registry.entries:
            entry.seats = [supervisor.seat for supervisor in self._supervisors_of(entry)]
        self._registry.admit()
        self._reconcile_actors()
        self._store_plugins()
        self._version += 1
        self._condition.set()
        self._condition = asyncio.Event()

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

    def _reconcile_actors(self) -> None:
        """Starts and ends supervisors, until each device of each board in demand has one."""
        demand = self._demand()
        for (board, spec), supervisor in list(self._supervisors.items()):
            is_absent, named = supervisor.seat.state is SeatState.ABSENT, demand.get(spec.first)
            if named is None or board.node in self._leaving:
                self._start_draining(self._supervisors.pop((board, spec)))
            elif board.node not in self._boards or (is_absent and named and not supervisor.named):
                self._supervisors.pop((board, spec)).stop()
        for board, (first, named) in itertools.product(self._boards.values(), demand.items()):
            first_device = self._supervisors.get((board, first))
            for device in range(first_device.device_count if first_device else 1):
                spec = replace(first, device=device)
                if (board, spec) not in self._supervisors:
                    supervisor = Supervisor(board, spec, named, self._reconcile)
                    self._supervisors[board, spec] = supervisor

    def _start_draining(self, supervisor: Supervisor) -> None:
        def drained(_: object) -> None:
            self._draining.remove(supervisor)
            self._reconcile()

        self._draining.add(supervisor)
        supervisor.drain().add_done_callback(drained)

    def _store_plugins(self) -> None:
        persistent = [
            (entry.plugin, entry.settings.start_timeout)
            for entry in self._registry.entries
            if any(not lease and (entry.is_admitted or slot) for lease, slot in entry.owners)
        ]
        if self._record and persistent != self._stored:
            write_plugins(self._record, persistent)
        self._stored = persistent

    async def _monitor(self) -> None:
        needed = monotonic()
        while monotonic() - needed < IDLE_SECONDS:
            await asyncio.sleep(MONITOR_SECONDS)
            self._update_boards()
            await self._close_dead_leases()
            if self._leases or self._registry.entries or self._draining:
                needed = monotonic()
        self._shutdown_reason = "the controller has exited"
        ray.kill(self._actor)  # and Ray ends the actors that it owns

    async def _close_dead_leases(self) -> None:
        """Silence alone ends no lease: the driver may be at a breakpoint."""
        overdue = monotonic() - 2 * WATCH_SECONDS
        silent = {
            name: lease.job for name, lease in self._leases.items() if lease.last_seen < overdue
        }
        ended = ended_jobs() if silent else set()
        for name, job in silent.items():
            if job in ended:
                await self.close(name)

    def _update_boards(self) -> None:
        nodes = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        self._leaving &= nodes.keys()
        present = nodes.keys() - self._leaving
        if present == self._boards.keys():
            return
        self._boards = {node: board for node, board in self._boards.items() if node in present}
        self._host_status = {
            node: host_status for node, host_status in self._host_status.items() if node in present
        }
        for node in sorted(present - self._boards.keys()):
            self._boards[node] = _board(nodes[node], {b.name for b in self._boards.values()})
        self._reconcile()


def _board(node: Mapping[str, Any], taken: Collection[str]) -> Board:
    """From an entry of `ray.nodes()`. A node with no label was not started by Shoal."""
    gpu = node["Labels"].get(GPU_LABEL)
    host = node["NodeName" if gpu else "NodeManagerHostname"]
    names = itertools.chain([host], (f"{host}-{n}" for n in itertools.count(2)))
    name, is_head = next(n for n in names if n not in taken), HEAD_RESOURCE in node["Resources"]
    return Board(name, node["NodeID"], gpu != "no", node["NodeManagerAddress"], is_head)
