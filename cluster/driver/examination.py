"""Calls a function beside a backend, in its actor."""

from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.cluster.protocol.state import Seat
from shoal.cluster.ray_runtime.errors import cause_of
from shoal.graph.errors import ClusterError


def examine(seat: Seat | None, function: Callable[..., Any], *arguments: Any) -> Any:
    if seat is None or not ray.is_initialized():
        raise ClusterError("the backend has left the cluster")
    try:
        return ray.get(seat.actor.examine.remote(function, *arguments))
    except RayError as error:
        raise ClusterError(f"{seat.name} cannot be examined: {cause_of(error)}") from error
