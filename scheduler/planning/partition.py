"""Cuts a graph into subgraphs that can run one after another."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from shoal.graph.ir import Graph

Owner = TypeVar("Owner")


class Part(NamedTuple, Generic[Owner]):
    owner: Owner
    nodes: tuple[int, ...]  # positions in the graph, ascending


class Partitioner:
    """Groups nodes by owner into few parts, each of which needs only the parts before it."""

    def __init__(self, graph: Graph) -> None:
        made_by = {t.name: at for at, node in enumerate(graph.nodes) for t in node.outputs}
        self._feeders = [
            {made_by[t.name] for t in node.inputs if t.name in made_by} for node in graph.nodes
        ]
        self._readers: list[list[int]] = [[] for _ in graph.nodes]
        for reader, feeders in enumerate(self._feeders):
            for feeder in feeders:
                self._readers[feeder].append(reader)

    @property
    def edges(self) -> list[tuple[int, int]]:
        """Each node with each of its readers."""
        return [(node, reader) for node, readers in enumerate(self._readers) for reader in readers]

    def parts(self, owners: Sequence[Sequence[Owner]]) -> list[Part[Owner]]:
        """`owners` lists who may have each node: the first of them whose part is open gets it."""
        sources = (choice for choice, fed in zip(owners, self._feeders, strict=True) if not fed)
        openers = dict.fromkeys(owner for choice in sources for owner in choice)
        tries = (self._merged(self._grown(owners, opener)) for opener in openers)
        return min(tries, key=len, default=[])

    def _grown(self, owners: Sequence[Sequence[Owner]], owner: Owner) -> list[Part[Owner]]:
        """Each part takes every node that it can; the earliest node left opens the next."""
        waiting = [len(feeders) for feeders in self._feeders]
        taken = [False] * len(waiting)
        ready: dict[Owner, list[int]] = defaultdict(list)
        frontier: list[tuple[bool, int]] = []  # a node that has a choice opens a part only last

        def release(node: int) -> None:
            heapq.heappush(frontier, (len(owners[node]) > 1, node))
            for candidate in owners[node]:
                ready[candidate].append(node)

        for node, count in enumerate(waiting):
            if not count:
                release(node)
        parts = []
        while frontier:
            nodes = []
            while ready[owner]:
                if taken[node := ready[owner].pop()]:
                    continue
                taken[node] = True
                nodes.append(node)
                for reader in self._readers[node]:
                    waiting[reader] -= 1
                    if not waiting[reader]:
                        release(reader)
            parts.append(Part(owner, tuple(nodes)))
            while frontier and taken[frontier[0][1]]:
                heapq.heappop(frontier)
            if frontier:
                owner = owners[frontier[0][1]][0]
        return parts

    def _merged(self, parts: Sequence[Part[Owner]]) -> list[Part[Owner]]:
        """A part joins its owner's next one if nothing between them needs it."""
        groups: dict[int, list[int]] = {}
        latest: dict[Owner, int] = {}
        position = {node: at for at, part in enumerate(parts) for node in part.nodes}
        for at, (owner, nodes) in enumerate(parts):
            groups[at] = list(nodes)
            before = latest.get(owner)
            if before is not None and not any(
                before < position[reader] < at for reader in self._readers_of(groups[before])
            ):
                position.update(dict.fromkeys(groups[before], at))
                groups[at] += groups.pop(before)
            latest[owner] = at
        return [Part(parts[at].owner, tuple(sorted(nodes))) for at, nodes in groups.items()]

    def _readers_of(self, nodes: Collection[int]) -> set[int]:
        return {reader for node in nodes for reader in self._readers[node]}


def subgraph(graph: Graph, nodes: Sequence[int]) -> Graph:
    """The nodes at these positions. All of them are the graph itself, with its order of outputs."""
    if len(nodes) == len(graph.nodes):
        return graph
    return graph.subgraph(graph.nodes[at] for at in nodes)
