"""Measures a built-in backend's speed: once on a small fixed network, then on each it is given."""

import struct
from contextlib import closing
from pathlib import Path
from time import perf_counter

import numpy as np

from shoal.backends.cache import DiskCache, source_hash
from shoal.backends.host.device import Device, Executable
from shoal.backends.host.failures import Failure
from shoal.graph.builder import Builder
from shoal.graph.errors import BackendError
from shoal.graph.ir import Graph
from shoal.graph.ops.convolution import Conv
from shoal.graph.work import work

SECONDS = 0.03
REHEARSALS = 8


def calibrated_speed(device: Device, threads: int) -> float | None:
    """Work each second. A plug-in is given no made-up work: it is measured on real items."""
    if not device.is_built_in:
        return None
    cache = DiskCache("speeds")
    code = source_hash(Path(__file__).parents[1])
    key = f"{device.id} {device.backend.describe()} {threads} {code}"
    if stored := cache.get(key):
        return float(struct.unpack("<d", stored)[0])
    if speed := _measure(device, threads):
        cache.put(key, struct.pack("<d", speed))
    return speed


def _measure(device: Device, threads: int) -> float | None:
    graph = _sample()
    if any(device.refusals(graph)):
        return None
    try:
        executable = device.compile(graph)
    except BackendError:
        return None
    with closing(executable):
        seconds = rehearse(executable, 4 * threads)
    return sum(map(work, graph.nodes)) / seconds if seconds else None


def rehearse(executable: Executable, count: int) -> float | None:
    """The seconds for each item of a blank batch, if that says something of real ones."""
    if not executable.device.is_built_in or not all(t.is_static for t in executable.inputs):
        return None
    items = [[np.zeros(tensor.dims, tensor.dtype) for tensor in executable.inputs]] * count
    times: list[float] = []
    while len(times) < REHEARSALS and sum(times) < SECONDS:
        with executable.device.run_lock:
            start = perf_counter()
            if isinstance(executable.run(items)[0], Failure):
                return None
            times.append(perf_counter() - start)
    return min(times) / count


def _sample() -> Graph:
    builder = Builder()
    x = builder.input("x", (1, 28, 28, 64), np.float32)
    weights = builder.constant(np.ones((64, 1, 1, 64)), np.float32)
    bias = builder.constant(np.zeros(64), np.float32)
    return builder.finish({"y": builder.apply(Conv(), x, weights, bias)})
