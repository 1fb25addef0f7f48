"""Parses the text of a label file: a list or dictionary, a table, or one label a line.

An error's text follows the file's name.
"""

import ast
import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shoal.graph.errors import InputError
from shoal.jobs.text import Row, split_rows
from shoal.wording import Notify


@dataclass(frozen=True)
class Numbered:
    pairs: list[tuple[int, str]]  # index, name


Parsed = Numbered | list[str | None]  # or the names, in the model's order

LITERAL = re.compile(r"""\s*(?:#.*\n\s*)*(?:\w+\s*=\s*)?([\[({]\s*["'\d\[{#].*)""")
UNREAD = re.compile(r"^\s*(item\s*\{|(names|label_map):\s*($|[\[{#])|<\?xml)", re.MULTILINE)
WHOLE_NUMBER = re.compile(r"(\d{1,9})([.,]0+)?")
CODE = re.compile(r"n\d{8}|/[a-z]/\w+|#[0-9a-fA-F]{6}|[-+.,\d]*")  # WordNet, Freebase, a colour
INDEX_TITLE = re.compile(r"((class|label|category) ?)?(id|idx|index|number|no)|class|label|#")
NAME_TITLES = (  # the surest first
    re.compile(r"((display|class|label|category|common) ?)?names?"),
    re.compile(r"labels?|class(es)?|categor(y|ies)"),
)
NUMBER_FIRST = re.compile(r"(?P<index>\d{1,9})(?P<mark>\s*[:,;=)\t]\s*|\.?\s+(- )?)(?P<name>\S.*)")
NUMBER_LAST = re.compile(r"(?P<name>.*?\S)(?P<mark>\s*[:,;=\t]\s*|\s+)(?P<index>\d{1,9})")
QUOTED = re.compile(r'"([^"]|"")+"')


def parse_labels(text: str, classes: int | None, notify: Notify) -> Parsed:
    if UNREAD.search(text):
        raise InputError("is YAML, XML or a label map in protobuf text: give one name a line")
    if found := re.search(r"^(```|// ).*", text, re.MULTILINE):
        raise InputError(f"has a line that is no label: {found[0][:40]!r}")
    return _literal(text) or _table(text) or _lines(text, classes, notify)


def _literal(text: str) -> Parsed | None:
    """JSON, or what Python prints."""
    if not (found := LITERAL.match(text) or re.match(r"\s*([\[({]\s*\n)", text)):
        return None
    source = text[found.start(1) :]
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _document(parse(source))
    if re.match(r"[\[(]\d+[\])]", source):  # a name such as "(1) cat"
        return None
    raise InputError("starts as a list or a dictionary, but is neither valid JSON nor Python")


def _document(document: Any) -> Parsed:
    match document:
        case {"id2label": dict(inner)} | {"label2id": dict(inner)}:  # a Hugging Face config
            return _document(inner)
        case dict() if [type(value) for value in document.values()] == [list]:
            return _document(*document.values())
        case dict() if all(type(k) is str and type(v) is int for k, v in document.items()):
            return Numbered([(_index(index), name) for name, index in document.items()])
        case dict():
            return Numbered([(_index(index), _name(name)) for index, name in document.items()])
        case [*entries] if all(isinstance(entry, dict) and "id" in entry for entry in entries):
            return Numbered([(_index(entry["id"]), _name(entry)) for entry in entries])
        case [*entries]:
            return [_name(entry) or None for entry in entries]
    raise InputError("holds neither a list nor a dictionary")


def _index(value: Any) -> int:
    if not (found := WHOLE_NUMBER.fullmatch(str(value).strip())):
        raise InputError(f"has {str(value)[:40]!r} where a class number should be")
    return int(found[1])


def _name(value: Any) -> str:
    match value:
        case None:
            return ""
        case str() | int():
            return str(value)
        case [str(code), str(name)] if CODE.fullmatch(code):  # as Keras lists ImageNet
            return name
        case {"name": str(name)}:
            return name
    raise InputError(f"has {str(value)[:40]!r} where a name should be")


def _table(text: str) -> Parsed | None:
    """Several columns. Without a header, those with commas may just as well be names."""
    for delimiter in "\t;,|":
        if delimiter not in text:
            continue
        rows = split_rows(text, delimiter)
        widths = Counter(len(row.cells) for row in rows)
        for at, row in enumerate(rows[:10]):
            titles = [_title(cell) for cell in row.cells]
            is_header = any(pattern.fullmatch(t) for pattern in NAME_TITLES for t in titles)
            if any(map(WHOLE_NUMBER.fullmatch, row.cells)):
                break
            if is_header and 2 * widths[1] < len(rows) > at + 1 and len(titles) > 1:
                return _headed(titles, rows[at + 1 :], delimiter)
        if len(widths) == 1 and 1 not in widths and (found := _bare(rows, delimiter)):
            return found
    return None


def _title(cell: str) -> str:
    return " ".join(cell.casefold().replace("_", " ").split())


def _is_numeric(cells: list[str]) -> bool:
    return all(map(WHOLE_NUMBER.fullmatch, cells))


def _headed(titles: list[str], rows: list[Row], delimiter: str) -> Parsed:
    columns = [[row.cell(at) for row in rows] for at in range(len(titles))]
    named = [at for p in NAME_TITLES for at, title in enumerate(titles) if p.fullmatch(title)]
    texts = [at for at, cells in enumerate(columns) if not all(map(CODE.fullmatch, cells))]
    name = next((at for at in named if at in texts), texts[0] if len(texts) == 1 else named[0])
    if name == len(titles) - 1:  # it may hold delimiters that were not quoted
        joint = ", " if delimiter == "," else delimiter
        columns[name] = [joint.join(filter(None, row.cells[name:])) for row in rows]
    elif wide := [row for row in rows if any(row.cells[len(titles) :])]:
        raise InputError(f"line {wide[0].line} has more cells than the header")
    others = {at: cells for at, cells in enumerate(columns) if at != name}
    titled = [
        cells
        for at, cells in others.items()
        if INDEX_TITLE.fullmatch(titles[at]) and any(map(WHOLE_NUMBER.fullmatch, cells))
    ]
    return _paired(titled or list(filter(_counts, others.values())), columns[name])


def _counts(cells: list[str]) -> bool:
    """Whether a column holds each number from 0 or 1 on, in any order."""
    numbers = sorted(map(_index, cells)) if _is_numeric(cells) else []
    return numbers in (list(range(len(cells))), list(range(1, len(cells) + 1)))


def _bare(rows: list[Row], delimiter: str) -> Parsed | None:
    """A table with no header, if it is more than a number beside a name."""
    columns = [list(cells) for cells in zip(*(row.cells for row in rows), strict=True)]
    texts = [cells for cells in columns if not all(map(CODE.fullmatch, cells))]
    numbers = [cells for cells in columns if _is_numeric(cells)]
    if len(rows) == 1 or (len(columns) == 2 and any(_is_numeric(c[1:]) for c in columns)):
        return None
    if len(texts) == 1:
        first = [numbers[0]] if numbers and numbers[0] is next(filter(any, columns)) else []
        return _paired([cells for cells in numbers if _counts(cells)] or first, texts[0])
    if len(texts) > 1 and (delimiter == "\t" or numbers):
        raise InputError("has several columns of text: add a header, with 'name' over the names")
    return None


def _paired(indices: list[list[str]], names: list[str]) -> Parsed:
    readings = {tuple(map(_index, cells)) for cells in indices}
    if not any(names):
        raise InputError("has an empty column of names")
    if len(readings) > 1:
        raise InputError("has several columns of class numbers: head just one of them 'index'")
    if readings:
        return Numbered(list(zip(readings.pop(), names, strict=True)))
    return [name or None for name in names]


def _lines(text: str, classes: int | None, notify: Notify) -> Parsed:
    lines = [_unquoted(line.strip()) for line in text.strip("\n").split("\n")]
    names = [line for line in lines if line]
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        if numbered := _numbered(names, pattern, classes):
            return numbered
    if names and any(pattern.fullmatch(_title(names[0])) for pattern in NAME_TITLES):
        if len(names) - 1 == classes:
            return list(names[1:])
        if names[0].casefold() != "name":  # which is a field in many forms, and so a class
            raise InputError(
                f"starts with {names[0]!r}, which could be a header or a class: remove it, or "
                "number the labels"
            )
    # A blank line is mere spacing, a class without a name or the end of the list: count decides.
    if len(lines) == classes != len(names):
        return [line or None for line in lines]
    if "" in lines and lines.index("") == classes != len(names):
        notify("ignored the text after the first blank line")
        return list(lines[:classes])
    if classes is None and len(lines) != len(names):
        raise InputError("has blank lines, which may or may not be classes: number the labels")
    return list(names)


def _numbered(lines: list[str], pattern: re.Pattern[str], classes: int | None) -> Numbered | None:
    """None where the numbers are part of the names, as in "5 cent" and "Boeing 737"."""
    found = [match for line in lines if (match := pattern.fullmatch(line))]
    indices = [int(match["index"]) for match in found]
    if not found or 2 * len(found) < len(lines):
        return None
    # Class numbers are distinct, and do not reach past the count of the lines.
    counts = len(set(indices)) == len(indices) and max(indices) <= len(lines)
    is_spaced = all(not match["mark"].strip(" ") for match in found)
    is_unit = len({match["name"].removesuffix("s") for match in found}) == 1 < len(found)
    is_mistyped = 0 in indices and max(indices) < len(lines)  # one number stands twice
    if is_spaced and (is_unit or (len(lines) == classes and not (counts or is_mistyped))):
        return None
    odd = [line for line in lines if not pattern.fullmatch(line)]
    has_header = odd == lines[:1] and 0 in indices and len(lines) != classes
    if not odd or has_header:
        return Numbered([(int(match["index"]), _unquoted(match["name"])) for match in found])
    if len(found) > 1 and min(indices) <= 1:
        raise InputError(f"numbers its labels, but not this line: {odd[0]!r}")
    return None


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that has a comma in it."""
    return name[1:-1].replace('""', '"') if QUOTED.fullmatch(name) else name
