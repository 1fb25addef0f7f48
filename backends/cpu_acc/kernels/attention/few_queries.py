"""Attention for one query at a time, which reads keys and values where they lie."""

import math
from functools import reduce

from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.lanes import across_lanes, lane_sums, lanes_below
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import F32, Index, Value, least
from shoal.backends.cpu_acc.kernels.attention.head import LOWEST, Head


def attend(head: Head, first: Index, end: Index) -> None:
    kernel = head.kernel
    scores = kernel.scratch(head.keys + kernel.target.lanes, F32)
    for query in kernel.range(first, end):
        top = _score(head, query, scores)
        _mix(head, query, scores, head.inverse(_exponentiate(head, scores, top)))


def _score(head: Head, query: Index, scores: Pointer) -> Value:
    """Returns the largest. Lanes run along the depth, and then along the keys."""
    kernel, lanes, keys = head.kernel, head.kernel.target.lanes, head.kernel.index(head.keys)
    columns = range(0, head.depth, lanes)
    q = [_load(head.q.at(query), at, head.depth, lanes) * head.scale for at in columns]

    def products(key: Index) -> Value:
        k = (_load(head.k.at(key), at, head.depth, lanes) for at in columns)
        (a, b), *rest = zip(q, k, strict=True)
        return reduce(lambda total, pair: pair[0].fma(pair[1], total), rest, a * b)

    top = Variable(kernel.number(LOWEST, F32, lanes))
    for key in kernel.range(0, keys, lanes):
        sums = lane_sums([products(least(key + lane, keys - 1)) for lane in range(lanes)])
        masks = [mask.load_before(query, key, keys, lanes) for mask in head.masks]
        own = lanes_below(keys - key, lanes).select(head.masked(sums, masks), -math.inf)
        (scores + key).store(own)
        top.value = top.value.at_least(own)
    return across_lanes(top.value, Value.at_least)


def _exponentiate(head: Head, scores: Pointer, top: Value) -> Value:
    """In place. Returns the total."""
    total = Variable(top.like(0))
    for key in head.kernel.range(0, head.keys, top.lanes):
        power = head.power((scores + key).load(top.lanes) - top)
        (scores + key).store(head.weight(power))
        total.value += power
    return across_lanes(total.value, Value.__add__)


def _mix(head: Head, query: Index, weights: Pointer, inverse: Value) -> None:
    kernel, lanes = head.kernel, inverse.lanes
    for column, width in kernel.spans(head.width, kernel.target.registers // 2 * lanes):
        sums = {at: Variable(inverse.like(0)) for at in range(0, width, lanes)}
        for key in kernel.range(0, head.keys):
            weight, row = (weights + key).load(), head.v.at(key, column)
            for at, total in sums.items():
                total.value = _load(row, at, width, lanes).fma(weight, total.value)
        for at, total in sums.items():
            place = head.y.at(query, column + at)
            place.store((total.value * inverse).to(place.dtype), min(lanes, width - at))


def _load(row: Pointer, column: int, length: int, lanes: int) -> Value:
    return (row + column).load(min(lanes, length - column), lanes).to(F32)
