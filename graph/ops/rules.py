"""The rules for cost and symbols that several operators share. Each operator names its own."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from shoal.graph.ir import KnownSymbols, Node, Op, Symbol, Symbols, Tensor
from shoal.graph.work import elements


def per_output(op: Op, node: Node) -> int:
    return sum(map(elements, node.outputs))


def per_input(op: Op, node: Node) -> int:
    return sum(map(elements, node.inputs))


def products(output: Tensor, weights: Tensor) -> int:
    """A multiplication and an addition for each weight of each output's row of `weights`."""
    return 2 * elements(output) * elements(weights) // (weights.shape[0] or 1)


def n_log_n(tensor: Tensor, length: int | None) -> int:
    """Of a sort or a fast transform along an axis of this length."""
    return elements(tensor) * math.ceil(math.log2(max(length or elements(tensor), 2)))


def new_symbols(op: Op, node: Node, known: KnownSymbols) -> Symbols:
    return ()


def like_input(op: Op, node: Node, known: KnownSymbols) -> Symbols:
    return known.of(node.inputs[0])


def same_batch(op: Op, node: Node, known: KnownSymbols) -> Symbols:
    return known.of(node.inputs[0])[:1]


def broadcast_inputs(op: Op, node: Node, known: KnownSymbols) -> Symbols:
    return broadcast_symbols(map(known.of, node.inputs))


def broadcast_symbols(shapes: Iterable[Sequence[Symbol]]) -> Symbols:
    columns = (set(column) - {1} for column in zip_longest(*map(reversed, shapes), fillvalue=1))
    return [column.pop() if len(column) == 1 else None for column in columns][::-1]


def without(symbols: Symbols, axes: Sequence[int], keep_dims: bool = True) -> Symbols:
    return [None if a in axes else s for a, s in enumerate(symbols) if keep_dims or a not in axes]
