"""A network, and its streams, on a cluster's actors."""

import asyncio
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Any

from shoal.api.arguments import PathLike, Priority, check_choice, check_hook_timeout, seconds
from shoal.api.buffers import Buffer, Contents, targets
from shoal.api.chunks import size_of
from shoal.api.items import ItemChecker, Outputs, check_map_arguments, conform, delivered, error_for
from shoal.api.layout import Layout
from shoal.api.map_window import MapWindow
from shoal.api.network import Endpoint, Errors, Network, Postprocess, Preprocess, Stream
from shoal.api.requests import Request, RequestItem, RequestSender, dump_arrays, receive_results
from shoal.backends.host.failures import Failure
from shoal.backends.host.hook_pool import HOOK_TIMEOUT
from shoal.backends.host.hooks import Hooks
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.driver.dispatch_thread import DispatchThread
from shoal.cluster.driver.remote_queue import QueueOptions, RemoteQueue, Role
from shoal.cluster.driver.stream_state import StreamState
from shoal.cluster.protocol.payloads import ShippedHooks, pickled, put_hooks
from shoal.cluster.ray_runtime import object_store
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.graph.errors import ClusterError, InputError, ShoalError
from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model
from shoal.scheduler.dispatch.state import PRIORITIES, WorkItem
from shoal.scheduler.plan import Stage

HookedSubmit = Callable[[Any, Priority | None, float | None], Future[Any]]
"""Takes an item, its priority and its deadline."""


class RemoteEndpoint(Endpoint):
    """What a prepared network and its streams do alike."""

    def __init__(
        self,
        layout: Layout,
        dispatch: DispatchThread,
        deployment: Deployment,
        priority: Priority,
        callback_thread: Executor,
        is_stream: bool,
    ) -> None:
        self.inputs, self.outputs = layout.inputs, layout.outputs
        self._dispatch, self._deployment, self._priority = dispatch, deployment, priority
        self._callback_thread = callback_thread
        self._check = ItemChecker(layout.inputs)
        self._sender = RequestSender(dispatch, deployment, callback_thread)
        self._state = None
        if is_stream:
            key = deployment.loader.new_key("stream")
            self._state = StreamState(key, layout.state, layout.feedback)
        inputs, outputs = (tuple(t.name for t in ends) for ends in (self.inputs, self.outputs))
        self._options = partial(QueueOptions, inputs, outputs, stream=self._state)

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
        due = self._dispatch.loop.now() + seconds(deadline, "a deadline")
        self._check_open()
        buffers, level = targets(into, self.outputs), self._level(priority)
        values = list(map(_take_input, self._check.values(item), self.inputs))
        work = RequestItem(values, size_of(values), due, dump=None if dump is None else Path(dump))
        work.unbatched = bool(buffers) or any(isinstance(value, Future) for value in values)
        if work.dump:
            dump_arrays(work.dump, "input", values)
        return self._sender.send(
            work, self._options(level, receive_results, buffered=tuple(buffers)), buffers
        )

    def with_hooks(
        self, preprocess: Preprocess, postprocess: Postprocess, hook_timeout: float = HOOK_TIMEOUT
    ) -> HookedSubmit:
        """A `submit` with the hooks of `map`. They stay on the boards until the network closes."""
        check_hook_timeout(hook_timeout, "hook_timeout")
        hooks = self._ship(preprocess, postprocess, hook_timeout)

        def submit(item: Any, priority: Priority | None, deadline: float | None) -> Future[Any]:
            due = self._dispatch.loop.now() + seconds(deadline, "a deadline")
            self._check_open()
            work = RequestItem(*_take_pickle(item), due)
            options = self._options(self._level(priority), receive_results, hooks, hooks)
            return self._sender.send(work, options, {})

        return submit

    def map(
        self,
        items: Iterable[Any],
        errors: Errors = "raise",
        *,
        preprocess: Preprocess | None = None,
        postprocess: Postprocess | None = None,
        hook_timeout: float = HOOK_TIMEOUT,
        with_routes: bool = False,
        priority: Priority | None = None,
    ) -> Generator[Any]:
        check_map_arguments(items, errors, hook_timeout)
        self._check_open()
        hooks = None
        if preprocess or postprocess:
            hooks = self._ship(preprocess, postprocess, hook_timeout)
        window = MapWindow(self._deployment)
        options = self._options(
            self._level(priority),
            window.receive,
            preprocess and hooks,
            postprocess and hooks,
            waits_for_checks=True,
        )
        submit = partial(self._submit, RemoteQueue(self._deployment, options))
        take = _take_pickle if preprocess else self._check.take
        results = window.results(iter(items), take, submit)
        return self._mapped(window, hooks, delivered(results, errors, with_routes))

    def _ship(
        self, preprocess: Preprocess | None, postprocess: Postprocess | None, timeout: float
    ) -> ShippedHooks:
        reference = put_hooks(Hooks(self._check, preprocess, postprocess))
        return ShippedHooks(self._deployment.loader.new_key("hooks"), reference, timeout)

    def _mapped(
        self, window: MapWindow, hooks: ShippedHooks | None, results: Iterator[Any]
    ) -> Generator[Any]:
        try:
            yield from results
        finally:
            self._dispatch.loop.post(self._dispatch.dispatcher.discard, list(window.items))
            if hooks:
                self._dispatch.loop.post(self._deployment.release_hooks, hooks.key)

    def _submit(self, queue: RemoteQueue, items: Sequence[WorkItem]) -> None:
        self._check_open()
        if not self._dispatch.loop.try_post(self._dispatch.submit, queue, items):
            raise ClusterError("the runtime is closed")

    def _check_open(self) -> None:
        if error := self._dispatch.controller.error:
            raise ClusterError(str(error))

    def _level(self, priority: Priority | None) -> int:
        priority = self._priority if priority is None else priority
        check_choice(priority, PRIORITIES, "priority")
        return PRIORITIES[priority]


class PreparedNetwork(RemoteEndpoint, Network):
    """What `Runtime.prepare` returns."""

    def __init__(
        self,
        model: Model,
        dispatch: DispatchThread,
        deployment: Deployment,
        priority: Priority,
        callback_thread: Executor,
    ) -> None:
        layout = Layout.of_network(model)
        super().__init__(layout, dispatch, deployment, priority, callback_thread, model.is_stateful)
        self.model = model
        self._reconciler, self._stats = deployment.reconciler, deployment.stats
        closed = ClusterError("the network is closed")
        self._close = weakref.finalize(self, dispatch.loop.post, deployment.close, closed)

    @property
    def closed_by(self) -> ShoalError | None:
        """Why it will never run another item, as when an embedded Ray has died."""
        return self._deployment.closed_by

    def stream(
        self,
        feedback: Mapping[str, str] | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        outputs: str | Sequence[str] | None = None,
    ) -> "RemoteStream":
        self._check_open()
        return RemoteStream(self, Layout.of_stream(self.model, feedback, state, outputs))

    def call_with_device(self, stage: Stage, function: Callable[..., Any], *arguments: Any) -> Any:
        if (seat := self._deployment.seats.get(stage.actor)) is None:
            raise ClusterError(f"{stage.actor} has left the cluster")
        return object_store.call_with_device(seat.actor, function, *arguments)

    def close(self) -> None:
        self._close()

    def _check_open(self) -> None:
        check_not_forked()
        if not self._close.alive:
            raise InputError("the network is closed")
        super()._check_open()


class RemoteStream(RemoteEndpoint, Stream):
    """What `PreparedNetwork.stream` returns. It takes the same options as its network."""

    def __init__(self, network: PreparedNetwork, layout: Layout) -> None:
        dispatch, deployment = network._dispatch, network._deployment
        super().__init__(
            layout, dispatch, deployment, network._priority, network._callback_thread, True
        )
        self._network = network
        options = self._options(self._level(None), lambda *_: None, role=Role.CLOSE)
        last = RemoteQueue(deployment, options), [WorkItem()]
        self._close = weakref.finalize(self, dispatch.loop.post, dispatch.submit, *last)

    @property
    def state(self) -> dict[str, Array]:
        answer = Future[Mapping[str, Array] | Failure]()
        options = self._options(
            self._level(None), lambda _, results, __: answer.set_result(*results), role=Role.READ
        )
        self._submit(RemoteQueue(self._deployment, options), [WorkItem()])
        if isinstance(state := answer.result(), Failure):
            raise error_for(state)
        return {name: array.copy() for name, array in state.items()}

    def close(self) -> None:
        self._close()

    def _check_open(self) -> None:
        self._network._check_open()
        if not self._close.alive:
            raise InputError("the stream is closed")


def _take_input(value: Any, tensor: Tensor) -> Array | Contents:
    if not isinstance(value, Buffer):
        return conform(value, tensor).copy()
    value.check(tensor)
    return value.contents


def _take_pickle(item: Any) -> tuple[bytes, int]:
    data = pickled(item, "the item")
    return data, len(data)
