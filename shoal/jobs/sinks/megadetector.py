"""MegaDetector's format, which camera-trap tools read.

It is specified at https://lila.science/megadetector-output-format.
"""

from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from shoal.jobs.sinks.document import Document, Row, corner_and_size, parsed
from shoal.jobs.sinks.formats import Rows


class MegaDetector(Document):
    info = {"format_version": "1.6"}  # noqa: RUF012

    def members(self, rows: Rows) -> dict[str, Any]:
        boxes = (box for row in parsed(rows) for box in row.get("boxes", ()))
        classes = {c["index"]: c["label"] or str(c["index"]) for box in boxes for c in _top(box)}
        second = {"classification_categories": dict(sorted(classes.items()))} if classes else {}
        files = (_file(list(own)) for _, own in groupby(parsed(rows), itemgetter("id")))
        return {"detection_categories": self.categories(rows), **second, "images": files}


def _file(rows: list[Row]) -> Row:
    """A `failure` says that nothing was read, so a video with good frames has an `error`."""
    good = [row for row in rows if "error" not in row]
    error = next((row["error"] for row in rows if "error" in row), None)
    if not good:
        return {"file": rows[0]["id"], "failure": error, "detections": None}
    entry, last = {"file": rows[0]["id"]}, good[-1]
    if "frame" in last:
        entry["frame_rate"] = round(last["frame"] / last["time"], 3) if last["time"] > 0 else 1
        entry["frames_processed"] = [row["frame"] for row in good]
    entry["detections"] = [_detection(row, box) for row in good for box in row["boxes"]]
    return entry | {"error": error} if error else entry


def _detection(row: Row, box: Row) -> Row:
    size = [row["width"], row["height"]] * 2
    detection = {
        "category": str(box["index"] + 1),
        "conf": round(box["score"], 4),
        "bbox": np.divide(corner_and_size(box["box"]), size).round(6),
    }
    if "frame" in row:
        detection["frame_number"] = row["frame"]
    if top := _top(box):
        detection["classifications"] = [[str(c["index"]), round(c["score"], 4)] for c in top]
    return detection


def _top(box: Row) -> list[Row]:
    """The classes that --then gave it."""
    return list(box.get("then", {}).get("top", ()))
