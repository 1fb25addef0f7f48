"""A COCO data set, whose annotations also have the scores of COCO's results format."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shoal.jobs.postprocess.detection.polygons import area
from shoal.jobs.postprocess.detection.pose import point_names, skeleton, visible_points
from shoal.jobs.sinks.document import Document, Row, corner_and_size, parsed
from shoal.jobs.sinks.formats import Rows

VISIBLE = 2


class Coco(Document):
    info = {"description": "Found by Shoal"}  # noqa: RUF012

    def members(self, rows: Rows) -> dict[str, Any]:
        def photos() -> Iterator[tuple[int, Row]]:
            return ((id, row) for id, row in enumerate(parsed(rows), 1) if "error" not in row)

        def boxes() -> Iterator[tuple[int, Row]]:
            return ((id, box) for id, row in photos() for box in row["boxes"])

        points = next((len(box.get("keypoints", ())) for _, box in boxes()), 0)
        pose = {
            "keypoints": point_names(points),
            "skeleton": [[start + 1, end + 1] for start, end in skeleton(points)],
        }
        return {
            "licenses": [],
            "categories": (
                {"id": id, "name": name, **(pose if points else {})}
                for id, name in self.categories(rows).items()
            ),
            "images": (
                {"id": id, "file_name": row["id"], **_some(row, "frame", "time", "width", "height")}
                for id, row in photos()
            ),
            "annotations": (
                {"id": id, "image_id": image, **_annotation(box)}
                for id, (image, box) in enumerate(boxes(), 1)
            ),
            "failed": (
                {"file_name": row["id"], **_some(row, "frame", "time", "error")}
                for row in parsed(rows)
                if "error" in row
            ),
        }


def keypoints(box: Mapping[str, Any]) -> list[tuple[float, float, int]]:
    """With a flag for a score: a doubtful point is "not labelled", which is three zeros."""
    seen = visible_points(box)
    count = len(box.get("keypoints", ()))
    return [(*seen[at], VISIBLE) if at in seen else (0, 0, 0) for at in range(count)]


def _some(fields: Row, *names: str) -> Row:
    return {name: fields[name] for name in names if name in fields}


def _annotation(box: Row) -> Row:
    bbox = corner_and_size(box["box"])
    polygon = np.array(box.get("polygon", ()))
    annotation = {
        "category_id": box["index"] + 1,
        "bbox": bbox,
        "score": box["score"],
        "area": round(area(polygon) if polygon.size else bbox[2] * bbox[3], 2),
        "iscrowd": 0,
        **_some(box, "then"),
    }
    if polygon.size:
        annotation["segmentation"] = [polygon.ravel()]
    if points := keypoints(box):
        annotation["keypoints"] = [value for point in points for value in point]
        annotation["num_keypoints"] = len(visible_points(box))
    return annotation
