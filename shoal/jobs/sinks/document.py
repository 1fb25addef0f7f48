"""Results that are one JSON object. The record holds their rows as a .jsonl file would."""

import json
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from shoal.jobs.postprocess.labels import Labels
from shoal.jobs.sinks.formats import JsonLines, Rows, to_json, utf8

UNUSED_CLASSES = (None, "", "???", "n/a", "N/A")  # how lists of labels fill their gaps

Row = dict[str, Any]


class Document(JsonLines):
    """A subclass gives `members`. The last line is `info`, with a checksum of all before it,
    which shows whether the file was edited."""

    appends = False
    info: dict[str, str]

    def __init__(self, labels: Labels) -> None:
        self._labels = labels

    def members(self, rows: Rows) -> dict[str, Any]:
        """Lists that grow with the job are iterators, so that they are never in memory whole."""
        raise NotImplementedError

    def categories(self, rows: Rows) -> dict[int, str]:
        """The names, by class number plus one: readers take category 0 for "nothing"."""
        names = {at: label for at, label in enumerate(self._labels) if label not in UNUSED_CLASSES}
        found = {box["index"] for row in parsed(rows) for box in row.get("boxes", ())}
        return {at + 1: names.get(at) or str(at) for at in sorted(found | names.keys())}

    def write(self, file: IO[bytes], rows: Rows) -> None:
        crc = 0
        for text in _pieces(self.members(rows)):
            data = utf8(text)
            crc = zlib.crc32(data, crc)
            file.write(data)
        file.write(self._last_line(crc))

    def wrote(self, file: IO[bytes], rows: Rows) -> bool:
        crc, last = 0, b""
        for line in file:
            crc, last = zlib.crc32(last, crc), line
        return not last or last == self._last_line(crc)

    def _last_line(self, crc: int) -> bytes:
        return f'"info": {to_json({**self.info, "crc32": f"{crc:08x}"})}}}\n'.encode()


def parsed(rows: Rows) -> Iterator[Row]:
    return map(json.loads, rows())


def corner_and_size(box: list[float]) -> list[float]:
    left, top, right, bottom = box
    return [left, top, round(right - left, 1), round(bottom - top, 1)]


def _pieces(members: dict[str, Any]) -> Iterable[str]:
    yield "{"
    for name, value in members.items():
        if isinstance(value, Iterator):
            yield f'"{name}": ['
            yield from (f"{',' * bool(at)}\n{to_json(entry)}" for at, entry in enumerate(value))
            yield "\n],\n"
        else:
            yield f'"{name}": {to_json(value)},\n'
