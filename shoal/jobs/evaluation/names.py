"""Finds the item that a table's cell names, and never one in another folder."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from operator import eq
from pathlib import Path

from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.sources.items import Id
from shoal.jobs.text import normalized

Parts = tuple[str, ...]

ABSOLUTE = re.compile(r"/|~|\w+:/")  # a drive and a URL too


class ItemIndex:
    """A cell is an id, or a shorter or longer path to the same file, with or without extension."""

    def __init__(self, ids: Sequence[Id], inputs: Inputs, folder: Path) -> None:
        """`folder` holds the table."""
        self.elsewhere: str | None = None  # a cell that has an item's name, but not its folder
        self._ids, self._inputs, self._folder = ids, inputs, folder
        self._exact = {_parts(str(id)): position for position, id in enumerate(ids)}
        self._by_tail: dict[Parts, list[int]] = defaultdict(list)
        self._by_stem: dict[Parts, list[int]] = defaultdict(list)
        for parts, position in self._exact.items():
            self._by_stem[_stem(parts)].append(position)
            for tail in {*_tails(parts)[1:], *_tails(_stem(parts))[1:]}:
                self._by_tail[tail].append(position)

    def find(self, cells: Sequence[str]) -> list[int | None]:
        """The position of each cell's item."""
        names = list(map(_parts, cells))
        found = [self._exact.get(name) for name in names]
        # Once a table spells out a folder, a name without it stands for a file above that folder.
        has_folders = any(len(n) > 1 and at is not None for n, at in zip(names, found, strict=True))
        moved: dict[Parts, dict[int, int]] = defaultdict(dict)
        for row, (cell, name) in enumerate(zip(cells, names, strict=True)):
            if found[row] is not None or (position := self._candidate(name)) is None:
                continue
            id = str(self._ids[position])
            if has_folders and len(name) < len(_parts(id)):
                continue
            if (root := self._root(normalized(cell), id)) is None:
                self.elsewhere = self.elsewhere or cell
            elif root:
                moved[root][row] = position
            else:
                found[row] = position
        if len(moved) == 1:  # of several roots, none is known to be the job's
            for row, position in moved.popitem()[1].items():
                found[row] = position
        return found

    def _candidate(self, name: Parts) -> int | None:
        """The one item whose id has the longest ending in common with `name`."""
        for tail in _tails(name):
            if tail in self._exact:
                return self._exact[tail]
            if positions := self._by_stem.get(tail) or self._by_tail.get(tail):
                return positions[0] if len(positions) == 1 else None
        return None

    def _root(self, cell: str, id: str) -> Parts | None:
        """Empty if the cell is a path to the item, and None if it leads elsewhere. For a path from
        another machine, the folders above those that it shares with the item."""
        file, mark, number = (id, "", "") if id in self._inputs.paths else id.rpartition("#")
        if (path := self._inputs.paths.get(file)) is None:
            return None
        if there := [p for p in (self._folder / cell, Path(cell)) if os.path.isfile(p)]:  # noqa: PTH113
            if os.path.realpath(path) in map(os.path.realpath, there):
                return ()
            if "/" in cell or "/" in id:
                return None
        full = Path(os.path.abspath(path))  # noqa: PTH100 - links stay as they were typed
        name, own = _parts(cell), _parts(f"{full}{mark}{number}")
        shared = max(_shared(name, own), _shared(name, _stem(own)))
        if shared == len(name) or name in _tails(_parts(id)):
            return ()
        origins = self._inputs.origins
        depth = next((up for up, folder in enumerate(full.parents) if folder in origins), 0)
        is_foreign = ABSOLUTE.match(cell) and name[:2] != own[:2]
        return name[:-shared] if is_foreign and shared >= depth + 2 else None


def _parts(path: str) -> Parts:
    return tuple(part for part in normalized(path).split("/") if part not in ("", "."))


def _tails(parts: Parts) -> list[Parts]:
    return [parts[start:] for start in range(len(parts))]


def _stem(parts: Parts) -> Parts:
    return (*parts[:-1], *(name.rpartition(".")[0] or name for name in parts[-1:]))


def _shared(a: Parts, b: Parts) -> int:
    """How many of their last parts are the same."""
    return sum(map(eq, _tails(a)[::-1], _tails(b)[::-1]))
