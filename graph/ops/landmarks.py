"""The attention of MediaPipe's face model, which looks again at what its landmarks surround."""

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.rules import new_symbols, per_input

__all__ = ["CropAroundLandmarks"]


class CropAroundLandmarks(Op):
    """From `landmarks [L, 3]`, the matrix `[1, 4, 4]` that maps a crop's pixels into the image.

    The crop is turned so that the line between the two `anchors` lies at `angle`. It spans the
    `subset`, times `margins`, with `size` pixels. Pairs are across, then down.
    """

    symbols = new_symbols
    operations = per_input
    subset: tuple[int, ...]
    anchors: tuple[int, int]
    angle: float
    margins: tuple[float, float]
    size: tuple[float, float]

    def infer(self, landmarks: Tensor) -> Spec:
        return Spec((1, 4, 4), landmarks.dtype)

    def evaluate(self, node: Node, landmarks: Array) -> Array:
        points = landmarks[:, :2].astype(np.float64)
        across, down = points[self.anchors[1]] - points[self.anchors[0]]
        tilt = np.arctan2(down, across) - self.angle
        turn = np.array([[np.cos(tilt), -np.sin(tilt)], [np.sin(tilt), np.cos(tilt)]])
        upright = points[list(self.subset)] @ turn
        low, high = upright.min(0), upright.max(0)
        extent = (high - low) * self.margins
        matrix = np.eye(4)
        matrix[:2, :2] = turn * extent / self.size
        matrix[:2, 3] = turn @ (low + high - extent) / 2
        return matrix[None]
