"""Tells from a file's own structure whether its end is missing. FFmpeg just stops there."""

import io
from collections.abc import Callable
from typing import IO

OGG_PAGE_BYTES = 65_307  # the most
RIFF_SLACK = 16  # some cameras count the header too


def is_truncated(file: IO[bytes], demuxer: str) -> bool:
    size = file.seek(0, io.SEEK_END)
    check = CHECKS.get(demuxer.partition(",")[0])
    return check is not None and check(file, size)


def read_at(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _mov(file: IO[bytes], size: int) -> bool:
    """Phones append data of their own after the last box."""
    at = 0
    while at + 8 <= size:
        header = read_at(file, at, 16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8 or at + length > size:
            return length >= 8 and header[4:8] in (b"mdat", b"moof", b"moov")
        at += length
    return False


def _avi(file: IO[bytes], size: int) -> bool:
    at = 0
    while (header := read_at(file, at, 8)).startswith(b"RIFF"):
        at += 8 + int.from_bytes(header[4:], "little")
    return at > size + RIFF_SLACK


def _matroska(file: IO[bytes], size: int) -> bool:
    """A header and a segment, each an id of four bytes and a length. All ones is "unknown"."""
    at = 0
    for _ in range(2):
        field = read_at(file, at + 4, 8).ljust(8, b"\0")
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        if (length := int.from_bytes(field[:width]) & unknown) == unknown:
            return False
        at += 4 + width + length
    return at > size


def _ogg(file: IO[bytes], size: int) -> bool:
    """Recorders that never mark the last page still write it whole."""
    tail = read_at(file, max(size - OGG_PAGE_BYTES, 0), OGG_PAGE_BYTES)
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {
    "mov": _mov,
    "avi": _avi,
    "matroska": _matroska,
    "ogg": _ogg,
}
