"""A plan is a set of lanes. A lane takes an item from input to output through its stages."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Preference = Literal["throughput", "latency", "low_power"]
Route = tuple[tuple[str, str], ...]  # the board and the backend of each stage


class Fallback(NamedTuple):
    """A node that a backend did not take, and why."""

    node: str
    operator: str
    refused_by: str
    reason: str


@dataclass(frozen=True)
class Stage:
    """One subgraph on one actor. Two stages are equal if they do the same in the same place."""

    actor: str
    nodes: tuple[int, ...] = field(repr=False)  # positions in the graph
    backend: str = field(default="", compare=False)
    board: str = field(default="", compare=False)
    device_type: str = field(default="", compare=False)
    feeds: tuple[int, ...] = field(default=(), compare=False)  # the earlier stages that it reads
    received: int = field(default=0, compare=False)  # bytes from those, for each item
    weights: int = field(default=0, compare=False)  # bytes
    seconds: float = field(default=0.0, compare=False)  # predicted, for each item
    working: int = field(default=0, compare=False)  # bytes, with its batches in flight
    is_checked: bool = field(default=False, compare=False)  # against a built-in backend


@dataclass(frozen=True)
class Lane:
    """Times and rates are predictions."""

    stages: tuple[Stage, ...]
    home: str = field(compare=False)  # its busiest actor
    seconds: float = field(compare=False)  # between items, if it had its devices to itself
    rate: float = field(default=0.0, compare=False)  # items each second, beside the other lanes
    latency: float = field(default=0.0, compare=False)  # of one item
    depth: int = field(default=2, compare=False)  # batches that keep all its stages busy
    width: int = field(default=1, compare=False)  # a batch is best a multiple of this
    cores: int = field(default=1, compare=False)  # of the board that preprocesses

    @property
    def actors(self) -> set[str]:
        return {stage.actor for stage in self.stages}

    @cached_property
    def route(self) -> Route:
        return tuple((stage.board, stage.backend) for stage in self.stages)


@dataclass(frozen=True)
class Plan:
    """The fastest lane comes first."""

    lanes: tuple[Lane, ...] = ()
    preference: Preference = "throughput"
    fallbacks: tuple[Fallback, ...] = field(default=(), repr=False)
    # Why each backend that is in no lane is not, by "board/backend".
    unused: dict[str, str] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        """The predicted items each second."""
        return sum(lane.rate for lane in self.lanes)

    def __str__(self) -> str:
        lines = [
            f"{lane.rate:,.1f} items/s: "
            + " -> ".join(f"{s.board}/{s.backend} ({len(s.nodes)} nodes)" for s in lane.stages)
            for lane in self.lanes
        ]
        return "\n".join([*lines, *(f"unused: {who}: {why}" for who, why in self.unused.items())])
