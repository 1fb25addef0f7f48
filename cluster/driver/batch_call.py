"""Turns a batch into calls of its lane's actors, and the data that come back into results."""

import math
import pickle
from collections.abc import Sequence
from time import time
from typing import Any

import numpy as np

from shoal.backends.host.batch import BatchData, StageTask, stacked
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.cluster.driver.item_stream import ItemStream
from shoal.scheduler.dispatch.state import Batch
from shoal.scheduler.planning.stage_io import StageIO
from shoal.scheduler.stats import Trip


class BatchCall:
    """All stages are called at once, each with references to the results of those that feed it."""

    data: BatchData  # these two once it has returned
    trip: Trip

    def __init__(self, batch: Batch, stream: ItemStream) -> None:
        self.stream = stream
        lane = batch.lane.planned
        self.stages = lane.stages
        self.seats = [stream.deployment.seats[stage.actor] for stage in lane.stages]
        self._sent = time()
        references: list[Any] = []
        for seat, (io, task) in zip(self.seats, stream.tasks(lane), strict=True):
            run = seat.actor.run
            if batch.samples:
                task = task._replace(samples=batch.samples)
            if task.buffered:
                run = run.options(num_returns=1 + len(task.buffered))
            sources = (references[stage] for stage in io.sources)
            references.append(run.remote((task, self._inputs(batch, io, task)), *sources))
        last: list[Any] = references[-1] if stream.options.buffered else references[-1:]
        self.reference, self._buffered = last[0], last[1:]

    def returned(self, data: BatchData) -> None:
        self.data = data
        spans = tuple(span for _, span in sorted(data.spans.items()))
        self.trip = Trip(data.count, self._sent, time(), spans)

    def results(self, positions: Sequence[int]) -> list[Any]:
        """Each owns its memory, so that none keeps the whole batch in the object store."""
        options = self.stream.options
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
        items, data = batch.items, BatchData(len(batch.items))
        data.seconds_left = {
            at: item.deadline - batch.sent
            for at, item in enumerate(items)
            if item.deadline != math.inf
        }
        if task.preprocess:
            data.objects = [item.payload for item in items]
        for at, tensor in enumerate(self.stream.deployment.loader.graph.inputs):
            if tensor.name in io.inputs:
                data.columns[tensor.name] = stacked([item.payload[at] for item in items])
        return data


def _unpickled(data: Any) -> Any:
    if type(data) is list:  # an item's parts
        return [(label, _unpickled(made) if type(made) is bytes else made) for label, made in data]
    try:
        return pickle.loads(data)
    except BaseException as error:  # it runs the user's code, on a thread that no signal reaches
        return Failure(FailureKind.HOOK, f"the result cannot be unpickled: {describe(error)}")
