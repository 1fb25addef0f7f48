"""Which tensors each stage of a lane takes, from where, and which it hands on."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shoal.graph.ir import Graph
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.partition import subgraph


class StageIO(NamedTuple):
    inputs: tuple[str, ...]  # of the model, straight from the driver
    sources: tuple[int, ...]  # the earlier stages that it waits for
    exports: tuple[str, ...]
    outputs: tuple[str, ...]  # all that it makes


def stage_io(
    graph: Graph, lane: Lane, decoded: Collection[str], results: Sequence[str]
) -> list[StageIO]:
    """The last stage gathers the `results`, and so waits for all the others.

    The model's inputs that are `decoded` come into being at the first stage.
    """
    parts = [subgraph(graph, stage.nodes) for stage in lane.stages]
    needs = [[tensor.name for tensor in part.inputs] for part in parts]
    needs[-1] += results
    made_at = {tensor.name: at for at, part in enumerate(parts) for tensor in part.outputs}
    for tensor in graph.inputs:
        made_at[tensor.name] = 0 if tensor.name in decoded else -1
    exports: list[dict[str, None]] = [{} for _ in parts]
    sources: list[set[int]] = [set() for _ in parts]
    for at, names in enumerate(needs):
        for name in names:
            if 0 <= made_at[name] < at:
                exports[made_at[name]][name] = None
                sources[at].add(made_at[name])
    sources[-1].update(at for at in range(len(parts) - 1) if not exports[at])
    exports[-1] = dict.fromkeys(results)
    return [
        StageIO(
            tuple(name for name in dict.fromkeys(names) if made_at[name] < 0),
            tuple(sorted(fed)),
            tuple(made),
            tuple(tensor.name for tensor in part.outputs),
        )
        for part, names, fed, made in zip(parts, needs, sources, exports, strict=True)
    ]
