"""Turns a batch into calls of its lane's actors, and the data that come back into results."""

import math
import pickle
from collections.abc import Sequence
from time import time
from typing import Any

import numpy as np

from shoal.backends.host.batch import BatchData, StageTask, stacked
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.cluster.driver.remote_queue import RemoteQueue, Role
from shoal.graph.ir import Array
from shoal.scheduler.dispatch.state import Batch, WorkItem
from shoal.scheduler.planning.stage_io import StageIO
from shoal.scheduler.stats import Trip

LARGE_ITEM_BYTES = 128 << 10


class BatchCall:
    """All stages are called at once, each with references to the results of those that feed it."""

    data: BatchData  # these two once it has returned
    trip: Trip

    def __init__(self, batch: Batch, queue: RemoteQueue) -> None:
        self.queue = queue
        lane = batch.lane.planned
        self.stages = lane.stages
        self.seats = [queue.deployment.seats[stage.actor] for stage in lane.stages]
        self._sent = time()
        references: list[Any] = []
        tasks = queue.tasks(lane)
        if stream := queue.options.stream:
            # The log holds only plain inputs, and ends in a checkpoint when it is replayed.
            is_plain = not (queue.options.preprocess or batch.items[0].unbatched)
            must_return = not is_plain or queue.options.role is not Role.ITEMS
            parts = stream.tasks(self.seats, [io for io, _ in tasks], must_return)
            tasks = [(io, t._replace(stream=p)) for (io, t), p in zip(tasks, parts, strict=True)]
            self._stream_task = parts[0]
            self._logged = (
                [] if parts[0].returns else [WorkItem(i.payload, i.nbytes) for i in batch.items]
            )
        for seat, (io, task) in zip(self.seats, tasks, strict=True):
            run = seat.actor.run
            if batch.samples:
                task = task._replace(samples=batch.samples)
            if task.buffered:
                run = run.options(num_returns=1 + len(task.buffered))
            sources = (references[stage] for stage in io.sources)
            references.append(run.remote((task, self._inputs(batch, io, task)), *sources))
        last: list[Any] = references[-1] if queue.options.buffered else references[-1:]
        self.reference, self._buffered = last[0], last[1:]

    def returned(self, data: BatchData) -> None:
        self.data = data
        spans = tuple(span for _, span in sorted(data.spans.items()))
        self.trip = Trip(data.count, self._sent, time(), spans)

    def advance_stream(self) -> None:
        """Once it is certain that the batch counts."""
        if stream := self.queue.options.stream:
            stream.returned(self.data, self._logged, self._stream_task, len(self.stages))

    def results(self, positions: Sequence[int]) -> list[Any]:
        """Each owns its memory, so that none keeps the whole batch in the object store."""
        options = self.queue.options
        if options.postprocess:
            return [_unpickled(self.data.objects[at]) for at in positions]
        results: list[dict[str, Any]] = [{} for _ in positions]
        for name, column in self.data.columns.items():
            for outputs, at in zip(results, positions, strict=True):
                outputs[name] = np.array(column[at], order="C")
        for outputs in results if self._buffered else ():
            outputs.update(zip(options.buffered, self._buffered, strict=True))
        return results

    def _inputs(self, batch: Batch, io: StageIO, task: StageTask) -> BatchData:
        if self.queue.options.role is Role.READ:
            return BatchData(0)
        items, data = batch.items, BatchData(len(batch.items))
        data.seconds_left = {
            at: item.deadline - batch.sent
            for at, item in enumerate(items)
            if item.deadline != math.inf
        }
        if task.preprocess:
            data.objects = [_out_of_band(item.payload) for item in items]
        for at, name in enumerate(self.queue.options.inputs):
            if name in io.inputs:
                data.columns[name] = stacked([item.payload[at] for item in items])
        return data


def _out_of_band(data: bytes) -> bytes | Array:
    """Ray copies bytes several times, and an array once. An array costs more to set up."""
    return np.frombuffer(data, np.uint8) if len(data) >= LARGE_ITEM_BYTES else data


def _unpickled(data: Any) -> Any:
    if type(data) is list:  # an item's parts
        return [(label, _unpickled(made) if type(made) is bytes else made) for label, made in data]
    try:
        return pickle.loads(data)
    except BaseException as error:  # it runs the user's code, on a thread that no signal reaches
        return Failure(FailureKind.HOOK, f"the result cannot be unpickled: {describe(error)}")
