"""Which files are a job's inputs, from the model, the hook and the job's earlier runs."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from shoal.graph.model import Model
from shoal.jobs.families.recognition import reads_text
from shoal.jobs.options import SOUND_OPTIONS, FileName, JobOptions
from shoal.jobs.settings import VIDEOS
from shoal.jobs.sinks.paths import Paths
from shoal.jobs.sound_choice import has_sample_rate, may_read_sound
from shoal.jobs.sources.inputs import Inputs, find_inputs
from shoal.jobs.sources.kinds import MEDIA_SUFFIXES, PHOTO_SUFFIXES, VIDEO_SUFFIXES, Reads
from shoal.jobs.sources.tables.rows import Columns
from shoal.wording import Notify

FIXED_COLUMNS = (".csv", ".npz")  # formats in which a video's rows need columns from the start


class Chosen(NamedTuple):
    inputs: Inputs
    is_sound: bool
    takes_videos: bool  # in this run and in later ones
    has_videos: bool  # or at least their columns


def choose_inputs(
    model: Model,
    given: FileName | Sequence[FileName],
    paths: Paths,
    options: JobOptions,
    earlier: Mapping[str, Any] | None,
    notify: Notify,
    *,
    has_truth: bool,
) -> Chosen:
    """`earlier` are the settings of the job that this one resumes."""
    names = [
        os.fspath(name) for name in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
    columns = None
    if options.column is not None:
        columns = Columns(options.column, options.id_column, options.column_type)

    def find(reads: Reads) -> tuple[Inputs, list[str]]:
        lines: list[str] = []
        return find_inputs(
            names, reads, own=paths.own(), notify=lines.append, columns=columns
        ), lines

    any_file = options.preprocess is not None or reads_text(model, options)
    pictures = any(tensor.rank >= 3 for tensor in model.inputs[:1])
    sound = may_read_sound(model, options)
    could = options.every is not None or (pictures and not (any_file or sound))
    video = could and (not has_truth if earlier is None else bool(earlier.get(VIDEOS)))
    reads = Reads(any_file, sound, video or options.every is not None, pictures)
    inputs, lines = find(reads)
    has_videos = reads.video and inputs.has_suffix(VIDEO_SUFFIXES)
    if has_videos and not find_spec("av") and not earlier and inputs.has_suffix(PHOTO_SUFFIXES):
        inputs, lines = find(reads := reads._replace(video=False))
        lines.append("videos need an extra: pip install 'shoal[media]', and then --overwrite")
        has_videos = False
    elif could and earlier and not reads.video and inputs.skipped.keys() & VIDEO_SUFFIXES:
        lines.append("the job began without videos, so it goes on without; --overwrite reads them")
    for line in lines:
        notify(line)
    if paths.suffix in FIXED_COLUMNS:
        has_videos = has_videos or (reads.video and earlier is not None)
        reads = reads._replace(video=has_videos)
    is_sound = sound and inputs.has_files and _is_sound(model, options, inputs)
    if not is_sound:
        options.refuse(*SOUND_OPTIONS, because="no input is a recording")
    if is_sound or not has_videos:
        options.refuse(
            "every", because="--hop spaces windows" if is_sound else "no input is a video"
        )
    return Chosen(inputs, is_sound, reads.video, has_videos)


def _is_sound(model: Model, options: JobOptions, inputs: Inputs) -> bool:
    """A waveform's shape alone may be that of any vector."""
    is_said = options.given(*SOUND_OPTIONS) or has_sample_rate(model, options)
    return bool(is_said) or inputs.has_suffix(MEDIA_SUFFIXES)
