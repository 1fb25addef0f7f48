"""A server from start to end."""

import asyncio
import gc
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import uvicorn
import uvloop
from zmq import LAST_ENDPOINT

from shoal.api.opening import NetworkOptions, open_runtime, prepare_network
from shoal.api.remote import PreparedNetwork
from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.families.recognition import decoder_hint
from shoal.serve import connection, frigate
from shoal.serve.access import Access, tls_context
from shoal.serve.app import App
from shoal.serve.detections import Detector, find_detector
from shoal.serve.metrics import Metrics
from shoal.serve.models import NamedModel, ServedModel
from shoal.serve.options import ServeOptions
from shoal.wording import Notify

LANE_SECONDS = 60.0  # that requests wait with no board to run them


class HttpServer(uvicorn.Server):
    """It stops if a network is lost for good, so that a supervisor can start it again."""

    def __init__(self, config: uvicorn.Config, networks: Sequence[PreparedNetwork]) -> None:
        super().__init__(config)
        self._networks = networks
        self.failure: ShoalError | None = None

    async def on_tick(self, counter: int) -> bool:
        self.failure = next((net.closed_by for net in self._networks if net.closed_by), None)
        return await super().on_tick(counter) or self.failure is not None


class Server:
    """It takes its ports first, so that what can go wrong does so before the models compile."""

    def __init__(self, options: ServeOptions, notify: Notify) -> None:
        self._options, self._notify = options, notify
        address = connection.resolve(options.host, options.port)
        self._access, self._tls = Access(options, address[1][0]), tls_context(options)
        with ExitStack() as resources:
            self._listener = resources.enter_context(connection.listen(address))
            self._zmq = None
            if options.frigate is not None:
                self._zmq = resources.enter_context(frigate.bind(options.frigate, options))
            self._resources = resources.pop_all()
        if not (self._access.is_local or self._tls):
            notify(
                "warning: without --tls-cert, the key and the data cross the network unencrypted"
            )

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        host = f"[{host}]" if self._listener.family == socket.AF_INET6 else host
        return f"{'https' if self._tls else 'http'}://{host}:{port}"

    def run(self, models: Sequence[NamedModel], where: NetworkOptions, announce: Notify) -> None:
        """Returns after SIGTERM or SIGINT, once every request that it took is answered."""
        detectors = _detectors(models) if self._zmq else {}
        with open_runtime(where, LANE_SECONDS) as runtime:
            served = {}
            for named in models:
                network = prepare_network(runtime, named.model, where, wait_for_gpus=False)
                served[named.name] = ServedModel(named, network, self._options)
            metrics = Metrics(served)
            config = self._config(App(served, self._access, metrics))
            http = HttpServer(config, [model.network for model in served.values()])
            zmq = None
            if self._zmq:
                zmq = frigate.Frigate(self._zmq, served, detectors, metrics, self._notify)
            gc.freeze()  # a collection of all that is loaded would hold up every request
            with _stopped_by_signals(http):
                announce(f"serving {', '.join(served)} at {self.url}")
                if self._zmq:
                    endpoint = self._zmq.getsockopt_string(LAST_ENDPOINT)
                    announce(f"serving {', '.join(detectors)} to Frigate at {endpoint}")
                uvloop.run(self._serve(http, zmq))
            if error := http.failure:
                raise error

    def close(self) -> None:
        self._resources.close()

    def _config(self, app: App) -> uvicorn.Config:
        config = uvicorn.Config(
            app,
            http=connection.Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=connection.BACKLOG,
            timeout_keep_alive=connection.IDLE_SECONDS,
        )
        config.load()
        config.ssl = self._tls
        return config

    async def _serve(self, http: uvicorn.Server, zmq: frigate.Frigate | None) -> None:
        stopped = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            if zmq:
                tasks.create_task(zmq.serve(stopped))
            await http.serve([self._listener])
            stopped.set()


def _detectors(models: Sequence[NamedModel]) -> dict[str, Detector]:
    found = {named.name: detector for named in models if (detector := find_detector(named))}
    if not found:
        hint = decoder_hint(models[0].model) or "--decoder reads one that does not say what it is"
        raise InputError(f"--frigate needs a detector: {hint}")
    return found


@contextmanager
def _stopped_by_signals(http: uvicorn.Server) -> Iterator[None]:
    """uvicorn raises its signal again when it has stopped, which would interrupt the rest."""
    signals = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(s, lambda *_: setattr(http, "should_exit", True)) for s in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
