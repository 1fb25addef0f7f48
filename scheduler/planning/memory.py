"""Estimates the memory that a stage needs, and says whether stages fit."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

from shoal.backends.host.advert import Advert
from shoal.graph.errors import PlacementError
from shoal.graph.ir import Graph, Node
from shoal.graph.ops.dynamic import DequantizeWeights

BATCHES = 3  # of a lane, on one board at once: one arrives, one runs and one leaves
# For the other threads' items. Past this, items are so large that few of them run side by side.
MOST_SIDE_BY_SIDE = 256 << 20


class NoRoom(PlacementError):
    """Backends take all the nodes, and memory alone is lacking."""


class MemoryModel:
    """Of one graph. A dynamic axis counts as 1, so that no network is refused on a guess."""

    def __init__(self, graph: Graph, batch_bytes: int) -> None:
        self.constants = [_constants(node) for node in graph.nodes]
        self._live = _live_bytes(graph)
        self._in_flight = BATCHES * batch_bytes
        nodes = range(len(graph.nodes))
        self._all_weights, self._most_live = self.weights(nodes), self.live(nodes)

    def weights(self, nodes: Iterable[int]) -> int:
        return sum({name: n for at in nodes for name, n in self.constants[at].items()}.values())

    def live(self, nodes: Iterable[int]) -> int:
        """The most that one item's tensors take at once."""
        return max((self._live[at] for at in nodes), default=0)

    def working(self, live: int, advert: Advert) -> int:
        """Working memory, and batches in flight."""
        return live + min((advert.threads - 1) * live, MOST_SIDE_BY_SIDE) + self._in_flight

    def shortage(self, advert: Advert) -> str | None:
        """Why it cannot hold the whole graph, if so."""
        if (room := self._room(advert)) >= self._all_weights:
            return None
        return f"it has room for {_mb(max(room, 0))} of the {_mb(self._all_weights)} of weights"

    def no_room(self, adverts: Sequence[Advert]) -> NoRoom:
        rooms: dict[str, float] = {}
        for advert in adverts:
            rooms[advert.board] = max(rooms.get(advert.board, -math.inf), self._room(advert))
        each = ", ".join(f"{_mb(max(room, 0))} on {board}" for board, room in sorted(rooms.items()))
        usable = sum(room for room in rooms.values() if room > 0) or max(rooms.values(), default=0)
        lacking = self._all_weights - usable
        why = (
            f"{_mb(lacking)} more is needed"
            if lacking > 0
            else "no cut between its nodes fits that"
        )
        working = min((self.working(self._most_live, advert) for advert in adverts), default=0)
        return NoRoom(
            f"the model's {_mb(self._all_weights)} of weights do not fit the memory of the boards: "
            f"beside {_mb(working)} to work in, there is room for {each}; {why}"
        )

    def _room(self, advert: Advert) -> float:
        """For weights."""
        return advert.room.spare(0, 0, self.working(self._most_live, advert))


class Usage:
    """What one network's stages take of their actors and boards."""

    def __init__(self) -> None:
        self._weights: Counter[str] = Counter()  # by actor and by board, as is `_working`
        self._working: Counter[str] = Counter()

    def __contains__(self, actor: str) -> bool:
        return actor in self._weights

    def fits(self, actor: str, advert: Advert, weights: int = 0, working: int = 0) -> bool:
        """Whether there is room for this much more. An actor's stages share its working memory."""
        working = self._working[advert.board] + max(working - self._working[actor], 0)
        on_device, on_board = (self._weights[name] + weights for name in (actor, advert.board))
        return advert.room.spare(on_device, on_board, working) >= 0

    def add(self, actor: str, board: str, weights: int, working: int) -> None:
        self._weights.update({actor: weights, board: weights})
        self._working.update(dict.fromkeys((actor, board), max(working - self._working[actor], 0)))


def _constants(node: Node) -> dict[str, int]:
    """Their bytes, by name."""
    own = {t.name: t.value.nbytes for t in node.inputs if t.value is not None}
    return own | {f"{node.name} {name}": g.weight_bytes for name, g in node.op.graphs.items()}


def _live_bytes(graph: Graph) -> list[int]:
    """For each node, of the computed tensors that exist while it runs."""
    last_read = {t.name: at for at, node in enumerate(graph.nodes) for t in node.inputs}
    changes = [0] * (len(graph.nodes) + 1)
    for at, node in enumerate(graph.nodes):
        for tensor in () if isinstance(node.op, DequantizeWeights) else node.outputs:
            changes[at] += tensor.least_bytes
            changes[last_read.get(tensor.name, at) + 1] -= tensor.least_bytes
    return list(accumulate(changes[:-1]))


def _mb(nbytes: float) -> str:
    return f"{nbytes / 1e6:,.1f} MB"
