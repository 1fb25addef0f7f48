"""The names of a model's classes."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from shoal.graph.errors import InputError
from shoal.jobs.postprocess.label_files import Numbered, parse_labels
from shoal.jobs.text import read_text
from shoal.wording import Notify, count, listing

Labels = tuple[str | None, ...]  # one for each class; None where it has no name

# ImageNet models often put a background class before the data set's own thousand.
WITH_BACKGROUND = 1001
PLACEHOLDERS = ("???", "background", "bg", "dummy")
MAX_CLASSES = 1_000_000


def read_labels(path: Path, classes: int | None, notify: Notify) -> Labels:
    """`classes` is None where the model does not say how many it has."""
    text = read_text(path)
    try:
        found = parse_labels(text, classes, lambda line: notify(f"{path}: {line}"))
        names = _by_index(found, classes) if isinstance(found, Numbered) else found
    except InputError as error:
        raise InputError(f"{path} {error}") from error
    return fit_labels(names, classes, str(path), notify)


def _by_index(found: Numbered, classes: int | None) -> list[str | None]:
    """Indices may come in any order, and may skip classes, as COCO's do."""
    names: dict[int, str] = {}
    for index, name in found.pairs:
        if names.setdefault(index, name) != name:
            raise InputError(f"names class {index} twice: {names[index]!r} and {name!r}")
    limit, last = classes or MAX_CLASSES, max(names, default=-1)
    if last >= limit + _is_placeholder(names.get(0)):
        raise InputError(
            f"names class {last}, but the model's {limit:,} count from 0: renumber the labels, or "
            "give the names in the model's order as a JSON list"
        )
    return [names.get(index) or None for index in range(last + 1)]


def _is_placeholder(name: str | None) -> bool:
    return name is not None and name.strip("_").casefold() in PLACEHOLDERS


def fit_labels(
    names: Sequence[str | None], classes: int | None, origin: str, notify: Notify
) -> Labels:
    if len(names) + 1 == classes == WITH_BACKGROUND and not _is_placeholder(names[0]):
        notify(f"{origin} has 1,000 labels for 1,001 classes: shifted by one, with 0 as background")
        return ("background", *names)
    if classes and len(names) == classes + 1 and _is_placeholder(names[0]):
        notify(f"{origin} starts with {names[0]!r}, which the model does not count: left out")
        return tuple(names[1:])
    if classes not in (None, len(names)):
        raise InputError(
            f"{origin} has {count(len(names), 'label')}, but the model has {classes:,} classes"
        )
    return tuple(names)


def label_of(labels: Labels, index: int) -> str | None:
    return labels[index] if 0 <= index < len(labels) else None


def choose_classes(given: str | int | Sequence[str | int], labels: Labels) -> tuple[int, ...]:
    """The classes that --classes names: by label, in any case, or else by number."""
    by_name: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        if label:
            by_name.setdefault(label.strip().casefold(), []).append(index)
    if isinstance(given, str):  # a label may itself hold a comma
        given = [given] if given.strip().casefold() in by_name else given.split(",")
    chosen: set[int] = set()
    for entry in given if isinstance(given, Sequence) else [given]:
        name = str(entry).strip().casefold()
        if name in by_name and not isinstance(entry, Integral):
            chosen.update(by_name[name])
        elif name.isdecimal() and int(name) < (len(labels) or MAX_CLASSES):
            chosen.add(int(name))
        else:
            known = listing(list(by_name)) or "numbers, as no --labels name them"
            raise InputError(
                f"--classes: the model has no class {entry!r}; its classes are {known}"
            )
    return tuple(sorted(chosen))
