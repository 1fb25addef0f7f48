"""A network that runs on a cluster's actors."""

import asyncio
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from numbers import Real
from pathlib import Path
from time import monotonic
from typing import Any, Literal, Self

from shoal.api.arguments import PathLike
from shoal.api.buffers import Buffer, Contents, targets
from shoal.api.chunks import Take, size_of, take_inputs
from shoal.api.items import ItemChecker, Outputs, check_map_arguments, conform, delivered
from shoal.api.map_stream import MapStream
from shoal.api.request_stream import Request, RequestItem, RequestStream, dump_arrays
from shoal.backends.hooks import Hooks
from shoal.backends.identity import BackendId
from shoal.cluster.driver.batch_call import ItemStream
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.driver.dispatch_thread import DispatchThread
from shoal.cluster.driver.examination import examine
from shoal.cluster.protocol.payloads import pack_hooks, pickled
from shoal.graph.errors import ClusterError, InputError
from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model
from shoal.scheduler.dispatch.state import PRIORITIES, WorkItem
from shoal.scheduler.plan import Plan, Stage
from shoal.scheduler.planning.offers import Fallback
from shoal.scheduler.stats import Stats, Trip

Priority = Literal["low", "medium", "high"]


class PreparedNetwork:
    """What `Runtime.prepare` returns. Any number of threads may use it at once."""

    def __init__(
        self,
        model: Model,
        shell: DispatchThread,
        deployment: Deployment,
        priority: int,
        courier: Executor,
    ) -> None:
        self.model = model
        self.inputs, self.outputs = model.inputs, model.outputs
        self._shell, self._deployment, self._courier = shell, deployment, courier
        self._priority = priority
        self._check = ItemChecker(model.inputs)
        self._streams: dict[tuple[int, tuple[str, ...]], ItemStream] = {}
        closed = ClusterError("the network is closed")
        self._close = weakref.finalize(self, shell.loop.post, shell.remove, deployment, closed)

    @property
    def plan(self) -> Plan:
        """The lanes in force. It changes when members or speeds do."""
        return self._deployment.reconciler.plan

    @property
    def loading(self) -> list[Stage]:
        """The plan's stages that cannot take work yet."""
        return list(self._deployment.reconciler.loading)

    @property
    def placement(self) -> list[tuple[str, BackendId]]:
        """Each node's name and backend on the fastest lane, in running order."""
        stages = [stage for lane in self.plan.lanes[:1] for stage in lane.stages]
        owners = sorted((at, stage.backend) for stage in stages for at in stage.nodes)
        return [(self.model.graph.nodes[at].name, BackendId(owner)) for at, owner in owners]

    @property
    def fallbacks(self) -> list[Fallback]:
        """Why each node that is not on its board's first backend is not."""
        return list(self.plan.fallbacks)

    def run(self, item: Any, **options: Any) -> Outputs:
        """One item's outputs, by name. The options are those of `submit`."""
        request = self.submit(item, **options)
        try:
            return request.result()
        finally:
            request.cancel()

    async def run_async(self, item: Any, **options: Any) -> Outputs:
        return await asyncio.wrap_future(self.submit(item, **options))

    def submit(
        self,
        item: Any,
        priority: Priority | None = None,
        deadline: float | None = None,
        *,
        into: Buffer | Mapping[str, Buffer] | None = None,
        dump: PathLike | None = None,
    ) -> Request:
        """Queues a copy of the item. `deadline` is in seconds from now.

        Any input may be a buffer, and outputs may go `into` buffers. `dump` is a folder for the
        inputs and outputs as `.npy` files.
        """
        due = monotonic() + seconds(deadline, "a deadline")
        self._check_open()
        buffers = targets(into, self.outputs)
        stream = self._stream(self._level(priority), tuple(buffers))
        values = list(map(_taken, self._check.values(item), self.inputs))
        claim = RequestItem(values, size_of(values), due, dump=None if dump is None else Path(dump))
        claim.unbatched = bool(buffers) or any(isinstance(value, Future) for value in values)
        if claim.dump:
            dump_arrays(claim.dump, "input", values)
        request = claim.request = Request(self._courier, partial(self._cancel, claim))
        claim.fill(buffers)
        self._post(stream, claim)
        return request

    def map(
        self,
        items: Iterable[Any],
        errors: Literal["raise", "return"] = "raise",
        *,
        preprocess: Callable[[Any], Any] | None = None,
        postprocess: Callable[[Outputs, Any], Any] | None = None,
        priority: Priority | None = None,
    ) -> Iterator[Any]:
        """Each item's outputs, lazily and in order.

        The hooks run on the boards. `preprocess(item)` gives the model's inputs, or
        `Prepared(inputs, context)`. What `postprocess(outputs, context)` gives is the result.
        """
        check_map_arguments(items, errors)
        self._check_open()
        hooks = None
        if preprocess or postprocess:
            names = [tensor.name for tensor in self.inputs]
            hooks = pack_hooks(names, Hooks(self._check, preprocess, postprocess))
        stream = MapStream(
            self._deployment.network,
            self._level(priority),
            deployment=self._deployment,
            preprocess=hooks if preprocess else None,
            postprocess=hooks if postprocess else None,
        )
        take = _take_pickle if preprocess else partial(take_inputs, self._check)
        return self._mapped(stream, iter(items), take, errors)

    def stats(self) -> Stats:
        return self._deployment.tally.snapshot()

    def observe(self, observer: Callable[[Trip], None]) -> None:
        """Has each batch's times reported as it comes back, on the dispatch thread."""
        self._deployment.observers.append(observer)

    def examine(self, actor: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function(device, *arguments)` gives in the process of a stage's actor."""
        return examine(self._deployment.seats.get(actor), function, *arguments)

    def close(self) -> None:
        """Frees the network on the boards. Items that have no result yet fail."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mapped(
        self, stream: MapStream, source: Iterator[Any], take: Take, errors: str
    ) -> Iterator[Any]:
        try:
            yield from delivered(stream.results(source, take, self._submit), errors)
        finally:
            self._shell.loop.post(self._shell.dispatcher.cancel, stream.unfinished)

    def _stream(self, priority: int, kept: tuple[str, ...]) -> ItemStream:
        if (priority, kept) not in self._streams:
            deployment = self._deployment
            stream = RequestStream(deployment.network, priority, deployment=deployment, kept=kept)
            self._streams.setdefault((priority, kept), stream)
        return self._streams[priority, kept]

    def _enter(self, stream: ItemStream, claim: RequestItem) -> None:
        """On the shell's thread: submits the claim once the buffers that it reads are filled."""
        for at, contents in enumerate(claim.payload or ()):
            if not isinstance(contents, Future):
                continue
            if not contents.done():
                self._shell.dispatcher.expect(stream, claim)
                return contents.add_done_callback(lambda _: self._post(stream, claim))
            if error := contents.exception():
                return self._drop(claim, error)
            claim.payload[at] = contents.result()
        return None if claim.ended else self._shell.submit(stream, [claim])

    def _post(self, stream: ItemStream, claim: RequestItem) -> None:
        if not self._shell.loop.offer(self._enter, stream, claim):
            claim.fail(ClusterError("the runtime is closed"))

    def _cancel(self, claim: RequestItem) -> None:
        self._shell.loop.post(self._drop, claim, CancelledError("it was cancelled"))

    def _drop(self, claim: RequestItem, error: BaseException) -> None:
        self._shell.dispatcher.cancel([claim])
        claim.fail(error)

    def _submit(self, stream: ItemStream, tickets: Sequence[WorkItem]) -> None:
        self._check_open()
        if not self._shell.loop.offer(self._shell.submit, stream, tickets):
            raise ClusterError("the runtime is closed")

    def _check_open(self) -> None:
        if not self._close.alive:
            raise InputError("the network is closed")
        if error := self._shell.controller.error:
            raise ClusterError(str(error))

    def _level(self, priority: Priority | None) -> int:
        return self._priority if priority is None else priority_level(priority)


def priority_level(priority: str) -> int:
    if priority not in PRIORITIES:
        raise InputError(f"priority must be one of {', '.join(PRIORITIES)}, not {priority!r}")
    return PRIORITIES[priority]


def seconds(given: float | None, what: str) -> float:
    """None is for ever."""
    if given is None:
        return math.inf
    if not isinstance(given, Real) or math.isnan(given):
        raise InputError(f"{what} must be a number of seconds, not {given!r}")
    return float(given)


def _taken(value: Any, tensor: Tensor) -> Array | Contents:
    if not isinstance(value, Buffer):
        return conform(value, tensor).copy()
    value.check(tensor)
    return value.contents


def _take_pickle(item: Any) -> tuple[bytes, int]:
    data = pickled(item, "the item")
    return data, len(data)
