"""The time of each layer, measured on the devices of the fastest lane."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shoal.api.network import Network
from shoal.backends.host.device import Device
from shoal.backends.host.profiling import Times, profile
from shoal.bench.devices import device_facts
from shoal.bench.split import DeviceUse
from shoal.bench.workload import Workload
from shoal.graph.ir import Array, Node, Tensor
from shoal.graph.ops.layout import Identity
from shoal.graph.serialization import dumps, loads
from shoal.graph.work import operations


@dataclass(frozen=True)
class LayerTime:
    """One node, or several that a backend has fused."""

    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    backend: str
    ms: float
    operations: int
    gflops: float


def profile_layers(
    network: Network, workload: Workload, uses: Sequence[DeviceUse]
) -> list[LayerTime]:
    """All the nodes of a backend that runs from a file are one layer, with its time from `uses`."""
    workload = replace(workload, model=network.model)  # fused nodes may be in parts there
    graph, facts = workload.graph, device_facts(network)
    nodes = {node.name: node for node in graph.nodes if not _is_constant(node)}
    values = {t.name: array for t, array in zip(graph.inputs, workload.first_inputs, strict=True)}
    totals: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
    hidden: dict[tuple[str, str], list[Node]] = {}
    for stage in network.plan.lanes[0].stages:
        names = (workload.model.graph.nodes[at].name for at in stage.nodes)
        part = graph.subgraph(nodes[name] for name in names if name in nodes)
        if not facts[stage.board, stage.backend].takes_graphs:
            hidden.setdefault((stage.board, stage.backend), []).extend(part.nodes)
        elif part.nodes:  # or else it was shape arithmetic
            arrays = [values[t.name] if t.name in values else _blank(t) for t in part.inputs]
            times, outputs = network.call_with_device(stage, _profile_packed, dumps(part), arrays)
            values.update(zip((tensor.name for tensor in part.outputs), outputs, strict=True))
            for fused, seconds in times:
                totals[stage.backend, tuple(fused)] += seconds
    layers = [
        _layer([nodes[name] for name in fused if name in nodes], backend, seconds)
        for (backend, fused), seconds in totals.items()
    ]
    return layers + [
        _layer(own, use.backend, use.compute_ms / 1e3)
        for use in uses
        if (own := hidden.get((use.board, use.backend)))
    ]


def _blank(tensor: Tensor) -> Array:
    return np.zeros([1 if size is None else size for size in tensor.shape], tensor.dtype)


def _is_constant(node: Node) -> bool:
    """An output that became a constant when the shapes were bound."""
    return isinstance(node.op, Identity) and node.inputs[0].value is not None


def _profile_packed(
    device: Device, graph: bytes, arrays: Sequence[Array]
) -> tuple[Times, Sequence[Array]]:
    return profile(device, loads(graph), arrays)


def _layer(nodes: Sequence[Node], backend: str, seconds: float) -> LayerTime:
    count = sum(operations(node) for node in nodes if not node.op.moves_data)
    names, kinds = tuple(n.name for n in nodes), tuple(n.op.kind for n in nodes)
    return LayerTime(
        names, kinds, backend, seconds * 1e3, count, count / seconds / 1e9 if seconds else 0
    )
