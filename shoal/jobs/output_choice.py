"""What a job writes, from the results' name, --format, --draw and --crops."""

import os
from collections.abc import Sequence

from shoal.graph.errors import InputError
from shoal.jobs.options import FormatName
from shoal.jobs.postprocess.detection.task import Detect
from shoal.jobs.postprocess.pictures import WithPictures
from shoal.jobs.postprocess.tasks import HookTask, Postprocess, Segment, Task
from shoal.jobs.preprocess.preprocessor import Preprocessor
from shoal.jobs.sinks.coco import Coco
from shoal.jobs.sinks.folders import CROPS, DRAWINGS, LABELS, MASKS, Folder
from shoal.jobs.sinks.formats import Csv, Format, JsonLines
from shoal.jobs.sinks.megadetector import MegaDetector
from shoal.jobs.sinks.npy import Npy
from shoal.jobs.sinks.npz import Npz
from shoal.jobs.sinks.parquet import Parquet
from shoal.jobs.sinks.paths import Paths
from shoal.jobs.sinks.yolo import WithLabelFile, class_list
from shoal.jobs.sources.inputs import Inputs
from shoal.wording import Notify

DOCUMENTS = {"coco": Coco, "megadetector": MegaDetector}


class OutputChooser:
    def __init__(
        self,
        paths: Paths,
        format: FormatName | None,
        task: Task,
        preprocessor: Preprocessor,
        inputs: Inputs,
        places: Sequence[str],
        then: Task | None,
    ) -> None:
        """`places` are the fields that tell an input's rows apart."""
        self._places, self._then = places, then
        self._paths, self._format, self._task = paths, format, task
        self._resizer = preprocessor.resizer
        given = (("--draw", DRAWINGS, paths.drawings), ("--crops", CROPS, paths.crops))
        self._pictures = {
            flag: Folder(kind, path, paths.results) for flag, kind, path in given if path
        }
        self.has_pictures = bool(self._pictures or then)
        if then and (format == "yolo" or (format == "megadetector" and then.name != "classify")):
            raise InputError(f"--format {format} has no place for these answers of --then")
        for flag in [*self.settings(), *["--then"] * bool(then)]:
            if not isinstance(task, (Detect, Segment) if flag == "--draw" else Detect):
                needed = "boxes or masks" if flag == "--draw" else "boxes"
                raise InputError(f"{flag} needs {needed}, but {self._what_rows_hold()}")
            if inputs.has_arrays or not self._resizer:
                raise InputError(f"{flag} needs photos, not arrays or --preprocess")

    def _what_rows_hold(self) -> str:
        if isinstance(self._task, HookTask):
            return "--postprocess makes the rows"
        if isinstance(self._task, Segment):
            return "the model gives a class for each pixel"
        if self._paths.suffix == ".npz":
            return "a .npz file holds tensors"
        return f"the task is {self._task.name}"

    def settings(self) -> dict[str, str]:
        """Rows name their pictures, so a job resumes only with the same folders."""
        folders = {flag: folder.name for flag, folder in self._pictures.items()}
        return {"--format": self._format, **folders} if self._format else folders

    def tell(self, notify: Notify) -> None:
        for flag, folder in self._pictures.items():
            what = "each photo with what was found" if flag == "--draw" else "what each box holds"
            notify(f"writing {what} to {os.path.relpath(folder.path)}/")

    def format(self) -> Format:
        if self._format in DOCUMENTS and isinstance(self._task, Detect):
            return DOCUMENTS[self._format](self._task.labels)
        match self._paths.suffix:
            case ".csv":
                pictures = [folder.kind.field for folder in self._pictures.values()]
                return Csv(self._task, pictures, self._places, self._then)
            case ".npz":
                return Npz(self._task, self._places)
            case ".npy":
                return Npy(self._task)
            case ".parquet":
                return Parquet(self._task)
        return JsonLines()

    def folders(self) -> list[Folder]:
        paths, folders = self._paths, list(self._pictures.values())
        if isinstance(self._task, Segment):
            folders.append(Folder(MASKS, paths.masks, paths.results))
        if paths.labels and isinstance(self._task, Detect):
            notes = {"classes.txt": class_list(self._task.labels)} if self._task.labels else {}
            folders.append(Folder(LABELS, paths.labels, paths.results, notes))
        return folders

    def postprocess(self, task: Task) -> Postprocess:
        """What the boards run: the task, and then whatever makes its side files."""
        made: Postprocess = task
        if self.has_pictures and self._resizer:
            draws, crops = (
                "--draw" in self._pictures,
                "--crops" in self._pictures or bool(self._then),
            )
            made = WithPictures(task, draws, crops, self._resizer.max_pixels)
        return WithLabelFile(made) if self._paths.labels else made
