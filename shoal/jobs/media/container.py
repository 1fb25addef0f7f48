"""Opens a media file, and reads the packets of one of its streams."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Stream

from shoal.graph.errors import InputError

# By content, whatever the name says. Playlists are not among them: they name other files and URLs.
DEMUXERS = "wav,w64,aiff,caf,flac,mp3,ogg,aac,amr,mov,matroska,avi"


@dataclass(frozen=True)
class Codec:
    """What a board needs to make a stream's decoder."""

    name: str
    attributes: dict[str, Any]  # of PyAV's context
    options: dict[str, str]  # FFmpeg's, for what PyAV has no attribute

    def decoder(self) -> Any:
        context = av.CodecContext.create(self.name, "r")
        for name, value in self.attributes.items():
            setattr(context, name, value)
        context.options, context.thread_count = dict(self.options), 1
        return context


def as_packet(data: bytes) -> "av.Packet[Any]":
    """A copy, which has the padding that decoders read past its end."""
    packet: av.Packet[Any] = av.Packet(len(data))
    packet.update(data)
    return packet


@contextmanager
def opened(file: IO[bytes], kind: str, **options: str) -> Iterator[InputContainer]:
    file.seek(0)
    options["format_whitelist"] = DEMUXERS
    try:
        container = av.open(file, "r", container_options=options, metadata_errors="replace")
    except (av.FFmpegError, OSError) as error:
        _raise_if_unreadable(error)
        raise InputError(f"not a {kind}, or its header or index is lost") from None
    with container:
        yield container


def decoder_of(stream: Stream) -> Any:
    if stream.codec_context is None:
        raise InputError(f"PyAV has no decoder for its {stream.type} stream")
    return stream.codec_context


class Packets:
    """A stream's packets, up to the end of the file or to what cannot be read past."""

    def __init__(self, container: InputContainer, stream: Stream) -> None:
        self.is_broken = False  # known once they have all been read
        self._container, self._stream = container, stream
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all

    def __iter__(self) -> Iterator["av.Packet[Any]"]:
        last = None
        try:
            for packet in self._container.demux(self._stream):
                if packet.size:
                    if last is not None:
                        yield last
                    last = packet
        except (av.FFmpegError, OSError) as error:
            _raise_if_unreadable(error)
            self.is_broken = True
        if last is not None and last.is_corrupt:  # the file ends inside it
            self.is_broken = True
        elif last is not None:
            yield last


def _raise_if_unreadable(error: Exception) -> None:
    """The disk's errors, as against FFmpeg's own and its seeks to where a damaged file says."""
    is_disks = isinstance(error, OSError) and not isinstance(error, av.FFmpegError)
    if is_disks and getattr(error, "errno", None) != errno.EINVAL:
        raise error
