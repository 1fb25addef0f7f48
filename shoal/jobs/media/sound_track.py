"""A file's sound as packets, each with the exact number of samples that it decodes to."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, islice
from typing import IO, Any, SupportsBytes

import av
from av.codec.context import Flags2
from av.container import InputContainer

from shoal.graph.errors import InputError
from shoal.jobs.media.container import Codec, Packets, as_packet, decoder_of
from shoal.jobs.media.truncation import is_truncated
from shoal.jobs.media.wav import Wav

Content = SupportsBytes | None
"""A packet; or in place of missing ones, no bytes for silence and None for damage."""

# FFmpeg's own Opus decoder holds samples back, so that a packet's are not its own.
DECODERS = {"opus": "libopus"}
UNPACKED = ("pcm_", "adpcm_", "gsm")  # their packets' lengths follow from their sizes
INDEPENDENT = (*UNPACKED[:2], "flac", "alac")  # their packets decode without those before
MOST_LEADING_JUNK = 100  # packets
# These count samples exactly, so a jump means that damaged packets were dropped.
EXACT_DEMUXERS = ("flac", "ogg")
LEAST_LOSS = 1024  # samples; a Vorbis packet's timestamp may be less than that too late
LEAST_PAUSE, LONGEST_GAP = 0.25, 600  # seconds; a longer one is a wrong timestamp


class SoundTrack:
    """Timestamps are rounded in some containers and absent in others. So one packet of each
    duration is decoded, which shows the length of all that have it."""

    def __init__(self, file: IO[bytes], container: InputContainer, wav: Wav | None) -> None:
        if (stream := container.streams.best("audio")) is None:
            raise InputError("the file has no sound track")
        self._file, self._demuxer, self._stream = file, container.format.name, stream
        context = decoder_of(stream)
        self._is_unpacked = context.name.startswith(UNPACKED)
        self._source = wav if wav and self._is_unpacked else Packets(container, stream)
        packets = iter(self._source.spans() if isinstance(self._source, Wav) else self._source)
        self._head: list[Any] = list(islice(packets, MOST_LEADING_JUNK))
        self._rest: Iterable[Any] = packets
        self.codec = _codec(context, wav, self._head[0].size if self._head else 0)
        self.is_independent = context.name.startswith(INDEPENDENT)
        self._decoder = self.codec.decoder()
        first = self._first_frame()
        self.rate: int = first.sample_rate
        self.channels: int = first.layout.nb_channels
        self.start = -self._priming(first)  # of the first packet: an encoder's delay is not sound
        self.end = 0  # these two once the packets have been read
        self.is_broken = False

    def _first_frame(self) -> Any:
        """A recording of a broadcast starts in the middle of a packet."""
        while self._head:
            if frames := self._decoded(self._head[0]):
                return frames[0]
            del self._head[0]
        raise InputError("the file has no sound that can be decoded")

    def _priming(self, first: Any) -> int:
        if (trims := _trims(self._head[0])) and trims[0]:
            return trims[0]
        own = first.side_data.get("SKIP_SAMPLES")
        return int.from_bytes(bytes(own)[:4], "little") if own else 0

    def _decoded(self, packet: SupportsBytes) -> list[Any]:
        with suppress(av.FFmpegError):
            return list(self._decoder.decode(as_packet(bytes(packet))))
        return []

    def __iter__(self) -> Iterator[tuple[int, Content]]:
        """Each length, and what fills it. Raises InputError where the sample rate changes."""
        lengths: dict[object, int] = {}
        tick = float(self.rate * (self._stream.time_base or 0))  # in samples
        is_exact = self._demuxer in EXACT_DEMUXERS
        origin, last, length = None, None, 0
        self.end, packets = self.start, chain(self._head, self._rest)
        following = next(packets)
        while (packet := following) is not None:
            following = next(packets, None)
            key = self._length_key(last, packet)
            if following is None or key not in lengths:
                if measured := self._measured(last, packet):
                    lengths[key] = measured
                elif following is None:  # a tag, or half a packet
                    break
            length = lengths.get(key, length)
            if last is not None and packet.pts is not None:  # the first may have been trimmed
                late = packet.pts * tick - self.end
                origin = late if origin is None else origin
                gap = round(late - origin)
                if not -LEAST_PAUSE < gap / self.rate < LONGEST_GAP:
                    origin = late
                elif gap > (max(length, LEAST_LOSS) if is_exact else LEAST_PAUSE * self.rate) - 1:
                    self.end += gap
                    yield gap, None if is_exact else b""
            if following is None:
                length -= self._padding(packet, length)
            self.end, last = self.end + length, packet
            yield length, packet
        self.is_broken = self._is_cut_short()

    def _length_key(self, last: Any, packet: Any) -> object:
        """Packets with one key have one length. In Vorbis that follows from the block sizes of two
        packets, which their first bytes give; FFmpeg's duration is wrong at the start of a page."""
        if self.codec.name == "vorbis":
            return None if last is None else memoryview(last)[0], memoryview(packet)[0]
        return packet.duration, packet.size * self._is_unpacked

    def _measured(self, last: SupportsBytes | None, packet: SupportsBytes) -> int:
        if last is not None and not self.is_independent:
            self._decoded(last)
        frames = self._decoded(packet)
        if any(frame.sample_rate != self.rate for frame in frames):
            raise InputError(f"the sample rate changes at {self.end / self.rate:.2f} s")
        return sum(frame.samples for frame in frames)

    def _padding(self, packet: Any, length: int) -> int:
        """What an encoder added to fill the last packet."""
        if (trims := _trims(packet)) and trims[1]:
            return min(trims[1], length)
        is_counted = self._stream.time_base == Fraction(1, self.rate) and packet.duration
        return max(length - packet.duration, 0) if is_counted else 0

    def _is_cut_short(self) -> bool:
        if self._source.is_broken or is_truncated(self._file, self._demuxer):
            return True
        stream = self._stream
        # An MP3's length is a guess unless it has an encoder's tag, which also gives a delay.
        is_stated = self._demuxer == "flac" or (self._demuxer == "mp3" and stream.start_time)
        stated = (stream.duration or 0) * (stream.time_base or 0)
        return bool(is_stated) and stated > self.end / self.rate + LEAST_PAUSE


def _codec(context: Any, wav: Wav | None, packet_size: int) -> Codec:
    attributes = {
        "sample_rate": context.sample_rate,
        "layout": context.layout.name,
        "extradata": context.extradata,
        "flags2": int(Flags2.skip_manual),  # or each piece would lose the encoder's delay
    }
    options = {"err_detect": "crccheck+explode"} if context.name == "flac" else {}
    if context.name.startswith(UNPACKED[1:]):
        block, bits = (wav.block, wav.bits) if wav else (packet_size, 4)
        options = {"block_align": str(block), "bits_per_coded_sample": str(bits)}
    if not (context.sample_rate and context.layout.nb_channels):
        raise InputError("the file has no sound that can be decoded")
    return Codec(DECODERS.get(context.name, context.name), attributes, options)


def _trims(packet: Any) -> tuple[int, int] | None:
    """The samples that the container drops from its start and from its end."""
    if not isinstance(packet, av.Packet) or not packet.has_sidedata("skip_samples"):
        return None
    data = bytes(packet.get_sidedata("skip_samples"))
    return int.from_bytes(data[:4], "little"), int.from_bytes(data[4:8], "little")
