"""DETR and its successors, as `transformers` exports them."""

from dataclasses import dataclass

import numpy as np

from shoal.graph.errors import ModelError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.jobs.families.config import Config
from shoal.jobs.families.description import shapes
from shoal.jobs.postprocess.detection.decoder import Candidates, Decoder, corners
from shoal.jobs.postprocess.labels import Labels
from shoal.jobs.postprocess.tasks import Outputs, real, sigmoid, softmax, without_nan
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.wording import count

# Their last class is "no object". Later models score each class by itself.
WITH_NO_OBJECT = ("detr", "yolos", "table-transformer")


@dataclass(frozen=True)
class DetrDecoder(Decoder):
    logits: Tensor  # [1, queries, classes]
    boxes: Tensor  # [1, queries, (cx, cy, w, h)], in fractions
    has_no_object: bool
    classes: int | None

    def __call__(self, outputs: Outputs, size: Size, min_score: float) -> Candidates:
        logits = without_nan(real(self.logits, outputs)[0].astype(np.float32))
        boxes = corners(real(self.boxes, outputs)[0])
        if self.has_no_object:
            scores = softmax(logits)[:, :-1]
            return Candidates(boxes, scores.max(axis=1), scores.argmax(axis=1))
        # As many pairs of query and class as there are queries, so a box may have two classes.
        best = np.argpartition(-logits.ravel(), len(logits) - 1)[: len(logits)]
        queries, classes = np.unravel_index(np.sort(best), logits.shape)
        return Candidates(boxes[queries], sigmoid(logits[queries, classes]), classes)


def decoder(model: Model, config: Config, labels: Labels) -> DetrDecoder:
    tensors = [tensor for tensor in model.outputs if tensor.rank == 3]
    by_name = {tensor.name: tensor for tensor in tensors}
    if {"logits", "pred_boxes"} <= by_name.keys():
        tensors = [by_name["logits"], by_name["pred_boxes"]]
    if len(tensors) < 2 or tensors[1].shape[2] not in (None, 4):
        raise ModelError(
            f"config.json says a detector, but the outputs are {shapes(model.outputs)}"
        )
    logits, boxes = tensors[:2]
    has_no_object, width = config.text("model_type") in WITH_NO_OBJECT, logits.shape[2]
    classes = width - has_no_object if width else len(labels) or None
    if labels and classes != len(labels):
        raise ModelError(
            f"config.json has {count(len(labels), 'label')}, but the output is {shapes([logits])}"
        )
    return DetrDecoder(logits, boxes, has_no_object, classes)
