"""The task of every detector: threshold, suppress, and place the boxes on the photo."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.jobs.postprocess.detection.decoder import Candidates, Decoder
from shoal.jobs.postprocess.detection.polygons import mask_polygon, rotated_corners
from shoal.jobs.postprocess.detection.suppression import suppress, suppress_rotated
from shoal.jobs.postprocess.labels import Labels, label_of
from shoal.jobs.postprocess.tasks import Answer, Outputs, Task, without_nan
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.resize import Frame, Photo

# What each task adds to a box.
BOX_FIELDS = {
    "detect": (),
    "segment": ("polygon",),
    "pose": ("keypoints",),
    "obb": ("angle", "polygon"),
}
MOST_CANDIDATES = 30_000
WHOLE = Frame((1, 1), (0, 0, 1, 1))  # an array is no photo: its boxes stay fractions


class Thresholds(NamedTuple):
    min_score: float = 0.5
    iou: float | None = None
    max_boxes: int | None = None
    across_classes: bool = False  # whether a box suppresses those of other classes too

    def __str__(self) -> str:
        most = f"; at most {self.max_boxes:,} a photo" if self.max_boxes else ""
        rivals = "" if self.across_classes else " of their class"
        overlap = f" and have an IoU of at most {self.iou} with better ones{rivals}"
        return f"boxes that score at least {self.min_score}{overlap * (self.iou is not None)}{most}"


@dataclass(frozen=True)
class Detect(Task):
    decoder: Decoder
    labels: Labels
    thresholds: Thresholds
    name: str = "detect"  # one of BOX_FIELDS
    classes: tuple[int, ...] | None = None  # the only ones to keep
    input_size: Size | None = None  # for items that are not photos
    gives_size: bool = True  # whether a row has the photo's width and height

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        if isinstance(context, Photo):
            frame, size = context.frame, context.input_size
        else:
            frame, size = context if isinstance(context, Frame) else WHOLE, self._fixed_size()
        found = self._choose(self.decoder(outputs, size, self.thresholds.min_score), size)
        shapes = self._shapes(found, frame, size) if len(found.scores) else []
        boxes = [
            {"index": index, "label": label_of(self.labels, index), "score": score, **shape}
            for index, score, shape in zip(
                found.classes.tolist(), found.scores.tolist(), shapes, strict=True
            )
            if shape
        ]
        if frame is WHOLE or not self.gives_size:
            return Answer({"boxes": boxes})
        return Answer({"width": frame.size[0], "height": frame.size[1], "boxes": boxes})

    def _fixed_size(self) -> Size:
        if self.input_size is None:
            raise InputError("the model takes any size, so its boxes can be read only for photos")
        return self.input_size

    def _choose(self, found: Candidates, size: Size) -> Candidates:
        """Best first, with ties to the earliest."""
        min_score, iou, max_boxes, across_classes = self.thresholds
        without_nan(found.boxes, "boxes")
        order = np.argsort(-found.scores, kind="stable")
        order = order[found.scores[order].astype(np.float64) >= min_score]
        if self.classes is not None:
            order = order[np.isin(found.classes[order], self.classes)]
        if iou is None or len(order) < 2:
            return found.take(order[:max_boxes])
        found = found.take(order[:MOST_CANDIDATES])
        groups, most = found.classes * (not across_classes), max_boxes or len(order)
        if found.angles is None:
            return found.take(suppress(found.boxes, groups, iou, most))
        pixels = found.boxes * (size * 2)
        return found.take(suppress_rotated(pixels, found.angles, groups, iou, most))

    def _shapes(self, found: Candidates, frame: Frame, size: Size) -> list[dict[str, Any] | None]:
        """The box and what the task adds to it; None for an object that is not on the photo."""
        digits = 4 if frame is WHOLE else 1

        def placed(points: Array) -> Array:
            return np.asarray(frame.locate(points).clip(0, frame.size).round(digits))

        boxes, added = found.boxes, dict[str, list[Any]]()
        if found.angles is not None:
            corners = rotated_corners(boxes * (size * 2), found.angles) / size
            boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
            corners = frame.locate(corners)  # unclipped, so that it stays a rectangle
            x, y = (corners[:, 1] - corners[:, 0]).T
            added["angle"] = np.arctan2(y, x).round(4).tolist()
            added["polygon"] = corners.round(digits).tolist()
        if found.keypoints is not None:
            points, scores = np.split(without_nan(found.keypoints, "key points"), [2], axis=-1)
            added["keypoints"] = np.dstack([placed(points), scores.astype(float).round(4)]).tolist()
        if self.name == "segment":
            assert found.coefficients is not None and found.prototypes is not None
            polygons = (
                mask_polygon(coefficients, found.prototypes, box, size)
                for coefficients, box in zip(found.coefficients, boxes, strict=True)
            )
            added["polygon"] = [None if p is None else placed(p).tolist() for p in polygons]
        boxes = frame.to_pixels(boxes)
        visible = (boxes[:, 0] < boxes[:, 2]) & (boxes[:, 1] < boxes[:, 3])
        shapes = (
            {"box": box, **{name: added[name][at] for name in BOX_FIELDS[self.name]}}
            for at, box in enumerate(boxes.round(digits).tolist())
        )
        return [
            shape if is_visible and None not in shape.values() else None
            for shape, is_visible in zip(shapes, visible, strict=True)
        ]
