"""A network that runs in this process."""

import logging
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from time import perf_counter, time
from typing import Any, Literal, NamedTuple, Self

from shoal.api.arguments import model_file
from shoal.api.chunks import read_chunk, take_as_it_is, take_inputs
from shoal.api.items import ItemChecker, Outputs, check_map_arguments, delivered, error_for
from shoal.backends.backend import DeviceLost, Program
from shoal.backends.device import Artifact, Device, Executable
from shoal.backends.failures import Blame, Failure, describe
from shoal.backends.hooks import Hooks, Prepared, spread
from shoal.backends.identity import BackendId
from shoal.graph.errors import BackendError, InputError, PlacementError
from shoal.graph.ir import Array, Graph
from shoal.graph.model import Model
from shoal.scheduler.planning.offers import (
    Constraints,
    Fallback,
    Offer,
    fallbacks,
    place_in_order,
    settled,
)
from shoal.scheduler.planning.partition import Part, subgraph
from shoal.scheduler.stats import BackendStats, Route, Span, Stats, StatsCollector, Trip

log = logging.getLogger(__name__)

BATCH_SECONDS = 0.05
LARGEST_BATCH = 1024


class _Stage(NamedTuple):
    part: Part[str]
    executable: Executable
    stats: BackendStats


def _offer(device: Device, graph: Graph) -> Offer:
    or_whole = device.reads_files and device.takes_models
    return Offer(device.id, device.refusals(graph), not device.takes_parts, or_whole)


class CompiledNetwork:
    """What `shoal.compile` returns. Any number of threads may use it at once."""

    def __init__(
        self,
        model: Model,
        devices: Sequence[Device],
        constraints: Constraints,
        artifacts: Mapping[str, Artifact],
        threads: int,
        absent: Mapping[str, str],
        batch_size: int | None = None,
    ) -> None:
        self.model = model
        self.inputs, self.outputs = model.inputs, model.outputs
        self.resources = ExitStack()
        self._graph = graph = model.graph
        self._devices = {str(device.id): device for device in devices}
        self._artifacts = artifacts
        self._threads = threads
        self._batch_size = batch_size
        self._observers: list[Callable[[Trip], None]] = []
        self._check = ItemChecker(model.inputs)
        self._names = [tensor.name for tensor in model.outputs]
        self._tally = StatsCollector()
        self._board = socket.gethostname()
        self._compiled: dict[Part[str], _Stage] = {}
        self._direct: tuple[Program, AbstractContextManager[object], BackendStats] | None = None
        self._closed = False
        constraints.check(graph)
        self._offers = [constraints.applied(graph, _offer(device, graph)) for device in devices]
        self._offers += [Offer(name, [why] * len(graph.nodes)) for name, why in absent.items()]
        self._place()

    @property
    def placement(self) -> list[tuple[str, BackendId]]:
        """Each node's name and backend, in running order."""
        owners = sorted((at, s.part.owner) for s in self._stages for at in s.part.nodes)
        return [(self._graph.nodes[at].name, BackendId(owner)) for at, owner in owners]

    @property
    def fallbacks(self) -> list[Fallback]:
        """Why each node that is not on the first backend is not."""
        return fallbacks(self._graph, self._settled, (stage.part for stage in self._stages))

    @property
    def executables(self) -> list[Executable]:
        """The compiled subgraphs, in running order."""
        return [stage.executable for stage in self._stages]

    def run(self, item: Any) -> Outputs:
        """One item's outputs, by name."""
        arrays = self._check(item)
        if (direct := self._direct) and not self._observers:
            program, gate, stats = direct
            try:
                with gate:
                    start = perf_counter()
                    outputs = program(*arrays)
                    stats.compute += perf_counter() - start
                    stats.batches += 1
                    self._tally.items[self._route] += 1
                return dict(zip(self._names, outputs, strict=False))
            except InputError as error:
                self._tally.failed += 1
                raise error_for(Failure(Blame.INPUT, describe(error))) from None
            except Exception:
                pass  # the general path meets it again, and finds who is to blame
        arrived, spans = time(), list[Span]()
        (result,) = self._run([arrays], spans)
        self._report(arrived, spans)
        if isinstance(result, Failure):
            self._tally.failed += 1
            raise error_for(result)
        return result

    def map(
        self,
        items: Iterable[Any],
        errors: Literal["raise", "return"] = "raise",
        *,
        preprocess: Callable[[Any], Any] | None = None,
        postprocess: Callable[[Outputs, Any], Any] | None = None,
    ) -> Iterator[Any]:
        """Each item's outputs, lazily and in order. See `PreparedNetwork.map`."""
        check_map_arguments(items, errors)
        return delivered(
            self._results(iter(items), Hooks(self._check, preprocess, postprocess)), errors
        )

    def stats(self) -> Stats:
        return self._tally.snapshot()

    def observe(self, observer: Callable[[Trip], None]) -> None:
        """Has each batch's times reported as it ends, on the thread that ran it."""
        self._observers.append(observer)

    def close(self) -> None:
        self._closed, self._direct = True, None
        with self.resources:
            while self._compiled:
                self._compiled.popitem()[1].executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _settled(self) -> list[Offer]:
        return settled(self._offers, next(iter(self._devices), None))

    def _place(self) -> None:
        """Compiles every part. One that fails goes to the next backend that takes it."""
        stages: list[_Stage] = []
        for part in place_in_order(self._graph, self._settled):
            try:
                stages.append(self._compiled.get(part) or self._compile(part))
            except BackendError as error:
                return self._replace(part, str(error))
        for stage in stages:
            self._tally.nodes[self._board, stage.part.owner].update(stage.part.nodes)
        self._stages = stages
        self._route: Route = tuple((self._board, stage.part.owner) for stage in stages)
        self._direct = None
        if len(stages) == 1 and (only := stages[0].executable).device.is_built_in:
            self._direct = only.program, only.device.gate, stages[0].stats
        return None

    def _compile(self, part: Part[str]) -> _Stage:
        device = self._devices[part.owner]
        if device.takes_models and len(part.nodes) == len(self._graph.nodes):
            executable = device.compile_model(
                model_file(self.model), self._artifacts.get(device.id)
            )
        else:
            file = model_file(self.model) if device.reads_files else None
            executable = device.compile(subgraph(self._graph, part.nodes), file)
        self._compiled[part] = _Stage(part, executable, self._tally.of(self._board, part.owner))
        return self._compiled[part]

    def _replace(self, part: Part[str], reason: str) -> None:
        before = self._offers
        self._offers = [
            offer.refusing(part.nodes, reason) if offer.backend == part.owner else offer
            for offer in before
        ]
        try:
            self._place()
        except PlacementError:
            self._offers = before
            raise
        log.warning("%d node(s) moved to another backend: %s", len(part.nodes), reason)

    def _run(
        self, items: Sequence[Sequence[Array] | Failure], spans: list[Span]
    ) -> list[Outputs | Failure]:
        if self._closed:
            raise InputError("the network is closed")
        stages, route = self._stages, self._route
        names = [tensor.name for tensor in self.inputs]
        results: list[Any] = [
            item if isinstance(item, Failure) else dict(zip(names, item, strict=True))
            for item in items
        ]
        for stage in stages:
            if broken := self._advance(stage, results, spans):
                try:
                    self._replace(stage.part, broken.message)
                except PlacementError:
                    continue
                return self._run(items, spans)
        self._tally.items[route] += sum(not isinstance(result, Failure) for result in results)
        return [
            values
            if isinstance(values, Failure)
            else {n: values[n].copy() if n in names else values[n] for n in self._names}
            for values in results
        ]

    def _advance(self, stage: _Stage, items: list[Any], spans: list[Span]) -> Failure | None:
        """Adds a stage's outputs to each item. Returns the failure if the backend is at fault."""
        _, executable, stats = stage
        live = [at for at, values in enumerate(items) if not isinstance(values, Failure)]
        if not live:
            return None
        inputs = [[items[at][tensor.name] for tensor in executable.inputs] for at in live]
        arrived = time()
        with executable.device.gate:
            began = time()
            try:
                results = executable.run(inputs)
            except DeviceLost as error:
                results = [Failure(Blame.BACKEND, str(error))] * len(live)
            done = time()
            span = Span(self._board, stats.backend, len(live), arrived, arrived, began, done, done)
            stats.queue += span.queue
            stats.compute += span.compute
            stats.batches += 1
        spans.append(span)
        names = [tensor.name for tensor in executable.outputs]
        for at, result in zip(live, results, strict=True):
            if isinstance(result, Failure):
                items[at] = result
            else:
                items[at].update(zip(names, result, strict=True))
        first = results[0]
        return first if isinstance(first, Failure) and first.blame is Blame.BACKEND else None

    def _results(self, items: Iterator[Any], hooks: Hooks) -> Iterator[Any]:
        """Keeps two batches going, so that one is decoded while the other is computed."""
        size = self._batch_size or 1
        take = take_as_it_is if hooks.preprocess else partial(take_inputs, self._check)
        pending: deque[Future[tuple[list[Any], float]]] = deque()
        with (
            ThreadPoolExecutor(self._threads) as pool,
            ThreadPoolExecutor(min(2, self._threads)) as lanes,
        ):
            while True:
                chunk = read_chunk(items, size, take)
                if chunk.items:
                    pending.append(lanes.submit(self._process, chunk.items, hooks, pool))
                while pending and (chunk.is_last or len(pending) > 1 or pending[0].done()):
                    results, seconds = pending.popleft().result()
                    fitting = round(len(results) * BATCH_SECONDS / seconds / self._threads)
                    fitting = min(max(fitting, 1) * self._threads, 4 * size, LARGEST_BATCH)
                    size = self._batch_size or fitting
                    yield from results
                if chunk.is_last:
                    return chunk.finish()

    def _process(
        self, items: list[Any], hooks: Hooks, pool: ThreadPoolExecutor
    ) -> tuple[list[Any], float]:
        start, arrived, spans = perf_counter(), time(), list[Span]()
        contexts = [None] * len(items)
        if hooks.preprocess:
            prepared = spread(pool, self._threads, hooks.before, items)
            items = [p.inputs if isinstance(p, Prepared) else p for p in prepared]
            contexts = [p.context if isinstance(p, Prepared) else None for p in prepared]
        decoded = perf_counter()
        results: list[Any] = self._run(items, spans)
        computed = perf_counter()
        if hooks.postprocess:
            results = spread(pool, self._threads, hooks.after, results, contexts)
        self._tally.failed += sum(isinstance(result, Failure) for result in results)
        if self._stages:
            self._stages[0].stats.hooks += decoded - start
            self._stages[-1].stats.hooks += perf_counter() - computed
        self._report(arrived, spans)
        return results, perf_counter() - start

    def _report(self, arrived: float, spans: list[Span]) -> None:
        """The first stage has the time before it, for decoding, and the last the time after."""
        if spans and self._observers:
            left = time()
            spans[0] = spans[0]._replace(arrived=arrived)
            spans[-1] = spans[-1]._replace(left=left)
            for observer in self._observers:
                observer(Trip(spans[0].items, arrived, left, tuple(spans)))
