"""The HTTP paths, as an ASGI application."""

import json
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from time import perf_counter

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from shoal.graph.errors import InputError, ShoalError
from shoal.serve.access import Access
from shoal.serve.bodies import read_body, result_for
from shoal.serve.errors import Refused, error_body, status_of
from shoal.serve.messages import JSON_LENGTH, Schedule, convert, decode_request, encode_response
from shoal.serve.metadata import VERSION, model_config, model_metadata, server_metadata
from shoal.serve.metrics import Metrics
from shoal.serve.models import ServedModel
from shoal.serve.queue import Slot
from shoal.serve.rows import encode_row

JSON = "application/json"
LIVE, READY = "/v2/health/live", "/v2/health/ready"  # need no key, and tell nothing else
ERROR_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}

Endpoint = Callable[[Request], Awaitable[Response]]
Work = Callable[[Request, ServedModel, Slot], Awaitable[Response]]


class RunParameters(Schedule, frozen=True, forbid_unknown_fields=True):
    id: str | None = None


class App:
    def __init__(self, models: Mapping[str, ServedModel], access: Access, metrics: Metrics) -> None:
        self._models, self._access, self._metrics = models, access, metrics
        of_a_model = [
            ("POST", "/infer", self._queued("infer", _infer)),
            ("POST", "/run", self._queued("run", _run)),
            ("GET", "", self._model_metadata),
            ("GET", "/config", self._model_config),
            ("GET", "/ready", self._model_ready),
        ]
        routes = [
            Route(f"/v2/models/{{name}}{version}{path}", endpoint, methods=[method])
            for version in ("", "/versions/{version}")
            for method, path, endpoint in of_a_model
        ]
        routes += [
            Route("/v2", _server_metadata),
            Route(LIVE, _live),
            Route(READY, self._ready),
            Route("/metrics", self._scrape),
        ]
        handlers = {ShoalError: _failed, HTTPException: _no_route}
        self._routed = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in (LIVE, READY):
                self._access.check(Headers(scope=scope))
        except Refused as error:
            self._metrics.denied.inc()
            await _error_response(error)(scope, receive, send)
        else:
            await self._routed(scope, receive, send)

    def _model(self, request: Request) -> ServedModel:
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in self._models:
            cause = f"the models are {', '.join(self._models)}, not {name!r}"
            raise Refused(HTTPStatus.NOT_FOUND, cause)
        if version != VERSION:
            raise Refused(HTTPStatus.NOT_FOUND, f"{name} has version {VERSION}, not {version!r}")
        return self._models[name]

    def _queued(self, kind: str, work: Work) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            served, start = self._model(request), perf_counter()
            status: int = HTTPStatus.INTERNAL_SERVER_ERROR
            try:
                with Slot(served.queue) as slot:
                    response = await work(request, served, slot)
                status = response.status_code
            except ShoalError as error:
                response, status = _error_response(error), status_of(error)
            finally:
                self._metrics.record(served.name, kind, status, perf_counter() - start)
            return response

        return endpoint

    async def _model_metadata(self, request: Request) -> Response:
        served = self._model(request)
        return _json(model_metadata(served.name, served.model))

    async def _model_config(self, request: Request) -> Response:
        served = self._model(request)
        return _json(model_config(served.name, served.model))

    async def _model_ready(self, request: Request) -> Response:
        served = self._model(request)
        return _readiness(served.is_ready, name=served.name)

    async def _ready(self, _: Request) -> Response:
        return _readiness(all(served.is_ready for served in self._models.values()))

    async def _scrape(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type=self._metrics.media_type)


async def _infer(request: Request, served: ServedModel, slot: Slot) -> Response:
    body = await read_body(request, slot)
    asked, inputs = decode_request(body, request.headers.get(JSON_LENGTH), served.model)
    slot.hold(sum(array.nbytes for array in inputs.values()))
    future = served.network.submit(inputs, asked.parameters.level, asked.parameters.deadline)
    del body, inputs  # the network has its own copy
    body, json_length = encode_response(served.name, asked, await result_for(request, future))
    if json_length is None:
        return Response(body, media_type=JSON)
    headers = {JSON_LENGTH: str(json_length)}
    return Response(body, headers=headers, media_type="application/octet-stream")


async def _run(request: Request, served: ServedModel, slot: Slot) -> Response:
    served.check_takes_files()
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("the body must be the file itself, as curl's --data-binary sends it")
    asked = convert(dict(request.query_params), RunParameters, "the query", strict=False)
    future = served.submit_file(await read_body(request, slot), asked.level, asked.deadline)
    answer = await result_for(request, future)
    try:
        return Response(encode_row(asked.id, answer), media_type=JSON)
    except (TypeError, ValueError) as error:  # from what --postprocess returned
        raise ShoalError(f"the result cannot be sent: {error}") from error


async def _server_metadata(_: Request) -> Response:
    return _json(server_metadata())


async def _live(_: Request) -> Response:
    return _json({"live": True})


def _readiness(is_ready: bool, **fields: str) -> Response:
    """The protocol says false with a status of 4xx."""
    return _json({**fields, "ready": is_ready}, 200 if is_ready else HTTPStatus.BAD_REQUEST)


async def _failed(_: Request, error: Exception) -> Response:
    assert isinstance(error, ShoalError)
    return _error_response(error)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    cause = f"{error.detail.lower()}: {request.method} {request.scope['path']}"
    return _json(error_body(ShoalError(cause)), error.status_code, error.headers)


def _error_response(error: ShoalError) -> Response:
    status = status_of(error)
    return _json(error_body(error), status, ERROR_HEADERS.get(status))


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, JSON)
