"""Times the layers of a subgraph on a device. It compiles a copy of its own for that."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from time import perf_counter

import numpy as np

from shoal.backends.host.device import Device, Executable
from shoal.backends.host.failures import Failure
from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, Graph

SECONDS = 1.0  # for a subgraph, unless its fewest runs take longer
FEWEST_RUNS, MOST_RUNS = 3, 100

Times = list[tuple[Sequence[str], float]]
"""The seconds that each kernel takes, with the names of the nodes that it computes."""


def profile(device: Device, graph: Graph, arrays: Sequence[Array]) -> tuple[Times, Sequence[Array]]:
    """Median times, and the outputs. A program without `profile` is timed node by node."""
    with closing(device.compile(graph)) as executable:
        if by_kernel := getattr(executable.program, "profile", None):
            outputs = _run(executable, arrays)
            with device.run_lock:
                return _medians(partial(by_kernel, *arrays), SECONDS), outputs
    values = {tensor.name: array for tensor, array in zip(graph.inputs, arrays, strict=True)}
    times: Times = []
    for node in graph.nodes:
        with closing(device.compile(graph.subgraph([node]))) as executable:
            inputs = [values[tensor.name] for tensor in executable.inputs]
            names = [tensor.name for tensor in executable.outputs]
            values.update(zip(names, _run(executable, inputs), strict=True))
            timed = partial(_timed, node.name, executable, inputs)
            times += _medians(timed, SECONDS / len(graph.nodes))
    return times, [values[tensor.name] for tensor in graph.outputs]


def _run(executable: Executable, arrays: Sequence[Array]) -> Sequence[Array]:
    with executable.device.run_lock:
        (result,) = executable.run([arrays])
    if isinstance(result, Failure):
        raise BackendError(result.message)
    return result


def _timed(name: str, executable: Executable, arrays: Sequence[Array]) -> Times:
    with executable.device.run_lock:
        start = perf_counter()
        executable.program(*arrays)
        return [([name], perf_counter() - start)]


def _medians(measure: Callable[[], Times], seconds: float) -> Times:
    until = perf_counter() + seconds
    runs: list[Times] = []
    while len(runs) < FEWEST_RUNS or (len(runs) < MOST_RUNS and perf_counter() < until):
        runs.append(measure())
    medians = np.median([[taken for _, taken in run] for run in runs], axis=0)
    return [(names, float(median)) for (names, _), median in zip(runs[0], medians, strict=True)]
