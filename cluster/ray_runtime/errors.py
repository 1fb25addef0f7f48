"""Classifies Ray's errors: which actor failed, and whether an item may be the cause."""

import re
from typing import Any

from ray.exceptions import (
    ActorDiedError,
    ObjectLostError,
    ObjectStoreFullError,
    OutOfDiskError,
    RayActorError,
    RayTaskError,
)

from shoal.backends.host.failures import describe


class StageLost(Exception):
    """An actor is alive, but has lost its device or its program. No item is the cause."""

    def __init__(self, actor_id: str, reason: str) -> None:
        super().__init__(actor_id, reason)
        self.actor_id, self.reason = actor_id, reason


def root_of(error: BaseException) -> BaseException:
    """A stage reports the failure of one before it as its own."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def actor_id(handle: Any) -> str:
    return str(handle._actor_id.hex())


def failed_actor(error: BaseException) -> str | None:
    """Ray's id of the actor that failed, if the error names one."""
    root = root_of(error)
    return root.actor_id if isinstance(root, RayActorError | StageLost) else None


def is_crash(error: BaseException) -> bool:
    """Whether a process died by itself, and not with its board, so that an item may be why."""
    root = root_of(error)
    return isinstance(root, ActorDiedError) and not re.search("(node|owner) has died", str(root))


def is_unreachable(error: BaseException) -> bool:
    """Whether a call failed for want of its actor, or of the connection to it."""
    return isinstance(root_of(error), RayActorError)


def is_object_lost(error: BaseException) -> bool:
    return isinstance(root_of(error), ObjectLostError)


def is_store_full(error: BaseException) -> bool:
    return isinstance(root_of(error), ObjectStoreFullError | OutOfDiskError)


def cause_of(error: BaseException) -> str:
    """One line. Ray's own messages are a paragraph of possible causes."""
    match root := root_of(error):
        case StageLost():
            return root.reason
        case RayActorError() if is_crash(root):
            return "its process died"
        case RayActorError():
            return "its board cannot be reached"
        case ObjectStoreFullError() | OutOfDiskError():
            return "its object store is full"
    return describe(root)
