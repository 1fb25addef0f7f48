"""Ray's object store, as the layers above see it."""

from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.cluster.ray_runtime.errors import cause_of
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.graph.errors import ClusterError


def put(value: object) -> Any:
    _check_connected()
    return ray.put(value)


def get(reference: Any) -> Any:
    _check_connected()
    try:
        return ray.get(reference)
    except RayError as error:
        raise ClusterError(f"a value was lost on the cluster: {cause_of(error)}") from None


def call_with_device(actor: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    _check_connected()
    return get(actor.call_with_device.remote(function, *arguments))


def _check_connected() -> None:
    check_not_forked()
    if not ray.is_initialized():
        raise ClusterError("the runtime is closed")
