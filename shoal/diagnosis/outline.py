"""A plan in full: its subgraphs, the tensors between them, and the reasons for its fallbacks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from time import perf_counter

from shoal.api.network import Network
from shoal.api.opening import NetworkOptions, open_network
from shoal.bench.options import InputOptions
from shoal.bench.workload import Workload, make_workload
from shoal.graph.errors import InputError
from shoal.graph.ir import Graph, Shape, Tensor
from shoal.graph.model import Model
from shoal.graph.quantization import Quantization
from shoal.graph.work import nbytes
from shoal.scheduler.plan import Lane, Plan
from shoal.scheduler.stats import Trip

VERSION = 1
TRIAL_SECONDS, LONGEST_TRIAL = 0.5, 3.0


@dataclass(frozen=True)
class Port:
    name: str
    shape: Shape
    dtype: str
    quantization: Quantization | None


@dataclass(frozen=True)
class SubgraphOutline:
    board: str
    backend: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    weight_bytes: int
    ms: float  # for each item


@dataclass(frozen=True)
class Cut:
    """What crosses for each item. Subgraphs count from 1; None is the driver."""

    source: int | None
    target: int | None
    tensors: tuple[str, ...]
    bytes: int


@dataclass(frozen=True)
class LaneOutline:
    items_per_second: float
    subgraphs: tuple[SubgraphOutline, ...]
    cuts: tuple[Cut, ...]


@dataclass(frozen=True)
class Refusal:
    """Nodes of one kind that a backend did not take, for one reason."""

    refused_by: str
    operator: str
    reason: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Outline:
    """Its fields are also the keys of its JSON."""

    version: int
    model: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    shapes: dict[str, tuple[int, ...]]  # of the inputs that sizes and times are for
    items_per_second: float  # predicted; 0 if nothing is known
    untimed: str | None  # why no trial items could be run, so that times are only estimates
    lanes: tuple[LaneOutline, ...]
    fallbacks: tuple[Refusal, ...]
    unused: dict[str, str]


def outline(model: Model, where: NetworkOptions, input_options: InputOptions) -> Outline:
    """Prepares the model, and runs trial items until the scheduler has timed each subgraph."""
    workload, untimed = None, None
    with_guess = not (input_options.shape or input_options.inputs)
    try:
        workload = make_workload(model, input_options, may_guess=True)
    except InputError as error:
        if not with_guess:
            raise
        untimed = str(error)
    with open_network(model, where) as network:
        try:
            plan = _measured_plan(network, workload, where) if workload else network.plan
        except InputError as error:
            plan, untimed = network.plan, str(error)
    model = network.model  # fused nodes may be in parts there
    sized = replace(workload, model=model).graph if workload else model.graph
    refused: dict[tuple[str, str, str], dict[str, None]] = {}
    for node, operator, backend, reason in plan.fallbacks:
        refused.setdefault((backend, operator, reason), {})[node] = None
    return Outline(
        version=VERSION,
        model=model.name,
        inputs=tuple(map(_port, model.inputs)),
        outputs=tuple(map(_port, model.outputs)),
        shapes=workload.shapes if workload else {},
        items_per_second=plan.rate,
        untimed=untimed,
        lanes=tuple(_lane(lane, model.graph, sized) for lane in plan.lanes),
        fallbacks=tuple(Refusal(*key, tuple(nodes)) for key, nodes in refused.items()),
        unused=plan.unused,
    )


def _measured_plan(network: Network, workload: Workload, where: NetworkOptions) -> Plan:
    trips: list[Trip] = []
    network.run(workload.items[0])  # it may compile
    network.observe(trips.append)
    start, stale = perf_counter(), None
    for _ in network.map(cycle(workload.items)):
        if (elapsed := perf_counter() - start) < TRIAL_SECONDS:
            continue
        if where.in_process:
            return _with_measured_times(network.plan, trips)
        stale = stale or network.plan  # the scheduler updates its predictions every second or so
        if network.plan is not stale or elapsed > LONGEST_TRIAL:
            break
    return network.plan


def _with_measured_times(plan: Plan, trips: Sequence[Trip]) -> Plan:
    """In this process, a batch's subgraphs run one after another."""
    (lane,) = plan.lanes
    trips = [trip for trip in trips if len(trip.spans) == len(lane.stages)]
    if not trips:
        return plan
    items = sum(trip.items for trip in trips)
    stages = tuple(
        replace(stage, seconds=sum(trip.spans[at].compute for trip in trips) / items)
        for at, stage in enumerate(lane.stages)
    )
    rate = 1 / sum(stage.seconds for stage in stages)
    return replace(plan, lanes=(replace(lane, stages=stages, rate=rate),))


def _port(tensor: Tensor) -> Port:
    return Port(tensor.name, tensor.shape, str(tensor.dtype), tensor.quantization)


def _lane(lane: Lane, graph: Graph, sized: Graph) -> LaneOutline:
    subgraphs = []
    made_in: dict[str, int] = {}
    crossing: dict[tuple[int | None, int | None], dict[str, Tensor]] = {}

    def cross(tensors: Sequence[Tensor], target: int | None) -> None:
        for tensor in tensors:
            crossing.setdefault((made_in.get(tensor.name), target), {})[tensor.name] = tensor

    for number, stage in enumerate(lane.stages, 1):
        part = graph.subgraph(graph.nodes[at] for at in stage.nodes)
        cross(part.inputs, number)
        made_in.update((tensor.name, number) for tensor in part.outputs)
        names, kinds = tuple(n.name for n in part.nodes), tuple(n.op.kind for n in part.nodes)
        place = stage.board, stage.backend
        subgraphs.append(
            SubgraphOutline(*place, names, kinds, part.weight_bytes, stage.seconds * 1e3)
        )
    cross(graph.outputs, None)
    cuts = (
        Cut(*ends, (*tensors,), sum(nbytes(sized.tensors.get(n, t)) for n, t in tensors.items()))
        for ends, tensors in crossing.items()
    )
    return LaneOutline(lane.rate, tuple(subgraphs), tuple(cuts))
