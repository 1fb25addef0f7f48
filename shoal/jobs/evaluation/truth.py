"""Scores a classifier against a table of true classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shoal.graph.errors import InputError
from shoal.jobs.evaluation.table import NUMBER, TruthTable
from shoal.jobs.postprocess.labels import WITH_BACKGROUND, Labels
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.text import plain
from shoal.wording import Notify

GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

Ranking = Sequence[int] | None  # an item's best five classes; None if it failed


@dataclass(frozen=True)
class Accuracy:
    """Counts of items. The shares are of those `scored`: neither failed nor unmatched."""

    scored: int
    top_1_hits: int
    top_5_hits: int
    failed: int
    unmatched: int  # items that the table gives no class for
    unused: int  # rows of the table that name no item

    @property
    def top_1(self) -> float:
        return self.top_1_hits / max(self.scored, 1)

    @property
    def top_5(self) -> float:
        return self.top_5_hits / max(self.scored, 1)


class Truth:
    def __init__(self, path: Path, inputs: Inputs, labels: Labels, notify: Notify) -> None:
        self._path = path
        self._notify = notify
        self._class_count = len(labels)
        self._by_name = _classes_by_name(labels)
        table = TruthTable(path, inputs, notify)
        self._unused = table.unused
        self._classes, self._numbered = self._choose_column(table)

    def score(self, rankings: Iterable[Ranking]) -> Accuracy:
        """`rankings` follow the inputs, and may stop short of them."""
        shifts = (0, 1) if self._numbered and self._class_count == WITH_BACKGROUND else (0,)
        tally: Counter[str] = Counter()
        top_1, top_5 = [0, 0], [0, 0]
        for position, ranking in enumerate(rankings):
            classes = self._classes.get(position)
            tally["failed" if ranking is None else "scored" if classes else "unmatched"] += 1
            if ranking and classes:
                for shift in shifts:
                    hits = [index - shift in classes for index in ranking]
                    top_1[shift] += hits[0]
                    top_5[shift] += any(hits)
        # Numbers cannot say whether they count the background, but the wrong reading scores
        # next to nothing.
        shift = max(shifts, key=top_1.__getitem__)
        if shift:
            self._notify(
                f"{self._path} does not count the model's background class: shifted by one "
                f"({top_1[1]:,} right that way, {top_1[0]:,} as written)"
            )
        failed, unmatched = tally["failed"], tally["unmatched"]
        return Accuracy(
            tally["scored"], top_1[shift], top_5[shift], failed, unmatched, self._unused
        )

    def _choose_column(self, table: TruthTable) -> tuple[dict[int, frozenset[int]], bool]:
        """The classes of each item that has some, and whether they were given as numbers."""
        readings, errors = {}, []
        for column in table.class_columns:
            try:
                if classes := self._read_column(table, column):
                    readings[column] = classes
            except InputError as error:
                errors.append(error)
        if not readings:
            raise errors[0] if errors else InputError(f"{self._path} has no column of classes")
        (column, classes), *others = readings.items()
        for other, rival in others:
            if rival != classes:
                raise InputError(
                    f"{self._path} is ambiguous: the true class could be in {table.title(column)} "
                    f"or {table.title(other)}; head just one of them 'label'"
                )
        cells = (row.cell(column) for _, row in table.matches)
        return classes, all(NUMBER.fullmatch(cell) for cell in cells if cell)

    def _read_column(self, table: TruthTable, column: int) -> dict[int, frozenset[int]]:
        filled = [(position, row) for position, row in table.matches if row.cell(column)]
        all_names = all(plain(row.cell(column)) in self._by_name for _, row in filled)
        classes: dict[int, frozenset[int]] = {}
        lines: dict[int, int] = {}
        for position, row in filled:
            found = self._parse(row.cell(column), all_names, f"{self._path} line {row.line}")
            lines.setdefault(position, row.line)
            if classes.setdefault(position, found) != found:
                raise InputError(
                    f"{self._path} is ambiguous: lines {lines[position]} and {row.line} give one "
                    "item two classes"
                )
        return classes

    def _parse(self, cell: str, is_name: bool, where: str) -> frozenset[int]:
        if is_name or not NUMBER.fullmatch(cell):
            if classes := self._by_name.get(plain(cell)):
                return classes
            hint = "one of the labels" if self._by_name else "a name (names need --labels)"
            raise InputError(f"{where}: {cell!r} is neither a class number nor {hint}")
        value = float(cell.replace(",", "."))
        if GROUPED.fullmatch(cell) and (grouped := round(value * 1000)) < self._class_count:
            raise InputError(f"{where}: {cell!r} could be {value:g} or {grouped}; use digits only")
        if value >= self._class_count or not value.is_integer():
            raise InputError(
                f"{where}: no class {cell}; the model's {self._class_count:,} count from 0"
            )
        return frozenset([int(value)])


def _classes_by_name(labels: Labels) -> dict[str, frozenset[int]]:
    """A label such as "tench, Tinca tinca" answers to each of its parts too."""
    whole: dict[str, set[int]] = defaultdict(set)
    parts: dict[str, set[int]] = defaultdict(set)
    for index, label in enumerate(labels):
        if label:
            whole[plain(label)].add(index)
            for part in label.split(","):
                parts[plain(part)].add(index)
    return {name: frozenset(indices) for name, indices in (parts | whole).items()}
