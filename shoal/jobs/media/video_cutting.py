"""Cuts a video into pieces. Each starts at a key frame, so it decodes as the whole would."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from shoal.graph.errors import InputError
from shoal.graph.limits import FILE_BYTES, PIXELS
from shoal.jobs.media.container import Codec, Packets, decoder_of, opened
from shoal.jobs.media.truncation import is_truncated

# A record counts pieces, so a change to how files are cut must raise `sources.pieces.CUTTING`.
PIECE_FRAMES = 24
PIECE_PACKETS = 512
PIECE_BYTES = 8 << 20
MOST_REORDERING = 16  # frames, in H.264 and HEVC
AVC_HEADER = re.compile(rb"\x01...\xff", re.S)  # each unit of a packet follows a 4-byte length
COPIED = ("width", "height", "extradata", "reorder_depth", "color_range", "colorspace")
# EXIF's orientation, by the signs of the display matrix's upper left four.
ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip


class Wanted(NamedTuple):
    packet: int  # its position in the clip
    frame: int
    time: float


class Clip(NamedTuple):
    """Packets from a key frame on."""

    packets: list[Any]
    wanted: list[Wanted]  # in the order shown
    repeated: int  # how many of the packets the clip before it had too


@dataclass(frozen=True)
class VideoPiece:
    codec: Codec
    orientation: int
    is_ranked: bool  # the file does not say which packet is which frame: the Nth out is the Nth
    clips: list[Clip]


def cut_video(every: float | None, file: IO[bytes]) -> Iterator[Callable[[], VideoPiece]]:
    """Raises InputError after the last piece of a file that breaks off."""
    with opened(file, "video") as container:
        track = _Track(container, every)
        position = file.tell()
        is_cut_short = is_truncated(file, container.format.name)
        file.seek(position)
        clips, frames, packets, size = list[Clip](), 0, 0, 0
        for clip in track.clips(is_cut_short):
            clips.append(clip)
            frames, packets = frames + len(clip.wanted), packets + len(clip.packets)
            size += sum(packet.size for packet in clip.packets)
            if frames >= PIECE_FRAMES or packets >= PIECE_PACKETS or size >= PIECE_BYTES:
                yield partial(track.piece, clips)
                clips, frames, packets, size = [], 0, 0, 0
        if clips:
            yield partial(track.piece, clips)
        if is_cut_short or track.packets.is_broken:
            raise InputError(f"the file breaks off after {float(track.time):.2f} s")
        if not track.frames:
            raise InputError("the video has no frame that can be decoded")


class _Track:
    def __init__(self, container: InputContainer, every: float | None) -> None:
        streams = container.streams.video
        if not (moving := [s for s in streams if not s.disposition & Disposition.attached_pic]):
            raise InputError("the file has no video track")
        best = container.streams.best("video")
        stream = best if best in moving else moving[0]
        self._context = context = decoder_of(stream)
        if context.width * context.height > PIXELS.value:
            raise InputError(f"a frame is {PIXELS.refusal(PIXELS.value)}")
        attributes = {name: getattr(context, name) for name in COPIED}
        attributes |= {"pix_fmt": context.pix_fmt} if context.pix_fmt else {}
        options = {"max_pixels": str(PIXELS.value)}
        if container.format.name == "avi":  # where these tell an encoder's quirks and raw layouts
            options["bits_per_coded_sample"] = str(context.bits_per_coded_sample)
        self._codec = Codec(context.name, attributes, options)
        self._depth: int = context.reorder_depth
        is_opaque = context.name in ("h264", "hevc") or _is_packed(context.extradata)
        self._is_ranked = container.format.name == "avi" and is_opaque
        self._is_avc = context.name == "h264" and bool(AVC_HEADER.match(context.extradata or b""))
        self._orientation: int | None = None
        self._tick = stream.time_base or Fraction(1)
        self._every = Fraction(str(every or 0))
        self._origin: int | None = None
        self._due = Fraction(0)
        self.packets = Packets(container, stream)
        self.frames, self.time = 0, Fraction(0)  # so far

    def piece(self, clips: list[Clip]) -> VideoPiece:
        copies = [clip._replace(packets=list(map(bytes, clip.packets))) for clip in clips]
        return VideoPiece(self._codec, self._orientation or 1, self._is_ranked, copies)

    def clips(self, is_cut_short: bool) -> Iterator[Clip]:
        """Frames that are stored after a key frame but shown before it need the group before."""
        groups = _groups(self._timed())
        following = next(groups, None)
        while (group := following) is not None:
            following = next(groups, None)
            self._orientation = self._orientation or self._orientation_of(group[0])
            shown = [at for at, packet in enumerate(group) if packet.pts >= group[0].pts]
            if following:
                early = [at for at, packet in enumerate(following) if packet.pts < following[0].pts]
                shown += (len(group) + at for at in early)
                group = group + following[: max(early, default=-1) + 1]
            shown = [at for at in shown if not group[at].is_discard]  # by an edit list
            shown.sort(key=[packet.pts for packet in group].__getitem__)
            if not following and (is_cut_short or self.packets.is_broken):
                del shown[len(shown) - self._depth :]  # frames before these may be missing
            yield from self._split(group, self._wanted(group, shown))

    def _timed(self) -> Iterator[Any]:
        last = 0
        for packet in self.packets:
            if self._is_ranked or packet.pts is None:
                packet.pts = last + 1 if packet.dts is None else packet.dts
            last = packet.pts
            if packet.is_keyframe and self._is_avc and _is_predicted(bytes(packet)):
                packet.is_keyframe = False
            yield packet

    def _orientation_of(self, key: Any) -> int | None:
        """Only a decoded frame shows it."""
        with suppress(av.FFmpegError):
            self._context.flush_buffers()
            for frame in [*self._context.decode(key), *self._context.decode(None)]:
                if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
                    return 1
                corner = np.frombuffer(bytes(data), np.int32)[[0, 1, 3, 4]]
                signs = np.rint(corner / max(abs(corner).max(), 1)).astype(int)
                return ORIENTATIONS.get(tuple(signs.tolist()), 1)
        return None

    def _wanted(self, packets: Sequence[Any], shown: Iterable[int]) -> list[Wanted]:
        """The first frame at or after each multiple of the interval."""
        wanted = []
        for at in shown:
            self._origin = packets[at].pts if self._origin is None else self._origin
            self.time = (packets[at].pts - self._origin) * self._tick
            if not self._every or self.time >= self._due:
                wanted.append(Wanted(at, self.frames, round(float(self.time), 6)))
                self._due = self._every and (self.time // self._every + 1) * self._every
            self.frames += 1
        return wanted

    def _split(self, packets: list[Any], wanted: list[Wanted]) -> Iterator[Clip]:
        """A later clip decodes its group from the start again, so it takes more frames to match."""
        repeated = 0
        while wanted:
            most = max(PIECE_FRAMES * 4 // 3, wanted[0].packet // 2)
            count = most if len(wanted) > 2 * most else len(wanted)
            own, wanted = wanted[:count], wanted[count:]
            end = max(frame.packet for frame in own) + 1 + MOST_REORDERING * self._is_ranked
            yield Clip(packets[:end], own, repeated)
            repeated = min(end, len(packets))


def _groups(packets: Iterable[Any]) -> Iterator[list[Any]]:
    """From each key frame to the next. What precedes the first cannot be decoded."""
    group, size, limit = list[Any](), 0, FILE_BYTES.value
    for packet in packets:
        if packet.is_keyframe:
            if group:
                yield group
            group, size = [packet], packet.size
        elif group:
            group.append(packet)
            if (size := size + packet.size) > limit:
                raise InputError(f"a stretch with no key frame is {FILE_BYTES.refusal(limit)}")
    if group:
        yield group


def _is_predicted(units: bytes) -> bool:
    """H.264 with intra refresh marks P-frames as key frames, though they do not decode alone."""
    at = 0
    while at + 6 <= len(units):
        if units[at + 4] & 0x1F == 1:  # a slice: its first macroblock, 0, and its type, 0 or 5
            return f"{units[at + 5]:08b}".startswith(("11", "100110"))
        at += 4 + int.from_bytes(units[at : at + 4])
    return False


def _is_packed(extradata: bytes | None) -> bool:
    """DivX and Xvid store a B-frame in the packet before its own, and say so with a "p"."""
    return bool(re.search(rb"DivX\d+b\w*\dp", extradata or b""))
