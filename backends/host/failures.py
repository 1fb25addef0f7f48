"""Why an item has no result, in a form that can travel between processes."""

from dataclasses import dataclass
from enum import Enum, auto

from shoal.graph.errors import ShoalError


class FailureKind(Enum):
    INPUT = auto()  # it does not fit the model, and would fail anywhere
    HOOK = auto()  # the user's preprocessing or postprocessing raised
    ITEM = auto()  # the backend failed on it, but not on others
    BACKEND = auto()  # the backend cannot run this subgraph at all
    SHAPE = auto()  # the backend cannot run this subgraph at the item's shapes
    WRONG = auto()  # a plug-in's outputs in its batch are not those of a built-in backend
    BOARD = auto()  # its board cannot load the hooks
    SKIPPED = auto()  # an earlier item of its stream failed, and may be tried again
    STATE = auto()  # the actor no longer has its stream's state
    DEADLINE = auto()
    CANCELLED = auto()
    CLUSTER = auto()  # nothing was left to run it on


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str
    stage: int = 0  # where in its lane it happened; postprocessing comes after the last stage


def describe(error: BaseException) -> str:
    """One line. Shoal's own messages name their cause; a foreign one needs its type as well."""
    text = " ".join(str(error).split())
    if isinstance(error, ShoalError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
