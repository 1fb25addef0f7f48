"""The kinds of file, and which of a folder's are a job's inputs."""

import os
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from shoal.graph.errors import InputError

PHOTO_SUFFIXES: tuple[str, ...] = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".hif", ".avif"),
    *(".png", ".apng", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
)
SOUND_SUFFIXES = (
    *(".wav", ".w64", ".aif", ".aiff", ".caf", ".flac", ".mp3"),
    *(".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".amr", ".mka"),
)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi")
MEDIA_SUFFIXES = (*SOUND_SUFFIXES, *VIDEO_SUFFIXES)
ARRAY_SUFFIXES = (".npy", ".npz")
LIST_SUFFIXES = (".txt", ".lst", ".list")
# Files that go with a folder's items, and may outnumber them.
SIDECAR_SUFFIXES = ("", ".txt", ".csv", ".json", ".xml", ".xmp", ".aae")


class Reads(NamedTuple):
    """What the model and the hook can take, besides photos and arrays."""

    any_file: bool = False  # the job brings its own decoding
    sound: bool = False
    video: bool = False
    pictures: bool = True  # False if the model's input is not shaped like one


def chosen_suffixes(found: Counter[str], reads: Reads) -> Collection[str]:
    """Those among a folder's that are inputs."""

    def number(suffixes: Collection[str]) -> int:
        return sum(found[suffix] for suffix in suffixes)

    if reads.sound:
        if number(SOUND_SUFFIXES) > number(ARRAY_SUFFIXES):
            return SOUND_SUFFIXES
        kinds = (ARRAY_SUFFIXES, VIDEO_SUFFIXES, PHOTO_SUFFIXES)
        return next((kind for kind in kinds if number(kind)), ())
    if reads.any_file and not reads.video:
        rivals = number(ARRAY_SUFFIXES) + number(PHOTO_SUFFIXES) * reads.pictures
        if number(MEDIA_SUFFIXES) > rivals:
            return found.keys() - {*PHOTO_SUFFIXES, *ARRAY_SUFFIXES, *SIDECAR_SUFFIXES}
    has_videos = number(PHOTO_SUFFIXES) or number(VIDEO_SUFFIXES) > number(ARRAY_SUFFIXES)
    pictures = (*PHOTO_SUFFIXES, *VIDEO_SUFFIXES) if reads.video and has_videos else PHOTO_SUFFIXES
    wanted = next((kind for kind in (pictures, ARRAY_SUFFIXES) if number(kind)), ())
    if not wanted and reads.any_file:
        return found.keys()
    for suffix, count in found.items():
        is_usable = suffix in ARRAY_SUFFIXES or reads.any_file
        if is_usable and count > number(wanted) and suffix not in SIDECAR_SUFFIXES:
            own = next(kind for kind in found if kind in wanted)
            raise InputError(
                f"the input has more {suffix} files than {own} files, and either could be "
                f"meant: choose with a glob, such as 'FOLDER/**/*{suffix}'"
            )
    return wanted


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 - a Path costs more than the call
