"""TFLite's ways to pick boxes. Their outputs have a fixed size, with zeros past the last box."""

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.numeric import real_values
from shoal.graph.ops.rules import n_log_n, new_symbols, per_input
from shoal.graph.ops.shapes import common_dim
from shoal.graph.ops.suppression import suppress

__all__ = ["DetectionPostProcess", "PaddedSuppression"]

_FLOAT, _INDEX = np.dtype(np.float32), np.dtype(np.int32)


class PaddedSuppression(Op):
    """From `boxes [B, 4]` and `scores [B]`: the indices and scores of those kept, and their count.

    Four scalars follow: the most to keep, the overlap that drops a box, the score to exceed, and
    the sigma of soft suppression, or zero.
    """

    shape_operands = (2,)
    symbols = new_symbols

    def infer(self, boxes: Tensor, scores: Tensor, limit: Tensor, *_: Tensor) -> list[Spec]:
        (count, corners), (scored,), (most,) = boxes.shape, scores.shape, limit.entries
        common_dim(count, scored)
        common_dim(corners, 4)
        if most is not None and most < 0:
            raise ValueError(f"cannot keep {most} boxes")
        return [Spec((most,), _INDEX), Spec((most,), _FLOAT), Spec((), _INDEX)]

    def operations(self, node: Node) -> int:
        return n_log_n(node.inputs[1], node.inputs[1].shape[-1])

    def evaluate(self, node: Node, boxes: Array, scores: Array, *scalars: Array) -> list[Array]:
        limit, overlap, least, sigma = (scalar.item() for scalar in scalars)
        kept, kept_scores = suppress(boxes, scores, limit, _just_below(overlap), least, sigma)
        return [_padded(kept, limit), _padded(kept_scores, limit), np.array(len(kept))]


class DetectionPostProcess(Op):
    """The end of an SSD: decodes `offsets [1, B, 4+]` against `anchors [B, 4]`, and suppresses.

    The inputs are offsets, `scores [1, B, background + classes]` and anchors; a box is `(y, x,
    height, width)`. The outputs are corners `[1, N, 4]`, classes, scores and the count.
    With `per_class`, each class is suppressed on its own and keeps at most that many boxes.
    Otherwise boxes compete by their best score, and each gives its best `classes_per_box`.
    """

    symbols = new_symbols
    operations = per_input
    classes: int
    limit: int
    score_threshold: float
    overlap_threshold: float
    scales: tuple[float, ...]
    classes_per_box: int = 1
    per_class: int | None = None

    def infer(self, offsets: Tensor, scores: Tensor, anchors: Tensor) -> list[Spec]:
        (batch, boxes, coordinates), (scored_batch, scored, columns) = offsets.shape, scores.shape
        common_dim(1, batch, scored_batch)
        common_dim(boxes, scored, anchors.shape[0])
        common_dim(4, *anchors.shape[1:], min(coordinates or 4, 4))
        if columns is not None and columns - self.classes not in (0, 1):
            raise ValueError(f"{columns} scores do not fit {self.classes} classes")
        if min(self.classes, self.classes_per_box, self.limit + 1) < 1:
            raise ValueError("its numbers of classes and detections must be positive")
        rows = self.limit * self.classes_per_box
        return [Spec(shape, _FLOAT) for shape in ((1, rows, 4), (1, rows), (1, rows), (1,))]

    def evaluate(self, node: Node, *arrays: Array) -> list[Array]:
        offsets, scores, anchors = map(real_values, node.inputs, arrays)
        boxes, scores = self._decode(offsets[0, :, :4], anchors), scores[0, :, -self.classes :]
        if self.per_class is None:
            picked, labels, count = self._by_best_score(boxes, scores)
        else:
            picked, labels, count = self._by_class(boxes, scores, min(self.per_class, self.limit))
        rows = self.limit * self.classes_per_box
        columns = boxes[picked], labels, scores[picked, labels]
        return [*(_padded(column, rows)[None] for column in columns), np.array([count])]

    def _decode(self, offsets: Array, anchors: Array) -> Array:
        offsets = offsets / np.array(self.scales, np.float64)
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
        halves = (np.exp(offsets[:, 2:]) / 2 * anchors[:, 2:]).astype(np.float32)
        return np.concatenate([centres - halves, centres + halves], 1)

    def _suppress(self, boxes: Array, scores: Array, limit: int) -> list[int]:
        least = _just_below(self.score_threshold)
        return suppress(boxes, scores, limit, self.overlap_threshold, least)[0]

    def _by_best_score(self, boxes: Array, scores: Array) -> tuple[Array, Array, int]:
        kept = np.array(self._suppress(boxes, scores.max(1), self.limit), np.intp)
        labels = np.argsort(-scores[kept], stable=True)[:, : self.classes_per_box]
        return np.repeat(kept, labels.shape[1]), labels.ravel(), len(kept)

    def _by_class(self, boxes: Array, scores: Array, most: int) -> tuple[Array, Array, int]:
        found: list[tuple[int, int]] = []
        for label, column in enumerate(scores.T):
            if len(found) == self.limit > 0:  # what scores below the last one cannot get in
                column = np.where(column > scores[found[-1]], column, -np.inf)
            found += [(box, label) for box in self._suppress(boxes, column, most)]
            found = sorted(found, key=lambda pair: -scores[pair])[: self.limit]
        picked, labels = np.array(found, np.intp).reshape(-1, 2).T
        return picked, labels, len(found)


def _just_below(threshold: float) -> float:
    """Turns "at least" into "above"."""
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def _padded(rows: Array | list[int] | list[float], count: int) -> Array:
    rows = np.asarray(rows)
    return np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])
