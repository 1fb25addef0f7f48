"""Finds the samples in a WAV file, whose header is often wrong about their length.

A recorder that loses power leaves an earlier length or none, a pipe gets a placeholder, and a
length over 4 GB wraps round.
"""

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

from shoal.jobs.media.truncation import read_at

SPAN_BYTES = 1 << 15
WRAP = 1 << 32
PLACEHOLDER = 0x7FFF0000  # those of sox, arecord and FFmpeg are all above it
MOST_CHUNKS = 1000


class Span(NamedTuple):
    """Stands for a packet. Its bytes are read only if it is sent."""

    file: IO[bytes]
    offset: int
    size: int
    duration: int = 0
    pts: None = None

    def __bytes__(self) -> bytes:
        return read_at(self.file, self.offset, self.size)


class Wav(NamedTuple):
    file: IO[bytes]
    start: int
    end: int
    block: int  # bytes that decode on their own
    bits: int
    is_broken: bool

    def spans(self) -> Iterator[Span]:
        step = max(SPAN_BYTES // self.block, 1) * self.block
        end = self.end - (self.end - self.start) % self.block
        return (Span(self.file, at, min(step, end - at)) for at in range(self.start, end, step))


def read_wav(file: IO[bytes]) -> Wav | None:
    """None for any other kind of file."""
    size, header = file.seek(0, io.SEEK_END), read_at(file, 0, 12)
    if header[:4] not in (b"RIFF", b"RF64", b"BW64") or header[8:] != b"WAVE":
        return None
    block = bits = long_length = 0
    for name, start, length in _chunks(file, 12, size):
        if name == b"fmt ":
            block, bits = (_number(file, start + at, 2) for at in (12, 14))
        elif name == b"ds64":
            long_length = _number(file, start + 8, 8)
        elif name == b"data" and block:
            length = long_length or length
            ends = range(start + length, size + 1, WRAP)
            end = next((end for end in ends if _is_trailer(file, end, size)), size)
            is_broken = not ends and (bool(long_length) or length < PLACEHOLDER)
            return Wav(file, start, end, block, bits, is_broken)
    return None


def _chunks(file: IO[bytes], at: int, size: int) -> Iterator[tuple[bytes, int, int]]:
    """Each one's name, and the start and length of its content."""
    for _ in range(MOST_CHUNKS):
        if at + 8 > size:
            return
        length = _number(file, at + 4, 4)
        yield read_at(file, at, 4), at + 8, length
        at += 8 + length + length % 2


def _is_trailer(file: IO[bytes], end: int, size: int) -> bool:
    """Whether what follows is nothing, chunks or a tag, rather than more samples."""
    if size - end < 8 or (read_at(file, end, 3) == b"TAG" and size - end == 128):
        return True
    for at in {end, end + end % 2}:  # not every writer pads
        for name, start, length in _chunks(file, at, size):
            if not (name.isascii() and name.decode().isprintable()) or start + length > size:
                break
            if size - start - length < 8 or name in (b"LIST", b"id3 ", b"ID3 "):
                return True
    return False


def _number(file: IO[bytes], offset: int, count: int) -> int:
    return int.from_bytes(read_at(file, offset, count), "little")
