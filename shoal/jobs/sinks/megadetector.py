"""MegaDetector's format, which camera-trap tools read.

It is specified at https://lila.science/megadetector-output-format.
"""

from typing import Any

import numpy as np

from shoal.jobs.sinks.document import Document, Row, corner_and_size, parsed
from shoal.jobs.sinks.formats import Rows


class MegaDetector(Document):
    info = {"format_version": "1.6"}  # noqa: RUF012

    def members(self, rows: Rows) -> dict[str, Any]:
        return {"detection_categories": self.categories(rows), "images": map(_image, parsed(rows))}


def _image(row: Row) -> Row:
    if "error" in row:
        return {"file": row["id"], "failure": row["error"], "detections": None}
    size = [row["width"], row["height"]] * 2
    detections = [
        {
            "category": str(box["index"] + 1),
            "conf": round(box["score"], 4),
            "bbox": np.divide(corner_and_size(box["box"]), size).round(6),
        }
        for box in row["boxes"]
    ]
    return {"file": row["id"], "detections": detections}
