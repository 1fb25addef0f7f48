"""What becomes of a model's outputs. A task runs beside the backend, so only answers travel."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.jobs.hooks import Hook
from shoal.jobs.postprocess.labels import Labels
from shoal.jobs.preprocess.resize import Frame

Outputs = Mapping[str, Array]

MASK_CLASSES = 256  # what a palette holds
RANKED = 5  # classes kept for --truth, whatever --top-k shows
WHOLE = Frame((1, 1), (0, 0, 1, 1))  # an array is no photo: its boxes stay fractions


class Answer(NamedTuple):
    fields: dict[str, Any]  # the row, less its id
    ranking: tuple[int, ...] = ()  # a classifier's best classes
    mask: bytes | None = None  # a PNG file

    @classmethod
    def failure(cls, cause: object) -> "Answer":
        return cls({"error": str(cause)})

    @property
    def failed(self) -> bool:
        return "error" in self.fields


class Task:
    name: ClassVar[str]

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        """`context` is what preprocessing left: for a photo, its `Frame`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Raw(Task):
    """The tensors as the model gives them."""

    name = "raw"
    tensors: tuple[Tensor, ...]
    scores: Tensor | None = None  # its one vector, which may be a classifier's scores
    has_truth: bool = False  # then it is

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        values = {tensor.name: outputs[tensor.name] for tensor in self.tensors}
        check_not_all_nan(values)
        if self.scores is None:
            return Answer({"outputs": values})
        scores = values[self.scores.name].ravel()
        if not self.has_truth and has_nan(scores):
            return Answer({"outputs": values})  # unranked, so no later --truth scores it
        return Answer({"outputs": values}, tuple(best(without_nan(scores), RANKED)))


@dataclass(frozen=True)
class Classify(Task):
    name = "classify"
    scores: Tensor
    labels: Labels
    top_k: int
    softmax: bool

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        scores = without_nan(real(self.scores, outputs).ravel())
        ranking = best(scores, max(self.top_k, RANKED))
        if self.softmax:
            if np.isinf(scores.max()):
                raise InputError("the model's best score is infinite, so its softmax is NaN")
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        top = [
            {"index": index, "label": self.labels[index], "score": float(scores[index])}
            for index in ranking[: self.top_k]
        ]
        return Answer({"top": top}, tuple(ranking[:RANKED]))


@dataclass(frozen=True)
class Detect(Task):
    """Reads the four outputs of a detector that does its own suppression."""

    name = "detect"
    boxes: Tensor  # [1, n, (top, left, bottom, right)], in fractions of the input
    classes: Tensor
    scores: Tensor
    count: Tensor
    labels: Labels
    min_score: float

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        frame, digits = (context, 1) if isinstance(context, Frame) else (WHOLE, 4)
        count = int(without_nan(real(self.count, outputs)).item())
        scores = without_nan(real(self.scores, outputs).ravel()[:count])
        classes = real(self.classes, outputs).ravel().astype(int).tolist()
        boxes = without_nan(real(self.boxes, outputs).reshape(-1, 4)[:count], "boxes")
        boxes = frame.to_pixels(boxes[:, [1, 0, 3, 2]])
        visible = (boxes[:, 0] < boxes[:, 2]) & (boxes[:, 1] < boxes[:, 3])
        found = [
            {
                "index": classes[i],
                "label": self.labels[classes[i]] if 0 <= classes[i] < len(self.labels) else None,
                "score": float(scores[i]),
                "box": boxes[i].round(digits).tolist(),
            }
            for i in best(scores, count)
            if scores[i] >= self.min_score and visible[i]
        ]
        return Answer({"boxes": found})


@dataclass(frozen=True)
class Segment(Task):
    name = "segment"
    tensor: Tensor
    class_axis: int | None  # None where the tensor holds class numbers
    labels: Labels
    min_score: float  # for a model that scores one class only

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        mask = Image.fromarray(self._classes(outputs).astype(np.uint8))
        if isinstance(context, Frame):
            left, top, right, bottom = context.view
            across, down = mask.width / (right - left), mask.height / (bottom - top)
            to_mask = (across, 0, -left * across, 0, down, -top * down)
            mask = mask.transform(context.size, Image.Transform.AFFINE, to_mask)
        classes = [
            {"index": index, "label": self._label(index), "pixels": pixels}
            for index, pixels in enumerate(mask.histogram())
            if pixels
        ]
        mask.putpalette(PALETTE)
        file = io.BytesIO()
        mask.save(file, "PNG", compress_level=3)
        return Answer({"classes": classes}, mask=file.getvalue())

    def _classes(self, outputs: Outputs) -> Array:
        """[height, width]"""
        if self.class_axis is None:
            numbers = outputs[self.tensor.name]
            if numbers.min() < 0 or numbers.max() >= MASK_CLASSES:
                raise InputError(f"a mask holds classes 0 to {MASK_CLASSES - 1}: use --task raw")
            return np.atleast_2d(numbers.squeeze())
        scores = without_nan(real(self.tensor, outputs))
        if scores.shape[self.class_axis] == 1:
            return np.asarray(scores.squeeze(self.class_axis)[0] >= self.min_score)
        return np.asarray(scores.argmax(self.class_axis)[0])

    def _label(self, index: int) -> str | None:
        return self.labels[index] if index < len(self.labels) else None


@dataclass(frozen=True)
class HookTask(Task):
    """The user's own function. A dict that it returns is the row."""

    name = "custom"
    tensors: tuple[Tensor, ...]
    hook: Hook
    scores: Tensor | None = None  # its one vector, if that is all that it gets

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        values = {tensor.name: real(tensor, outputs) for tensor in self.tensors}
        check_not_all_nan(values)
        if self.scores:
            without_nan(values[self.scores.name])
        arguments = (values, context) if self.hook.takes_context else (values,)
        result = self.hook(*arguments)
        if isinstance(result, Mapping) and not {"id", "error"} & result.keys():
            return Answer(dict(result))
        return Answer({"result": result})


def real(tensor: Tensor, outputs: Outputs) -> Array:
    array = outputs[tensor.name]
    return tensor.quantization.dequantize(array) if tensor.quantization else array


def has_nan(array: Array) -> bool:
    return bool((array != array).any())


def without_nan(array: Array, what: str = "scores") -> Array:
    if has_nan(array):
        raise InputError(f"the model gave {what} that are NaN")
    return array


def check_not_all_nan(outputs: Outputs) -> None:
    """Some NaN may mean something in a tensor that Shoal does not read. Nothing but NaN cannot."""
    filled = [array for array in outputs.values() if array.size]
    if filled and all((array != array).all() for array in filled):
        raise InputError("the model gave outputs that are all NaN")


def best(scores: Array, count: int) -> list[int]:
    """Highest first, with ties to the lowest index."""
    order: list[int] = np.argsort(-scores.astype(np.float64), kind="stable")[:count].tolist()
    return order


# PASCAL VOC's colours: an index's bits are dealt to red, green and blue in turn, from the top.
PALETTE = bytes(
    sum((index >> (3 * place + channel) & 1) << (7 - place) for place in range(3))
    for index in range(MASK_CLASSES)
    for channel in range(3)
)
