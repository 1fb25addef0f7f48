"""Every case, by name."""

from fnmatch import fnmatchcase

from shoal.backends.conformance import (
    attention,
    blockwise,
    chains,
    control,
    detection,
    elementwise,
    movement,
    products,
    recurrent,
    reductions,
    search,
    signal,
    spatial,
    words,
)
from shoal.backends.conformance.case import Case

FAMILIES = (
    *(products, blockwise, attention, elementwise, spatial, reductions, movement, chains),
    *(detection, search, signal, recurrent, control, words),
)


def cases(*patterns: str) -> list[Case]:
    """The cases whose names match a shell pattern, such as "conv/*/int8"; with none, all.

    A name is `operator/example/number_format`.
    """
    return [
        case
        for family in FAMILIES
        for case in family.examples()
        if any(fnmatchcase(case.name, pattern) for pattern in patterns or ["*"])
    ]
