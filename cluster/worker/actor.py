"""One backend on one board, in a process of its own. Ray calls it from many threads."""

import gc
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import ray

from shoal.backends.backend import Backend, DeviceLost, ModelFile, Unavailable
from shoal.backends.host import code_transfer
from shoal.backends.host.advert import Advert, Room, advertise
from shoal.backends.host.batch import BatchData, StageTask, stacked
from shoal.backends.host.batch_runner import BatchRunner
from shoal.backends.host.calibration import calibrated_speed, rehearse
from shoal.backends.host.checking import add_reference
from shoal.backends.host.device import Artifact, Device, Executable, Refusals, shaped
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.hook_pool import NO_HOOKS
from shoal.backends.host.plugins import Plugin
from shoal.backends.host.registry import PEERS, shipped_class, start
from shoal.backends.host.resources import available_memory, oom_kills, usable_cores
from shoal.cluster.protocol.payloads import Claim, SerializedGraph
from shoal.cluster.protocol.state import ActorSpec, Crash
from shoal.cluster.ray_runtime import object_store
from shoal.cluster.ray_runtime.crash_log import fatal_signal, node_file, record_crashes
from shoal.cluster.ray_runtime.errors import StageLost
from shoal.cluster.ray_runtime.memory import be_killed_first
from shoal.cluster.worker.claims import Claims
from shoal.cluster.worker.loaded_hooks import LoadedHooks
from shoal.cluster.worker.priorities import DriverPriorities
from shoal.cluster.worker.received_weights import ReceivedWeights
from shoal.cluster.worker.watchdog import Heartbeat, Watchdog
from shoal.graph.errors import BackendError, ShoalError
from shoal.graph.ir import Array, Graph, Tensor
from shoal.graph.serialization import loads

LONGEST_TRIAL = 0.2  # seconds for one item, or one batch of a GPU
GPU_BATCH = 8


class StartResult(NamedTuple):
    ids: tuple[str, ...] = ()  # of all the backends that its plug-in defines
    advert: Advert | None = None
    only_named: bool = False
    reason: str = ""  # why there is no advert
    device_count: int = 1


class ProcessStatus(NamedTuple):
    pid: int
    available_memory: int  # on its board
    oom_kills: int  # there so far


class BackendActor:
    def __init__(self) -> None:
        record_crashes()
        self._id = ray.get_runtime_context().get_actor_id()
        self._programs: dict[str, Executable | None] = {}  # None while it compiles
        self._states: dict[str, dict[str, Array]] = {}  # of streams
        self._hooks: dict[str, LoadedHooks] = {}
        self._hooks_lock = threading.Lock()
        self._weights = ReceivedWeights()
        self._priorities = DriverPriorities()
        self._watchdog = Watchdog()

    def status(self) -> ProcessStatus:
        return ProcessStatus(os.getpid(), available_memory(), oom_kills())

    def crash_of(self, actor: str, last: ProcessStatus) -> Crash:
        """Why an earlier actor on this board died, given its last status."""
        if signal := fatal_signal(last.pid):
            return Crash(actor, f"its process died of {signal}")
        if oom_kills() > last.oom_kills:
            had = f"{last.available_memory / 1e6:,.0f} MB was available when it started"
            return Crash(actor, f"its process was killed, out of memory ({had})", True)
        return Crash(actor)

    def start(self, spec: ActorSpec, board: str, named: bool) -> StartResult:
        be_killed_first()
        source, ids = spec.source, tuple[str, ...]()
        threads = spec.settings.threads or usable_cores()
        try:
            kinds = source.load() if isinstance(source, Plugin) else [shipped_class(source)]
            ids = tuple(kind.id for kind in kinds)
            backend, only_named = _start(kinds[spec.index], spec, named)
        except BackendError as error:
            return StartResult(ids, reason=str(error))
        self._device = device = Device(backend)
        if not device.is_built_in:
            run, compiling = float(backend.run_timeout), float(backend.compile_timeout)
            self._watchdog.limits = {"supports": run, "compile": compiling, "run": run}
            device.watch = self._watchdog.watch
        advert = advertise(device, board, calibrated_speed(device, threads))
        self._runner, self._threads = BatchRunner(advert), threads
        self._claims = Claims(node_file("claims"), advert)
        gc.freeze()  # or each full collection would search all that is imported
        is_chosen = "device" in spec.settings.of(backend.id)
        count = 1 if is_chosen else max(int(backend.device_count), 1)
        return StartResult(ids, advert, only_named or backend.id in PEERS, device_count=count)

    def heartbeat(self) -> Heartbeat:
        return self._watchdog.heartbeat()

    def echo(self, data: object = None) -> None:
        """For measuring the link."""

    def call_with_device(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For tools that need the device itself, such as the profiler."""
        return function(self._device, *arguments)

    def room(self, network: str, blobs: Mapping[str, int]) -> Room:
        return self._claims.room(network, blobs)

    def claim(self, network: str, program: str, claim: Claim) -> Room | None:
        """Sets memory aside until the program is released, or returns the room that there is."""
        return self._claims.add(network, program, claim)

    def expect_weights(self, key: str, sizes: Mapping[str, int]) -> list[str]:
        return self._weights.expect(key, sizes)

    def write_weights(self, key: str, digest: str, offset: int, chunk: bytes) -> None:
        self._weights.write(key, digest, offset, chunk)

    def offer(self, serialized: SerializedGraph, has_weights: bool = False) -> Refusals:
        """Without them, its large constants read as zeros."""
        graph = self._graph(serialized) if has_weights else loads(serialized.data, None)
        return self._device.refusals(graph)

    def lacks_code(self, serialized: SerializedGraph) -> bool:
        return code_transfer.lacks_code(self._device, self._graph(serialized))

    def read_code(self, serialized: SerializedGraph) -> code_transfer.Code:
        return code_transfer.read_code(self._device, self._graph(serialized))

    def write_code(self, code: code_transfer.Code) -> None:
        code_transfer.write_code(self._device, code)

    def load(
        self,
        program: str,
        serialized: SerializedGraph,
        predicted: float,
        model: ModelFile | None,
        is_checked: bool,
    ) -> float | None:
        """Compiles a stage. Returns the seconds for each item, if they are quick to measure."""
        graph = self._graph(serialized)
        compile_it = partial(self._device.compile, graph, model)
        executable = self._add(program, compile_it, graph if is_checked else None)
        return _measure(executable, self._runner.advert, predicted) if executable else None

    def load_model(
        self,
        program: str,
        model: ModelFile,
        artifact: Artifact | None,
        checked: SerializedGraph | None,
    ) -> None:
        compile_it = partial(self._device.compile_model, model, artifact)
        self._add(program, compile_it, self._graph(checked) if checked else None)

    def release(self, prefix: str) -> None:
        """Frees the programs, hooks and states with this prefix: one, a network's, a driver's."""
        for key in [key for key in list(self._states) if key.startswith(prefix)]:
            self._states.pop(key, None)
        with self._hooks_lock:
            for key in [key for key in self._hooks if key.startswith(prefix)]:
                self._hooks.pop(key).pool.close()
        for key in [key for key in list(self._programs) if key.startswith(prefix)]:
            if executable := self._programs.pop(key, None):
                executable.close()
        self._weights.release(prefix)
        self._claims.release(prefix)

    def run(self, call: tuple[StageTask, BatchData], *earlier: BatchData) -> Any:
        """One stage of one batch. Returns the batch's data, and after it any buffered outputs.

        The task and the driver's data are one argument, since Ray's cost is by the argument.
        """
        task, own = call
        executable = self._programs.get(task.program)
        watchdog = self._watchdog
        if watchdog.loss or executable is None:
            raise StageLost(self._id, watchdog.loss or "it no longer has the program")
        batch = BatchData(own.count)
        for part in (own, *earlier):
            batch.merge(part)
        try:
            driver = task.program.partition("/")[0]
            with watchdog.batch(), self._priorities.turn(driver, task.priority, batch):
                _fetch_buffers(batch, executable.inputs)
                self._run_stage(batch, self._with_state(batch, task), executable)
        except DeviceLost as error:
            watchdog.lost(describe(error))
            raise StageLost(self._id, watchdog.loss) from None
        if batch.live:
            watchdog.worked()
        if task.postprocess:
            batch.columns, batch.contexts = {}, {}
        else:
            batch.columns = {n: stacked(list(batch.columns.get(n, ()))) for n in task.outputs}
        if not task.buffered:
            return batch
        return batch, *(batch.columns.pop(name)[0] for name in task.buffered)

    def drain(self) -> None:
        self._watchdog.wait_until_quiet()
        self.release("")
        self._device.backend.close()

    def _with_state(self, batch: BatchData, task: StageTask) -> StageTask:
        if not (stream := task.stream) or not stream.key:
            return task
        key = f"{stream.key}{task.stage}"
        if stream.state is not None:  # copied, or it would pin the whole call in the object store
            self._states[key] = {name: array.copy() for name, array in stream.state.items()}
        if (state := self._states.get(key)) is None:
            lost = Failure(FailureKind.STATE, "the stream's state is gone", task.stage)
            batch.failures |= dict.fromkeys(range(max(batch.count, 1)), lost)
        return task._replace(stream=stream._replace(state=state or {}))

    def _run_stage(self, batch: BatchData, task: StageTask, executable: Executable) -> None:
        pool = NO_HOOKS
        if shipped := task.preprocess or task.postprocess:
            with self._hooks_lock:
                if (hooks := self._hooks.get(shipped.key)) is None:
                    hooks = self._hooks[shipped.key] = LoadedHooks(shipped, self._threads)
            task, pool = hooks.bound(task, shipped), hooks.pool
        self._runner.run(batch, task, executable, pool)

    def _graph(self, serialized: SerializedGraph) -> Graph:
        blobs = self._weights.find(serialized.digests)
        if len(blobs) < len(serialized.digests):
            raise StageLost(self._id, "it no longer has the weights")
        return loads(serialized.data, blobs)

    def _add(
        self, key: str, compile_it: Callable[[], Executable], checked: Graph | None
    ) -> Executable | None:
        """The program, unless it was released while it compiled. `checked` is for its reference."""
        if self._programs.setdefault(key, None) is None:
            executable = compile_it()
            if checked:
                add_reference(executable, checked)
            if key in self._programs:
                self._programs[key] = executable
                self._claims.loaded(key)
            else:
                executable.close()
        return self._programs.get(key)


def _fetch_buffers(batch: BatchData, inputs: Sequence[Tensor]) -> None:
    """An item that reads buffers is a batch of one. The driver could not check their shapes."""
    for tensor in inputs if batch.count == 1 and not batch.failures else ():
        (value,) = batch.columns.get(tensor.name) or [None]
        if isinstance(value, ray.ObjectRef):
            try:
                batch.columns[tensor.name] = [shaped(object_store.get(value), tensor)]
            except ShoalError as error:
                batch.failures[0] = Failure(FailureKind.INPUT, str(error))


def _measure(executable: Executable, advert: Advert, predicted: float) -> float | None:
    if advert.device_type != "gpu":
        count = advert.threads * (1 if predicted > 1e-3 else 16)
        return rehearse(executable, count) if predicted <= LONGEST_TRIAL else None
    # Calibration underrates a GPU, and so does a single item, above all the first.
    seconds = rehearse(executable, 1)
    for count in (1, GPU_BATCH):
        if seconds and count * seconds <= LONGEST_TRIAL:
            seconds = min(seconds, rehearse(executable, count) or seconds)
    return seconds


def _start(kind: type[Backend], spec: ActorSpec, named: bool) -> tuple[Backend, bool]:
    """The backend, and whether it started only because it was asked for by name."""
    options = spec.settings.of(kind.id)
    offered = {"threads": spec.settings.threads, "device": spec.device or None}
    try:
        return start(kind, options, **offered, named=False), False
    except Unavailable:
        if not named or isinstance(spec.source, Plugin):
            raise
        return start(kind, options, **offered, named=True), True
