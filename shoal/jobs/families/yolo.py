"""The layouts of YOLO outputs. A row is a box, its scores, and what the task adds."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model
from shoal.jobs.postprocess.detection.decoder import Candidates, Decoder, corners
from shoal.jobs.postprocess.tasks import Outputs, real, without_nan
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.wording import count

# TFLite exports give fractions or pixels, by their age. No centre is this far out in fractions,
# and some centre always is in pixels.
MOST_FRACTION = 3
MOST_SCORE = 1.05  # a quantised 1 may come out a little more
STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


@dataclass(frozen=True)
class YoloDecoder(Decoder):
    rows: Tensor
    classes: int | None
    task: str = "detect"
    prototypes: Tensor | None = None  # for "segment"
    channels_first: bool = True  # of the prototypes, as of the input
    keypoints: tuple[int, ...] = (0, 0)  # for "pose": how many, and the numbers of each

    row_axis: ClassVar[int] = 2  # the one along which a row's numbers lie
    before_scores: ClassVar[int] = 4

    @classmethod
    def of(
        cls, model: Model, task: str, classes: int | None, channels_first: bool,
        keypoints: tuple[int, ...] = (0, 0),
    ) -> "YoloDecoder | None":  # fmt: skip
        """None if the outputs do not have this layout. It counts `classes` if they are None."""
        rows = [tensor for tensor in model.outputs if tensor.rank == 3]
        maps = [tensor for tensor in model.outputs if tensor.rank == 4]
        if len(rows) != 1 or (task == "segment" and len(maps) != 1):
            return None
        prototypes = maps[0] if task == "segment" else None
        decoder = cls(rows[0], classes, task, prototypes, channels_first, keypoints)
        added = decoder.added(prototypes.shape if prototypes else None)
        if decoder.row_length is None or added is None:
            return decoder
        return decoder.fitted(decoder.row_length - added)

    @property
    def row_length(self) -> int | None:
        return self.rows.shape[self.row_axis]

    def added(self, prototypes: tuple[int | None, ...] | None) -> int | None:
        """How many numbers the task adds to a row, given the prototypes' shape."""
        if prototypes:
            return prototypes[1 if self.channels_first else 3]
        return 1 if self.task == "obb" else math.prod(self.keypoints)

    def fitted(self, width: int) -> "YoloDecoder | None":
        """For rows of which the box and the scores take `width` numbers."""
        classes = width - self.before_scores
        fits = classes > 0 and self.classes in (None, classes)
        if not fits:
            return None
        return self if self.classes else replace(self, classes=classes)

    def read(self, rows: Array, size: Size, min_score: float) -> tuple[Array, Candidates]:
        """Which rows are candidates, and their boxes in the model's own units."""
        raise NotImplementedError

    def __call__(self, outputs: Outputs, size: Size, min_score: float) -> Candidates:
        rows = real(self.rows, outputs)[0].astype(np.float32, copy=False)
        rows = rows.T if self.row_axis == 1 else rows
        prototypes = real(self.prototypes, outputs) if self.prototypes else None
        width = rows.shape[1] - (self.added(None if prototypes is None else prototypes.shape) or 0)
        if self.fitted(width) is None:  # a dynamic model's shapes show only now
            raise InputError(
                f"the model gave rows of {rows.shape[1]}, which its decoder cannot read"
            )
        chosen, found = self.read(rows[:, :width], size, min_score)
        if found.scores.max(initial=0) > MOST_SCORE:
            raise InputError("the model gave scores over 1: check --decoder and --task")
        in_pixels = self.in_pixels(rows)
        found = found._replace(boxes=found.boxes / (size * 2) if in_pixels else found.boxes)
        added = rows[chosen, width:]
        if prototypes is not None:
            maps = prototypes[0] if self.channels_first else prototypes[0].transpose(2, 0, 1)
            return found._replace(coefficients=added, prototypes=maps)
        if self.task == "pose":
            points = added.reshape(len(added), *self.keypoints).astype(np.float64)
            # Old TFLite exports give boxes in fractions, but points in pixels.
            if in_pixels or (len(points) and np.median(points[..., :2]) > MOST_FRACTION):
                points[..., :2] /= size
            return found._replace(keypoints=points)
        if self.task == "obb":
            return found._replace(angles=without_nan(added[:, 0], "angles"))
        return found

    def in_pixels(self, rows: Array) -> bool:
        return bool((rows[:, :2] > MOST_FRACTION).any())


class AnchorFree(YoloDecoder):
    """YOLOv8, 11 and 26: [1, (cx, cy, w, h, *scores), cells]."""

    overlaps = True
    row_axis = 1

    def read(self, rows: Array, size: Size, min_score: float) -> tuple[Array, Candidates]:
        best = without_nan(rows[:, 4:].max(axis=1))
        (chosen,) = np.nonzero(best >= min_score)
        rows = rows[chosen]
        return chosen, Candidates(corners(rows), best[chosen], rows[:, 4:].argmax(axis=1))


class Anchored(YoloDecoder):
    """YOLOv5: [1, anchors, (cx, cy, w, h, objectness, *scores)]."""

    overlaps = True
    before_scores = 5

    def read(self, rows: Array, size: Size, min_score: float) -> tuple[Array, Candidates]:
        (chosen,) = np.nonzero(without_nan(rows[:, 4]) >= min_score)
        rows = rows[chosen]
        scores = without_nan(rows[:, 4] * rows[:, 5:].max(axis=1))
        return chosen, Candidates(corners(rows), scores, rows[:, 5:].argmax(axis=1))


class EndToEnd(YoloDecoder):
    """Already suppressed: [1, boxes, (left, top, right, bottom, score, class)]."""

    def fitted(self, width: int) -> YoloDecoder | None:
        return self if width == 6 else None

    def read(self, rows: Array, size: Size, min_score: float) -> tuple[Array, Candidates]:
        (chosen,) = np.nonzero(without_nan(rows[:, 4]) >= min_score)
        rows = rows[chosen]
        classes = np.rint(without_nan(rows[:, 5], "classes")).astype(int)
        if self.classes and classes.max(initial=0) >= self.classes:
            labels = count(self.classes, "label")
            raise InputError(f"the model gave class {classes.max()}, but has only {labels}")
        boxes = corners(rows) if self.has_centres else rows[:, :4]
        return chosen, Candidates(boxes, rows[:, 4], classes)

    @property
    def has_centres(self) -> bool:
        return self.task == "obb"

    def in_pixels(self, rows: Array) -> bool:
        return super().in_pixels(rows if self.has_centres else (rows[:, :2] + rows[:, 2:4]) / 2)


class RtDetr(EndToEnd):
    """[1, queries, (cx, cy, w, h, *scores)]; newer exports have a score and a class instead."""

    has_centres = True

    def fitted(self, width: int) -> YoloDecoder | None:
        return self if width == 6 else YoloDecoder.fitted(self, width)

    def read(self, rows: Array, size: Size, min_score: float) -> tuple[Array, Candidates]:
        # Two classes make rows of six in either form, but scores are never all whole numbers.
        if rows.shape[1] == 6 and (self.classes not in (None, 2) or not (rows[:, 5] % 1).any()):
            return super().read(rows, size, min_score)
        scores = without_nan(rows[:, 4:].max(axis=1))
        return np.arange(len(rows)), Candidates(corners(rows), scores, rows[:, 4:].argmax(axis=1))


def cell_counts(size: Size) -> dict[int, tuple[int, ...]]:
    """The strides of the usual grids over an input of this size, by their number of cells."""
    return {
        sum(math.ceil(size[0] / s) * math.ceil(size[1] / s) for s in strides): strides
        for strides in reversed(STRIDES)
    }
