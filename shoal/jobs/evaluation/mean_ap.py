"""Scores a detector's boxes against COCO annotations, with pycocotools."""

import io
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.extras import import_extra
from shoal.graph.errors import InputError
from shoal.jobs.evaluation.annotations import Annotations, Key
from shoal.jobs.evaluation.names import ItemIndex
from shoal.jobs.postprocess.detection.task import Detect
from shoal.jobs.sinks.document import corner_and_size
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.text import plain
from shoal.wording import Notify, count, listing

USUAL_MIN_SCORE = 0.001
SIDES = ("width", "height")

Box = tuple[int, int, list[float], dict[str, Any]]  # item, category, bbox, and other fields


@dataclass(frozen=True)
class MeanAP:
    """COCO's mean average precision of boxes, from 0 to 1. It is NaN if no scored photo has any."""

    overall: float  # the mean for IoUs of 0.5 to 0.95
    at_50: float
    at_75: float
    scored: int  # photos that neither failed nor are unmatched
    failed: int
    unmatched: int  # photos that the annotations do not list
    unused: int  # images of the annotations that name no item


class BoxTruth:
    """Categories and classes are matched by name: COCO's ids have gaps that most models close."""

    def __init__(self, path: Path, inputs: Inputs, task: Detect, notify: Notify) -> None:
        self._coco = import_extra("pycocotools.coco", "coco", "--truth for a detector")
        self._cocoeval = import_extra("pycocotools.cocoeval", "coco", "--truth for a detector")
        self._path, self._notify = path, notify
        self._truth = Annotations(path)
        self._images = self._match_images(inputs)
        self._names = {key: plain(entry["name"]) for key, entry in self._truth.categories.items()}
        self._labels = {
            index: plain(label)
            for index, label in enumerate(task.labels)
            if label and (task.classes is None or index in task.classes)
        }
        self._numbers = self._match_categories(task)
        if (min_score := task.thresholds.min_score) > USUAL_MIN_SCORE:
            notify(
                f"mAP counts only the boxes that score at least {min_score}; "
                f"published figures commonly use --min-score {USUAL_MIN_SCORE}"
            )

    def _match_images(self, inputs: Inputs) -> dict[int, Key]:
        """By the item's position."""
        index = ItemIndex([item.id for item in inputs], inputs, self._path.parent)
        names = [image["file_name"] for image in self._truth.images.values()]
        images: dict[int, Key] = {}
        for key, name, position in zip(self._truth.images, names, index.find(names), strict=True):
            if position is not None and images.setdefault(position, key) != key:
                raise InputError(f"{self._path} lists the photo {name} twice")
        if not images:
            raise InputError(
                f"{self._path} names none of the job's photos: it has {listing(names) or 'none'}"
            )
        return images

    def _match_categories(self, task: Detect) -> dict[str, int]:
        """A number for each name that both have."""
        if not any(task.labels):
            raise InputError(
                "--truth matches classes by name, and the model has none: use --labels"
            )
        used = {self._names[box.category] for box in self._truth.boxes}
        labels = set(self._labels.values())
        if not used & labels:
            whose = "the model's classes" if task.classes is None else "the --classes"
            raise InputError(
                f"{self._path} has no box of {whose} ({listing(sorted(labels))}): "
                f"it has {listing(sorted(used)) or 'none'}"
            )
        if (others := sorted(used - labels)) and task.classes is None:
            self._notify(f"mAP leaves out what the model has no class for: {listing(others)}")
        return {name: number for number, name in enumerate(sorted(used & labels))}

    def score(self, rows: Iterable[Mapping[str, Any]]) -> MeanAP:
        """`rows` follow the inputs, and may stop short of them."""
        positions: dict[Key, int] = {}
        found: list[Box] = []
        failed, unmatched, resized = 0, 0, []
        for position, row in enumerate(rows):
            if "error" in row:
                failed += 1
            elif (key := self._images.get(position)) is None:
                unmatched += 1
            else:
                positions[key], image = position, self._truth.images[key]
                if any(row.get(s) and image.get(s) not in (None, 0, row[s]) for s in SIDES):
                    resized.append(image["file_name"])
                found += (
                    (position, number, corner_and_size(box["box"]), {"score": box["score"]})
                    for box in row["boxes"]
                    if (number := self._numbers.get(self._labels.get(box["index"], ""))) is not None
                )
        if resized:
            self._notify(
                f"warning: {self._path} gives another size for {count(len(resized), 'photo')} "
                f"({listing(resized)}), so its boxes may not fit the upright photo"
            )
        true = [
            (positions[box.image], self._numbers[name], box.bbox, {"iscrowd": box.is_crowd})
            for box in self._truth.boxes
            if box.image in positions and (name := self._names[box.category]) in self._numbers
        ]
        overall, at_50, at_75 = self._evaluate(positions.values(), true, found)
        unused = len(self._truth.images) - len(self._images)
        return MeanAP(overall, at_50, at_75, len(positions), failed, unmatched, unused)

    def _evaluate(self, photos: Iterable[int], true: list[Box], found: list[Box]) -> list[float]:
        images = [{"id": position} for position in photos]
        if not true:
            return [float("nan")] * 3
        with redirect_stdout(io.StringIO()):  # it prints each step
            sets = (self._data_set(images, boxes) for boxes in (true, found))
            evaluation = self._cocoeval.COCOeval(*sets, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return [float(value if value >= 0 else "nan") for value in evaluation.stats[:3]]

    def _data_set(self, images: list[dict[str, int]], boxes: list[Box]) -> Any:
        data = self._coco.COCO()
        annotations = [
            {"id": id, "image_id": image, "category_id": category, "bbox": bbox}
            | {"area": bbox[2] * bbox[3], **more}
            for id, (image, category, bbox, more) in enumerate(boxes, 1)  # 0 means "no match"
        ]
        categories = [{"id": number} for number in self._numbers.values()]
        data.dataset = {"images": images, "categories": categories, "annotations": annotations}
        data.createIndex()
        return data
