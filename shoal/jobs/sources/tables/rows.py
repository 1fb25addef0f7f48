"""What the readers of tables have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.graph.errors import InputError
from shoal.jobs.options import CellType
from shoal.jobs.text import plain
from shoal.wording import listing

NAMES_SHOWN = 12


class Columns(NamedTuple):
    """What --column, --id-column and --column-type say."""

    content: str
    id: str | None = None
    type: CellType | None = None

    @property
    def names(self) -> list[str]:
        return [self.content] if self.id is None else [self.content, self.id]


class TableRow(NamedTuple):
    place: str  # such as "line 7"
    cell: Any = None
    id: Any = None
    error: str | None = None  # why the row cannot be read


def matches(titles: Sequence[str], name: str) -> list[int]:
    """The columns of that name; failing those, of that name in another case or spacing."""
    exact = [at for at, title in enumerate(titles) if title == name]
    return exact or [at for at, title in enumerate(titles) if plain(title) == plain(name)]


def find_column(titles: Sequence[str], name: str, path: Path) -> int:
    found = matches(titles, name)
    if not found:
        known = listing([repr(title[:40]) for title in titles if title], NAMES_SHOWN)
        raise InputError(f"{path} has no column {name!r}: it has {known or 'none'}")
    if len(found) > 1:
        raise InputError(f"{path} has {len(found)} columns named {name!r}: rename all but one")
    return found[0]
