"""What backends offer to do of one graph, and placement by order of preference."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shoal.backends.host.advert import Advert
from shoal.backends.host.device import Refusals
from shoal.graph.errors import InputError, PlacementError
from shoal.graph.ir import Graph
from shoal.graph.ops.custom import unknown_operators
from shoal.graph.shapes.sizes import is_shape_arithmetic

PEER_FOR = {"tflite": "LiteRt", "onnx": "OnnxRuntime"}


@dataclass(frozen=True)
class Offer:
    """One backend's answer for every node of a graph."""

    backend: str
    refusals: Refusals
    whole_only: bool = False  # it takes all of the model or none
    or_whole: bool = False  # it would run the whole model, whatever it says of single nodes
    last_resort: bool = False

    @classmethod
    def of(cls, advert: Advert, refusals: Refusals) -> "Offer":
        or_whole = advert.reads_files and advert.takes_models
        return cls(advert.backend, refusals, advert.whole_only, or_whole, advert.last_resort)

    def refusing(self, nodes: Iterable[int], reason: str) -> "Offer":
        reasons = dict.fromkeys(nodes, reason)
        if self.or_whole and len(reasons) == len(self.refusals):
            return replace(self, refusals=[reason] * len(reasons), or_whole=False)
        if reasons and self.whole_only:
            reasons = dict.fromkeys(range(len(self.refusals)), reason)
        refusals = [old or reasons.get(at) for at, old in enumerate(self.refusals)]
        return replace(self, refusals=refusals)


@dataclass(frozen=True)
class Constraints:
    """What the user demands of single nodes. A node is given by name, or by index in the file."""

    pins: Mapping[str | int, str] = field(default_factory=dict)
    unsupported: Collection[str | int] = ()  # these are left to a last resort, such as CpuRef
    # By backend and nodes, why it does not get them. These hold for a fallback plan.
    excluded: Mapping[tuple[str, tuple[int, ...]], str] = field(default_factory=dict)

    def check(self, graph: Graph) -> None:
        for node in (*self.pins, *self.unsupported):
            _positions(graph, node)

    def applied(self, graph: Graph, offer: Offer) -> Offer:
        if self.unsupported or set(self.pins.values()) - {offer.backend}:
            offer = replace(offer, or_whole=False)
        for node, backend in self.pins.items():
            if backend != offer.backend:
                offer = offer.refusing(_positions(graph, node), f"pinned to {backend}")
        if self.unsupported and not offer.last_resort:
            forced = [at for node in self.unsupported for at in _positions(graph, node)]
            offer = offer.refusing(forced, "forced to count as unsupported")
        for (backend, nodes), reason in self.excluded.items():
            if backend == offer.backend:
                offer = offer.refusing(nodes, reason)
        return offer


class Candidate(NamedTuple):
    """An actor that could take part, and what it offers to do of the graph."""

    actor: str
    advert: Advert
    offer: Offer

    @property
    def resource(self) -> str:
        """What it keeps busy. All of a board's CPU backends share the same cores."""
        return f"{self.advert.board}/cpu" if self.advert.device_type == "cpu" else self.actor


def resolve_whole_offers(offers: Sequence[Offer], first: str | None) -> list[Offer]:
    """A backend that takes parts or the whole gets the whole if it is `first`, or if it must."""
    answers = zip(*(offer.refusals for offer in offers), strict=True)
    must = any(offer.or_whole for offer in offers) and any(map(all, answers))
    return [
        Offer(offer.backend, [None] * len(offer.refusals), whole_only=True)
        if offer.or_whole and (must or offer.backend == first)
        else offer
        for offer in offers
    ]


def first_takers(graph: Graph, offers: Sequence[Offer]) -> list[list[str]]:
    """Who may have each node. Shape arithmetic may go wherever it cuts nothing."""
    usable = [offer for offer in offers if not (offer.whole_only and any(offer.refusals))]
    # One that takes only whole models is skipped if a backend before it takes any part.
    for at, offer in enumerate(usable):
        if offer.whole_only and not any(None in other.refusals for other in usable[:at]):
            return [[offer.backend]] * len(graph.nodes)
    in_parts = [offer for offer in usable if not offer.whole_only]
    takers = [
        [offer.backend for offer in in_parts if not offer.refusals[at]]
        for at in range(len(graph.nodes))
    ]
    if not all(takers):
        return [[offer.backend for offer in usable if offer.whole_only][:1]] * len(graph.nodes)
    return [
        names if is_shape_arithmetic(node) else names[:1]
        for node, names in zip(graph.nodes, takers, strict=True)
    ]


def placement_error(graph: Graph, offers: Sequence[Offer]) -> PlacementError | None:
    """One message for all the nodes that no backend takes, by operator and reasons."""
    unplaced: dict[tuple[str, str], list[str]] = defaultdict(list)
    operators: dict[int, str] = {}
    formats: set[str] = set()
    for at, node in enumerate(graph.nodes):
        if all(offer.refusals[at] for offer in offers):
            reasons = dict.fromkeys(f"{offer.backend}: {offer.refusals[at]}" for offer in offers)
            why = "; ".join(reasons) or "there is no backend"
            unplaced[node.op.kind, why].append(node.name)
            operators |= dict.fromkeys(node.origins, why)
            formats.update(unknown.format for unknown in unknown_operators(node))
    problems = [
        f"{kind} (node {first!r}{f' and {len(rest)} more' if rest else ''}) [{reasons}]"
        for (kind, reasons), (first, *rest) in unplaced.items()
    ]
    if not problems:
        return None
    untried = {PEER_FOR.get(format) for format in formats} - {None, *(o.backend for o in offers)}
    hints = "".join(f"; naming {peer} among the backends may help" for peer in untried)
    return PlacementError(f"no backend takes {', '.join(problems)}{hints}", operators)


def _positions(graph: Graph, wanted: str | int) -> list[int]:
    found = [at for at, node in enumerate(graph.nodes) if wanted in (node.name, *node.origins)]
    if not found:
        raise InputError(f"the model has no node {wanted!r}")
    return found
