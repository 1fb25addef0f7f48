"""A stream that runs in this process."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from operator import itemgetter
from time import perf_counter
from typing import Any

from numpy import ndarray

from shoal.api.chunks import read_chunk, take_copy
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
        fed = list(layout.feedback.values())
        self._names = [*fed, *(name for name in layout.state if name not in fed)]
        self._kept = tuple(layout.state[name] for name in self._names)
        self._held, self._count = self._kept[len(fed) :], len(layout.inputs)
        at_hand = [*(tensor.name for tensor in layout.inputs), *self._names]
        self._inputs_among = _picker(list(map(at_hand.index, inputs)))
        self._fed_among = _picker(list(map(outputs.index, layout.feedback)))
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
            return {name: a.copy() for name, a in zip(self._names, self._kept, strict=True)}

    def run(self, item: Any) -> Outputs:
        with self._lock:
            if self._requests:
                self._run_requests()
            result: Any = self._step(item)
        if type(result) is Failure:
            raise self._calls.error(result)
        return result  # type: ignore[no-any-return]

    def submit(self, item: Any) -> Future[Outputs]:
        self._check_open()
        pool, request = self._calls.request_pool(), Future[Outputs]()
        self._requests.append((request, self._check.take(item)[0]))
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
            self._is_closed, self._kept, self._held = True, (), ()

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("the stream is closed")

    def _next(self, given: Sequence[Array]) -> Outputs | Failure:
        with self._lock:
            if self._requests:
                self._run_requests()
            return self._step(given)

    def _step(self, item: Any) -> Outputs | Failure:
        if self._is_closed:
            self._check_open()
        values = (item,) if type(item) is ndarray else self._check.values(item)
        calls, kept, outputs = self._calls, self._kept, None
        if len(values) == self._count:
            outputs = calls.repeat(self._inputs_among((*values, *kept)))
        if outputs is None:
            # A plug-in's wrong output would spoil all that follows, so every item is checked.
            made = calls.call(self._inputs_among((*self._check(item), *kept)), must_check=True)
            if isinstance(made, Failure):
                return made
            outputs = made
        self._kept = self._fed_among(outputs) + self._held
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
        take = take_copy if hooks.preprocess else self._check.take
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


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Array]], tuple[Array, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    if positions:
        (at,) = positions
        return lambda arrays: (arrays[at],)
    return lambda _: ()
