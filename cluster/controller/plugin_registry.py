"""Which plug-ins a cluster has, for whom, and which of them holds each id."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal.backends.host.plugins import Plugin
from shoal.backends.host.registry import SHIPPED
from shoal.backends.identity import BackendId
from shoal.cluster.protocol.state import ActorSpec, BackendSettings, OwnedPlugin, Seat, SeatState
from shoal.graph.errors import BackendError


class Owner(NamedTuple):
    lease: str | None  # None lasts until it is unplugged
    slot: str = ""  # the watched file or the entry point, whose next version replaces it


@dataclass(eq=False)
class PluginEntry:
    plugin: Plugin
    settings: BackendSettings
    owners: set[Owner]
    serial: int
    may_replace: bool = False
    earlier: Sequence["PluginEntry"] = ()  # these get an id first, if both define it
    ids: tuple[str, ...] = ()  # once a board has imported it
    seats: Sequence[Seat] = ()
    is_admitted: bool = False  # its ids are its own, and some board has had it ready
    refusal: str = ""

    @property
    def specs(self) -> list[ActorSpec]:
        key = f"{self.plugin.origin} {self.serial}"
        return [ActorSpec(key, self.plugin, self.settings, at) for at in range(len(self.ids) or 1)]

    @property
    def is_settled(self) -> bool:
        """Whether every board has loaded it or failed."""
        return not self.owners or not any(seat.is_starting for seat in self.seats)

    @property
    def is_ready(self) -> bool:
        return any(seat.state is SeatState.READY for seat in self.seats)

    @property
    def error(self) -> str:
        """Why it is not admitted."""
        reasons = "; ".join(dict.fromkeys(f"{seat.board}: {seat.reason}" for seat in self.seats))
        return self.refusal or f"no board could load {self.plugin.origin} ({reasons})"


class PluginRegistry:
    """An entry stays while it has an owner. One that no board can load waits for one that can."""

    def __init__(self) -> None:
        self._entries: list[PluginEntry] = []
        self._serials = itertools.count()

    @property
    def entries(self) -> list[PluginEntry]:
        self._entries = [entry for entry in self._entries if entry.owners]
        return self._entries

    def add(
        self, plugin: Plugin, settings: BackendSettings, owner: Owner, may_replace: bool
    ) -> PluginEntry:
        self._entries.append(
            PluginEntry(plugin, settings, {owner}, next(self._serials), may_replace)
        )
        return self._entries[-1]

    def offer(
        self,
        plugin: Plugin,
        settings: BackendSettings,
        owner: Owner,
        earlier: Sequence[PluginEntry],
    ) -> PluginEntry:
        """Joins an equal entry, if there is one. The slot's old version serves until this can."""
        entry = next((entry for entry in self.entries if entry.plugin == plugin), None)
        if entry is None:
            entry = self.add(plugin, settings, owner, may_replace=False)
            entry.earlier = tuple(earlier)
        for other in self.entries:
            if entry.is_admitted or not other.is_admitted:
                other.owners.discard(owner)
        entry.owners.add(owner)
        return entry

    def owned_by(self, lease: str) -> tuple[OwnedPlugin, ...]:
        """Without those whose `plug` is still under way: that call is made again."""
        return tuple(
            OwnedPlugin(entry.plugin, entry.settings, owner.slot)
            for entry in self.entries
            for owner in entry.owners
            if owner.lease == lease and (entry.is_admitted or owner.slot)
        )

    def restore(self, lease: str, owned: OwnedPlugin) -> PluginEntry:
        plugin, settings, slot = owned
        if slot:
            return self.offer(plugin, settings, Owner(lease, slot), ())
        return self.add(plugin, settings, Owner(lease), may_replace=False)

    def remove_owners(self, is_gone: Callable[[Owner], bool]) -> None:
        for entry in self.entries:
            entry.owners = {owner for owner in entry.owners if not is_gone(owner)}

    def remove(self, backend: str) -> None:
        """The plug-in that has this id, or else this file name."""
        entries = sorted(self.entries, key=lambda entry: entry.is_admitted)
        holders = {name: e for e in entries for name in e.ids or [e.plugin.origin]}
        name = BackendId(backend).resolve([*holders, *SHIPPED])
        if name not in holders:
            raise BackendError(f"{name} is built in, and cannot be unplugged")
        holders[name].owners.clear()

    def admit(self) -> None:
        """Admits or refuses each entry whose earlier ones are settled."""
        for entry in self.entries:
            has_turn = all(other.is_admitted or other.is_settled for other in entry.earlier)
            if entry.owners and entry.ids and has_turn and not entry.is_admitted:
                self._admit(entry)

    def _admit(self, entry: PluginEntry) -> None:
        wanted = {name.casefold() for name in entry.ids}
        slots = {owner for owner in entry.owners if owner.slot}
        conflicting = [
            other
            for other in self.entries
            if other.is_admitted and wanted & {*map(str.casefold, other.ids)}
        ]
        kept = [r for r in conflicting if not (entry.may_replace or r.owners & slots)]
        held = [*SHIPPED, *(name for holder in kept for name in holder.ids)]
        if taken := next((name for name in held if name.casefold() in wanted), None):
            entry.refusal = f"{entry.plugin.origin}: the id {taken} is taken"
            entry.owners.clear()
        elif entry.is_ready:
            for other in self.entries:
                if other is not entry:
                    other.owners = set() if other in conflicting else other.owners - slots
            entry.is_admitted, entry.earlier = True, ()
