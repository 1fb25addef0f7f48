"""Makes recordings and videos, and decodes them whole, as a plain loop over PyAV does."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

CODECS = {
    ".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".ogg": "vorbis",
    ".opus": "libopus", ".m4a": "aac", ".webm": "libopus", ".aiff": "pcm_s24be",
}  # fmt: skip


def chirp(seconds, rate, channels=2):
    """[channels, samples]. No two stretches of it are alike, and it starts and stops abruptly."""
    time = np.arange(round(seconds * rate)) / rate
    gate = np.sin(9 * time) > -0.5
    tones = [np.sin(2 * np.pi * (200 + 90 * c) * time * (1 + time / 40)) for c in range(channels)]
    return (0.4 * gate * np.array(tones)).astype(np.float32)


def save_sound(name, samples, rate, codec=None, muxing=None, **options):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", container_options=muxing or {}) as file:
        add_sound(file, samples, rate, codec or CODECS[path.suffix], **options)()
    return path


def add_sound(file, samples, rate, codec, **options):
    """Adds the stream, and returns what writes it."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    stream = file.add_stream(codec, rate, {"strict": "-2", **options}, layout=layout)

    def write():
        for start in range(0, samples.shape[1], 4000):
            part = np.ascontiguousarray(samples[:, start : start + 4000])
            frame = av.AudioFrame.from_ndarray(part, "fltp", layout)
            frame.sample_rate, frame.pts = rate, start
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))

    return write


def whole_sound(path, rate):
    """Mono, at that rate."""
    with av.open(path) as file:
        floats = av.AudioResampler("fltp")
        decoder = file.streams.audio[0].codec_context
        if decoder.name == "opus":  # FFmpeg has two, which differ in the fourth digit
            decoder, header = av.CodecContext.create("libopus", "r"), decoder
            decoder.extradata, decoder.layout = header.extradata, header.layout
        decoded = (frame for packet in file.demux(audio=0) for frame in decoder.decode(packet))
        frames = [made for frame in decoded for made in floats.resample(frame)]
    mono = np.concatenate([frame.to_ndarray() for frame in frames], axis=1).mean(axis=0)
    return resampled(mono, frames[0].sample_rate, rate)


def resampled(mono, rate, new_rate):
    frame = av.AudioFrame.from_ndarray(mono[np.newaxis], "flt", "mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler("flt", "mono", new_rate)
    frames = resampler.resample(frame) + resampler.resample(None)
    return np.concatenate([frame.to_ndarray()[0] for frame in frames if frame])


def moving(count, width=48, height=32):
    """Frames that all differ, and have no symmetry."""
    y, x = np.mgrid[:height, :width]
    planes = ([4 * x + 3 * n, 7 * y + n, (x + n) % 16 * 15] for n in range(count))
    return [np.stack(plane, axis=-1).astype(np.uint8) for plane in planes]


def save_video(name, frames, codec="libx264", times=None, muxing=None, adjust=None, **options):
    """At 25 frames a second, or at `times` in milliseconds. `adjust` gets the file and the stream,
    and may return what writes another stream."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    tick = Fraction(1, 25 if times is None else 1000)
    with av.open(path, "w", container_options=muxing or {}) as file:
        stream = file.add_stream(codec, 25, options, time_base=tick)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = options.get("pixel_format", "yuvj420p" if codec == "mjpeg" else "yuv420p")
        stream.codec_context.time_base, stream.codec_context.thread_count = tick, 1
        write_more = adjust and adjust(file, stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = number if times is None else times[number], tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
        if write_more:
            write_more()
    return path


def whole_video(path):
    """Each frame's time and pixels."""
    with av.open(path) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]
