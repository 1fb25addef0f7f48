"""What an actor does with a batch: decode, wait for the device, compute, post-process."""

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from time import thread_time, time
from typing import Any, NamedTuple

import ray

from shoal.backends.advert import Advert
from shoal.backends.device import Executable, shaped
from shoal.backends.failures import Blame, Failure, describe
from shoal.backends.hooks import Hooks, Prepared, spread
from shoal.backends.resources import usable_cores
from shoal.cluster.protocol.batch import BatchData, StageTask, packed
from shoal.cluster.protocol.payloads import pickled, unpack_hooks
from shoal.cluster.ray_runtime import object_store
from shoal.graph.errors import InputError, ShoalError
from shoal.graph.ir import Tensor
from shoal.scheduler.stats import Span


class _Applied(NamedTuple):
    names: Sequence[str]  # of the model's inputs
    results: list[Any]  # one for each item
    seconds: float  # of CPU time, for each core


class BatchRunner:
    """Any number of batches may be here at once: one is decoded while another is computed."""

    def __init__(self, advert: Advert, threads: int) -> None:
        self.advert = advert
        self._cores = usable_cores()
        self._spread = partial(spread, ThreadPoolExecutor(threads), threads)
        # One batch fills a built-in backend's cores. A GPU hides one's transfers behind another.
        is_serial = advert.built_in and advert.device_type == "cpu"
        self._turn = threading.Lock() if is_serial else nullcontext()
        self._last_computed = 0.0

    def process(
        self, order: StageTask, executable: Executable, parcels: Sequence[BatchData]
    ) -> BatchData:
        arrived = time()
        parcel = BatchData(parcels[0].count)
        for part in parcels:
            parcel.absorb(part)
        _fetch_buffers(parcel, executable.inputs)
        if order.preprocess:
            self._decode(parcel, order)
        decoded = time()
        with self._turn, executable.device.gate:
            began = time()
            for at, seconds in parcel.patience.items():
                if began - arrived >= seconds:
                    parcel.failures.setdefault(at, Failure(Blame.DEADLINE, "the deadline passed"))
            count = _compute(parcel, executable, order.stage)
            if self.advert.concurrency == 1:  # where batches overlap, that time counts once
                began = max(began, self._last_computed)
            self._last_computed = computed = time()
        parcel.columns = {name: parcel.columns.get(name, ()) for name in order.exports}
        if order.postprocess:
            self._finish(parcel, order)
        parcel.columns = {name: packed(list(column)) for name, column in parcel.columns.items()}
        times = arrived, decoded, began, computed, time()
        parcel.spans[order.stage] = Span(self.advert.board, self.advert.backend, count, *times)
        return parcel

    def _decode(self, parcel: BatchData, order: StageTask) -> None:
        names, made, seconds = self._apply(order.preprocess, _before, parcel.pickles)
        parcel.pickles, parcel.hook_seconds[order.stage] = (), seconds
        inputs = [item.inputs if isinstance(item, Prepared) else item for item in made]
        _store(parcel, names, range(parcel.count), inputs, order.stage)
        parcel.contexts = {at: made[at].context for at in parcel.live}

    def _finish(self, parcel: BatchData, order: StageTask) -> None:
        live = parcel.live
        outputs = [{name: column[at] for name, column in parcel.columns.items()} for at in live]
        contexts = [parcel.contexts.get(at) for at in live]
        _, results, seconds = self._apply(order.postprocess, _after, outputs, contexts)
        parcel.hook_seconds[order.stage] = parcel.hook_seconds.get(order.stage, 0.0) + seconds
        pickles: list[bytes | None] = [None] * parcel.count
        for at, result in zip(live, results, strict=True):
            if isinstance(result, Failure):
                parcel.failures[at] = result
            else:
                pickles[at] = result
        parcel.columns, parcel.contexts, parcel.pickles = {}, {}, pickles

    def _apply(
        self, reference: Any, function: Callable[..., Any], *columns: Sequence[Any]
    ) -> _Applied:
        try:
            names, hooks = unpack_hooks(reference)
        except Exception as error:
            message = f"the hooks cannot be loaded on {self.advert.board}: {describe(error)}"
            return _Applied((), [Failure(Blame.HOOK, message)] * len(columns[0]), 0.0)
        spent: list[float] = []

        def timed(*arguments: Any) -> Any:
            start = thread_time()
            result = function(hooks, *arguments)
            spent.append(thread_time() - start)
            return result

        # Only beside another device does the planner ask what hooks take from the cores.
        each = partial(function, hooks) if self.advert.device_type == "cpu" else timed
        return _Applied(names, self._spread(each, *columns), sum(spent) / self._cores)


def _before(hooks: Hooks, data: bytes) -> Prepared | Failure:
    try:
        item = pickle.loads(data)
    except Exception as error:
        return Failure(Blame.INPUT, f"the item cannot be unpickled: {describe(error)}")
    return hooks.before(item)


def _after(hooks: Hooks, outputs: dict[str, Any], context: Any) -> bytes | Failure:
    result = hooks.after(outputs, context)
    try:
        return result if isinstance(result, Failure) else pickled(result, "the result")
    except InputError as error:
        return Failure(Blame.HOOK, str(error))


def _fetch_buffers(parcel: BatchData, inputs: Sequence[Tensor]) -> None:
    """An item that reads buffers travels alone. Their shapes were not known when it left."""
    for tensor in inputs if parcel.count == 1 and not parcel.failures else ():
        (value,) = parcel.columns.get(tensor.name) or [None]
        if isinstance(value, ray.ObjectRef):
            try:
                parcel.columns[tensor.name] = [shaped(object_store.get(value), tensor)]
            except ShoalError as error:
                parcel.failures[0] = Failure(Blame.INPUT, str(error))


def _compute(parcel: BatchData, executable: Executable, stage: int) -> int:
    live = parcel.live
    columns = [parcel.columns.get(tensor.name, ()) for tensor in executable.inputs]
    results = executable.run([[column[at] for column in columns] for at in live]) if live else ()
    _store(parcel, [tensor.name for tensor in executable.outputs], live, results, stage)
    return len(live)


def _store(
    parcel: BatchData, names: Sequence[str], places: Sequence[int], items: Sequence[Any], stage: int
) -> None:
    """Adds each item's arrays to the columns of those names, or notes its failure."""
    columns: list[list[Any]] = [[None] * parcel.count for _ in names]
    for at, arrays in zip(places, items, strict=True):
        if isinstance(arrays, Failure):
            parcel.failures[at] = replace(arrays, stage=stage)
        else:
            for column, array in zip(columns, arrays, strict=True):
                column[at] = array
    parcel.columns.update(zip(names, columns, strict=True))
