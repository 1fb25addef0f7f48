"""Measures what it costs this driver to reach a board."""

import socket
import struct
from datetime import date
from time import perf_counter

import numpy as np
from ray.exceptions import RayError

from shoal.backends.cache import DiskCache
from shoal.cluster.protocol.state import Seat
from shoal.scheduler.planning.cost_model import Link

PROBE_BYTES = 2 << 20
PROBE_SECONDS = 5.0


def measured_link(seat: Seat) -> Link:
    """By calls to one of the board's actors, once a day."""
    cache, key = DiskCache("links"), f"{socket.gethostname()} {seat.board} {date.today()}"
    if stored := cache.get(key):
        return Link(*struct.unpack("<dd", stored))
    try:
        call = min(_round_trip(seat, 0) for _ in range(4))
        bandwidth = PROBE_BYTES / min(_round_trip(seat, PROBE_BYTES) for _ in range(2))
    except (RayError, TimeoutError):
        return Link()
    cache.put(key, struct.pack("<dd", call, bandwidth))
    return Link(call, bandwidth)


def _round_trip(seat: Seat, size: int) -> float:
    start = perf_counter()
    seat.actor.echo.remote(np.zeros(size, np.uint8)).future().result(PROBE_SECONDS)
    return perf_counter() - start
