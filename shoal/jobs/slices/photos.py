"""Slices of photos. Boards on the driver's machine read the files themselves."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.api.network import Network
from shoal.backends.host.failures import describe
from shoal.backends.host.hook_process import call_unlocked
from shoal.backends.host.slices import PreparedSlices, Slice
from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.jobs.postprocess.tasks import Classify
from shoal.jobs.preprocess.resize import Photo, Resizer
from shoal.jobs.slices.slicer import SLICE_SECONDS, UNREAD, Cut, Made, Slicer, call_seconds, without
from shoal.jobs.sources.items import Id, InputFile, read_file

FEWEST_PHOTOS = 100  # of a job: a shorter one gains nothing
SLOWEST_BATCH = 1.0  # seconds, on a lane that is far behind the fastest
INPUT_BYTES = 4 << 20  # of a slice, once it is decoded

File = tuple[str, str] | bytes | None  # its path and stamp; or its content, if that could be read


class Decoded(NamedTuple):
    pixels: Array  # [photos, height, width] or [photos, height, width, 3]
    photos: list[Photo]
    errors: dict[int, str]  # by their place in the slice


@dataclass(frozen=True)
class PhotoSlicer(Slicer):
    folder: Path | None  # the driver's current one, if the boards see its files

    def longest(self, network: Network) -> int:
        """A batch has a slice for each of its lane's threads."""
        assert self.preprocessor.normalize
        tensor, layout = self.preprocessor.tensors[0], self.preprocessor.normalize.layout
        if layout.size is None:
            return 1
        nbytes = math.prod(layout.size) * layout.channels * tensor.dtype.itemsize
        times = [seconds * lane.width for lane, seconds in call_seconds(network).items()] or [1]
        fitting = min(SLICE_SECONDS / min(times), SLOWEST_BATCH / max(times))
        return 1 + min(int(fitting), INPUT_BYTES // nbytes)

    def read(self, cut: Cut) -> tuple[Sequence[Id], Sequence[File]]:
        files = cut.source.files[cut.numbers.start : cut.numbers.stop]
        sent = [(file.path, file.stamp) if self.folder else _content(file.path) for file in files]
        return cut.source.ids(cut.numbers), sent

    def before(self, item: tuple[Sequence[Id], Sequence[File]]) -> PreparedSlices:
        (ids, files), preprocessor = item, self.preprocessor
        pixels, photos, errors = call_unlocked(_decoded, preprocessor.resizer, self.folder, files)
        columns = preprocessor.of_pixels(pixels)
        checked = preprocessor.check([column[0] for column in columns])
        pairs = zip(columns, checked, strict=True)
        inputs = [Slice(column.reshape(len(photos), *first.shape)) for column, first in pairs]
        frames = () if isinstance(self.task, Classify) else photos  # they would travel again
        return PreparedSlices(inputs, (without(errors, ids), frames, errors))

    def after(self, outputs: Mapping[str, Any], context: Any) -> Made:
        ids, photos, errors = context
        return Made(self.encoded(outputs, ids, photos), errors)


def _content(path: str) -> bytes | None:
    with suppress(InputError):
        return read_file(path)
    return None


def _decoded(resizer: Resizer | None, folder: Path | None, files: Sequence[File]) -> Decoded:
    assert resizer
    made, errors = [], {}
    for at, file in enumerate(files):
        if isinstance(file, tuple):
            path, stamp = file
            path = path if path.startswith("/") else f"{folder}/{path}"
            # The stamp tells if the name means another file here, as /dev/stdin does.
            file = _content(path) if InputFile.at(path, "").stamp == stamp else None
        try:
            if file is None:
                raise InputError(UNREAD)
            made.append(resizer.prepared(file, keeps_photo=False))
        except InputError as error:
            errors[at] = describe(error)
    if not made:
        raise InputError(errors[0])
    return Decoded(np.stack([pixels for pixels, _ in made]), [photo for _, photo in made], errors)
