"""YOLOX, whose files say nothing of themselves."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from shoal.graph.errors import InputError, ModelError
from shoal.graph.ir import Array
from shoal.graph.model import Model
from shoal.jobs.families.description import Description, PhotoInput, picture_layout, shapes
from shoal.jobs.families.yolo import Anchored, cell_counts
from shoal.jobs.postprocess.detection.decoder import Candidates, corners
from shoal.jobs.postprocess.detection.task import Thresholds
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.scaling import Letterbox

ORIGIN = "--decoder yolox"
SIZE = (640, 640)  # for a model that takes any


def describe(model: Model) -> Description:
    layout = picture_layout(model, ORIGIN)
    decoder = YoloxDecoder.of(model, "detect", None, layout.channels_first)
    size = layout.size or SIZE
    if decoder is None or decoder.rows.shape[1] not in (None, *cell_counts(size)):
        raise ModelError(f"{ORIGIN} reads [1, cells, 5 + classes], not {shapes(model.outputs)}")
    photo = PhotoInput(layout, CornerLetterbox(size), std=(1.0,), bgr=True)
    described = Description("yolox", ORIGIN, photo, task="detect")
    return replace(described, decoder=decoder, thresholds=Thresholds(0.3, 0.45, 300))


class CornerLetterbox(Letterbox):
    verb = "letterbox, from the top left, to"

    def scaled(self, whole: Size) -> Size:
        scale = min(self.size[0] / whole[0], self.size[1] / whole[1])
        return int(whole[0] * scale), int(whole[1] * scale)

    def offset(self, spare: int) -> int:
        return 0


class YoloxDecoder(Anchored):
    """A box is an offset from its cell and the logarithm of its size, both in strides."""

    def read(self, rows: Array, size: Size, min_score: float) -> tuple[Array, Candidates]:
        chosen, found = super().read(rows, size, min_score)
        if rows[-1, 0] > size[0] / 2:  # the last cell's x is in pixels: the export decodes
            return chosen, found
        boxes, cells = rows[chosen, :4], _cells(size, len(rows))[chosen]
        boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
        return chosen, found._replace(boxes=corners(boxes))

    def in_pixels(self, rows: Array) -> bool:
        return True


@lru_cache(maxsize=8)
def _cells(size: Size, count: int) -> Array:
    """[cell, (column, row, stride)]"""
    if (strides := cell_counts(size).get(count)) is None:
        raise InputError(f"the model gave {count:,} rows, which fit no grids of YOLOX")
    grids = ((s, np.ndindex(-(-size[1] // s), -(-size[0] // s))) for s in strides)
    return np.array([(x, y, stride) for stride, grid in grids for y, x in grid])
