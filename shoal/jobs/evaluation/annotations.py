"""Reads a file of COCO annotations, and names what is wrong with one that it cannot use."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shoal.graph.errors import InputError
from shoal.jobs.text import read_text

Key = int | float | str  # pandas writes whole numbers with a point


class Annotation(NamedTuple):
    image: Key
    category: Key
    bbox: list[float]  # left, top, width, height
    is_crowd: bool


class Annotations:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._data = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path} is not JSON, as the COCO annotations that score a detector are: "
                f"{error.msg} (line {error.lineno})"
            ) from error
        self.images = self._by_id("images", "file_name")
        self.categories = self._by_id("categories", "name")
        self.boxes = [self._box(place, entry) for place, entry in self._entries("annotations")]

    def _entries(self, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        entries = self._data.get(name) if isinstance(self._data, dict) else None
        if not isinstance(entries, list):
            raise InputError(f'{self._path} is not COCO annotations: it has no list of "{name}"')
        for at, entry in enumerate(entries):
            place = f"{self._path}: {name}[{at}]"
            if not isinstance(entry, dict):
                raise InputError(f"{place} is not an object")
            yield place, entry

    def _by_id(self, name: str, text: str) -> dict[Key, dict[str, Any]]:
        found: dict[Key, dict[str, Any]] = {}
        for place, entry in self._entries(name):
            if not isinstance(entry.get("id"), Key) or not isinstance(entry.get(text), str):
                raise InputError(f'{place} needs an "id" and a "{text}"')
            if found.setdefault(entry["id"], entry) is not entry:
                raise InputError(f"{place} repeats the id {entry['id']!r}")
        return found

    def _box(self, place: str, entry: dict[str, Any]) -> Annotation:
        for key, known in (("image_id", self.images), ("category_id", self.categories)):
            if not isinstance(entry.get(key), Key) or entry[key] not in known:
                raise InputError(f"{place} has the {key} {entry.get(key)!r}, which is not listed")
        bbox, is_crowd = entry.get("bbox"), entry.get("iscrowd") or 0
        if not _is_box(bbox):
            raise InputError(f"{place} needs a bbox of left, top, width and height, not {bbox!r}")
        if is_crowd not in (0, 1):
            raise InputError(f"{place} needs an iscrowd of 0 or 1, not {is_crowd!r}")
        return Annotation(entry["image_id"], entry["category_id"], entry["bbox"], bool(is_crowd))


def _is_box(bbox: Any) -> bool:
    if not (isinstance(bbox, list) and len(bbox) == 4):
        return False
    are_numbers = all(isinstance(value, int | float) and math.isfinite(value) for value in bbox)
    return are_numbers and min(bbox[2:]) >= 0
