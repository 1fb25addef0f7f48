"""Shares devices among lanes: the linear programme behind a plan."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-9


class RateAllocation(NamedTuple):
    rates: list[float]  # items each second, for each lane
    prices: dict[str, float]  # the items that one more second of each resource would yield


def allocate(loads: Sequence[Mapping[str, float]]) -> RateAllocation:
    """The highest total rate at which no resource is busy for more than a second each second.

    This is the simplex method with Bland's rule. The problem has a row for each device of a small
    group, and SciPy would be Shoal's largest dependency.
    """
    resources = list(dict.fromkeys(resource for lane in loads for resource in lane))
    rows, lanes = len(resources), len(loads)
    usage = np.array([[lane.get(resource, 0.0) for lane in loads] for resource in resources])
    unit = usage.max(axis=0).min()  # of time, so that the tolerance is relative
    table = np.block(
        [
            [usage / unit, np.eye(rows), np.ones((rows, 1))],
            [-np.ones((1, lanes)), np.zeros((1, rows + 1))],
        ]
    )
    basis = list(range(lanes, lanes + rows))
    while (gainful := np.flatnonzero(table[-1, :-1] < -TOLERANCE)).size:
        column = int(gainful[0])
        limiting = (row for row in range(rows) if table[row, column] > TOLERANCE)
        row = min(limiting, key=lambda at: (table[at, -1] / table[at, column], basis[at]))
        pivot = table[row] / table[row, column]
        table -= np.outer(table[:, column], pivot)
        table[row], basis[row] = pivot, column
    rates = dict(zip(basis, (table[:-1, -1] / unit).tolist(), strict=True))
    prices = dict(zip(resources, (table[-1, lanes:-1] / unit).tolist(), strict=True))
    return RateAllocation([rates.get(lane, 0.0) for lane in range(lanes)], prices)
