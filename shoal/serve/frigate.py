"""Frigate's `zmq` detector protocol.

Its client is a REQ socket, which sends a JSON header and at most one more part. It names its model
once on each connection, and connects again whenever an answer is late.
"""

import asyncio
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from time import perf_counter
from typing import Literal

import numpy as np
import zmq
import zmq.asyncio
from msgspec import Struct

from shoal.graph.errors import InputError, ShoalError
from shoal.graph.ir import Array
from shoal.serve.detections import ROWS, Detector
from shoal.serve.errors import MAX_MESSAGE, error_body, status_of
from shoal.serve.messages import Count, from_bytes, parse
from shoal.serve.metrics import Metrics
from shoal.serve.models import ServedModel
from shoal.serve.options import ServeOptions
from shoal.serve.queue import Slot
from shoal.wording import Notify, shortened

MAX_CLIENTS = 4096  # whose models are remembered
MAX_HEADER_BYTES = 4096
NOTICE_SECONDS = 10  # at least, between two lines of the log
LINGER_MS = 1000  # for the last answers


class Header(Struct):
    model_request: bool = False
    model_data: bool = False
    model_name: str = ""
    shape: list[Count] | None = None
    dtype: Literal["uint8", "int8", "float16", "float32", "float64"] | None = None


@contextmanager
def bind(endpoint: str, options: ServeOptions) -> Iterator[zmq.asyncio.Socket]:
    transport, _, where = endpoint.partition("://")
    if transport not in ("tcp", "ipc"):
        raise InputError(f"--frigate must be tcp://ADDRESS:PORT or ipc://PATH, not {endpoint!r}")
    if transport == "ipc" and Path(where).exists() and not Path(where).is_socket():
        raise InputError(f"--frigate would replace {where}, which is not a socket")
    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger, socket.maxmsgsize = LINGER_MS, options.max_body_bytes
        socket.rcvhwm = socket.sndhwm = 4  # for each client, which should have one message at most
        socket.ipv6 = "[" in where
        # This refuses ZMTP 1.0, which has no greeting, so that a web page's POST passes for it.
        socket.zap_domain = b"shoal"
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            raise ShoalError(
                f"cannot listen on {endpoint}: {os.strerror(error.errno or 0)}"
            ) from error
        yield socket


class Frigate:
    def __init__(
        self,
        socket: zmq.asyncio.Socket,
        models: Mapping[str, ServedModel],
        detectors: Mapping[str, Detector],
        metrics: Metrics,
        notify: Notify,
    ) -> None:
        self._socket, self._models, self._detectors = socket, models, detectors
        self._metrics, self._notify = metrics, notify
        self._submit = {
            name: models[name].network.with_hooks(detector.preprocess, detector.postprocess)
            for name, detector in detectors.items()
        }
        self._chosen: dict[bytes, str] = {}  # by client, the least recent first
        self._next_notice = 0.0

    async def serve(self, stopped: asyncio.Event) -> None:
        """Returns when the frames that came before the stop are answered."""
        async with asyncio.TaskGroup() as tasks:
            receiving = tasks.create_task(self._receive(tasks))
            await stopped.wait()
            receiving.cancel()

    async def _receive(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            tasks.create_task(self._answer(await self._socket.recv_multipart()))
            await asyncio.sleep(0)  # receiving does not yield while messages wait

    async def _answer(self, message: list[bytes]) -> None:
        if b"" not in message:  # which ends the envelope of every REQ socket's message
            return
        start = message.index(b"") + 1
        try:
            answer = await self._handle(message[0], message[start:])
        except ShoalError as error:
            self._tell(str(error))
            # Frigate logs an answer that is not as long as its rows, and takes it for no boxes.
            answer = json.dumps(error_body(error)).encode().ljust(ROWS * 6 * 4 + 1)
        if answer is not None:
            await self._socket.send_multipart([*message[:start], answer])

    async def _handle(self, client: bytes, parts: list[bytes]) -> bytes | None:
        header = parse(b"".join(parts[:1])[:MAX_HEADER_BYTES], Header, "the header")
        if header.model_request:
            is_served = self._choose(client, header.model_name)
            return json.dumps({"model_available": is_served, "model_loaded": is_served}).encode()
        if header.model_data:
            return json.dumps({"model_saved": False, "model_loaded": False}).encode()
        if header.shape is None or header.dtype is None or len(parts) != 2:
            raise InputError("a frame is a header with its shape and dtype, and then its bytes")
        frame = from_bytes(parts[1], header.shape, np.dtype(header.dtype), "the frame")
        name = self._model_for(client, frame)
        return await self._detect(name, frame) if name else None

    def _choose(self, client: bytes, file: str) -> bool:
        names = [name for name in (file, Path(file).stem) if name in self._detectors]
        self._remember(client, names[0] if names else "")
        if not names:
            self._tell(f"the detectors are {', '.join(self._detectors)}, not {file!r}")
        return bool(names)

    def _remember(self, client: bytes, name: str) -> None:
        self._chosen.pop(client, None)
        self._chosen[client] = name
        if len(self._chosen) > MAX_CLIENTS:
            del self._chosen[next(iter(self._chosen))]

    def _model_for(self, client: bytes, frame: Array) -> str | None:
        """A client that was idle while the server restarted has named none on this connection."""
        if client in self._chosen:
            self._remember(client, name := self._chosen[client])
            if not name:
                raise InputError("the model that this client named is not served")
            return name
        if len(self._detectors) == 1:
            return next(iter(self._detectors))
        self._tell("a client has named no model; with no answer, Frigate will name it again")
        return None

    async def _detect(self, name: str, frame: Array) -> bytes:
        start = perf_counter()
        status: int = HTTPStatus.OK
        try:
            self._detectors[name].check(frame)
            with Slot(self._models[name].queue) as slot:
                slot.hold(frame.nbytes)
                return bytes(await asyncio.wrap_future(self._submit[name](frame, "high", None)))
        except ShoalError as error:
            status = status_of(error)
            raise
        finally:
            self._metrics.record(name, "frigate", status, perf_counter() - start)

    def _tell(self, line: str) -> None:
        if (now := perf_counter()) >= self._next_notice:
            self._next_notice = now + NOTICE_SECONDS
            self._notify(f"Frigate: {shortened(line, MAX_MESSAGE)}")
