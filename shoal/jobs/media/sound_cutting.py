"""Cuts a recording into pieces, each of which decodes to the same windows as the whole would."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

from shoal.graph.errors import InputError
from shoal.jobs.media.container import Codec, opened
from shoal.jobs.media.sound_track import Content, SoundTrack
from shoal.jobs.media.wav import read_wav
from shoal.jobs.preprocess.waveform import Windows

# A record counts pieces, so a change to how files are cut must raise `sources.pieces.CUTTING`.
PIECE_SECONDS = 30
MOST_OVERLAP = 4  # a piece's windows together are at most this many times as long
MOST_SAMPLES = 4 << 20  # of all channels
WARM_UP_SECONDS = 1  # in which a lossy decoder reaches the state that it would have had
FILTER_SAMPLES = 64  # that the resampler reads on each side, at the lower rate


@dataclass(frozen=True)
class SoundPiece:
    """Positions are in the file's own samples."""

    codec: Codec
    rate: int
    start: int  # of the first packet
    lengths: list[int]
    packets: list[bytes | None]  # empty for silence, and None for damage
    first: int  # window
    count: int | None  # of windows; None for all that are left
    is_broken: bool  # the file breaks off here, so no window is padded


def cut_sound(windows: Windows, file: IO[bytes]) -> Iterator[Callable[[], SoundPiece]]:
    """Raises InputError after the last piece of a file that breaks off."""
    wav = read_wav(file)
    with opened(file, "sound or video file", **{"ignore_length": "1"} if wav else {}) as container:
        track = SoundTrack(file, container, wav)
        count, scale = _piece_windows(windows, track), track.rate / windows.rate
        margin = reach(track.rate, windows.rate)
        before = margin + (0 if track.is_independent else WARM_UP_SECONDS * track.rate)

        def bounds(first: int) -> tuple[float, float]:
            start, stop = windows.span(first, count)
            return start * scale - before, stop * scale + margin

        held, start, first = deque[tuple[int, Content]](), track.start, 0
        (low, high), error = bounds(first), None
        try:
            for packet in track:
                held.append(packet)
                while track.end >= high:
                    yield partial(_piece, track, start, list(held), first, count, False)
                    first += count
                    low, high = bounds(first)
                    start = _drop_before(low, start, held)
                if track.end < low:  # between windows that are far apart
                    start = _drop_before(low, start, held)
        except InputError as raised:
            error = raised
        if track.is_broken:
            error = InputError(f"the file breaks off at {max(track.end, 0) / track.rate:.2f} s")
        yield partial(_piece, track, start, list(held), first, None, bool(error))
        if error:
            raise error


def reach(rate: int, new_rate: int) -> int:
    """How far beyond a window the resampler reads, in samples at `rate`."""
    return math.ceil(FILTER_SAMPLES * max(rate / new_rate, 1))


def _piece_windows(windows: Windows, track: SoundTrack) -> int:
    samples = windows.rate * min(PIECE_SECONDS, MOST_SAMPLES / (track.rate * track.channels))
    return max(int(min(samples / windows.hop, MOST_OVERLAP * samples / windows.size)), 1)


def _drop_before(position: float, start: int, held: deque[tuple[int, Content]]) -> int:
    """Returns the new start."""
    while held and start + held[0][0] <= position:
        start += held.popleft()[0]
    return start


def _piece(
    track: SoundTrack,
    start: int,
    held: list[tuple[int, Content]],
    first: int,
    count: int | None,
    is_broken: bool,
) -> SoundPiece:
    lengths = [length for length, _ in held]
    packets = [None if content is None else bytes(content) for _, content in held]
    return SoundPiece(track.codec, track.rate, start, lengths, packets, first, count, is_broken)
