"""A batch's data, what one stage is to do with it, and the times that it took there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from shoal.backends.host.cpu_time import CpuSeconds
from shoal.backends.host.failures import Failure
from shoal.graph.ir import Array

Column = Array | Sequence[Any]
"""One tensor of every item, by the item's position in the batch."""


class StreamTask(NamedTuple):
    """The batch's items belong to one stream, and run in order."""

    feedback: Mapping[str, str]  # the input that each of these outputs feeds
    key: str  # under which an actor keeps the state; empty if it does not
    state: dict[str, Array] | None  # by input, as the stage finds it. None if the actor has it.
    returns: bool  # whether the driver wants the new state


class StageTask(NamedTuple):
    """The hooks are callables for the batch runner, and `ShippedHooks` on the way to it."""

    stage: int  # its position in the lane
    inputs: tuple[str, ...] = ()  # the names of the arrays that `preprocess` returns
    outputs: tuple[str, ...] = ()  # the tensors that later stages, or `postprocess`, read
    preprocess: Any = None
    postprocess: Any = None
    program: str = ""  # the key under which an actor has the compiled stage
    buffered: tuple[str, ...] = ()  # outputs that an actor returns as objects of their own
    samples: int = 0  # how many items to check, if the stage has a reference
    priority: int = 0  # between drivers
    fans_out: bool = False  # whether `preprocess` gives each item's parts
    stream: StreamTask | None = None


class Span(NamedTuple):
    """One batch's times at one stage, in seconds since the epoch on the board's clock."""

    board: str
    backend: str
    items: int  # that it computed
    arrived: float
    decoded: float  # from here it waits for the device
    began: float
    computed: float
    left: float  # after postprocessing
    wholes: int = 0  # if `items` are the calls of slices, or of items with parts: of how many

    @property
    def compute(self) -> float:
        return self.computed - self.began

    @property
    def queue(self) -> float:
        return self.began - self.decoded

    @property
    def hooks(self) -> float:
        return self.decoded - self.arrived + self.left - self.computed


@dataclass
class BatchData:
    count: int
    columns: dict[str, Column] = field(default_factory=dict)
    objects: Sequence[Any] = ()  # the user's items before preprocessing, or results after it
    # By an item's position:
    contexts: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    seconds_left: dict[int, float] = field(default_factory=dict)  # until its deadline
    # By stage:
    spans: dict[int, Span] = field(default_factory=dict)
    cpu_seconds: dict[int, CpuSeconds] = field(default_factory=dict)
    check_seconds: dict[int, float] = field(default_factory=dict)  # for one item, if they passed
    # For items with parts: those parts between stages, and in a round each one's item and label.
    rounds: list["BatchData"] = field(default_factory=list)
    owners: Sequence[tuple[int | None, Any]] = ()
    # Of a stream, after the batch, by the inputs that are fed back:
    state: dict[str, Array] = field(default_factory=dict)  # if the driver wants it
    state_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def live(self) -> list[int]:
        """The positions of the items that have not failed."""
        return [at for at in range(self.count) if at not in self.failures]

    @property
    def nbytes(self) -> int:
        """Of its tensors, and of objects that are pickled."""
        arrays = (array for column in self.columns.values() for array in column)
        pickles = (data for data in self.objects if isinstance(data, bytes))
        return sum(getattr(array, "nbytes", 0) for array in arrays) + sum(map(len, pickles))

    def merge(self, other: Self) -> None:
        self.columns |= other.columns
        self.objects = self.objects or other.objects
        self.contexts |= other.contexts
        self.failures |= other.failures
        self.seconds_left |= other.seconds_left
        self.spans |= other.spans
        self.cpu_seconds |= other.cpu_seconds
        self.check_seconds |= other.check_seconds
        for own, theirs in zip(self.rounds, other.rounds, strict=False):
            own.merge(theirs)
        self.rounds = self.rounds or other.rounds
        self.state |= other.state
        self.state_bytes |= other.state_bytes


def stacked(values: Sequence[Any]) -> Column:
    """One array if all have the same shape, since each array costs a pickle."""
    is_arrays = len(values) > 1 and set(map(type, values)) == {np.ndarray}
    if is_arrays and values[0].shape and len(set(map(attrgetter("shape"), values))) == 1:
        return np.array(values)
    return values
