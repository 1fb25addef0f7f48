"""`shoal.Runtime`: a driver's connection to a cluster."""

import atexit
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any, Self, get_args

from numpy.typing import DTypeLike

import shoal
from shoal.api.arguments import (
    ModelSource,
    PathLike,
    Priority,
    as_model,
    check_choice,
    check_count,
    model_file,
    read_artifacts,
    resolved_keys,
    resolved_values,
    seconds,
    several,
    split_names,
)
from shoal.api.buffers import Buffer
from shoal.api.capabilities import (
    Capability,
    Support,
    capabilities,
    for_plugins,
    supported_operations,
)
from shoal.api.model_cache import CacheEntry, Token
from shoal.api.remote import PreparedNetwork
from shoal.backends.host.device import Artifact
from shoal.backends.host.plugins import Plugin
from shoal.backends.host.registry import BUILT_IN, SHIPPED
from shoal.backends.identity import BackendId
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.deployment import Deployment, PlacementOptions
from shoal.cluster.driver.device_spec import LiveDeviceSpec
from shoal.cluster.driver.dispatch_thread import DispatchThread
from shoal.cluster.driver.event_loop import EventLoop
from shoal.cluster.driver.model_loader import ModelLoader
from shoal.cluster.driver.plugin_watcher import PluginFolders
from shoal.cluster.protocol.state import (
    START_SECONDS,
    BackendSettings,
    ClusterView,
    Seat,
    SeatState,
)
from shoal.cluster.ray_runtime.connection import connected
from shoal.cluster.ray_runtime.fork import is_forked
from shoal.graph.errors import ClusterError, DeadlineExceeded, InputError
from shoal.graph.ir import Dim, Tensor
from shoal.scheduler.dispatch.state import PRIORITIES
from shoal.scheduler.plan import Preference
from shoal.scheduler.planning.offers import Constraints
from shoal.scheduler.stats import StatsCollector


class Runtime:
    """Joins the cluster at `address`, or else this program's Ray, or else starts an embedded one.

    Work waits `lane_timeout` seconds for a lane, or for a lost head. `threads` and
    `backend_options` go to the backends that this runtime starts.
    """

    name = "shoal"
    feature_level = 1  # of this interface. It rises when a release adds to it.
    number_of_cache_files = 1  # for each cache token

    def __init__(
        self,
        address: str | None = None,
        *,
        lane_timeout: float = 60.0,
        threads: int | None = None,
        backend_options: Mapping[str, Mapping[str, Any]] | None = None,
        plugin_dirs: Iterable[PathLike] = (),
    ) -> None:
        check_count(threads, "threads")
        lane_timeout = seconds(lane_timeout, "lane_timeout")
        folders = PluginFolders(several(plugin_dirs))
        options = {name.casefold(): dict(given) for name, given in (backend_options or {}).items()}
        self._serials = itertools.count()
        with ExitStack() as resources:
            resources.enter_context(connected(address))
            self._callback_thread = ThreadPoolExecutor(1, "shoal-callbacks")
            resources.callback(self._callback_thread.shutdown, wait=False)
            self._controller = ControllerClient(BackendSettings(threads, options), lane_timeout)
            resources.callback(self._controller.close)
            self._dispatch = DispatchThread(self._controller, lane_timeout, EventLoop())
            resources.callback(self._dispatch.close)
            resources.enter_context(folders.watching(self._controller))
            resolved_keys(backend_options, self._known() if backend_options else ())
            self._resources = resources.pop_all()
        atexit.register(self.close)

    @property
    def version(self) -> str:
        return str(shoal.__version__)

    @property
    def extensions(self) -> list[str]:
        """The backends that are plugged in."""
        seats = self._controller.current().seats
        return sorted({s.backend for s in seats if s.plugin and s.state is SeatState.READY})

    @property
    def boards(self) -> list[str]:
        """The names of the boards that are alive."""
        return sorted(board.name for board in self._controller.current().boards)

    @property
    def backends(self) -> list[Seat]:
        """Each backend on each board, with its state, its advert, or the reason for its absence."""
        self.wait()
        return sorted(self._controller.current().seats, key=lambda seat: seat.board)

    @property
    def device_spec(self) -> LiveDeviceSpec:
        """The backends that some board offers. It follows the cluster."""
        self.wait()
        return LiveDeviceSpec(self._controller)

    def wait(self, timeout: float | None = None) -> None:
        """Starts the built-in backends, and returns when every backend is ready or absent."""
        self._settled(dict.fromkeys(BUILT_IN, False), seconds(timeout, "a timeout"))

    def prepare(
        self,
        model: ModelSource,
        backends: str | Sequence[str] | None = None,
        *,
        preference: Preference = "throughput",
        priority: Priority = "medium",
        timeout: float | None = None,
        cache_token: Token | None = None,
        artifacts: Mapping[str, PathLike | Artifact] | None = None,
        pin: Mapping[str | int, str] | None = None,
        unsupported: Collection[str | int] = (),
        boards: Collection[str] | None = None,
        batch_size: int | None = None,
        wait_for_gpus: bool = True,
        stateful: bool | None = None,
    ) -> PreparedNetwork:
        """Plans a model, and returns when its stages are compiled on their boards.

        Without `wait_for_gpus`, other lanes start meanwhile, and a GPU joins when it has compiled.
        """
        due = monotonic() + seconds(timeout, "a timeout")
        check_choice(priority, PRIORITIES, "priority")
        check_count(batch_size, "batch_size")
        check_choice(preference, get_args(Preference), "preference")
        model, known = as_model(model, stateful), self._known()
        constraints = Constraints(resolved_values(pin, known), several(unsupported))
        constraints.check(model.graph)
        order, boards = _order(backends, known), self._chosen(boards)
        options = PlacementOptions(
            order, preference, constraints, boards, wait_for_gpus, batch_size
        )
        prefix = f"{self._controller.lease}/{next(self._serials)}/"
        files = read_artifacts(resolved_keys(artifacts, known))
        if cache_token is not None:
            CacheEntry(cache_token).write(model, files)
        model = for_plugins(model, options, self._controller, due)
        dispatch, loader = (
            self._dispatch,
            ModelLoader(model.graph, prefix, partial(model_file, model), files),
        )
        deployment = Deployment(
            loader, options, dispatch.actors, dispatch.dispatcher, StatsCollector()
        )
        with ExitStack() as unless_ready:
            network = PreparedNetwork(model, dispatch, deployment, priority, self._callback_thread)
            unless_ready.enter_context(network)
            if not dispatch.loop.try_post(dispatch.add, deployment):
                raise ClusterError("the runtime is closed")
            try:
                self._controller.wait_for(deployment.ready, due - monotonic())
            except DeadlineExceeded:
                raise DeadlineExceeded(f"{model.name} was not ready in {timeout:g} s") from None
            deployment.ready.result()
            unless_ready.pop_all()
        return network

    def prepare_from_cache(
        self, token: Token, backends: str | Sequence[str] | None = None, **options: Any
    ) -> PreparedNetwork:
        """As `prepare`, of the model and artifacts that were last prepared with this token."""
        model, artifacts = CacheEntry(token).read()
        known = self._known()
        stored = {backend: file for backend, file in artifacts.items() if backend in known}
        return self.prepare(model, backends, **{"artifacts": stored, **options})

    def supported_operations(
        self,
        model: ModelSource,
        backends: str | Sequence[str] | None = None,
        *,
        unsupported: Collection[str | int] = (),
    ) -> list[Support]:
        """One answer for each operator of the model's file, in the file's order."""
        model, constraints = as_model(model), Constraints(unsupported=several(unsupported))
        constraints.check(model.graph)
        options = PlacementOptions(_order(backends, self._known()))

        def ask() -> list[Support]:
            seats = self._settled(options.shipped(with_last_resort=True)).seats
            planned = for_plugins(model, options, self._controller, math.inf)
            allowed = list(filter(options.allows, seats))
            return supported_operations(planned, allowed, constraints, self._controller)

        return self._controller.uninterrupted(ask)

    def capabilities(self) -> list[Capability]:
        """What each backend on each board advertises, and the operators that it takes."""
        return self._controller.uninterrupted(lambda: capabilities(self.backends, self._controller))

    def allocate(self, shape: Sequence[Dim] | Tensor, dtype: DTypeLike = "float32") -> Buffer:
        """A buffer of zeros, of that shape and type, or like that input or output of a model."""
        return (
            Buffer(shape.shape, shape.dtype) if isinstance(shape, Tensor) else Buffer(shape, dtype)
        )

    def plug(
        self, path: PathLike, replace: bool = False, *, timeout: float | None = START_SECONDS
    ) -> list[Seat]:
        """Ships a plug-in's source to every board, and gives each one's outcome.

        A board that takes over `timeout` seconds to import and construct it disables it.
        """
        return self._controller.plug(Plugin.read(path), replace, seconds(timeout, "a timeout"))

    def unplug(self, backend: str) -> None:
        """Lets the plug-in that has this backend finish its batches, and removes it."""
        self._controller.unplug(str(backend))  # None would mean all of them

    def close(self) -> None:
        """Frees this runtime's networks and plug-ins, and stops a Ray that was started for it."""
        atexit.unregister(self.close)
        if not is_forked():  # they are the parent's
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settled(self, wanted: Mapping[str, bool], timeout: float = math.inf) -> ClusterView:
        self._controller.want(wanted)
        return self._controller.wait(
            lambda view: view.includes(wanted) and not any(s.is_starting for s in view.seats),
            timeout,
        )

    def _known(self) -> list[str]:
        return list(
            dict.fromkeys([*SHIPPED, *(seat.backend for seat in self._controller.current().seats)])
        )

    def _chosen(self, boards: Collection[str] | None) -> Collection[str] | None:
        if boards is None:
            return None
        boards = several(boards)
        if not boards or set(boards) - set(self.boards):
            raise InputError(f"the boards are {', '.join(self.boards)}, not {boards!r}")
        return boards


def _order(backends: str | Sequence[str] | None, known: Sequence[str]) -> list[str] | None:
    if backends is None:
        return None
    names = split_names(backends) if isinstance(backends, str) else backends
    if not names:
        raise InputError("backends must name at least one backend")
    return list(dict.fromkeys(BackendId(name).resolve(known) for name in names))
