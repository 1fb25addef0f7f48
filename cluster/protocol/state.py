"""The cluster's state as the controller publishes it, and the specs from which actors start."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from shoal.backends.host.advert import Advert
from shoal.backends.host.plugins import Plugin
from shoal.backends.host.registry import SHIPPED

START_SECONDS = 30.0  # for a plug-in to be imported and constructed


class Board(NamedTuple):
    name: str  # unique among the boards that are alive
    node: str  # Ray's id, which is new each time the board joins
    may_have_gpu: bool = True
    ip: str = ""
    is_head: bool = False


@dataclass(frozen=True)
class BackendSettings:
    """A driver's settings for the backends that it starts."""

    threads: int | None = None
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by backend, casefolded
    start_timeout: float = START_SECONDS

    def of(self, backend: str) -> Mapping[str, Any]:
        return self.options.get(backend.casefold(), {})


class OwnedPlugin(NamedTuple):
    """One of a driver's plug-ins, which it brings again when it connects again."""

    plugin: Plugin
    settings: BackendSettings
    slot: str  # the watched file or the entry point, if it is from one


@dataclass(frozen=True)
class ActorSpec:
    """How an actor finds and starts its backend. Drivers with equal specs share the actors."""

    key: str
    source: str | Plugin = field(compare=False)  # the id of a shipped backend, or a plug-in
    settings: BackendSettings = field(compare=False)
    index: int = 0  # among the plug-in's backends
    device: int = 0  # among the backend's devices on a board

    @property
    def first(self) -> "ActorSpec":
        return replace(self, device=0) if self.device else self

    @classmethod
    def shipped(cls, backend: str, settings: BackendSettings) -> "ActorSpec":
        options = {"threads": settings.threads} if settings.threads else {}
        options |= settings.of(backend)
        return cls(
            f"{backend} {sorted(options.items())}" if options else backend, backend, settings
        )


class SeatState(StrEnum):
    STARTING = "starting"
    RESTARTING = "restarting"
    READY = "ready"
    DRAINING = "draining"  # it finishes what it has, and takes no more
    ABSENT = "absent"  # the board lacks the device or the memory, or the backend was disabled


class Hang(NamedTuple):
    actor: str  # Ray's id
    reason: str
    seconds: float  # the limit that a call overran


class Crash(NamedTuple):
    actor: str  # Ray's id
    reason: str = "its process died"
    is_out_of_memory: bool = False


@dataclass(frozen=True)
class Seat:
    """One backend on one board."""

    board: str
    backend: str
    spec: str  # changes when a plug-in is swapped
    state: SeatState = SeatState.STARTING
    reason: str = ""  # why it is absent, or restarting
    plugin: str | None = None  # its file or entry point, if it was plugged in
    only_named: bool = False  # it runs only for those who ask for it by name
    advert: Advert | None = None
    actor: Any = field(default=None, repr=False)  # Ray's handle, which is new after each restart
    device: int = 0
    hang: Hang | None = field(default=None, repr=False)  # the last for which it was restarted
    crash: Crash | None = field(default=None, repr=False)  # the last, once its cause is known

    @property
    def name(self) -> str:
        return f"{self.board}/{self.backend}" + (f"#{self.device}" if self.device else "")

    @property
    def waits_for_memory(self) -> bool:
        """Whether it is absent only until its board has memory again."""
        was_killed = bool(self.advert and self.crash and self.crash.is_out_of_memory)
        return was_killed and self.state is SeatState.ABSENT

    @property
    def device_type(self) -> str | None:
        """None for a plug-in that has not started yet."""
        known = self.advert or SHIPPED.get(self.backend)
        return known.device_type if known else None

    @property
    def is_starting(self) -> bool:
        return self.state in (SeatState.STARTING, SeatState.RESTARTING)


@dataclass(frozen=True)
class ClusterView:
    """The cluster, as one driver may use it."""

    version: int = -1  # while it has no connection
    boards: tuple[Board, ...] = ()
    seats: tuple[Seat, ...] = ()
    # The shipped backends that this driver has asked for, and whether it did so by name.
    wanted: Mapping[str, bool] = field(default_factory=dict)
    plugins: tuple[OwnedPlugin, ...] = ()

    def includes(self, wanted: Mapping[str, bool]) -> bool:
        return self.version >= 0 and all(
            self.wanted.get(backend, -1) >= named for backend, named in wanted.items()
        )
