"""Finds the weights in a file's protobuf encoding, since parsing it would copy them all."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from google.protobuf.message import DecodeError

from shoal.graph.importers.source import Reader
from shoal.graph.limits import NODES
from shoal.graph.model import Part, part_size

_PATH = 7, 5, 9  # ModelProto.graph, GraphProto.initializer, TensorProto.raw_data
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LONGEST_HEADER = 20
_FIELDS_A_NODE = 16  # itself, its constants and their declared types

Replace = Callable[[int, int, int], Part | None]
"""From an initializer's position and the span of its raw data, to other data. None keeps it."""


class _Field(NamedTuple):
    key: int  # its number and wire type
    start: int
    content: int  # where that starts
    end: int


def with_raw_data(reader: Reader, replace: Replace) -> list[Part]:
    """The encoded model, in parts, with other raw data in the initializers of its main graph."""
    positions, seen = count(), count()

    def message(start: int, end: int, depth: int, position: int) -> list[Part]:
        parts: list[Part] = []
        copied = start
        for field in _fields(reader, start, end):
            if next(seen) > most_fields:
                break  # the rest is left to the parser, which is faster
            if field.key != _PATH[depth] << 3 | _SIZED:
                continue
            if depth < len(_PATH) - 1:
                inner = message(field.content, field.end, depth + 1, depth and next(positions))
            elif (data := replace(position, field.content, field.end)) is not None:
                inner = [data]
            else:
                continue
            header = _varint(field.key) + _varint(sum(map(part_size, inner)))
            parts += reader.read(copied, field.start), header, *inner
            copied = field.end
        return [*parts, reader.read(copied, end)]

    most_fields = _FIELDS_A_NODE * NODES.value
    return message(0, reader.size, 0, 0)


def _fields(reader: Reader, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        header = reader.read(start, min(start + _LONGEST_HEADER, end))
        key, at = _number(header, 0)
        if key & 7 in _FIXED_BYTES:
            size = _FIXED_BYTES[key & 7]
        elif key & 7 in (_VARINT, _SIZED):
            number, at = _number(header, at)
            size = number if key & 7 == _SIZED else 0
        else:
            raise DecodeError("a field is of no known type")
        if start + at + size > end:
            raise DecodeError("a field is cut short")
        yield _Field(key, start, start + at, start + at + size)
        start += at + size


def _number(data: bytes, start: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    number = 0
    for at in range(start, len(data)):
        number |= (data[at] & 127) << 7 * (at - start)
        if data[at] < 128:
            return number, at + 1
    raise DecodeError("a number is cut short")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
