"""What a model family's decoder gives the detection task."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shoal.graph.ir import Array, Tensor
from shoal.jobs.postprocess.tasks import Outputs, real, without_nan
from shoal.jobs.preprocess.decoding.photo import Size


class Candidates(NamedTuple):
    """Objects before suppression. Coordinates are fractions of the model's input."""

    boxes: Array  # [n, (left, top, right, bottom)], before any rotation
    scores: Array
    classes: Array
    angles: Array | None = None  # [n], clockwise, in radians
    keypoints: Array | None = None  # [n, points, (x, y) or (x, y, score)]
    coefficients: Array | None = None  # [n, k], which weigh the prototypes into a mask
    prototypes: Array | None = None  # [k, height, width]

    def take(self, which: Array) -> "Candidates":
        *own, prototypes = self
        chosen = (None if values is None else values[which] for values in own)
        return Candidates._make([*chosen, prototypes])


class Decoder:
    classes: int | None  # None where the outputs do not show how many there are
    overlaps: bool = False  # whether it gives one object many boxes, which must be suppressed

    def __call__(self, outputs: Outputs, size: Size, min_score: float) -> Candidates:
        """`size` is the input's. Candidates under `min_score` may be left out."""
        raise NotImplementedError


@dataclass(frozen=True)
class PostProcessDecoder(Decoder):
    """Reads the four outputs of TFLite_Detection_PostProcess."""

    boxes: Tensor  # [1, n, (top, left, bottom, right)]
    indices: Tensor
    scores: Tensor
    count: Tensor
    classes: int | None = None

    def __call__(self, outputs: Outputs, size: Size, min_score: float) -> Candidates:
        count = int(without_nan(real(self.count, outputs)).item())
        return Candidates(
            real(self.boxes, outputs).reshape(-1, 4)[:count, [1, 0, 3, 2]],
            without_nan(real(self.scores, outputs).ravel()[:count]),
            real(self.indices, outputs).ravel()[:count].astype(int),
        )


def corners(boxes: Array) -> Array:
    """From [n, (centre x, centre y, width, height)]."""
    centres, halves = boxes[:, :2], boxes[:, 2:4] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)
