"""Operators that pick boxes."""

from shoal.graph import ops
from shoal.graph.importers.tflite.operation import (
    Operation,
    converts,
    expect_floats,
    expect_integers,
)
from shoal.graph.ir import Tensor


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    op: Operation,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    least: Tensor,
    sigma: Tensor | None = None,
) -> list[Tensor]:
    expect_floats(boxes, scores)
    expect_integers(limit)
    scalars = limit, overlap, least, sigma or op.zero(scores)
    kept, kept_scores, count = op.builder.apply_many(
        ops.PaddedSuppression(), boxes, scores, *scalars
    )
    return [kept, kept_scores, count] if sigma else [kept, count]


@converts(
    "TFLite_Detection_PostProcess",
    options="""num_classes max_detections max_classes_per_detection detections_per_class
        use_regular_nms nms_score_threshold nms_iou_threshold y_scale x_scale h_scale w_scale""",
)
def detection_post_process(
    op: Operation, offsets: Tensor, scores: Tensor, anchors: Tensor
) -> list[Tensor]:
    option = op.custom_option
    process = ops.DetectionPostProcess(
        int(option("num_classes")),
        int(option("max_detections")),
        option("nms_score_threshold"),
        option("nms_iou_threshold"),
        tuple(option(f"{part}_scale") for part in "yxhw"),
        int(option("max_classes_per_detection", 1)),
        int(option("detections_per_class", 100)) if option("use_regular_nms", False) else None,
    )
    return op.builder.apply_many(process, offsets, scores, anchors)
