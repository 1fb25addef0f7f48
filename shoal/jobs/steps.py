"""A job's inputs and what is done to each, checked against the model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.api.items import ItemChecker
from shoal.api.network import Network
from shoal.backends.host.hooks import FanOut
from shoal.graph.errors import InputError
from shoal.graph.model import Model
from shoal.jobs import splitting
from shoal.jobs.evaluation.mean_ap import BoxTruth
from shoal.jobs.evaluation.truth import Truth
from shoal.jobs.families.description import Description
from shoal.jobs.families.recognition import describe
from shoal.jobs.input_choice import choose_inputs
from shoal.jobs.options import FileName, FormatName, JobOptions
from shoal.jobs.output_choice import OutputChooser
from shoal.jobs.postprocess.detection.task import Detect
from shoal.jobs.postprocess.tasks import Classify, Raw
from shoal.jobs.preprocess.splitter import Splitter
from shoal.jobs.preprocessor_choice import choose_preprocessor
from shoal.jobs.settings import FAMILY, VIDEOS, Settings
from shoal.jobs.sinks.formats import Format, JsonLines
from shoal.jobs.sinks.paths import Paths
from shoal.jobs.sinks.record import Record
from shoal.jobs.slices.photos import FEWEST_PHOTOS, PhotoSlicer
from shoal.jobs.slices.rows import RowSlicer, are_worth_slicing
from shoal.jobs.slices.slicer import Slicer
from shoal.jobs.sound_choice import choose_sound
from shoal.jobs.sources.items import FileSource
from shoal.jobs.splitting import Splitting
from shoal.jobs.task_choice import TaskChooser
from shoal.jobs.then import Then
from shoal.wording import Notify


class Job:
    def __init__(
        self,
        model: Model,
        inputs: FileName | Sequence[FileName],
        paths: Paths,
        format: FormatName | None,
        options: JobOptions,
        notify: Notify,
        *,
        then: Then | None = None,
        resumes: bool,
        has_truth: bool,
    ) -> None:
        self.model, self.then, self.notify = model, then, notify
        earlier = _earlier_settings(paths) if resumes else None
        chosen = choose_inputs(model, inputs, paths, options, earlier, notify, has_truth=has_truth)
        self.inputs = chosen.inputs
        sound = choose_sound(model, options, notify) if chosen.is_sound else None
        self.feedback = sound.feedback if sound else {}
        self.is_stateful = model.is_stateful or bool(self.feedback)
        described = describe(model, options, notify, arrays=self.inputs.has_only_arrays)
        is_old = _predates_families(earlier)
        if is_old and described.family and not options.decoder:
            notify(
                f"ignoring {described.origin}, as the job did when it began; --overwrite uses it"
            )
            described = Description()
        self._tasks = TaskChooser(model, described, options, notify, self.feedback)
        classifier = self._tasks.scores is not None
        self.preprocessor = choose_preprocessor(
            model,
            described,
            self.inputs,
            options,
            classifier=classifier,
            notify=notify,
            waveform=sound.waveform if sound else None,
        )
        if self.feedback:
            given = tuple(t for t in model.inputs if t.name not in self.feedback.values())
            self.preprocessor = replace(self.preprocessor, tensors=given, check=ItemChecker(given))
        self.task = self._tasks.task(paths.suffix)
        if is_old and isinstance(self.task, Detect):  # new rows match those that it has
            self.task = replace(self.task, gives_size=False)
        self.splitting = Splitting()
        if sound:
            self.splitting = splitting.of_sound(sound.windows, self.inputs.table is not None)
        elif chosen.has_videos:
            self.splitting = splitting.of_video(options.every, notify)
        if self.preprocessor.yields:
            self.splitting = replace(self.splitting, places=(*self.splitting.places, "part"))
        self.outputs = OutputChooser(
            paths, format, self.task, self.preprocessor, self.inputs, self.splitting.places,
            then.task if then else None,
        )  # fmt: skip
        self.outputs.tell(notify)
        self.preprocessor = replace(self.preprocessor, keeps_photo=self.outputs.has_pictures)
        self.settings = Settings(
            model,
            described.family,
            self.inputs,
            self.preprocessor,
            self.task,
            paths.results.parent,
            notify,
            fp16=options.fp16,
            others={
                **self.outputs.settings(),
                **self.splitting.settings,
                VIDEOS: chosen.takes_videos or None,
            },
            then=(then.model, then.preprocessor, then.task) if then else None,
        )

    def fan_out(self) -> FanOut:
        return FanOut(Splitter(self.preprocessor, self.splitting.decode), self.preprocessor.tensors)

    def slicer(
        self, network: Network, format: Format, count: int, *, is_local: bool
    ) -> Slicer | None:
        """For `count` rows of arrays or photos, if they meet neither a hook nor a side file."""
        inputs, tensors = self.inputs, (*self.model.inputs, *self.model.outputs)
        per_channel = (t.quantization and len(t.quantization.scales) > 1 for t in tensors)
        others = self.settings.hooks, self.is_stateful, self.then, self.splitting.places
        if any(others) or self.outputs.folders() or any(per_channel):
            return None
        parts = self.preprocessor, self.task, format.encode, type(format) is JsonLines
        if len(inputs.arrays) == len(inputs.sources):
            return RowSlicer(*parts) if are_worth_slicing(count, network) else None
        has_only_files = all(isinstance(source, FileSource) for source in inputs.sources)
        if has_only_files and self.preprocessor.resizer and count >= FEWEST_PHOTOS:
            return PhotoSlicer(*parts, Path.cwd() if is_local else None)
        return None

    def files(self) -> Iterator[FileName | None]:
        yield from (file for hook in self.settings.hooks.values() for file in hook.files)
        yield from self.inputs.files()
        if self.then:
            yield from (*self.then.model.files, self.then.options.labels)

    def read_truth(self, path: Path) -> Truth | BoxTruth:
        if self.splitting.places:
            raise InputError("--truth scores one row for each input, not windows, frames or parts")
        if isinstance(self.task, Detect):
            if self.inputs.has_arrays:
                raise InputError("--truth scores a detector on photos, not on arrays")
            return BoxTruth(path, self.inputs, self.task, self.notify)
        if isinstance(self.task, Classify):
            labels = self.task.labels
        elif isinstance(self.task, Raw) and self.task.scores:
            labels = self._tasks.class_labels()
            self.task = replace(self.task, has_truth=True)
        else:
            raise InputError("--truth scores classifiers, which give one vector, and detectors")
        return Truth(path, self.inputs, labels, self.notify)


def _earlier_settings(paths: Paths) -> dict[str, Any] | None:
    if not (paths.results.exists() and paths.record.exists()):
        return None
    with closing(Record(paths.record, overwrite=False)) as record:
        return None if record.is_blank else record.settings()


def _predates_families(earlier: Mapping[str, Any] | None) -> bool:
    """Whether the job was begun by a version of Shoal that read no model's description."""
    return earlier is not None and FAMILY not in earlier
