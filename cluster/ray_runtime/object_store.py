"""Ray's object store, as the layers above see it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from shoal.cluster.ray_runtime import relay_client
from shoal.cluster.ray_runtime.errors import cause_of
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.graph.errors import ClusterError

is_head_lost = threading.Event()  # Ray would go on waiting for a value


def put(value: object, may_change: bool = False) -> Any:
    """`may_change` says that the caller goes on writing to the value."""
    _check_connected()
    if relay_client.current:
        return relay_client.StoredValue(copy(value) if may_change else value)
    return ray.put(value)


def get(reference: Any) -> Any:
    _check_connected()
    if isinstance(reference, relay_client.StoredValue):
        return reference.value
    try:
        return reference.future().result() if relay_client.current else _get_here(reference)
    except RayError as error:
        raise ClusterError(f"a value was lost on the cluster: {cause_of(error)}") from None


def call_with_device(actor: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    _check_connected()
    return get(actor.call_with_device.remote(function, *arguments))


def is_connected() -> bool:
    return bool(relay_client.current or ray.is_initialized())


def _get_here(reference: Any) -> Any:
    while True:
        with suppress(GetTimeoutError):
            return ray.get(reference, timeout=1)
        if is_head_lost.is_set():
            raise ClusterError("lost the cluster's head")


def _check_connected() -> None:
    check_not_forked()
    if not is_connected():
        raise ClusterError("the runtime is closed")
