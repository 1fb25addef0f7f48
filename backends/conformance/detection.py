"""Examples of non-maximum suppression."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shoal.backends.conformance.case import FLOAT, Case, CaseBuilder, Drawing, each
from shoal.graph import ops
from shoal.graph.ir import Tensor

SSD = ops.DetectionPostProcess(4, 12, 0.6, 0.3, (10.0, 10.0, 5.0, 5.0))
POST_PROCESSES = {
    "best_class": SSD,
    "two_classes": replace(SSD, classes_per_box=2),
    "per_class": replace(SSD, per_class=3),
}


def examples() -> Iterator[Case]:
    for name, op in POST_PROCESSES.items():
        yield from each(f"detection_post_process/{name}", ("float32", "uint8"), _post_process(op))
    yield from each("non_max_suppression/corners", FLOAT, _suppression)
    yield from each("padded_suppression/soft", FLOAT, _padded_suppression)


def _post_process(op: ops.DetectionPostProcess) -> Drawing:
    return lambda s: s.apply_many(
        op, s.data((1, 200, 4)), s.data((1, 200, 5), 0, 1), s.fixed((200, 4), 0.2, 0.8)
    )


def _suppression(s: CaseBuilder) -> Tensor:
    boxes, scores = s.data((2, 30, 4), 0, 1), s.data((2, 3, 30), 0, 1)
    thresholds = (s.constant(value, np.float32) for value in (0.2, 0.4))
    return s.op(ops.NonMaxSuppression(), boxes, scores, s.constant(8), *thresholds)


def _padded_suppression(s: CaseBuilder) -> list[Tensor]:
    boxes, scores = s.data((30, 4), 0, 1), s.data((30,), 0, 1)
    numbers = (s.constant(value, np.float32) for value in (0.5, 0.3, 0.4))
    return s.apply_many(ops.PaddedSuppression(), boxes, scores, s.constant(20, np.int32), *numbers)
