"""Which of a job's inputs give many rows, and how they are cut and decoded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shoal.extras import import_extra
from shoal.jobs.preprocess.waveform import Windows
from shoal.jobs.settings import CUTS
from shoal.jobs.sources.items import Item
from shoal.jobs.sources.kinds import VIDEO_SUFFIXES, suffix_of
from shoal.jobs.sources.pieces import CUTTING, Cutter
from shoal.wording import Notify

SOUND_SETTINGS = ("--sample-rate", "--window, in samples,", "--hop, in samples,", "the context")


@dataclass(frozen=True)
class Splitting:
    """With no fields given, each input is one row."""

    places: tuple[str, ...] = ()  # the fields that tell an input's rows apart
    cut: Cutter | None = None
    decode: Callable[[Any], Iterator[tuple[dict[str, Any], Any]]] | None = None
    is_cut: Callable[[Item], bool] = lambda item: False
    settings: Mapping[str, Any] = field(default_factory=dict)  # that decide the rows


def of_sound(windows: Windows, cells_are_files: bool) -> Splitting:
    import_extra("av", "media", "sound")
    from shoal.jobs.media.sound_cutting import cut_sound
    from shoal.jobs.media.sound_decoding import decode_sound

    return Splitting(
        ("start", "end"),
        partial(cut_sound, windows),
        partial(decode_sound, windows),
        lambda item: cells_are_files or item.path is not None,
        {CUTS: CUTTING, **dict(zip(SOUND_SETTINGS, windows, strict=True))},
    )


def of_video(every: float | None, notify: Notify) -> Splitting:
    import_extra("av", "media", "video")
    from shoal.jobs.media.video_cutting import cut_video
    from shoal.jobs.media.video_decoding import decode_video

    notify(f"videos: {f'a frame every {every:g} s' if every else 'every frame'}, upright")
    cut, settings = partial(cut_video, every), {CUTS: CUTTING, "--every": every}
    return Splitting(("frame", "time"), cut, decode_video, _is_video, settings)


def _is_video(item: Item) -> bool:
    return item.path is not None and suffix_of(item.path) in VIDEO_SUFFIXES
