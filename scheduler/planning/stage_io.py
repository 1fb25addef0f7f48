"""Which tensors each stage of a lane takes, from where, and which it hands on."""

from typing import NamedTuple

from shoal.graph.ir import Graph
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.partition import subgraph


class StageIO(NamedTuple):
    inputs: tuple[str, ...]  # of the model, straight from the driver
    sources: tuple[int, ...]  # the earlier stages that it waits for
    exports: tuple[str, ...]


def stage_io(graph: Graph, lane: Lane, first_decodes: bool) -> list[StageIO]:
    """The last stage gathers the model's outputs, and so waits for all the others.

    If `first_decodes`, the model's inputs come into being at the first stage.
    """
    parts = [subgraph(graph, stage.nodes) for stage in lane.stages]
    results = tuple(dict.fromkeys(tensor.name for tensor in graph.outputs))
    needs = [[tensor.name for tensor in part.inputs] for part in parts]
    needs[-1] += results
    made_at = {tensor.name: at for at, part in enumerate(parts) for tensor in part.outputs}
    for tensor in graph.inputs:
        made_at[tensor.name] = 0 if first_decodes else -1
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
        StageIO(tuple(n for n in dict.fromkeys(names) if made_at[n] < 0), (*sorted(fed),), (*made,))
        for names, fed, made in zip(needs, sources, exports, strict=True)
    ]
