"""What a cluster's backends can do: of any model, and of one in particular."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from time import monotonic
from typing import Any, cast

from shoal.backends.host.advert import Advert
from shoal.backends.host.device import Refusals
from shoal.backends.host.registry import SHIPPED
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.driver.deployment import PlacementOptions
from shoal.cluster.driver.model_loader import GraphUploader
from shoal.cluster.driver.weight_transfer import Calls
from shoal.cluster.protocol.state import ClusterView, Seat, SeatState
from shoal.cluster.ray_runtime.errors import cause_of
from shoal.graph.builder import Builder
from shoal.graph.ir import Graph, Tensor
from shoal.graph.model import Model
from shoal.scheduler.planning.decomposition import for_backends, fused_part
from shoal.scheduler.planning.offers import Constraints, Offer


@dataclass(frozen=True)
class Capability:
    """One backend on one board. `operators` has the data types in which it takes each."""

    advert: Advert
    operators: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Support:
    """The answer for one operator of a model's file. It is true if the operator can run."""

    index: int
    operator: str
    supported: bool
    backends: tuple[str, ...]  # those that take all of it, on some board
    reasons: dict[str, str]  # why each of the others does not

    def __bool__(self) -> bool:
        return self.supported


def capabilities(seats: Sequence[Seat], controller: ControllerClient) -> list[Capability]:
    """Backends are shown the conformance suite's nodes: a table could drift from the code."""
    graph = _conformance_graph()
    return [
        Capability(advert, {} if advert.whole_only else _operators(graph, refusals))
        for advert, refusals in _answers(graph, seats, controller)
    ]


def supported_operations(
    model: Model, seats: Sequence[Seat], constraints: Constraints, controller: ControllerClient
) -> list[Support]:
    """An operator that was folded away at import needs no backend, and so suits them all."""
    graph = model.graph
    offers = [
        constraints.applied(graph, Offer.of(advert, refusals))
        for advert, refusals in _answers(graph, seats, controller)
    ]
    absent = {seat.backend: seat.reason for seat in seats if seat.state is not SeatState.READY}
    nodes_of = defaultdict(list)
    for at, node in enumerate(graph.nodes):
        for origin in node.origins:
            nodes_of[origin].append(at)

    def support(index: int, operator: str) -> Support:
        nodes, reasons = nodes_of[index], dict(absent)
        takers: dict[str, None] = {}
        for offer in offers:
            if reason := next(filter(None, (offer.refusals[at] for at in nodes)), None):
                reasons[offer.backend] = reason
            else:
                takers[offer.backend] = None
        can_run = all(any(not offer.refusals[at] for offer in offers) for at in nodes)
        reasons = {backend: why for backend, why in reasons.items() if backend not in takers}
        return Support(index, operator, can_run, tuple(takers), reasons)

    return [support(*entry) for entry in enumerate(model.operators)]


def for_plugins(
    model: Model, options: PlacementOptions, controller: ControllerClient, due: float
) -> Model:
    """The model, with those fused nodes in parts of which a plug-in takes only some."""
    graph = fused_part(model.graph)
    if not graph.nodes:
        return model
    preferred = list(takewhile(lambda name: name not in SHIPPED, options.backends or ()))

    def plugins(view: ClusterView) -> list[Seat]:
        seats = [seat for seat in view.seats if seat.plugin and options.allows(seat)]
        if not options.backends:
            return seats
        return [seat for name in preferred for seat in seats if seat.backend == name]

    view = controller.wait(
        lambda view: all(s.state is not SeatState.STARTING for s in plugins(view)),
        due - monotonic(),
    )
    answers = _answers(graph, plugins(view), controller, due)
    return for_backends(model, [refusals for _, refusals in answers])


def _answers(
    graph: Graph, seats: Sequence[Seat], controller: ControllerClient, due: float = math.inf
) -> list[tuple[Advert, Refusals]]:
    def finish(calls: Calls[Refusals], answer: Future[Any]) -> Refusals:
        """A backend that crashes on the question takes nothing, and the others still count."""
        with closing(calls):
            while True:
                controller.wait_for(answer, due - monotonic())
                if error := answer.exception():
                    return [f"it gave no answer: {cause_of(error)}"] * len(graph.nodes)
                try:
                    answer = next(calls)
                except StopIteration as end:
                    return cast(Refusals, end.value)

    uploader = GraphUploader(graph, f"{controller.lease}/")
    asked = [(s.advert, uploader.ask(s)) for s in seats if s.advert and s.state is SeatState.READY]
    begun = [(advert, calls, next(calls)) for advert, calls in asked]
    return [(advert, finish(calls, answer)) for advert, calls, answer in begun]


@cache
def _conformance_graph() -> Graph:
    """All the conformance cases, side by side."""
    from shoal.backends.conformance import cases  # which no job should wait for

    builder = Builder()
    outputs: list[Tensor] = []
    for case in cases():
        inputs = [
            builder.add_input(replace(t, name=f"{case.name} {t.name}")) for t in case.graph.inputs
        ]
        outputs += builder.inline(case.graph, inputs)
    return builder.finish({f"output {at}": tensor for at, tensor in enumerate(outputs)})


def _operators(graph: Graph, refusals: Refusals) -> dict[str, tuple[str, ...]]:
    types: dict[str, set[str]] = defaultdict(set)
    for node, refusal in zip(graph.nodes, refusals, strict=True):
        if refusal is None:
            types[node.op.kind].add(node.inputs[0].dtype.name)
    return {kind: tuple(sorted(types[kind])) for kind in sorted(types)}
