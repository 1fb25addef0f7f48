"""One backend on one board, in a process of its own. Ray calls it from many threads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray

from shoal.backends.advert import Advert, advertise
from shoal.backends.backend import Backend, DeviceLost, ModelFile, Unavailable
from shoal.backends.calibration import calibrated_speed, rehearse
from shoal.backends.device import Artifact, Device, Executable, Refusals
from shoal.backends.failures import describe
from shoal.backends.plugins import Plugin
from shoal.backends.registry import PEERS, shipped_class, start
from shoal.backends.resources import usable_cores
from shoal.cluster.protocol.batch import BatchData, StageTask
from shoal.cluster.protocol.payloads import SerializedGraph
from shoal.cluster.protocol.state import ActorSpec
from shoal.cluster.ray_runtime.errors import StageLost
from shoal.cluster.worker.batch_runner import BatchRunner
from shoal.cluster.worker.watchdog import Heartbeat, Watchdog
from shoal.graph.errors import BackendError

LONGEST_REHEARSAL = 0.2  # seconds for one item, or one batch of a GPU
GPU_BATCH = 8


class Started(NamedTuple):
    ids: tuple[str, ...] = ()  # of all the backends that its plug-in defines
    advert: Advert | None = None
    only_named: bool = False
    reason: str = ""  # why there is no advert
    device_count: int = 1


class BackendActor:
    def __init__(self) -> None:
        self._id = ray.get_runtime_context().get_actor_id()
        self._programs: dict[str, Executable | None] = {}  # None while it compiles
        self._watchdog = Watchdog()

    def start(self, spec: ActorSpec, board: str, named: bool) -> Started:
        source, ids = spec.source, tuple[str, ...]()
        threads = spec.settings.threads or usable_cores()
        try:
            kinds = source.load() if isinstance(source, Plugin) else [shipped_class(source)]
            ids = tuple(kind.id for kind in kinds)
            backend, only_named = _start(kinds[spec.index], spec, named)
        except BackendError as error:
            return Started(ids, reason=str(error))
        self._device = device = Device(backend)
        if not device.is_built_in:
            run, compiling = float(backend.run_timeout), float(backend.compile_timeout)
            self._watchdog.limits = {"supports": run, "compile": compiling, "run": run}
            device.watch = self._watchdog.watch
        advert = advertise(device, board, threads, calibrated_speed(device, threads))
        self._workbench = BatchRunner(advert, threads)
        is_chosen = "device" in spec.settings.of(backend.id)
        count = 1 if is_chosen else max(int(backend.device_count), 1)
        return Started(ids, advert, only_named or backend.id in PEERS, device_count=count)

    def heartbeat(self) -> Heartbeat:
        return self._watchdog.heartbeat()

    def echo(self, data: object = None) -> None:
        """For measuring the link."""

    def examine(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For tools that look at a device where it is, such as the profiler."""
        return function(self._device, *arguments)

    def offer(self, cargo: SerializedGraph) -> Refusals:
        return self._device.refusals(cargo.graph())

    def load(
        self,
        program: str,
        cargo: SerializedGraph,
        nodes: Sequence[int] | None,
        predicted: float,
        model: ModelFile | None,
    ) -> float | None:
        """Compiles those nodes. Gives the seconds for each item, if it can soon try them out."""
        executable = self._keep(program, lambda: self._device.compile(cargo.graph(nodes), model))
        return _tried(executable, self._workbench.advert, predicted) if executable else None

    def load_model(self, program: str, model: ModelFile, artifact: Artifact | None) -> None:
        self._keep(program, lambda: self._device.compile_model(model, artifact))

    def release(self, prefix: str) -> None:
        """Closes the programs whose keys start so: one, or a network's, or a driver's."""
        for key in [key for key in list(self._programs) if key.startswith(prefix)]:
            if executable := self._programs.pop(key, None):
                executable.close()

    def run(self, call: tuple[StageTask, BatchData], *earlier: BatchData) -> Any:
        """One stage of one batch. It gives a parcel, and after it any outputs to be kept.

        The order and the driver's parcel are one argument, since Ray's cost is by the argument.
        """
        order, parcel = call
        executable = self._programs.get(order.program)
        watchdog = self._watchdog
        if watchdog.loss or executable is None:
            raise StageLost(self._id, watchdog.loss or "it no longer has the program")
        try:
            with watchdog.batch():
                parcel = self._workbench.process(order, executable, (parcel, *earlier))
        except DeviceLost as error:
            watchdog.lost(describe(error))
            raise StageLost(self._id, watchdog.loss) from None
        if len(parcel.failures) < parcel.count:
            watchdog.worked()
        if not order.kept:
            return parcel
        return parcel, *(parcel.columns.pop(name)[0] for name in order.kept)

    def drain(self) -> None:
        self._watchdog.wait_until_quiet()
        self.release("")
        self._device.backend.close()

    def _keep(self, key: str, compile_it: Callable[[], Executable]) -> Executable | None:
        """The program, unless it was released while it compiled."""
        if self._programs.setdefault(key, None) is None:
            executable = compile_it()
            if key in self._programs:
                self._programs[key] = executable
            else:
                executable.close()
        return self._programs.get(key)


def _tried(executable: Executable, advert: Advert, predicted: float) -> float | None:
    if advert.device_type != "gpu":
        count = advert.threads * (1 if predicted > 1e-3 else 16)
        return rehearse(executable, count) if predicted <= LONGEST_REHEARSAL else None
    # Calibration underrates a GPU, and so does a single item, above all the first.
    seconds = rehearse(executable, 1)
    for count in (1, GPU_BATCH):
        if seconds and count * seconds <= LONGEST_REHEARSAL:
            seconds = min(seconds, rehearse(executable, count) or seconds)
    return seconds


def _start(kind: type[Backend], spec: ActorSpec, named: bool) -> tuple[Backend, bool]:
    """The backend, and whether it came only because it was asked for by name."""
    options = spec.settings.of(kind.id)
    offered = {"threads": spec.settings.threads, "device": spec.device or None}
    try:
        return start(kind, options, **offered, named=False), False
    except Unavailable:
        if not named or isinstance(spec.source, Plugin):
            raise
        return start(kind, options, **offered, named=True), True
