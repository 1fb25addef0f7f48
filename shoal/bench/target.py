"""A network under study. It looks the same whether it runs on actors or in this process."""

import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import shoal
from shoal.backends.device import Device
from shoal.bench.machine import Machine, peak_memory, this_machine
from shoal.bench.options import Site
from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.graph.model import Model
from shoal.scheduler.plan import Lane, Plan, Stage
from shoal.scheduler.planning.partition import Partitioner


class Vitals(NamedTuple):
    machine: Machine
    peak_memory: int
    description: str
    concurrency: int  # by which its summed compute time may exceed the time that has passed
    takes_graphs: bool  # so that it can be given single nodes
    takes_files: bool  # so that it would not see a change to the model's graph


def _vitals(device: Device) -> Vitals:
    backend = device.backend
    concurrency = 1 if device.is_built_in else backend.concurrency
    takes = device.takes_parts and not device.reads_files, device.takes_models or device.reads_files
    return Vitals(this_machine(), peak_memory(), backend.describe(), concurrency, *takes)


class Target:
    """One on actors."""

    def __init__(self, network: Any, start_seconds: float, compile_seconds: float) -> None:
        self.network = network
        self.start_seconds, self.compile_seconds = start_seconds, compile_seconds

    @property
    def plan(self) -> Plan:
        plan: Plan = self.network.plan
        return plan

    def submit(self, item: Sequence[Array]) -> Future[Any]:
        request: Future[Any] = self.network.submit(item)
        return request

    def examine(self, stage: Stage, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function(device, *arguments)` gives, where the stage's device is."""
        return self.network.examine(stage.actor, function, *arguments)

    def vitals(self) -> dict[tuple[str, str], Vitals]:
        """By board and backend."""
        stages = {(s.board, s.backend): s for lane in self.plan.lanes for s in lane.stages}
        return {device: self.examine(stage, _vitals) for device, stage in stages.items()}


class LocalTarget(Target):
    def __init__(self, network: Any, compile_seconds: float) -> None:
        super().__init__(network, 0.0, compile_seconds)
        # No more threads than can compute, so that requests wait in the order that they came.
        slots = sum(device.backend.concurrency for device in self._devices.values())
        self.pool = ThreadPoolExecutor(max(slots, 1))

    @property
    def plan(self) -> Plan:
        """One lane, with no predictions."""
        network, board = self.network, socket.gethostname()
        parts = Partitioner(network.model.graph).parts([[b] for _, b in network.placement])
        stages = tuple(Stage(f"{board}/{b}", nodes, b, board) for b, nodes in parts)
        return Plan((Lane(stages, board, 0.0),), fallbacks=tuple(network.fallbacks))

    def submit(self, item: Sequence[Array]) -> Future[Any]:
        return self.pool.submit(self.network.run, item)

    def examine(self, stage: Stage, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._devices[stage.backend], *arguments)

    @property
    def _devices(self) -> dict[str, Device]:
        return {part.device.id: part.device for part in self.network.executables}


@contextmanager
def open_target(model: Model, site: Site) -> Iterator[Target]:
    starting: dict[str, Any] = {
        "threads": site.threads,
        "backend_options": site.backend_options,
        "plugin_dirs": site.plugin_dirs,
    }
    compiling: dict[str, Any] = {"batch_size": site.batch_size, "artifacts": site.artifacts}
    with ExitStack() as resources:
        start = perf_counter()
        if site.in_process:
            compiled = shoal.compile(model, site.backends, **starting, **compiling)
            local = LocalTarget(resources.enter_context(compiled), perf_counter() - start)
            resources.callback(local.pool.shutdown, cancel_futures=True)
            yield local
            return
        runtime = resources.enter_context(shoal.Runtime(site.address, **starting))
        started = perf_counter()
        boards = first_boards(runtime.boards, site.boards)
        preference = site.preference or "throughput"
        network = runtime.prepare(
            model, site.backends, preference=preference, boards=boards, **compiling
        )
        yield Target(network, started - start, perf_counter() - started)


def first_boards(names: Sequence[str], count: int | None) -> Sequence[str] | None:
    if count and count > len(names):
        raise InputError(f"--boards is {count}, but the cluster has {len(names)}")
    return names[:count] if count else None
