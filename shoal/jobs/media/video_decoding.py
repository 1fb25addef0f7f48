"""Decodes a piece of a video to upright RGB frames."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.jobs.media.container import as_packet
from shoal.jobs.media.video_cutting import Clip, VideoPiece, Wanted
from shoal.jobs.preprocess.decoding.photo import TURNS
from shoal.jobs.preprocess.resize import Picture
from shoal.jobs.preprocess.splitter import Place

HAS_HIDDEN_FRAMES = ("vp8", "mpeg4")  # packets that are only a reference, or only a repeat


class _Damage(Exception):
    def __init__(self, packet: int) -> None:
        self.packet = packet


def decode_video(piece: VideoPiece) -> Iterator[tuple[Place, Picture | InputError]]:
    """Damage lasts until the next key frame. It is one error, in the first clip that meets it."""
    decoder, reformatter = piece.codec.decoder(), VideoReformatter()
    for clip in piece.clips:
        done = 0
        try:
            for done, frame in _frames(decoder, clip, piece.is_ranked):
                pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                yield _place(clip.wanted[done - 1]), Picture(_upright(pixels, piece.orientation))
            if piece.codec.name not in HAS_HIDDEN_FRAMES:
                raise _Damage(len(clip.packets))
        except _Damage as damage:
            if done < len(clip.wanted) and damage.packet >= clip.repeated:
                error = InputError("the video is damaged from here to the next key frame")
                yield _place(clip.wanted[done]), error
        decoder.flush_buffers()


def _frames(decoder: Any, clip: Clip, is_ranked: bool) -> Iterator[tuple[int, av.VideoFrame]]:
    """The wanted frames, each after its number among them, from 1."""
    numbers = {wanted.packet: number for number, wanted in enumerate(clip.wanted, 1)}
    last, may_skip = 0, decoder.name in HAS_HIDDEN_FRAMES
    for rank, frame in enumerate(_decoded(decoder, clip, numbers, is_ranked)):
        at = rank if is_ranked else frame.pts or 0
        if frame.is_corrupt:
            raise _Damage(at)
        if (number := numbers.get(at, 0)) > last:
            if number > last + 1 and not may_skip:
                raise _Damage(clip.wanted[last].packet)
            last = number
            yield number, frame


def _decoded(
    decoder: Any, clip: Clip, wanted: dict[int, int], is_ranked: bool
) -> Iterator[av.VideoFrame]:
    """A frame's `pts` is its packet's position."""
    skips = decoder.name == "h264" and not is_ranked  # only there can no frame refer to these
    for at, data in enumerate([*clip.packets, None]):
        packet = None if data is None else as_packet(data)
        if packet is not None:
            packet.pts = at
        if skips:
            decoder.skip_frame = "DEFAULT" if at in wanted else "NONREF"
        try:
            yield from decoder.decode(packet)
        except av.FFmpegError:
            raise _Damage(at) from None


def _place(wanted: Wanted) -> Place:
    return {"frame": wanted.frame, "time": wanted.time}


def _upright(pixels: Array, orientation: int) -> Array:
    if orientation not in TURNS:
        return pixels
    return np.asarray(Image.fromarray(pixels).transpose(TURNS[orientation]))
