"""Reads a model's outputs for what they are, and builds the task that the options ask for."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from shoal.graph.errors import InputError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.graph.ops import DetectionPostProcess
from shoal.jobs.families.description import Description, activation, shapes
from shoal.jobs.families.recognition import decoder_hint
from shoal.jobs.hooks import Hook
from shoal.jobs.options import BOX_OPTIONS, JobOptions
from shoal.jobs.postprocess.detection.decoder import Decoder, PostProcessDecoder
from shoal.jobs.postprocess.detection.task import BOX_FIELDS, Detect, Thresholds
from shoal.jobs.postprocess.embedding import Embed
from shoal.jobs.postprocess.labels import Labels, choose_classes, fit_labels, read_labels
from shoal.jobs.postprocess.tasks import (
    MASK_CLASSES,
    Classify,
    HookTask,
    Raw,
    Segment,
    Task,
)
from shoal.jobs.preprocess.pixels import Layout
from shoal.wording import Notify

CLASS_OPTIONS = ("top_k", "softmax", "sigmoid")
TOP_K = 5
MIN_SCORE = 0.5
LARGE_ROW = 100_000  # numbers
NO_BOXES_IN_NPZ = "a .npz file holds raw tensors; a .jsonl or .csv file holds boxes"
JSON_BYTES = {"f": 20, "i": 4, "u": 4, "b": 6}  # for a typical number, by its kind


class TaskChooser:
    """The outputs that a job reads: all of them, or those named by --output."""

    def __init__(
        self,
        model: Model,
        described: Description,
        options: JobOptions,
        notify: Notify,
        state: Collection[str] = (),
    ) -> None:
        """`state` names the outputs that only go back into the model."""
        self._model = model
        self._described = described
        self._options = options
        self._notify = notify
        names = [options.output] if isinstance(options.output, str) else options.output
        self._named_tensors = tuple(map(self._named, dict.fromkeys(names)))
        self.tensors = self._named_tensors or tuple(t for t in model.outputs if t.name not in state)

    def _named(self, name: str) -> Tensor:
        for tensor in self._model.outputs:
            if name in (tensor.name, self._model.metadata.output_names.get(tensor.name)):
                return tensor
        known = ", ".join(tensor.name for tensor in self._model.outputs)
        raise InputError(f"the model has no output {name!r}; it has {known}")

    @property
    def scores(self) -> Tensor | None:
        """A classifier's one vector of scores."""
        if self._described.task == "classify" and not self._named_tensors:
            return self._described.output
        if len(self.tensors) > 1:
            return None
        (tensor,) = self.tensors
        rest = tensor.shape[1:] if tensor.shape[:1] == (None,) else tensor.shape
        return tensor if None not in rest and sum(dim != 1 for dim in rest) <= 1 else None

    def task(self, suffix: str) -> Task:
        """The task for results of this format."""
        options = self._options
        if options.postprocess is not None:
            unused = ("top_k", "labels", "softmax", "sigmoid", "min_score", *BOX_OPTIONS)
            options.refuse(*unused, because="--postprocess makes the rows")
            if options.task != "auto":
                raise InputError("--task does not apply: --postprocess makes the rows")
            hook = Hook.load(options.postprocess, "--postprocess", options.hook_files)
            return HookTask(self.tensors, hook, self.scores)
        name = self._guess(suffix) if options.task == "auto" else options.task
        has_boxes = name in BOX_FIELDS and (name != "segment" or self._described.decoder)
        if name == "raw" and suffix == ".npz" and self._decoder():
            options.refuse("min_score", *BOX_OPTIONS, because=NO_BOXES_IN_NPZ)
        if name != "classify":
            options.refuse(*CLASS_OPTIONS, because=f"the task is {name}, not classify")
        if name not in (*BOX_FIELDS, "classify"):
            options.refuse("min_score", because=f"the task is {name}, not detect or classify")
        if has_boxes:
            return self._detect(name)
        options.refuse(*BOX_OPTIONS, because=f"the task is {name}, which gives no boxes")
        build = {"classify": self._classify, "segment": self._segment, "embed": self._embed}
        return build[name]() if name in build else self._raw(suffix)

    def _guess(self, suffix: str) -> str:
        own = None if self._named_tensors else self._described.task
        if self._options.given(*CLASS_OPTIONS):
            return "classify"
        if suffix == ".npy":
            return "embed"
        if suffix == ".npz" and own != "embed":
            return "raw"
        if own:
            return own
        if self._decoder():
            return "detect"
        if self._looks_like_a_mask():
            return "segment"
        if self.scores and (self._options.given("labels", "min_score") or suffix == ".csv"):
            return "classify"
        return "raw"

    def _raw(self, suffix: str) -> Raw:
        if self.scores is None:
            self._options.refuse("labels", because="the task is raw")
        hint = "; --top-k 5 would give the best classes" if self.scores and suffix != ".npz" else ""
        if self._described.family is None and (decoders := decoder_hint(self._model)):
            hint = f"; {decoders}"
        self._notify(f"task: raw tensors, {shapes(self.tensors)}{hint}")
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
            raise InputError(f"classes need one vector of scores, not {shapes(self.tensors)}{hint}")
        classes, last = self._class_count(), self._described.activation
        options = self._options
        if options.softmax or options.sigmoid:
            last = "softmax" if options.softmax else "sigmoid"
            if not activation(self._model, self.scores, last):
                self._notify(f"warning: the model gives probabilities, which --{last} flattens")
        least = options.min_score
        has_no_limit = least is not None and options.top_k is None
        top_k = None if has_no_limit else min(options.top_k or TOP_K, classes)
        which = f"the best {top_k} of {classes:,}" if top_k else f"all of {classes:,}"
        which += "" if least is None else f" that score at least {least}"
        self._notify(f"task: classify, {which}{f', after {last}' if last else ''}")
        return Classify(self.scores, self.class_labels(), top_k, last, least)

    def _class_count(self) -> int:
        assert self.scores is not None
        is_open = self.scores.shape[-1:] == (None,)
        return (is_open and len(self._described.labels)) or _size(self.scores)

    def class_labels(self) -> Labels:
        return self._labels(self.scores, self._class_count())

    def _embed(self) -> Embed:
        self._options.refuse("labels", because="the task is embed")
        task = self._described.embedding
        if self._named_tensors or task is None:
            if self.scores:
                task = Embed(self.scores)
            elif task and task.pooling and [t.rank for t in self.tensors] == [task.tensor.rank]:
                task = replace(task, tensor=self.tensors[0])
            else:
                raise InputError(f"an embedding is one vector, not {shapes(self.tensors)}")
        self._notify(f"task: embed, {task}")
        return task

    def _decoder(self) -> Decoder | None:
        """The family's; or one for boxes, classes, scores and count, in the model's own order."""
        names = {tensor.name for tensor in self.tensors}
        for node in self._model.graph.nodes:
            if isinstance(node.op, DetectionPostProcess) and all(
                t.name in names for t in node.outputs
            ):
                boxes, indices, scores, found = node.outputs
                return PostProcessDecoder(boxes, indices, scores, found, node.op.classes)
        return None if self._named_tensors else self._described.decoder

    def _detect(self, name: str) -> Detect:
        decoder, described, options = self._decoder(), self._described, self._options
        if decoder is None:
            raise InputError(
                f"--task {name} cannot read {shapes(self.tensors)}; "
                f"{decoder_hint(self._model) or 'it needs --decoder or --postprocess'}"
            )
        if name not in ("detect", own := described.task or "detect"):
            raise InputError(f"--task {name} does not apply: the model's task is {own}")
        thresholds = self._thresholds(decoder)
        self._notify(f"task: {name}, {thresholds}")
        if thresholds.min_score > 1:
            self._notify("warning: scores run from 0 to 1, so --min-score keeps no box")
        named = decoder.indices if isinstance(decoder, PostProcessDecoder) else None
        labels = self._labels(named, decoder.classes)
        classes = None if options.classes is None else choose_classes(options.classes, labels)
        layout = described.photo.layout if described.photo else Layout.of(self._model.inputs[0])
        # Fractions need no size, so a model that gives them may take any.
        size = (1, 1) if named else layout.size if layout else None
        return Detect(decoder, labels, thresholds, name, classes, size)

    def _thresholds(self, decoder: Decoder) -> Thresholds:
        if not decoder.overlaps:
            self._options.refuse("iou", because="the model removes overlapping boxes itself")
        given = {name: getattr(self._options, name) for name in ("min_score", "iou", "max_boxes")}
        changed = {name: value for name, value in given.items() if value is not None}
        return self._described.thresholds._replace(**changed)

    def _mask_tensors(self) -> tuple[Tensor, ...]:
        own = self._described.output
        return (own,) if own and not self._named_tensors else self.tensors

    def _mask_layout(self) -> tuple[int | None, tuple[int | None, ...]] | None:
        """The class axis, if there is one, and the height and width."""
        photo = self._described.photo
        picture = photo.layout if photo else Layout.of(self._model.inputs[0])
        tensor, *others = self._mask_tensors()
        if others or picture is None or tensor.rank not in (3, 4):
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
        layout, tensor = self._mask_layout(), self._mask_tensors()[0]
        if layout is None:
            raise InputError(f"a mask needs one picture of classes, not {shapes(self.tensors)}")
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
        interpolates = tensor is self._described.output and axis is not None and classes != 1
        return Segment(tensor, axis, labels, self._min_score, interpolates)

    @property
    def _min_score(self) -> float:
        return MIN_SCORE if self._options.min_score is None else self._options.min_score

    def _labels(self, tensor: Tensor | None, classes: int | None) -> Labels:
        """`classes` is None where the model does not say how many it has."""
        if self._options.labels is not None:
            labels = read_labels(Path(self._options.labels), classes, self._notify)
            self._notify(f"labels: {len(labels):,}, from {self._options.labels}")
            return labels
        if (labels := self._described.labels) and classes in (None, len(labels)):
            self._notify(f"labels: {len(labels):,}, from {self._described.origin}")
            return labels
        if embedded := tensor and self._model.metadata.labels.get(tensor.name):
            try:
                labels = fit_labels(embedded, classes, "the model's metadata", self._notify)
            except InputError as error:
                self._notify(f"warning: {error}")
            else:
                self._notify(f"labels: {len(labels):,}, from the model's metadata")
                return labels
        self._notify("labels: none in the model; --labels FILE gives them")
        return (None,) * (classes or 0)


def _size(tensor: Tensor) -> int:
    """Counts a dynamic dimension as 1."""
    return math.prod(dim or 1 for dim in tensor.shape)
