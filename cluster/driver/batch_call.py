"""Turns a batch of a stream's tickets into calls, and the parcel that comes back into results."""

import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic, time
from typing import Any

import numpy as np

from shoal.backends.failures import Blame, Failure, describe
from shoal.cluster.driver.deployment import Deployment
from shoal.cluster.protocol.batch import BatchData, StageTask, packed
from shoal.scheduler.dispatch.state import Batch, ItemQueue, WorkItem
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.stage_io import StageIO, stage_io
from shoal.scheduler.stats import Trip


@dataclass(eq=False, kw_only=True)
class ItemStream(ItemQueue):
    """A ticket's payload is the model's inputs in order, or with `preprocess` a pickled item."""

    deployment: Deployment
    preprocess: Any = None  # as in `StageTask`
    postprocess: Any = None
    kept: tuple[str, ...] = ()
    _orders: dict[Lane, list[tuple[StageIO, StageTask]]] = field(default_factory=dict)

    def settle(self, tickets: Sequence[Any], results: Sequence[Any], trip: Trip | None) -> None:
        """Takes each ticket's result or `Failure`, on the shell's thread."""
        raise NotImplementedError

    def orders(self, lane: Lane) -> list[tuple[StageIO, StageTask]]:
        if lane not in self._orders:
            loader = self.deployment.loader
            wires = stage_io(loader.graph, lane, self.preprocess is not None)
            orders = [
                StageTask(loader.key(stage), at, wire.exports)
                for at, (stage, wire) in enumerate(zip(lane.stages, wires, strict=True))
            ]
            orders[0] = orders[0]._replace(preprocess=self.preprocess)
            orders[-1] = orders[-1]._replace(postprocess=self.postprocess, kept=self.kept)
            self._orders[lane] = list(zip(wires, orders, strict=True))
        return self._orders[lane]


class BatchCall:
    """A batch that is out. Each stage is called at once, with references to those before it."""

    parcel: BatchData
    trip: Trip

    def __init__(self, batch: Batch, stream: ItemStream) -> None:
        self.stream = stream
        self.stages = batch.lane.planned.stages
        self.seats = [stream.deployment.seats[stage.actor] for stage in self.stages]
        self.sent = time()
        made: list[Any] = []
        for seat, (wire, order) in zip(self.seats, stream.orders(batch.lane.planned), strict=True):
            run = seat.actor.run
            if order.kept:
                run = run.options(num_returns=1 + len(order.kept))
            sources = (made[stage] for stage in wire.sources)
            made.append(run.remote((order, self._parcel(batch.items, wire, order)), *sources))
        returns: list[Any] = made[-1] if stream.kept else made[-1:]
        self.reference, self._kept = returns[0], returns[1:]

    def land(self, parcel: BatchData) -> None:
        self.parcel = parcel
        spans = tuple(span for _, span in sorted(parcel.spans.items()))
        self.trip = Trip(parcel.count, self.sent, time(), spans)

    def results(self, positions: Sequence[int]) -> list[Any]:
        """They own their memory, so that none holds on to a batch in the object store."""
        if self.stream.postprocess:
            return [_unpickled(self.parcel.pickles[at]) for at in positions]
        results: list[dict[str, Any]] = [{} for _ in positions]
        for name, column in self.parcel.columns.items():
            for outputs, at in zip(results, positions, strict=True):
                outputs[name] = np.array(column[at], order="C")
        for outputs in results if self._kept else ():
            outputs.update(zip(self.stream.kept, self._kept, strict=True))
        return results

    def _parcel(self, tickets: Sequence[WorkItem], wire: StageIO, order: StageTask) -> BatchData:
        now = monotonic()
        parcel = BatchData(len(tickets))
        parcel.patience = {
            at: ticket.deadline - now
            for at, ticket in enumerate(tickets)
            if ticket.deadline != math.inf
        }
        if order.preprocess:
            parcel.pickles = [ticket.payload for ticket in tickets]
        for at, tensor in enumerate(self.stream.deployment.loader.graph.inputs):
            if tensor.name in wire.inputs:
                parcel.columns[tensor.name] = packed([ticket.payload[at] for ticket in tickets])
        return parcel


def _unpickled(data: Any) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        return Failure(Blame.HOOK, f"the result cannot be unpickled: {describe(error)}")
