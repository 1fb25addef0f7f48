"""YOLO's label files: a line for each object, in fractions of the photo's size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.jobs.postprocess.labels import Labels
from shoal.jobs.postprocess.tasks import Answer, Outputs, Postprocess, SideFile
from shoal.jobs.sinks.coco import keypoints
from shoal.jobs.sinks.formats import utf8


@dataclass(frozen=True)
class WithLabelFile:
    """Runs beside the backend, after the task."""

    task: Postprocess

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        answer = self.task(outputs, context)
        file = SideFile("label_file", label_file(answer.fields))
        return answer._replace(files=(*answer.files, file))


def label_file(fields: Mapping[str, Any]) -> bytes:
    size = fields["width"], fields["height"]
    lines = []
    for box in fields["boxes"]:
        # Trainers reject a photo with a point outside it, where a rotated box's corner may lie.
        points = np.clip(np.reshape(box.get("polygon", box["box"]), (-1, 2)) / size, 0, 1)
        if "polygon" not in box:
            points = np.array([points.mean(axis=0), points[1] - points[0]])
        words = [str(box["index"]), *(f"{value:.6f}" for value in points.flat)]
        words += (f"{x / size[0]:.6f} {y / size[1]:.6f} {seen}" for x, y, seen in keypoints(box))
        lines.append(" ".join(words) + "\n")
    return "".join(lines).encode()


def class_list(labels: Labels) -> bytes:
    names = (" ".join((label or "").split()) or str(index) for index, label in enumerate(labels))
    return utf8("".join(f"{name}\n" for name in names))
