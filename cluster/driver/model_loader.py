"""Sends one network's graph, or its file, to the actors that need it."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from functools import cache, cached_property
from itertools import count
from typing import Any, Self

from ray.exceptions import RayError

from shoal.backends.backend import ModelFile
from shoal.backends.host.device import Artifact
from shoal.cluster.protocol.payloads import SerializedGraph
from shoal.cluster.protocol.state import Seat
from shoal.cluster.ray_runtime import object_store
from shoal.graph.ir import Graph
from shoal.scheduler.plan import Stage
from shoal.scheduler.planning.partition import subgraph

WHOLE_SHARE = (
    0.5  # of a board's memory for weights: a larger model goes there only in the parts that it runs
)


class GraphUploader:
    """Asks actors for offers on a graph. It is put once, and Ray copies it once to each board."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._weights = graph.weight_bytes

    def offer(self, seat: Seat) -> Any:
        return seat.actor.offer.remote(self._whole if self._takes_whole(seat) else self._outline)

    def _takes_whole(self, seat: Seat) -> bool:
        if seat.advert is None or seat.advert.whole_only:
            return False
        memory = seat.advert.board_memory
        return memory is None or self._weights <= WHOLE_SHARE * memory

    @cached_property
    def _whole(self) -> Any:
        return object_store.put(SerializedGraph.whole(self.graph))

    @cached_property
    def _outline(self) -> Any:
        return object_store.put(SerializedGraph.outline(self.graph))


class ModelLoader(GraphUploader):
    """Has actors compile its stages too. The keys of their programs start with `prefix`."""

    def __init__(
        self, graph: Graph, prefix: str, file: ModelFile, artifacts: Mapping[str, Artifact]
    ) -> None:
        super().__init__(graph)
        self._prefix, self._serials = prefix, count()
        self._keys: dict[tuple[int, ...], str] = {}
        self._file = cache(lambda: object_store.put(file))
        self._artifact = cache(lambda backend: object_store.put(artifacts.get(backend)))
        self._part = cache(
            lambda nodes: object_store.put(SerializedGraph.whole(subgraph(graph, nodes)))
        )

    def nested(self, name: str) -> Self:
        """A loader with keys of its own, which shares the objects that this one has put."""
        loader = copy(self)
        loader._prefix, loader._keys = f"{self._prefix}{name}/", {}
        return loader

    def key(self, stage: Stage) -> str:
        return self._keys.setdefault(stage.nodes, f"{self._prefix}{len(self._keys)}/")

    def load(self, seat: Seat, stage: Stage) -> Any:
        key, nodes, is_checked = self.key(stage), stage.nodes, stage.is_checked
        if seat.advert and seat.advert.takes_models and len(nodes) == len(self.graph.nodes):
            artifact, graph = self._artifact(seat.backend), self._whole if is_checked else None
            return seat.actor.load_model.remote(key, self._file(), artifact, graph)
        file = self._file() if seat.advert and seat.advert.reads_files else None
        source = self._source(seat, nodes)
        return seat.actor.load.remote(key, *source, stage.seconds, file, is_checked)

    def lacks_code(self, seat: Seat, stage: Stage) -> Any:
        return seat.actor.lacks_code.remote(*self._source(seat, stage.nodes))

    def read_code(self, seat: Seat, stage: Stage) -> Any:
        return seat.actor.read_code.remote(*self._source(seat, stage.nodes))

    def new_key(self, kind: str) -> str:
        """For something else that actors keep until it, or the network, is released."""
        return f"{self._prefix}{kind} {next(self._serials)}/"

    def unload(self, seat: Seat, stage: Stage | None = None) -> None:
        """With no stage, all of the network."""
        release(seat, self.key(stage) if stage else self._prefix)

    def _source(self, seat: Seat, nodes: tuple[int, ...]) -> tuple[Any, tuple[int, ...] | None]:
        return (self._whole, nodes) if self._takes_whole(seat) else (self._part(nodes), None)


def release(seat: Seat, prefix: str) -> None:
    if object_store.is_connected():  # else the program has shut Ray down, which freed it all
        with suppress(RayError):
            seat.actor.release.remote(prefix)
