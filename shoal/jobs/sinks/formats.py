"""The kinds of results file. Each encodes one row at a time, and lays the rows out as a file."""

import csv
import io
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Protocol

import numpy as np

from shoal.graph.errors import InputError
from shoal.jobs.postprocess.detection.task import BOX_FIELDS, Detect
from shoal.jobs.postprocess.labels import Labels
from shoal.jobs.postprocess.tasks import Classify, HookTask, Ranked, Segment, Task
from shoal.jobs.sources.items import Id

Rows = Callable[[], Iterable[bytes]]  # every encoded row, in order, as often as it is called

CLASS_FIELDS = ("index", "label", "score")
SIDES = ("left", "top", "right", "bottom")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Format(Protocol):
    appends: bool  # whether a row can be added to the end of a finished file

    def encode(self, id: Id, fields: Mapping[str, Any]) -> bytes:
        """Raises TypeError or ValueError for fields that this format cannot hold."""

    def renamed(self, row: bytes, old: Id, new: Id) -> bytes:
        """An encoded row, under another id."""

    def decode(self, row: bytes) -> dict[str, Any]:
        """Of an encoded row, at least its error, its boxes, its size and the files it names."""

    def write(self, file: IO[bytes], rows: Rows) -> None: ...

    def wrote(self, file: IO[bytes], rows: Rows) -> bool:
        """Whether the file holds nothing but these rows, of which the last may be torn."""


class TextFormat:
    appends = True
    header = b""
    opening = b""  # what every such file starts with

    def write(self, file: IO[bytes], rows: Rows) -> None:
        file.write(self.header)
        file.writelines(rows())

    def wrote(self, file: IO[bytes], rows: Rows) -> bool:
        if not self.opening.startswith(file.read(len(self.opening)).rstrip(b"\0")):
            return False
        file.seek(0)
        ours = (line for row in itertools.chain([self.header], rows()) for line in io.BytesIO(row))
        known = np.sort(np.fromiter(map(hash, ours), np.int64))
        found = np.fromiter((hash(line) for line in file if line.endswith(b"\n")), np.int64)
        return bool((known.searchsorted(found) < known.searchsorted(found, "right")).all())


class JsonLines(TextFormat):
    opening = b'{"id":'

    def encode(self, id: Id, fields: Mapping[str, Any]) -> bytes:
        return utf8(to_json({"id": id, **fields}) + "\n")

    def renamed(self, row: bytes, old: Id, new: Id) -> bytes:
        before, after = (self.encode(id, {}).removesuffix(b"}\n") for id in (old, new))
        return after + row.removeprefix(before)

    def decode(self, row: bytes) -> dict[str, Any]:
        return dict(json.loads(row))


def ranked_lines(ids: Sequence[Id], ranked: Ranked, labels: Labels) -> list[bytes]:
    """A classifier's rows as `JsonLines` encodes them, with each class and score written once."""
    indices, index_at = np.unique(ranked.indices, return_inverse=True)
    bits, score_at = np.unique(ranked.scores.view(np.int64), return_inverse=True)  # -0.0 is not 0.0
    starts = [f'{{"index": {n}, "label": {to_json(labels[n])}, "score": ' for n in indices.tolist()]
    ends = [f"{score}}}" for score in to_json(bits.view(np.float64).tolist())[1:-1].split(", ")]
    tops = (np.array(starts, object)[index_at] + np.array(ends, object)[score_at]).tolist()
    names = ids if isinstance(ids, range) else map(to_json, ids)
    return [
        utf8(f'{{"id": {name}, "top": [{", ".join(top[:count])}]}}\n')
        for name, top, count in zip(names, tops, ranked.counts, strict=True)
    ]


class Csv(TextFormat):
    """One line for each row; for a detector, one for each box; with no --top-k, for each class."""

    opening = b"id,"

    def __init__(
        self,
        task: Task,
        pictures: Sequence[str] = (),
        places: Sequence[str] = (),
        then: Task | None = None,
    ) -> None:
        """`pictures` are the fields that name drawings and crops, and `places` those that tell an
        input's rows apart. `then` is the task of a second model."""
        self._task, self._pictures, self._places = task, pictures, places
        self._then_columns = [] if then is None else ["then"]  # as JSON
        if isinstance(then, Classify) and then.top_k:
            self._then_columns = [f"then_{name}" for name in _ranked_columns(then.top_k)]
        match task:
            case Classify(top_k=top_k):
                self._columns = _ranked_columns(top_k) if top_k else list(CLASS_FIELDS)
            case Detect():
                self._columns = [*CLASS_FIELDS, *SIDES, *BOX_FIELDS[task.name], *self._then_columns]
                self._columns += ["photo_width", "photo_height"] * task.gives_size
            case Segment():
                self._columns = ["mask", "labels"]
            case HookTask():
                self._columns = ["result"]
            case _:
                what = "embeddings" if task.name == "embed" else "raw tensors"
                raise InputError(f"{what} do not fit a .csv file: use .jsonl or .npz")
        self._columns += pictures
        self.header = _csv([["id", *places, *self._columns, "error"]])

    def encode(self, id: Id, fields: Mapping[str, Any]) -> bytes:
        error = fields.get("error")
        place = list(map(fields.get, self._places))
        lines = list(self._lines(fields)) if error is None else []
        width = len(self._columns)
        return _csv([id, *place, *_filled(cells, width), error] for cells in lines or [[]])

    def renamed(self, row: bytes, old: Id, new: Id) -> bytes:
        before, after = (b"\r\n" + _csv([[id, None]]).removesuffix(b"\r\n") for id in (old, new))
        lines = -1 if "index" in self._columns else 1
        return (b"\r\n" + row).replace(before, after, lines)[2:]

    def decode(self, row: bytes) -> dict[str, Any]:
        csv.field_size_limit(max(csv.field_size_limit(), len(row)))  # a polygon may be that long
        cells = (
            map(_unguarded, line) for line in csv.reader(io.StringIO(row.decode(), newline=""))
        )
        names = ["id", *self._places, *self._columns, "error"]
        lines = [dict(zip(names, line, strict=True)) for line in cells]
        fields: dict[str, Any] = {name: cell for name, cell in lines[0].items() if cell}
        if "photo_width" in fields:
            fields |= {side: int(fields[f"photo_{side}"]) for side in ("width", "height")}
        fields["boxes"] = [
            {
                "index": int(line["index"]),
                "score": float(line["score"]),
                "box": [float(line[side]) for side in SIDES],
                "crop": line.get("crop"),
            }
            for line in lines
            if line.get("index")
        ]
        return fields

    def _lines(self, fields: Mapping[str, Any]) -> Iterator[list[Any]]:
        match self._task:
            case Classify(top_k=None):
                yield from (list(entry.values()) for entry in fields["top"])
            case Classify():
                yield _ranked_cells(fields)
            case Detect(name=name, gives_size=gives_size):
                size = [fields.get("width"), fields.get("height")] * gives_size
                for box in fields["boxes"]:
                    added = (box[key] for key in BOX_FIELDS[name])
                    cells = (to_json(v) if isinstance(v, list) else v for v in added)
                    found = [box["index"], box["label"], box["score"], *box["box"], *cells]
                    found += self._then_cells(box["then"]) if self._then_columns else ()
                    yield [*found, *size, *map((fields | box).get, self._pictures)]
                if not fields["boxes"]:
                    known = [*size, *map(fields.get, self._pictures)]
                    yield [None] * (len(self._columns) - len(known)) + known
            case Segment():
                names = (entry["label"] or str(entry["index"]) for entry in fields["classes"])
                yield [fields["mask"], "; ".join(names), *map(fields.get, self._pictures)]
            case _:
                own = {name: value for name, value in fields.items() if name not in self._places}
                result = own["result"] if own.keys() == {"result"} else own
                is_plain = isinstance(result, str | int | float | np.generic)
                yield [result if is_plain else to_json(result)]

    def _then_cells(self, answer: Mapping[str, Any]) -> list[Any]:
        width = len(self._then_columns)
        return [to_json(answer)] if width == 1 else _filled(_ranked_cells(answer), width)


def _ranked_columns(top_k: int) -> list[str]:
    return [f"{name}_{n + 1}" for n in range(top_k) for name in CLASS_FIELDS]


def _ranked_cells(fields: Mapping[str, Any]) -> list[Any]:
    return [value for entry in fields["top"] for value in entry.values()]


def _filled(cells: list[Any], width: int) -> list[Any]:
    return cells + [None] * (width - len(cells))


def to_json(value: Any) -> str:
    try:
        return _encoder.encode(value)
    except ValueError:  # JSON has no NaN or infinity
        return _encoder.encode(_finite(value))


def from_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=from_numpy)


def _finite(value: Any) -> Any:
    match value:
        case float():
            return value if math.isfinite(value) else None
        case np.ndarray() | np.generic():
            return _finite(value.tolist())
        case dict():
            return {key: _finite(entry) for key, entry in value.items()}
        case list() | tuple():
            return [_finite(entry) for entry in value]
    return value


def _csv(lines: Iterable[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_safe, line) for line in lines)
    return utf8(text.getvalue())


def spreadsheet_safe(cell: Any) -> Any:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if spreadsheet_safe(cell[1:]) == cell else cell


def utf8(text: str) -> bytes:
    r"""A byte of a file name that is not UTF-8 becomes `\udcXX`, which JSON reads back."""
    return text.encode(errors="backslashreplace")
