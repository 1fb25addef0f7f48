"""Ray's object store, as the layers above see it."""

from typing import Any

import ray
from ray.exceptions import RayError

from shoal.cluster.ray_runtime.errors import cause_of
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


def _check_connected() -> None:
    if not ray.is_initialized():
        raise ClusterError("the runtime is closed")
