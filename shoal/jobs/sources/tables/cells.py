"""What the cells of a table hold: ids, text, encoded files and arrays."""

import base64
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.graph.limits import FILE_BYTES
from shoal.jobs.options import CellType
from shoal.jobs.sources.items import Id

DATA_URL = re.compile(r"data:[^,]*;base64,")
ARRAY_TEXT = re.compile(r'\[[^a-z]*[\d\]]|\{\s*"|-?[\d.]+([eE][-+]?\d+)?$')
ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")  # how a spreadsheet saves a long number


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and not cell)


def guess_type(cells: Sequence[Any], *, reads_text: bool) -> CellType:
    """The commonest, so that a bad cell does not decide."""

    def of(cell: Any) -> CellType:
        if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
            return "file" if cell["bytes"] else "path"
        if not isinstance(cell, str):
            return "file" if isinstance(cell, bytes) else "array"
        if reads_text:
            return "text"
        return "file" if DATA_URL.match(cell) else "array" if ARRAY_TEXT.match(cell) else "path"

    return Counter(map(of, cells)).most_common(1)[0][0]


def digest(cell: Any) -> str:
    if isinstance(cell, np.ndarray):
        data = f"{cell.dtype}{cell.shape}".encode() + cell.tobytes()
    elif isinstance(cell, dict):
        data = ascii({key: digest(value) for key, value in cell.items()}).encode()
    else:
        data = cell if isinstance(cell, bytes) else ascii(cell).encode()
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def as_id(cell: Any) -> Id:
    if is_empty(cell) or (isinstance(cell, float) and np.isnan(cell)):
        raise InputError("the row has no id")
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)  # a gap in a column of integers makes pandas write floats
    if type(cell) is int and abs(cell) < 2**63:
        return cell
    if isinstance(cell, list | dict | np.ndarray):
        raise InputError("the id is not text or a number")
    if isinstance(cell, str) and ROUNDED.fullmatch(cell):
        raise InputError(f"a spreadsheet has rounded the id to {cell}: format its column as text")
    text = cell.hex() if isinstance(cell, bytes) else as_text(str(cell))
    return os.fsdecode(text.encode())  # ids are kept as file names are, in any locale


def as_text(cell: Any) -> str:
    if not isinstance(cell, str | bytes):
        raise InputError("the cell is not text")
    try:
        return (cell if isinstance(cell, bytes) else cell.encode()).decode()
    except UnicodeError as error:
        raise InputError("the row is not UTF-8 text: save the table as UTF-8") from error


def as_path(cell: Any) -> str:
    path = as_text(cell.get("path") if isinstance(cell, dict) else cell)
    if "\0" in path:
        raise InputError("the cell is not a path")
    return path


def as_file(cell: Any) -> bytes:
    """Hugging Face stores a photo as `{"bytes", "path"}`."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(data, str):
        try:
            data = base64.b64decode("".join(DATA_URL.sub("", data).split()), validate=True)
        except ValueError as error:
            raise InputError("the cell is not a file in base64") from error
    if not isinstance(data, bytes):
        raise InputError("the cell is not an encoded file")
    if len(data) > FILE_BYTES.value:
        raise InputError(f"the file is {FILE_BYTES.refusal(FILE_BYTES.value)}")
    return data


def as_arrays(cell: Any) -> Array | dict[str, Array]:
    """An object holds an array for each input."""
    try:
        value = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        raise InputError("the cell is not an array in JSON, such as [1, 2.5]") from error
    if isinstance(value, dict):
        return {name: _array(entry) for name, entry in value.items()}
    return _array(value)


def _array(value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError("the cell's lists differ in length") from error
    if array.dtype.kind not in "biuf":
        raise InputError("the cell holds something other than numbers")
    return array


def has_floats(cell: Any) -> bool:
    try:
        value = as_arrays(cell)
    except InputError:
        return False
    arrays = value.values() if isinstance(value, dict) else [value]
    return any(array.dtype.kind == "f" for array in arrays)
