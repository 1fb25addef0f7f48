"""The HTTP paths, as an ASGI application. They are all known at the start, and so are a table."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from http import HTTPStatus
from time import perf_counter

from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

from shoal.graph.errors import InputError, ShoalError
from shoal.serve.access import Access
from shoal.serve.errors import Refused
from shoal.serve.exchange import Request, Response
from shoal.serve.messages import JSON_LENGTH, Schedule, convert, decode_request, encode_response
from shoal.serve.metadata import VERSION, model_config, model_metadata, server_metadata
from shoal.serve.metrics import Metrics
from shoal.serve.models import ServedModel
from shoal.serve.queue import Slot
from shoal.serve.rows import encode_row

LIVE, READY = "/v2/health/live", "/v2/health/ready"  # they need no key, and tell nothing else

Work = Callable[[ServedModel, Request, Slot], Awaitable[Response]]


class RunParameters(Schedule, frozen=True, forbid_unknown_fields=True):
    id: str | None = None


class App:
    def __init__(self, models: Mapping[str, ServedModel], access: Access, metrics: Metrics) -> None:
        self._models, self._access, self._metrics = models, access, metrics
        self._gets: dict[str, Callable[[], Response]] = {
            "/v2": partial(Response.json, server_metadata()),
            LIVE: partial(Response.json, {"live": True}),
            READY: partial(_readiness, *models.values()),
            "/metrics": lambda: Response(metrics.text(), metrics.media_type),
        }
        self._posts: dict[str, Callable[[Request], Awaitable[Response]]] = {}
        for name, served in models.items():
            for path in (f"/v2/models/{name}", f"/v2/models/{name}/versions/{VERSION}"):
                self._gets |= {
                    path: partial(Response.json, model_metadata(name, served.model)),
                    f"{path}/config": partial(Response.json, model_config(name, served.model)),
                    f"{path}/ready": partial(_readiness, served, name=name),
                }
                for kind, work in ("infer", _infer), ("run", _run):
                    self._posts[f"{path}/{kind}"] = partial(self._queued, served, kind, work)

    async def __call__(
        self, scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        await (await self._respond(Request(scope, receive))).send(send)

    async def _respond(self, request: Request) -> Response:
        method, path = request.method, request.path
        if path not in (LIVE, READY) and (refusal := self._access.refusal(request.headers)):
            self._metrics.denied.inc()
            return Response.error(refusal)
        if method == "POST" and path in self._posts:
            return await self._posts[path](request)
        if method in ("GET", "HEAD") and path in self._gets:
            return self._gets[path]()
        if allowed := "POST" if path in self._posts else "GET" if path in self._gets else None:
            refusal = Refused(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} takes {allowed}")
            return Response.error(refusal)._replace(headers={"allow": allowed})
        cause = f"nothing is at {path}; the models are {', '.join(self._models)}"
        return Response.error(Refused(HTTPStatus.NOT_FOUND, cause))

    async def _queued(
        self, served: ServedModel, kind: str, work: Work, request: Request
    ) -> Response:
        start = perf_counter()
        try:
            with Slot(served.queue) as slot:
                response = await work(served, request, slot)
        except ShoalError as error:
            response = Response.error(error)
        self._metrics.record(served.name, kind, response.status, perf_counter() - start)
        return response


async def _infer(served: ServedModel, request: Request, slot: Slot) -> Response:
    body = await request.body(slot)
    asked, inputs = decode_request(body, request.headers.get(JSON_LENGTH), served.model)
    slot.hold(sum(array.nbytes for array in inputs.values()))
    future = served.submit(inputs, asked.parameters)
    del body, inputs  # the network has its own copy
    outputs = await request.connection.result(future)
    body, json_length = encode_response(served.name, asked, outputs)
    if json_length is None:
        return Response(body)
    return Response(body, "application/octet-stream", headers={JSON_LENGTH: str(json_length)})


async def _run(served: ServedModel, request: Request, slot: Slot) -> Response:
    served.check_takes_files()
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("the body must be the file itself, as curl's --data-binary sends it")
    asked = convert(request.query, RunParameters, "the query", strict=False)
    future = served.submit_file(await request.body(slot), asked.level, asked.deadline)
    answer = await request.connection.result(future)
    try:
        return Response(encode_row(asked.id, answer))
    except (TypeError, ValueError) as error:  # from what --postprocess returned
        raise ShoalError(f"the result cannot be sent: {error}") from error


def _readiness(*models: ServedModel, **fields: str) -> Response:
    """The protocol says false with a status of 4xx."""
    is_ready = all(served.is_ready for served in models)
    return Response.json({**fields, "ready": is_ready}, 200 if is_ready else 400)
