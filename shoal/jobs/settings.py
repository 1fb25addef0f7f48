"""Everything that decides what a row says. A job resumes only while all of it stays the same."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from shoal.graph.errors import InputError
from shoal.graph.model import Model
from shoal.jobs.hooks import Hook
from shoal.jobs.postprocess.detection.task import Detect
from shoal.jobs.postprocess.embedding import Embed
from shoal.jobs.postprocess.tasks import Classify, HookTask, Raw, Segment, Task
from shoal.jobs.preprocess.preprocessor import Preprocessor
from shoal.jobs.preprocess.resize import Fit
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.sources.items import Id
from shoal.jobs.sources.tables.source import TableSource
from shoal.wording import Notify

T = TypeVar("T")

START_OVER = "use --overwrite to start over, or choose other results"
PREFIXES = "id prefixes"
FINGERPRINTS = "fingerprints"
MODEL = "the model"
FAMILY = "--decoder"
THEN = "--then"
VIDEOS = "reading videos"
CUTS = "the way files are cut"
CROP_DETAILS = ("--crop-fraction", "cropping photos of the model's size")


class Settings:
    """`values` are JSON, and those that are compared have the user's words as names."""

    def __init__(
        self,
        model: Model,
        family: str | None,
        inputs: Inputs,
        preprocessor: Preprocessor,
        task: Task,
        folder: Path,
        notify: Notify,
        *,
        fp16: bool,
        others: Mapping[str, Any],
        then: tuple[Model, Preprocessor, Task] | None = None,
    ) -> None:
        """Inputs are named from the results' `folder`, so that the two can move together."""
        self._notify = notify
        self.hooks = _hooks(preprocessor, task) | (_of_then(_hooks(*then[1:])) if then else {})
        self._fingerprints = {flag: [hook.fingerprint()] for flag, hook in self.hooks.items()}
        self._prefixes = {
            os.path.relpath(origin, folder): prefix for origin, prefix in inputs.origins.items()
        }
        self._new_prefixes: list[tuple[str, str]] = []  # each with the old one before it
        self._compared = {
            "INPUT": sorted(self._prefixes),
            MODEL: f"sha256 {model.sha256}",
            "the signature": model.signature,
            FAMILY: family,
            **_of_table(inputs.table),
            **_of_preprocessor(preprocessor),
            **_of_task(task),
            **others,
            **(_of_second_model(*then) if then else {}),
        }
        if fp16:
            self._compared["--fp16"] = True

    @property
    def values(self) -> dict[str, Any]:
        return {**self._compared, PREFIXES: self._prefixes, FINGERPRINTS: self._fingerprints}

    def take_over(self, before: Mapping[str, Any], results: Path, *, keep_rows: bool) -> None:
        """Goes on from the settings of an earlier run, or refuses if they are another job's."""
        now = self._compared
        if FAMILY not in before and now[FAMILY] is None:
            del now[FAMILY]  # its absence marks a job that predates families, for later runs too
        names = [name for name in {**now, **before} if name not in (PREFIXES, FINGERPRINTS)]
        found = {
            name: f"{name} was {_show(before.get(name))}, now {_show(now.get(name))}"
            for name in names
            if before.get(name) != now.get(name)
        }
        if set(before.get("INPUT", ())) <= set(now["INPUT"]):  # a job may gain inputs
            found.pop("INPUT", None)
        if None in (before.get(CUTS), now.get(CUTS)):  # it may gain or lose its videos
            found.pop(CUTS, None)
        hooks = [flag for flag in self.hooks if before.get(flag)]
        for flag in hooks:
            self._compare_hook(flag, before.get(FINGERPRINTS, {}).get(flag), found)
        if MODEL in found:  # the rest follows from it
            found = {MODEL: found[MODEL]}
        if THEN in found:
            found = {name: text for name, text in found.items() if not name.endswith(f"of {THEN}")}
        if "--resize" in found:  # and so do the details of a crop
            found = {name: text for name, text in found.items() if name not in CROP_DETAILS}
        may_keep = found.keys() <= {"INPUT", *hooks}
        if found and not (keep_rows and may_keep):
            keep = "if its good rows still hold, --keep-rows goes on from them; otherwise "
            raise InputError(
                f"{results} is another job's: {'; '.join(found.values())}; "
                f"{keep if may_keep else ''}{START_OVER}"
            )
        for difference in found.values():
            self._notify(f"keeping the good rows, although {difference}")
        self._pair_inputs(before)

    def _compare_hook(self, flag: str, known: list[str] | None, found: dict[str, str]) -> None:
        if known is None:
            if flag not in found and not self.hooks[flag].files:
                self._notify(f"the record is too old to show whether the values of {flag} changed")
        elif self._fingerprints[flag][0] in known:
            self._fingerprints[flag] = known
            found.pop(flag, None)  # a lambda's source is its whole line, which may have changed
        else:
            found.setdefault(flag, f"a value or a function that {flag} uses has changed")

    def note_hooks(self) -> None:
        """A hook that fills a cache or counts its calls is still the same hook after a run."""
        for flag, hook in self.hooks.items():
            if (latest := hook.fingerprint()) not in self._fingerprints[flag]:
                self._fingerprints[flag].append(latest)

    def _pair_inputs(self, before: Mapping[str, Any]) -> None:
        """INPUTs that are gone are taken to be the new ones, in order, under other names."""
        origins = before.get("INPUT", ())
        old = before.get(PREFIXES) or dict.fromkeys(origins if len(origins) == 1 else (), "")
        gone = [origin for origin in old if origin not in self._prefixes]
        new = [origin for origin in self._prefixes if origin not in old]
        moved = dict(zip(gone, new, strict=True)) if len(gone) == len(new) else {}
        for origin, prefix in old.items():
            now = self._prefixes.get(moved.get(origin, origin), prefix)
            if now != prefix:
                self._new_prefixes.append((prefix, now))

    def old_ids(self, recorded: Iterable[Id], listed: Iterable[Id]) -> dict[Id, Id]:
        """The id that an item had before, by its id now, wherever the two differ."""
        if not self._new_prefixes:
            return {}
        items = {str(id): id for id in listed}
        found = {}
        for id in recorded:
            for old, new in self._new_prefixes:
                name = new + str(id).removeprefix(old)
                if str(id).startswith(old) and name in items and str(id) not in items:
                    found[items[name]] = id
                    break
        return found


def _hooks(preprocessor: Preprocessor, task: Task) -> dict[str, Hook]:
    postprocess = task.hook if isinstance(task, HookTask) else None
    hooks = {"--preprocess": preprocessor.hook, "--postprocess": postprocess}
    return {flag: hook for flag, hook in hooks.items() if hook}


def _of_second_model(model: Model, preprocessor: Preprocessor, task: Task) -> dict[str, Any]:
    steps = _of_preprocessor(preprocessor) | _of_task(task)
    return {THEN: f"sha256 {model.sha256}", **_of_then(steps)}


def _of_then(settings: Mapping[str, T]) -> dict[str, T]:
    return {f"{name} of {THEN}": value for name, value in settings.items()}


def _of_table(table: TableSource | None) -> dict[str, Any]:
    if table is None:
        return {}
    columns = table.columns
    return {"--column": columns.content, "--id-column": columns.id, "--column-type": table.type}


def _of_preprocessor(preprocessor: Preprocessor) -> dict[str, Any]:
    resizer, normalize, hook = preprocessor.resizer, preprocessor.normalize, preprocessor.hook
    settings: dict[str, Any] = {"--preprocess": hook and hook.description}
    if isinstance(resizer, Fit):
        settings["--resize"] = resizer.resize
        settings |= zip(CROP_DETAILS, (resizer.crop_fraction, resizer.crop_exact), strict=True)
    elif resizer:
        settings["--resize"] = str(resizer)
    if normalize:
        mean, std = list(normalize.mean), list(normalize.std)
        settings |= {"--mean": mean, "--std": std, "--bgr": normalize.bgr}
    if preprocessor.numbers:
        settings["quantising the arrays"] = preprocessor.numbers.are_real
    if preprocessor.waveform:
        settings["standardising the sound"] = preprocessor.waveform.standardizes
    if preprocessor.encoder:
        settings["the text that is read"] = str(preprocessor.encoder)
    return settings


def _of_task(task: Task) -> dict[str, Any]:
    settings: dict[str, Any] = {"--task": task.name}
    match task:
        case Raw(tensors) | HookTask(tensors):
            settings["--output"] = [tensor.name for tensor in tensors]
        case Classify(tensor) | Segment(tensor):
            settings["--output"] = [tensor.name]
    if isinstance(task, HookTask):
        settings["--postprocess"] = task.hook.description
    if isinstance(task, Classify):
        settings |= {"--top-k": task.top_k, "--softmax": task.activation == "softmax"}
        settings["a sigmoid"] = task.activation == "sigmoid" or None
    if isinstance(task, Classify | Segment):
        settings["--min-score"] = task.min_score
    if isinstance(task, Detect):
        min_score, iou, max_boxes, _ = task.thresholds
        settings |= {"--min-score": min_score, "--iou": iou, "--max-boxes": max_boxes}
        settings["--classes"] = None if task.classes is None else list(task.classes)
    if isinstance(task, Embed):
        settings["the embedding"] = str(task)
    if isinstance(task, Classify | Detect | Segment) and any(task.labels):
        digest = hashlib.sha256(json.dumps(task.labels).encode()).hexdigest()
        settings["--labels"] = f"sha256 {digest}"
    return settings


def _show(value: Any) -> str:
    match value:
        case None | []:
            return "not set"
        case bool():
            return "on" if value else "off"
        case list():
            return ",".join(map(_show, value))
        case str() if value.startswith("sha256 "):
            return value[:19]
    return str(value)
