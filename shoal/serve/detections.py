"""Frigate's frames and detections: the hooks around a detector, which run beside the backend."""

from dataclasses import dataclass, replace

import numpy as np

from shoal.api.items import Outputs, conform
from shoal.backends.host.device import shaped
from shoal.backends.host.hooks import Prepared
from shoal.graph.errors import InputError, ModelError
from shoal.graph.ir import Array, Tensor
from shoal.jobs.families.description import picture_layout
from shoal.jobs.postprocess.detection.task import Detect
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.pixels import Layout
from shoal.jobs.preprocess.preprocessor import quantized
from shoal.serve.models import NamedModel
from shoal.serve.rows import Steps, choose_task

ROWS = 20
LOWEST_SCORE = 0.4  # Frigate drops weaker boxes, and has thresholds of its own above that


@dataclass(frozen=True)
class Detector:
    tensor: Tensor
    layout: Layout
    task: Detect

    def check(self, frame: Array) -> None:
        is_real = frame.dtype.kind == "f" and (
            self.tensor.dtype.kind == "f" or self.tensor.quantization is not None
        )
        if frame.dtype != self.tensor.dtype and not is_real:
            raise InputError(
                f"the model takes {self.tensor.dtype}, not {frame.dtype}: set Frigate's input_dtype"
            )
        try:
            shaped(frame, self.tensor)
        except InputError as error:
            raise InputError(f"{error}: set Frigate's width, height and input_tensor") from error

    def preprocess(self, frame: Array) -> Prepared:
        frame = conform(quantized(frame, self.tensor), self.tensor)
        height, width = frame.shape[-2:] if self.layout.channels_first else frame.shape[-3:-1]
        return Prepared(frame, (width, height))

    def postprocess(self, outputs: Outputs, size: Size) -> bytes:
        """float32 [ROWS, (class, score, top, left, bottom, right)], best first, from 0 to 1."""
        boxes = replace(self.task, name="detect", input_size=size)(outputs, None).fields["boxes"]
        rows = np.zeros((ROWS, 6), np.float32)
        for row, box in zip(rows, boxes, strict=False):
            left, top, right, bottom = box["box"]
            row[:] = box["index"], box["score"], top, left, bottom, right
        return rows.tobytes()


def find_detector(named: NamedModel) -> Detector | None:
    model, steps = named.model, named.steps
    try:
        task = steps.task if isinstance(steps, Steps) else choose_task(model, named.options)
    except (InputError, ModelError):
        return None
    if not isinstance(task, Detect) or len(model.inputs) > 1 or model.is_stateful:
        return None
    if named.options.min_score is None:
        lowest = min(task.thresholds.min_score, LOWEST_SCORE)
        task = replace(task, thresholds=task.thresholds._replace(min_score=lowest))
    return Detector(model.inputs[0], picture_layout(model, "its outputs"), task)
