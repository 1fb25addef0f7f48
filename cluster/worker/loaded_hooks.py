"""One `map`'s hooks in an actor. They take pickled items, and return pickled results."""

import pickle
import threading
from functools import partial
from typing import Any

from shoal.backends.host.batch import StageTask
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.hook_pool import HookPool
from shoal.backends.host.hooks import Hooks
from shoal.backends.host.resources import reuse_large_blocks
from shoal.cluster.protocol.payloads import ShippedHooks, pickled
from shoal.cluster.ray_runtime import object_store
from shoal.graph.errors import InputError
from shoal.graph.ir import Array

LOAD_SECONDS = 120.0  # a large library takes long to import on a small board


class LoadedHooks:
    def __init__(self, shipped: ShippedHooks, threads: int) -> None:
        reuse_large_blocks()
        self.pool = HookPool(threads, shipped.timeout)
        self._hooks: Hooks | Failure | None = None
        self._lock = threading.Lock()

    def bound(self, task: StageTask, shipped: ShippedHooks) -> StageTask:
        """The task with callable hooks. If they cannot be loaded, each call says why."""
        with self._lock:
            hooks = self._hooks = self._hooks or self._load(shipped)
        return task._replace(
            preprocess=task.preprocess and partial(_before, hooks),
            postprocess=task.postprocess and partial(_after, hooks),
            fans_out=bool(task.preprocess) and isinstance(hooks, Hooks) and hooks.fans_out,
        )

    def _load(self, shipped: ShippedHooks) -> Hooks | Failure:
        data = object_store.get(shipped.reference)
        results = self.pool.apply("importing", _unpickled, [data], at_least=LOAD_SECONDS)
        loaded: Hooks | Failure = results[0]
        if isinstance(loaded, Failure) and loaded.kind is not FailureKind.CANCELLED:
            return Failure(FailureKind.BOARD, f"it cannot load the hooks: {loaded.message}")
        return loaded


def _unpickled(data: Any) -> Any:
    try:
        return pickle.loads(data)
    except (Exception, SystemExit) as error:
        return Failure(FailureKind.INPUT, describe(error))


def _before(hooks: Hooks | Failure, data: bytes | Array) -> Any:
    if isinstance(hooks, Failure):
        return hooks
    if isinstance(item := _unpickled(data), Failure):
        return Failure(FailureKind.INPUT, f"the item cannot be unpickled: {item.message}")
    return hooks.before(item)


def _after(hooks: Hooks | Failure, outputs: dict[str, Any], context: Any) -> bytes | Failure:
    result = hooks if isinstance(hooks, Failure) else hooks.after(outputs, context)
    try:
        return result if isinstance(result, Failure) else pickled(result, "the result")
    except InputError as error:
        return Failure(FailureKind.HOOK, str(error))
