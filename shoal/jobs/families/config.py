"""Reads the values that describe a model. They are data: each is checked, and none is run."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from shoal.graph.errors import InputError, ModelError
from shoal.graph.model import Model
from shoal.jobs.postprocess.labels import MAX_CLASSES, Labels
from shoal.jobs.text import read_text
from shoal.wording import shortened

T = TypeVar("T")

MOST_BYTES = 64 << 20  # of one file or value
LONGEST_SIDE = 8192  # of a model's input


class Config:
    """A value that is absent or null gives the default. One of the wrong kind is an error."""

    def __init__(self, values: object, origin: str) -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{origin} is damaged: it holds no names and values")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def wrong(self, key: str, wanted: str) -> ModelError:
        found = shortened(repr(self.values[key]), 60) if key in self else "missing"
        return ModelError(f"in {self.origin}, {key} is {found}, but must be {wanted}")

    def section(self, key: str) -> "Config":
        if not isinstance(values := self.values.get(key, {}), Mapping):
            raise self.wrong(key, "names and values")
        return Config(values, self.origin)

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.wrong(key, "true or false")
        return value

    def text(self, key: str, default: str = "") -> str:
        if not isinstance(value := self.values.get(key, default), str):
            raise self.wrong(key, "text")
        return value

    def choice(self, key: str, choices: Collection[T], default: T | None = None) -> T:
        for choice in choices:
            if choice == self.values.get(key, default):
                return choice
        raise self.wrong(key, f"one of {', '.join(map(str, choices))}")

    def number(self, key: str, default: float, low: float = 0, high: float = math.inf) -> float:
        if not _is_number(value := self.values.get(key, default)) or not low <= value <= high:
            raise self.wrong(key, f"a number from {low:g} to {high:g}")
        return float(value)

    def numbers(self, key: str, default: tuple[float, ...], length: int) -> tuple[float, ...]:
        """One number stands for `length` of them."""
        given = self.values.get(key, default)
        values = tuple(given) if isinstance(given, list | tuple) else (given,)
        if len(values) not in (1, length) or not all(map(_is_number, values)):
            raise self.wrong(key, f"one number or {length}" if length > 1 else "a number")
        return tuple(map(float, values)) * (length // len(values))

    def sizes(self, key: str, default: tuple[int, ...], length: int) -> tuple[int, ...]:
        values = self.numbers(key, default, length)
        if not all(value.is_integer() and 1 <= value <= LONGEST_SIDE for value in values):
            raise self.wrong(key, f"whole, and from 1 to {LONGEST_SIDE}")
        return tuple(map(int, values))

    def labels(self, key: str) -> Labels:
        """From a list, or from names by their numbers, in any order."""
        given = self.values.get(key, ())
        if not isinstance(given, list | tuple | Mapping):
            raise self.wrong(key, "the names of classes")
        names = {}
        for index, name in given.items() if isinstance(given, Mapping) else enumerate(given):
            number = str(index)
            is_index = number.isdecimal() and len(number) < 9 and int(number) < MAX_CLASSES
            if not is_index or not isinstance(name, str | int | float):
                raise self.wrong(key, "the names of classes, by their numbers")
            names[int(number)] = str(name)
        return tuple(names.get(index) for index in range(max(names, default=-1) + 1))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


class Folder:
    """The files that describe a model: those beside it, and one folder up from an `onnx` folder."""

    def __init__(self, model: Model) -> None:
        own = [path.parent for path in model.files[:1]]  # with links unresolved, as caches need
        if model.metadata.mean:  # what the file holds comes before what lies beside it
            own = []
        self._folders = own + [folder.parent for folder in own if folder.name == "onnx"]

    def find(self, name: str) -> Path | None:
        return next((f / name for f in self._folders if (f / name).is_file()), None)

    def text(self, name: str) -> str | None:
        if (path := self.find(name)) is None:
            return None
        if path.stat().st_size > MOST_BYTES:
            raise ModelError(f"{name} has over {MOST_BYTES:,} bytes")
        try:
            return read_text(path)
        except InputError as error:
            raise ModelError(str(error)) from error

    def json(self, name: str, default: object) -> Any:
        text = self.text(name)
        try:
            return default if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name} is damaged: {error}") from error

    def config(self, name: str) -> Config:
        """Empty if there is no such file."""
        return Config(self.json(name, {}), name)

    def mentions(self, name: str, *keys: str) -> bool:
        """Tells a maker's file, even a damaged one, from another program's of the same name."""
        try:
            with (self.find(name) or Path()).open("rb") as file:
                start = file.read(MOST_BYTES).replace(b"\0", b"")
        except OSError:
            return False
        return any(f'"{key}"'.encode() in start for key in keys)
