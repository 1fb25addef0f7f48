"""`submit` on actors: a request's future, and its way to the dispatch thread and back."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import time
from typing import Any, Self

import numpy as np

from shoal.api.buffers import Buffer, Contents
from shoal.api.items import error_for
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.driver.dispatch_thread import DispatchThread
from shoal.cluster.driver.remote_queue import QueueOptions, RemoteQueue
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.graph.errors import ClusterError, InputError, ShoalError
from shoal.scheduler.dispatch.state import WorkItem
from shoal.scheduler.stats import Timing, Trip

FILL_FAILED = "the request that fills the buffer failed: "


class Request(Future[dict[str, Any]]):
    """It can be cancelled until its result is here. Then `timing` says where its time went."""

    timing: Timing | None = None

    def __init__(self, callback_thread: Executor, on_cancel: Callable[[], None]) -> None:
        super().__init__()
        self._callback_thread = callback_thread
        self._on_cancel = [on_cancel]

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with suppress(IndexError):  # only the first to cancel it
            self._on_cancel.pop()()
            self.set_running_or_notify_cancel()
        return True

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        self._check_can_end()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_can_end()
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Callbacks have a thread of their own, so that a slow one does not hold up dispatch."""
        if self.done():
            super().add_done_callback(lambda _: fn(self))
        else:
            super().add_done_callback(lambda _: self._hand_over(fn))

    def _hand_over(self, fn: Callable[[Self], object]) -> None:
        try:
            self._callback_thread.submit(self.add_done_callback, fn)
        except RuntimeError:  # the main thread has ended, and executors with it
            self.add_done_callback(fn)

    def _check_can_end(self) -> None:
        if not self.done():
            check_not_forked()


@dataclass(eq=False, slots=True)
class RequestItem(WorkItem):
    """Its payload has a future in the place of each buffer that it reads."""

    request: Any = None
    submitted: float = field(default_factory=time)
    fills: dict[str, tuple[Buffer, Contents]] = field(default_factory=dict)
    dump: Path | None = None

    def succeed(self, outputs: dict[str, Any], timing: Timing) -> None:
        if self.dump:
            dump_arrays(self.dump, "output", list(outputs.values()))
        for name, (buffer, contents) in self.fills.items():
            contents.set_result(outputs[name])
            outputs[name] = buffer
        request, self.request = self.request, None
        request.timing = timing
        with suppress(InvalidStateError):  # it has been cancelled
            request.set_result(outputs)

    def fail(self, error: ShoalError) -> None:
        for _, contents in self.fills.values():
            contents.set_exception(InputError(FILL_FAILED + str(error).removeprefix(FILL_FAILED)))
        request, self.request = self.request, None
        with suppress(InvalidStateError):
            request.set_exception(error)


class RequestSender:
    """Sends one network's requests. The dispatcher ends each exactly once, even if cancelled."""

    def __init__(
        self, dispatch: DispatchThread, deployment: Deployment, callback_thread: Executor
    ) -> None:
        self._dispatch, self._deployment = dispatch, deployment
        self._callback_thread = callback_thread
        self._queues: dict[QueueOptions, RemoteQueue] = {}

    def send(self, item: RequestItem, options: QueueOptions, into: Mapping[str, Buffer]) -> Request:
        queue = self._queues.get(options) or self._queues.setdefault(
            options, RemoteQueue(self._deployment, options)
        )
        loop, cancelled = self._dispatch.loop, Failure(FailureKind.CANCELLED, "it was cancelled")
        on_cancel = partial(loop.post, self._dispatch.dispatcher.fail, queue, item, cancelled)
        request = item.request = Request(self._callback_thread, on_cancel)
        for name, buffer in into.items():  # its later readers wait for this request
            contents = buffer.contents = Future()
            item.fills[name] = buffer, contents
        if not loop.try_post(self._submit, queue, item):
            item.fail(ClusterError("the runtime is closed"))
        return request

    def _submit(self, queue: RemoteQueue, item: RequestItem, _: object = None) -> None:
        """On the dispatch thread: queues the item once the buffers that it reads are filled."""
        if item.ended:
            return
        dispatch = self._dispatch
        for at, contents in enumerate(() if queue.options.preprocess else item.payload):
            if not isinstance(contents, Future):
                continue
            if not contents.done():
                dispatch.dispatcher.hold(queue, item)
                queue.deployment.fail_if_closed()
                dispatch.loop.when(contents, self._submit, queue, item)
                return
            if error := contents.exception():
                dispatch.dispatcher.fail(queue, item, Failure(FailureKind.INPUT, str(error)))
                return
            item.payload[at] = contents.result()
        dispatch.submit(queue, [item])


def receive_results(
    items: Sequence[RequestItem], results: Sequence[Any], trip: Trip | None
) -> None:
    for item, result in zip(items, results, strict=True):
        if trip is None or isinstance(result, Failure):
            item.fail(error_for(result))
            continue
        try:
            item.succeed(result, trip.timing(trip.sent - item.submitted))
        except Exception as error:  # from the dump
            item.fail(InputError(describe(error)))


def dump_arrays(folder: Path, kind: str, values: Sequence[Any]) -> None:
    """Writes `kind_0.npy` and so on. A value that stays in a buffer is left out."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for at, value in enumerate(values):
            if isinstance(value, np.ndarray):
                np.save(folder / f"{kind}_{at}.npy", value)
    except OSError as error:
        raise InputError(f"cannot dump to {folder}: {error.strerror}") from error
