"""A batch as it travels: from the driver, between stages, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shoal.backends.failures import Failure
from shoal.graph.ir import Array
from shoal.scheduler.stats import Span

Column = Array | Sequence[Any]
"""One tensor of every item. Alike arrays are stacked, since each array costs a pickle."""


class StageTask(NamedTuple):
    """What one stage is to do with a batch."""

    program: str
    stage: int
    exports: tuple[str, ...]  # the tensors that its parcel holds
    preprocess: Any = None  # references to pickled `Hooks`, if it is to apply that one
    postprocess: Any = None
    kept: tuple[str, ...] = ()  # outputs that become objects of their own, for buffers


@dataclass
class BatchData:
    count: int
    columns: dict[str, Column] = field(default_factory=dict)
    # Pickled one by one: the user's own items before preprocessing, or after postprocessing.
    pickles: Sequence[bytes | None] = ()
    # These ride along through every stage, each by an item's position.
    contexts: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    patience: dict[int, float] = field(default_factory=dict)  # seconds left until its deadline
    spans: dict[int, Span] = field(default_factory=dict)  # by stage
    hook_seconds: dict[int, float] = field(default_factory=dict)  # by stage: CPU time for each core

    def absorb(self, other: "BatchData") -> None:
        self.columns |= other.columns
        self.pickles = self.pickles or other.pickles
        self.contexts |= other.contexts
        self.failures |= other.failures
        self.patience |= other.patience
        self.spans |= other.spans
        self.hook_seconds |= other.hook_seconds

    @property
    def live(self) -> list[int]:
        return [at for at in range(self.count) if at not in self.failures]


def packed(values: Sequence[Any]) -> Column:
    if len(values) > 1 and all(type(value) is np.ndarray for value in values):
        shape = values[0].shape
        if shape and all(value.shape == shape for value in values):
            return np.array(values)
    return values
