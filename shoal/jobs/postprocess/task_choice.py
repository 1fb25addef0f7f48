"""Reads a model's outputs for what they are, and builds the task that the options ask for."""

import math
from pathlib import Path

from shoal.graph.errors import InputError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.graph.ops import DetectionPostProcess
from shoal.jobs.hooks import Hook
from shoal.jobs.options import JobOptions
from shoal.jobs.postprocess.labels import Labels, fit_labels, read_labels
from shoal.jobs.postprocess.tasks import (
    MASK_CLASSES,
    Classify,
    Detect,
    HookTask,
    Raw,
    Segment,
    Task,
)
from shoal.jobs.preprocess.pixels import Layout
from shoal.wording import Notify, count

TOP_K = 5
MIN_SCORE = 0.5
LARGE_ROW = 100_000  # numbers
JSON_BYTES = {"f": 20, "i": 4, "u": 4, "b": 6}  # for a typical number, by its kind


class TaskChooser:
    """The outputs that a job reads: all of them, or those named by --output."""

    def __init__(self, model: Model, options: JobOptions, notify: Notify) -> None:
        self._model = model
        self._options = options
        self._notify = notify
        names = [options.output] if isinstance(options.output, str) else options.output
        self.tensors = tuple(map(self._named, dict.fromkeys(names))) or model.outputs

    def _named(self, name: str) -> Tensor:
        for tensor in self._model.outputs:
            if name in (tensor.name, self._model.metadata.output_names.get(tensor.name)):
                return tensor
        known = ", ".join(tensor.name for tensor in self._model.outputs)
        raise InputError(f"the model has no output {name!r}; it has {known}")

    @property
    def scores(self) -> Tensor | None:
        """A classifier's one vector of scores."""
        if len(self.tensors) > 1:
            return None
        (tensor,) = self.tensors
        rest = tensor.shape[1:] if tensor.shape[:1] == (None,) else tensor.shape
        return tensor if None not in rest and sum(dim != 1 for dim in rest) <= 1 else None

    def task(self, suffix: str) -> Task:
        """The task for results of this format."""
        options = self._options
        if options.postprocess is not None:
            unused = ("top_k", "labels", "softmax", "min_score")
            options.refuse(*unused, because="--postprocess makes the rows")
            if options.task != "auto":
                raise InputError("--task does not apply: --postprocess makes the rows")
            hook = Hook.load(options.postprocess, "--postprocess", options.hook_files)
            return HookTask(self.tensors, hook, self.scores)
        name = self._guess(suffix) if options.task == "auto" else options.task
        if name != "classify":
            options.refuse("top_k", "softmax", because=f"the task is {name}, not classify")
        if name in ("classify", "raw"):
            options.refuse("min_score", because=f"the task is {name}, not detect")
        build = {"classify": self._classify, "detect": self._detect, "segment": self._segment}
        return build[name]() if name in build else self._raw(suffix)

    def _guess(self, suffix: str) -> str:
        if self._options.given("top_k", "softmax"):
            return "classify"
        if suffix == ".npz":
            return "raw"
        if self._detector():
            return "detect"
        if self._looks_like_a_mask():
            return "segment"
        if self.scores and (self._options.labels or suffix == ".csv"):
            return "classify"
        return "raw"

    def _raw(self, suffix: str) -> Raw:
        if self.scores is None:
            self._options.refuse("labels", because="the task is raw")
        hint = "; --top-k 5 would give the best classes" if self.scores and suffix != ".npz" else ""
        self._notify(f"task: raw tensors, {self._describe()}{hint}")
        sizes = [(_size(tensor), JSON_BYTES.get(tensor.dtype.kind, 20)) for tensor in self.tensors]
        if suffix == ".jsonl" and sum(size for size, _ in sizes) > LARGE_ROW:
            megabytes = sum(size * each for size, each in sizes) / 1e6
            self._notify(
                f"warning: each row will be about {megabytes:.1f} MB of JSON; "
                "results in a .npz file, another --task or --postprocess would be far smaller"
            )
        return Raw(self.tensors, self.scores)

    def _classify(self) -> Classify:
        if self.scores is None:
            hint = ": choose one with --output" if len(self.tensors) > 1 else ""
            raise InputError(f"classes need one vector of scores, not {self._describe()}{hint}")
        classes = _size(self.scores)
        top_k = min(self._options.top_k or TOP_K, classes)
        after = ", after softmax" if self._options.softmax else ""
        self._notify(f"task: classify, the best {top_k} of {classes:,}{after}")
        return Classify(self.scores, self.class_labels(), top_k, self._options.softmax)

    def class_labels(self) -> Labels:
        assert self.scores is not None
        return self._labels(self.scores, _size(self.scores))

    def _detector(self) -> tuple[tuple[Tensor, ...], int] | None:
        """Boxes, classes, scores and count, in whatever order the model lists them; and how many
        classes it knows."""
        names = {tensor.name for tensor in self.tensors}
        for node in self._model.graph.nodes:
            if isinstance(node.op, DetectionPostProcess) and all(
                t.name in names for t in node.outputs
            ):
                return node.outputs, node.op.classes
        return None

    def _detect(self) -> Detect:
        detector = self._detector()
        if detector is None:
            raise InputError(
                "--task detect reads models that end in TFLite_Detection_PostProcess; "
                f"{self._describe()} needs --postprocess"
            )
        (boxes, classes, scores, found), known = detector
        self._notify(f"task: detect, boxes that score at least {self._min_score}")
        return Detect(boxes, classes, scores, found, self._labels(classes, known), self._min_score)

    def _mask_layout(self) -> tuple[int | None, tuple[int | None, ...]] | None:
        """The class axis, if there is one, and the height and width."""
        tensor, picture = self.tensors[0], Layout.of(self._model.inputs[0])
        if len(self.tensors) > 1 or picture is None or tensor.rank not in (3, 4):
            return None
        numbers = tensor.dtype.kind in "iu" and tensor.quantization is None
        if tensor.rank == 3:
            return (None, tensor.shape[1:]) if numbers else None
        axis, size = (1, tensor.shape[2:]) if picture.channels_first else (3, tensor.shape[1:3])
        return (None if numbers and tensor.shape[axis] == 1 else axis), size

    def _looks_like_a_mask(self) -> bool:
        """As large as the input; but three channels without labels are more likely a picture."""
        layout, picture = self._mask_layout(), Layout.of(self._model.inputs[0])
        if layout is None or picture is None or layout[1] != (picture.height, picture.width):
            return False
        tensor = self.tensors[0]
        labelled = self._options.labels or tensor.name in self._model.metadata.labels
        return layout[0] is None or tensor.shape[layout[0]] != 3 or bool(labelled)

    def _segment(self) -> Segment:
        layout, tensor = self._mask_layout(), self.tensors[0]
        if layout is None:
            raise InputError(f"a mask needs one picture of classes, not {self._describe()}")
        axis, _ = layout
        classes = None if axis is None else tensor.shape[axis]
        if (classes or 0) > MASK_CLASSES:
            raise InputError(f"a mask holds {MASK_CLASSES} classes, but the model has {classes}")
        if classes != 1:
            self._options.refuse("min_score", because="each pixel gets its best class")
        rule = f"scores of at least {self._min_score}" if classes == 1 else "each pixel's class"
        self._notify(f"task: segment, {rule} as a PNG")
        labels = self._labels(tensor, classes)
        if classes == 1:
            labels = ("background", *labels)
        return Segment(tensor, axis, labels, self._min_score)

    @property
    def _min_score(self) -> float:
        return MIN_SCORE if self._options.min_score is None else self._options.min_score

    def _labels(self, tensor: Tensor, classes: int | None) -> Labels:
        """`classes` is None where the model does not say how many it has."""
        if self._options.labels is not None:
            labels = read_labels(Path(self._options.labels), classes, self._notify)
            self._notify(f"labels: {len(labels):,}, from {self._options.labels}")
            return labels
        if embedded := self._model.metadata.labels.get(tensor.name):
            try:
                labels = fit_labels(embedded, classes, "the model's metadata", self._notify)
            except InputError as error:
                self._notify(f"warning: {error}")
            else:
                self._notify(f"labels: {len(labels):,}, from the model's metadata")
                return labels
        self._notify("labels: none in the model; --labels FILE gives them")
        return (None,) * (classes or 0)

    def _describe(self) -> str:
        shown = ", ".join(f"{t.name} {t.dtype}{list(t.shape)}" for t in self.tensors[:4])
        hidden = len(self.tensors) - 4
        return shown + (f" and {count(hidden, 'other')}" if hidden > 0 else "")


def _size(tensor: Tensor) -> int:
    """Counts a dynamic dimension as 1."""
    return math.prod(dim or 1 for dim in tensor.shape)
