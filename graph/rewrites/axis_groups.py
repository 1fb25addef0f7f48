"""Finds which axes a reshape joins or splits."""

from collections.abc import Sequence

from shoal.graph.ir import Symbol

Group = tuple[list[int], list[int]]  # old axes, and the new ones that hold the same elements
_Axes = list[tuple[int, Symbol]]


def axis_groups(old: Sequence[Symbol], new: Sequence[Symbol]) -> list[Group] | None:
    """The smallest groups that can be told apart, in any order. Axes of size 1 are in none."""
    if 0 in old or 0 in new:
        return None
    left, right = ([(axis, size) for axis, size in enumerate(s) if size != 1] for s in (old, new))
    groups = []
    for _ in "front", "back":
        while counts := _first_group(left, right):
            groups.append((_axes(left[: counts[0]]), _axes(right[: counts[1]])))
            left, right = left[counts[0] :], right[counts[1] :]
        left, right = left[::-1], right[::-1]
    if left and right:  # dynamic sizes, which must match since all else does
        return [*groups, (_axes(left), _axes(right))]
    return None if left or right else groups


def _first_group(old: _Axes, new: _Axes) -> tuple[int, int] | None:
    """How many leading axes of each side have one product."""
    if old and new and old[0][1] == new[0][1]:
        return 1, 1
    sides, counts, products = (old, new), [0, 0], [1, 1]
    while products[0] != products[1] or not counts[0]:
        side = int(products[0] > products[1])
        size = sides[side][counts[side]][1] if counts[side] < len(sides[side]) else None
        if not isinstance(size, int):
            return None
        products[side] *= size
        counts[side] += 1
    return counts[0], counts[1]


def _axes(axes: _Axes) -> list[int]:
    return sorted(axis for axis, _ in axes)
