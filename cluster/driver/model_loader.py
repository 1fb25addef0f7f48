"""Sends one network's graph and weights, or its file, to the actors that need it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple, Self
from uuid import uuid4

from ray.exceptions import RayError

from shoal.backends.backend import ModelFile
from shoal.backends.host.advert import Room
from shoal.backends.host.device import Artifact, Refusals
from shoal.backends.weight_store import weight_store
from shoal.cluster.driver.weight_transfer import Calls, WeightTransfers, answer_to
from shoal.cluster.protocol.payloads import Claim, SerializedGraph
from shoal.cluster.protocol.state import Seat
from shoal.cluster.ray_runtime import object_store
from shoal.graph.ir import Graph
from shoal.graph.serialization import Detached, detached, loads
from shoal.graph.weights import Blob
from shoal.scheduler.plan import Stage
from shoal.scheduler.planning.partition import subgraph

# Of a board's memory. A plug-in is sent a model up to this size to look at, whatever it will run.
SHOWN_SHARE = 0.25


class _Part(NamedTuple):
    """A graph in the object store, and the blobs that it names."""

    reference: Any
    blobs: dict[str, Blob]

    @classmethod
    def of(cls, graph: Detached) -> "_Part":
        return cls(object_store.put(SerializedGraph(graph.data, (*graph.blobs,))), graph.blobs)

    @property
    def sizes(self) -> dict[str, int]:
        return {digest: blob.nbytes for digest, blob in self.blobs.items()}


class GraphUploader:
    """Asks actors for offers on a graph. The keys of what they keep start with `prefix`."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.graph, self._prefix = graph, prefix
        self._detached = detached(graph, weight_store())
        self._whole = cache(partial(_Part.of, self._detached))
        self._transfers = WeightTransfers()

    def ask(self, seat: Seat) -> Calls[Refusals]:
        """Large constants are shown as zeros, but to a plug-in, whose answer may depend on them."""
        whole, advert, key = self._whole(), seat.advert, f"{self._prefix}offer {uuid4().hex}/"
        most = SHOWN_SHARE * advert.room.board if advert and not advert.whole_only else 0
        has_weights = bool(seat.plugin) and 0 < sum(whole.sizes.values()) <= most
        try:
            yield from self._transfers.send(seat, key, whole.blobs if has_weights else {})
            answer = seat.actor.offer.remote(whole.reference, has_weights)
            refusals: Refusals = yield from answer_to(answer)
            return refusals
        finally:
            if has_weights:
                release(seat, key)


class ModelLoader(GraphUploader):
    """Has actors compile its stages too. `file` is called only if a backend needs that."""

    def __init__(
        self,
        graph: Graph,
        prefix: str,
        file: Callable[[], ModelFile],
        artifacts: Mapping[str, Artifact],
    ) -> None:
        super().__init__(graph, prefix)
        self._serials, whole = count(), self._detached
        self._keys: dict[tuple[int, ...], str] = {}
        self._file = cache(lambda: object_store.put(file()))
        self._artifact = cache(lambda backend: object_store.put(artifacts.get(backend)))
        # Cut from the graph of blobs, so that no weights are hashed again.
        stored = cache(lambda: loads(whole.data, whole.blobs, is_trusted=True))
        self._cut = cache(
            lambda nodes: _Part.of(detached(subgraph(stored(), nodes), weight_store()))
        )

    def nested(self, name: str) -> Self:
        """A loader with keys of its own, which shares the objects that this one has put."""
        loader = copy(self)
        loader._prefix, loader._keys = f"{self._prefix}{name}/", {}
        return loader

    def key(self, stage: Stage) -> str:
        return self._keys.setdefault(stage.nodes, f"{self._prefix}{len(self._keys)}/")

    def room(self, seat: Seat) -> Any:
        return seat.actor.room.remote(self._prefix, self._whole().sizes)

    def provide(self, seat: Seat, stage: Stage) -> Calls[Room | None]:
        """Claims a stage's memory, and sends its weights. If it does not fit, gives the room."""
        key, part = self.key(stage), self._part(stage)
        claim = Claim(stage.weights, stage.working, part.sizes)
        room: Room | None = yield from answer_to(seat.actor.claim.remote(self._prefix, key, claim))
        if room is None and (stage.is_checked or not self._takes_file(seat, stage)):
            yield from self._transfers.send(seat, key, part.blobs)
        return room

    def load(self, seat: Seat, stage: Stage) -> Any:
        """After `provide`."""
        key, graph, is_checked = self.key(stage), self._part(stage).reference, stage.is_checked
        if self._takes_file(seat, stage):
            artifact, checked = self._artifact(seat.backend), graph if is_checked else None
            return seat.actor.load_model.remote(key, self._file(), artifact, checked)
        file = self._file() if seat.advert and seat.advert.reads_files else None
        return seat.actor.load.remote(key, graph, stage.seconds, file, is_checked)

    def lacks_code(self, seat: Seat, stage: Stage) -> Any:
        return seat.actor.lacks_code.remote(self._part(stage).reference)

    def read_code(self, seat: Seat, stage: Stage) -> Any:
        return seat.actor.read_code.remote(self._part(stage).reference)

    def new_key(self, kind: str) -> str:
        """For something else that actors keep until it, or the network, is released."""
        return f"{self._prefix}{kind} {next(self._serials)}/"

    def unload(self, seat: Seat, stage: Stage | None = None) -> None:
        """With no stage, all of the network."""
        release(seat, self.key(stage) if stage else self._prefix)

    def _is_whole(self, stage: Stage) -> bool:
        return len(stage.nodes) == len(self.graph.nodes)

    def _part(self, stage: Stage) -> _Part:
        return self._whole() if self._is_whole(stage) else self._cut(stage.nodes)

    def _takes_file(self, seat: Seat, stage: Stage) -> bool:
        return bool(seat.advert and seat.advert.takes_models) and self._is_whole(stage)


def release(seat: Seat, prefix: str) -> None:
    if object_store.is_connected():  # else the program has shut Ray down, which freed it all
        with suppress(RayError):
            seat.actor.release.remote(prefix)
