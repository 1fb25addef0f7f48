"""What becomes of a model's outputs. A task runs beside the backend, so only answers travel."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from shoal.backends.host.batch import Column
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.jobs.hooks import Hook
from shoal.jobs.postprocess.labels import Labels, label_of
from shoal.jobs.preprocess.resize import Frame, Photo

Outputs = Mapping[str, Array]
Activation = Literal["softmax", "sigmoid"]

MASK_CLASSES = 256  # what a palette holds
RANKED = 5  # classes kept for --truth, whatever --top-k shows


class SideFile(NamedTuple):
    field: str  # of the row, which is to hold the file's name
    data: bytes
    box: int | None = None  # the field is this box's instead


class Answer(NamedTuple):
    fields: dict[str, Any]  # the row, less its id
    ranking: tuple[int, ...] = ()  # a classifier's best classes
    files: tuple[SideFile, ...] = ()

    @classmethod
    def failure(cls, cause: object) -> "Answer":
        return cls({"error": str(cause)})

    @property
    def failed(self) -> bool:
        return "error" in self.fields


class Ranked(NamedTuple):
    """The best classes of several items."""

    indices: Array  # [items, classes]
    scores: Array
    counts: list[int]  # how many of them each item's row shows


Postprocess = Callable[[Outputs, Any], Answer]  # a task, or one with more side files


class Task:
    name: str

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        """`context` is what preprocessing left: a `Photo`, a count of tokens, or a hook's own."""
        raise NotImplementedError

    def many(self, columns: Mapping[str, Column], contexts: Sequence[Any]) -> list[Answer]:
        """For several items, which may have no contexts. An error is that of any one."""
        items = zip(*columns.values(), strict=True)
        outputs = (dict(zip(columns, arrays, strict=True)) for arrays in items)
        return list(map(self, outputs, contexts or repeat(None)))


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
        return Answer({"outputs": values}, tuple(best(without_nan(scores), RANKED).tolist()))

    def many(self, columns: Mapping[str, Column], contexts: Sequence[Any]) -> list[Answer]:
        names = [tensor.name for tensor in self.tensors]
        arrays = [column for name in names if isinstance(column := columns[name], np.ndarray)]
        if len(arrays) < len(names) or any(map(has_nan, arrays)):
            return super().many(columns, contexts)
        items = [dict(zip(names, item, strict=True)) for item in zip(*arrays, strict=True)]
        scores = np.asarray(columns[self.scores.name] if self.scores else [()] * len(items))
        pairs = zip(items, best(scores.reshape(len(items), -1), RANKED).tolist(), strict=True)
        return [Answer({"outputs": values}, tuple(ranking)) for values, ranking in pairs]


@dataclass(frozen=True)
class Classify(Task):
    name = "classify"
    scores: Tensor
    labels: Labels
    top_k: int | None  # None for all that score at least `min_score`
    activation: Activation | None
    min_score: float | None = None

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        ((indices,), (scores,), (count,)) = self.ranked(real(self.scores, outputs).reshape(1, -1))
        ranking = indices.tolist()
        top = [
            {"index": index, "label": self.labels[index], "score": score}
            for index, score in zip(ranking, scores[:count].tolist(), strict=False)
        ]
        return Answer({"top": top}, tuple(ranking[:RANKED]))

    def ranked(self, scores: Array) -> Ranked:
        """From real scores, [items, classes]."""
        shown = min(self.top_k or scores.shape[1], scores.shape[1])
        indices = best(without_nan(scores), max(shown, RANKED))
        if self.activation:
            scores = softmax(scores) if self.activation == "softmax" else sigmoid(scores)
        scores, counts = scores.astype(np.float64), [shown] * len(scores)
        if self.min_score is not None:
            counts = (scores >= self.min_score).sum(1).clip(max=shown).tolist()
        return Ranked(indices, scores[np.arange(len(scores))[:, None], indices], counts)


@dataclass(frozen=True)
class Segment(Task):
    name = "segment"
    tensor: Tensor
    class_axis: int | None  # None where the tensor holds class numbers
    labels: Labels
    min_score: float  # for a model that scores one class only
    interpolates: bool = False  # whether the scores are enlarged before the best is chosen

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        if self.interpolates and isinstance(context, Photo):
            classes = self._enlarged(outputs, context)
        else:
            classes = self._classes(outputs)
        mask = Image.fromarray(classes.astype(np.uint8))
        if isinstance(context := _frame_of(context), Frame):
            left, top, right, bottom = context.view
            across, down = mask.width / (right - left), mask.height / (bottom - top)
            to_mask = (across, 0, -left * across, 0, down, -top * down)
            mask = mask.transform(context.size, Image.Transform.AFFINE, to_mask)
        areas = [
            {"index": index, "label": label_of(self.labels, index), "pixels": pixels}
            for index, pixels in enumerate(mask.histogram())
            if pixels
        ]
        mask.putpalette(PALETTE)
        file = io.BytesIO()
        mask.save(file, "PNG", compress_level=3)
        return Answer({"classes": areas}, files=(SideFile("mask", file.getvalue()),))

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

    def _enlarged(self, outputs: Outputs, photo: Photo) -> Array:
        """At the input's size. Only the classes that are best somewhere are enlarged."""
        scores = np.moveaxis(without_nan(real(self.tensor, outputs)), self.class_axis or 0, 0)[:, 0]
        present = np.unique(scores.argmax(axis=0))
        planes = (Image.fromarray(plane) for plane in scores[present].astype(np.float32))
        enlarged = [plane.resize(photo.input_size, Image.Resampling.BILINEAR) for plane in planes]
        return np.asarray(present[np.argmax([np.asarray(plane) for plane in enlarged], axis=0)])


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
        arguments = (values, _frame_of(context)) if self.hook.takes_context else (values,)
        result = self.hook(*arguments)
        if isinstance(result, Mapping) and not {"id", "error"} & result.keys():
            return Answer(dict(result))
        return Answer({"result": result})


def _frame_of(context: Any) -> Any:
    """A photo's `Frame`. Any other context stays as it is."""
    return context.frame if isinstance(context, Photo) else context


def real(tensor: Tensor, outputs: Outputs) -> Array:
    array = outputs[tensor.name]
    return tensor.quantization.dequantize(array) if tensor.quantization else array


def softmax(scores: Array) -> Array:
    """Along the last axis."""
    highest = scores.max(axis=-1, keepdims=True)
    if np.isinf(highest).any():
        raise InputError("the model's best score is infinite, so its softmax is NaN")
    powers = np.exp(scores - highest)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sigmoid(scores: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -scores)))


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


def best(scores: Array, count: int) -> Array:
    """Along the last axis: highest first, with ties to the lowest index."""
    return np.argsort(-scores.astype(np.float64), kind="stable")[..., :count]


# PASCAL VOC's colours: an index's bits are dealt to red, green and blue in turn, from the top.
PALETTE = bytes(
    sum((index >> (3 * place + channel) & 1) << (7 - place) for place in range(3))
    for index in range(MASK_CLASSES)
    for channel in range(3)
)
