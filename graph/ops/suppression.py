"""Non-maximum suppression of overlapping boxes."""

import numpy as np

from shoal.graph.ir import EVERY_INPUT, Array, Node, Op, Spec, Tensor
from shoal.graph.ops.rules import n_log_n, new_symbols
from shoal.graph.ops.shapes import common_dim

__all__ = ["NonMaxSuppression"]


class NonMaxSuppression(Op):
    """From `boxes [N, B, 4]` and `scores [N, classes, B]`, rows of `(image, class, box)`.

    Three scalars follow: the most boxes for each class, and the overlap and score thresholds.
    A box is two opposite corners or, if `centred`, a centre and a size.
    """

    shape_operands = EVERY_INPUT
    symbols = new_symbols
    centred: bool = False

    def infer(self, boxes: Tensor, scores: Tensor, *thresholds: Tensor) -> Spec:
        (images, count, corners), (scored_images, _, scored) = boxes.shape, scores.shape
        for pair in (images, scored_images), (count, scored), (corners, 4):
            common_dim(*pair)
        return Spec((None, 3), np.dtype(np.int64))

    def operations(self, node: Node) -> int:
        return n_log_n(node.inputs[1], node.inputs[1].shape[-1])

    def evaluate(self, node: Node, boxes: Array, scores: Array, *thresholds: Array) -> Array:
        if self.centred:
            centres, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centres - halves, centres + halves], -1)
        limit, overlap, least = (threshold.item() for threshold in thresholds)
        rows = [
            (image, label, box)
            for image, label in np.ndindex(*scores.shape[:2])
            for box in suppress(boxes[image], scores[image, label], limit, overlap, least)[0]
        ]
        return np.array(rows, np.int64).reshape(-1, 3)


def suppress(
    boxes: Array, scores: Array, limit: int, overlap: float, least: float, sigma: float = 0.0
) -> tuple[list[int], list[float]]:
    """The indices and scores of the best boxes `[B, 4]` that score above `least`.

    Each drops those that overlap it by more than `overlap`. With `sigma` it also lowers the
    scores of the others, as in soft suppression. Ties go to the lowest index.
    """
    left = np.flatnonzero(scores > least)
    scores, kept, kept_scores = scores[left], list[int](), list[float]()
    while len(left) and len(kept) < limit:
        best = int(scores.argmax())
        kept.append(int(left[best]))
        kept_scores.append(float(scores[best]))
        shares = intersection_over_union(boxes[left[best]], boxes[left])
        if sigma > 0:
            scores = scores * np.exp(-0.5 / sigma * shares * shares)
        stays = (shares <= overlap) & (scores > least)
        stays[best] = False
        left, scores = left[stays], scores[stays]
    return kept, kept_scores


def intersection_over_union(box: Array, others: Array) -> Array:
    """Of one box with each of `others [B, 4]`. It is zero for a box with no area."""
    low, high = np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])
    lows, highs = np.minimum(others[:, :2], others[:, 2:]), np.maximum(others[:, :2], others[:, 2:])
    shared = np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0).prod(1)
    union = (high - low).prod() + (highs - lows).prod(1) - shared
    return np.where(shared > 0, shared / union, 0)
