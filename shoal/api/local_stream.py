"""A stream that runs in this process."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any

from shoal.api.chunks import read_chunk, take_copy, take_inputs
from shoal.api.items import ItemChecker, Outputs, check_map_arguments, delivered
from shoal.api.layout import Layout
from shoal.api.local_calls import LocalCalls
from shoal.api.network import Errors, Postprocess, Preprocess, Stream
from shoal.backends.host.failures import Failure
from shoal.backends.host.hook_pool import HOOK_TIMEOUT, HookPool
from shoal.backends.host.hooks import Hooks
from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.scheduler.plan import Route
from shoal.scheduler.planning.cost_model import BATCH_SECONDS, batch_size


class LocalStream(Stream):
    """An output that is fed back becomes the next call's input as it is, with no copy."""

    def __init__(self, calls: LocalCalls, layout: Layout) -> None:
        self.inputs, self.outputs = layout.inputs, layout.outputs
        self._calls, self._check = calls, ItemChecker(layout.inputs)
        inputs, outputs = calls.task.inputs, calls.task.outputs
        self._arrays: list[Any] = [layout.state.get(name) for name in inputs]  # of the next call
        # Positions among the graph's inputs and outputs.
        self._given = [inputs.index(tensor.name) for tensor in layout.inputs]
        self._kept = {name: inputs.index(name) for name in layout.state}
        self._fed = [
            (inputs.index(to), outputs.index(name)) for name, to in layout.feedback.items()
        ]
        self._returned = [
            (tensor.name, outputs.index(tensor.name), tensor.name in layout.feedback)
            for tensor in layout.outputs
        ]
        self._requests: deque[tuple[Future[Outputs], Sequence[Array]]] = deque()
        self._lock = threading.RLock()  # a request's callback may use the stream
        self._is_closed = False

    @property
    def state(self) -> dict[str, Array]:
        with self._lock:
            self._check_open()
            self._run_requests()
            return {name: self._arrays[at].copy() for name, at in self._kept.items()}

    def run(self, item: Any) -> Outputs:
        result = self._next(self._check(item))
        if isinstance(result, Failure):
            raise self._calls.error(result)
        return result

    def submit(self, item: Any) -> Future[Outputs]:
        self._check_open()
        pool, request = self._calls.request_pool(), Future[Outputs]()
        self._requests.append((request, take_inputs(self._check, item)[0]))
        pool.submit(self._run_request)
        return request

    def map(
        self,
        items: Iterable[Any],
        errors: Errors = "raise",
        *,
        preprocess: Preprocess | None = None,
        postprocess: Postprocess | None = None,
        hook_timeout: float = HOOK_TIMEOUT,
        with_routes: bool = False,
    ) -> Generator[Any]:
        check_map_arguments(items, errors, hook_timeout)
        self._check_open()
        hooks = Hooks(self._check, preprocess, postprocess)
        return delivered(self._results(iter(items), hooks, hook_timeout), errors, with_routes)

    def close(self) -> None:
        with self._lock:
            self._run_requests()
            self._is_closed, self._arrays = True, []

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("the stream is closed")

    def _next(self, given: Sequence[Array]) -> Outputs | Failure:
        with self._lock:
            if self._requests:
                self._run_requests()
            return self._step(given)

    def _step(self, given: Sequence[Array]) -> Outputs | Failure:
        if self._is_closed:
            self._check_open()
        arrays = self._arrays
        for at, array in zip(self._given, given):  # noqa: B905 - a keyword costs 0.1 us
            arrays[at] = array
        # A plug-in's wrong output would spoil all that follows, so every item is checked.
        outputs = self._calls.call(arrays, True)
        if isinstance(outputs, Failure):
            return outputs
        for at, source in self._fed:
            arrays[at] = outputs[source]
        result = {}
        for name, at, is_fed_back in self._returned:
            result[name] = outputs[at].copy() if is_fed_back else outputs[at]
        return result

    def _run_requests(self) -> None:
        while self._requests:
            self._run_request()

    def _run_request(self) -> None:
        """The oldest, unless a later call has run it already."""
        with self._lock:
            if not self._requests:
                return
            request, given = self._requests.popleft()
            if not request.set_running_or_notify_cancel():
                return
            try:
                if isinstance(result := self._step(given), Failure):
                    raise self._calls.error(result)
            except BaseException as error:
                request.set_exception(error)
                if not isinstance(error, Exception):
                    raise
            else:
                request.set_result(result)

    def _results(
        self, source: Iterator[Any], hooks: Hooks, hook_timeout: float
    ) -> Iterator[tuple[Any, Route]]:
        """Hooks run on several items at once. Without them, nothing is read ahead."""
        calls, size = self._calls, 1
        threads = calls.threads if hooks.preprocess or hooks.postprocess else 0
        take = take_copy if hooks.preprocess else partial(take_inputs, self._check)
        with closing(HookPool(threads, hook_timeout)) as pool:
            while True:
                chunk, start = read_chunk(source, size, take), perf_counter()
                results = self._run_chunk(chunk.items, hooks, pool)
                if threads and results:
                    seconds = (perf_counter() - start) / len(results)
                    size = min(batch_size(BATCH_SECONDS, seconds, threads), 4 * size)
                for result in results:
                    calls.stats.failed += type(result) is Failure
                    yield result, calls.route
                if chunk.is_last:
                    return chunk.finish()

    def _run_chunk(self, items: list[Any], hooks: Hooks, pool: HookPool) -> list[Any]:
        contexts = [None] * len(items)
        if hooks.preprocess:
            made = pool.apply("preprocess", hooks.before, items)
            items = [item if type(item) is Failure else item.inputs for item in made]
            contexts = [None if type(item) is Failure else item.context for item in made]
        results = [item if type(item) is Failure else self._next(item) for item in items]
        if hooks.postprocess:
            return pool.apply("postprocess", hooks.after, results, contexts)
        return results
