"""Decodes a piece of a recording, mixes it down, resamples it, and cuts it into windows."""

import gc
import math
from collections.abc import Iterator
from itertools import groupby

import av
import numpy as np

from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.jobs.media.container import as_packet
from shoal.jobs.media.sound_cutting import SoundPiece, reach
from shoal.jobs.preprocess.splitter import Place
from shoal.jobs.preprocess.waveform import Window, Windows

BLOCK_SAMPLES = 1 << 15  # that are converted at a time, so that they stay in the cache


def decode_sound(
    windows: Windows, piece: SoundPiece
) -> Iterator[tuple[Place, Window | InputError]]:
    """Neighbouring windows that touch damage are one error."""
    rate, new_rate = piece.rate, windows.rate
    margin = reach(rate, new_rate)
    # From such a start, the resampler's phases are those that it would have for the whole file.
    period = rate // math.gcd(rate, new_rate)
    start = max(windows.span(piece.first)[0] * rate // new_rate - margin, 0) // period * period
    stop = piece.start + sum(piece.lengths)
    if piece.count is not None:
        stop = min(stop, windows.span(piece.first, piece.count)[1] * rate // new_rate + margin)
    samples, damage = _mono(piece, start, max(stop, start))
    if piece.count is None and damage and damage[-1][1] >= stop:  # tags follow the sound
        stop = damage.pop()[0]
        samples = samples[: max(stop - start, 0)]
    samples = _resampled(samples, rate, new_rate)
    offset, total = start * new_rate // rate, round(stop * new_rate / rate)
    last = windows.number(total, pads=not piece.is_broken)
    numbers = range(piece.first, last if piece.count is None else piece.first + piece.count)

    def is_damaged(number: int) -> bool:
        low, high = (end * rate / new_rate for end in windows.span(number))
        return any(left < high and right > low for left, right in damage)

    for is_lost, group in groupby(numbers, is_damaged if damage else lambda _: False):
        run = list(group)
        if is_lost:
            yield windows.place(run[0], total, len(run)), InputError("the sound is damaged here")
            continue
        for number in run:
            low, high = windows.span(number)
            yield (
                windows.place(number, total),
                Window(_padded(samples, low - offset, high - offset)),
            )


def _mono(piece: SoundPiece, start: int, stop: int) -> tuple[Array, list[tuple[int, int]]]:
    """Those samples, and the stretches that could not be decoded."""
    samples, damage = np.zeros(stop - start, np.float32), list[tuple[int, int]]()
    decoder, position, run = piece.codec.decoder(), piece.start, _Run(piece.start)
    for length, data in zip(piece.lengths, piece.packets, strict=True):
        try:
            frames = decoder.decode(as_packet(data)) if data else ()
        except av.FFmpegError:
            frames, data = (), None
        if data is None:
            joins = damage and damage[-1][1] == position
            damage.append((damage.pop()[0] if joins else position, position + length))
        if run.end != position or run.end - run.start >= BLOCK_SAMPLES:
            run = run.flush(samples, start, position)
        for frame in frames:
            if not run.add(frame):
                run = run.flush(samples, start, run.end)
                run.add(frame)
        position += length
    run.flush(samples, start, position)
    return samples, damage


class _Run:
    """Consecutive frames of one layout. They become an array together, which is much cheaper."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._frames = av.AudioFifo()

    def add(self, frame: av.AudioFrame) -> bool:
        try:
            self._frames.write(frame)
        except ValueError:
            return False
        self.end += frame.samples
        return True

    def flush(self, samples: Array, offset: int, position: int) -> "_Run":
        """Writes itself among `samples`, which start at `offset`. Returns a run from `position`."""
        low, high = max(self.start, offset), min(self.end, position, offset + len(samples))
        if low < high and (frame := self._frames.read()):
            part = slice(low - self.start, high - self.start)
            samples[low - offset : high - offset] = _mixed(frame)[part]
        return _Run(position)


def _mixed(frame: av.AudioFrame) -> Array:
    """The mean of the channels, from -1 to 1."""
    values, count = frame.to_ndarray(), frame.layout.nb_channels
    first, *others = values if frame.format.is_planar else values.reshape(-1, count).T
    mixed = first.astype(np.float32)
    for channel in others:
        mixed += channel
    if values.dtype == np.uint8:
        mixed -= 128 * count
    full_scale = 1 if values.dtype.kind == "f" else 2 ** (8 * values.itemsize - 1)
    return np.asarray(mixed / np.float32(count * full_scale))


def _resampled(samples: Array, rate: int, new_rate: int) -> Array:
    if rate == new_rate or not len(samples):
        return samples
    resampler, frames = av.AudioResampler("flt", "mono", new_rate, threads=1), []
    for start in range(0, len(samples), BLOCK_SAMPLES):
        block = samples[np.newaxis, start : start + BLOCK_SAMPLES]
        frame = av.AudioFrame.from_ndarray(block, "flt", "mono")
        frame.sample_rate = rate
        frames += resampler.resample(frame)
    frames += resampler.resample(None)
    _break_cycles(resampler)
    return np.concatenate([samples[:0], *(made.to_ndarray()[0] for made in frames)])


def _break_cycles(resampler: av.AudioResampler) -> None:
    """Its graph and filters refer to each other, and PyAV cannot close them. They hold megabytes
    that Python does not count, so a collection would come far too late."""
    graphs = (held for held in gc.get_referents(resampler) if isinstance(held, av.filter.Graph))
    for filters in gc.get_referents(*graphs):
        if isinstance(filters, dict | list):
            filters.clear()


def _padded(samples: Array, low: int, high: int) -> Array:
    if low >= 0 and high <= len(samples):
        return samples[low:high]
    window, inside = np.zeros(high - low, np.float32), samples[max(low, 0) : high]
    window[max(-low, 0) :][: len(inside)] = inside
    return window
