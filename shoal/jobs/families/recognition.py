"""Finds a model's family: from what the model says of itself, or from --decoder."""

from contextlib import suppress
from pathlib import Path

from shoal.graph.errors import InputError, ModelError
from shoal.graph.model import Model
from shoal.jobs.families import timm, transformers, ultralytics, yolox
from shoal.jobs.families.description import Description
from shoal.jobs.families.text_models import takes_text
from shoal.jobs.families.yolo import cell_counts
from shoal.jobs.options import JobOptions
from shoal.jobs.postprocess.labels import read_labels
from shoal.jobs.preprocess.pixels import Layout, takes_pixels
from shoal.wording import Notify

FAMILIES = (ultralytics, timm, transformers)  # what the file holds comes before what lies beside it
QUERIES = 300  # the rows of an export that suppresses for itself


def describe(model: Model, options: JobOptions, notify: Notify, *, arrays: bool) -> Description:
    """`arrays` says that all the items are such."""
    try:
        if options.decoder == "yolox":
            return yolox.describe(model)
        if options.decoder in ultralytics.DECODERS:
            return _as_ultralytics(options.decoder, model, options)
        if options.decoder == "none" or _is_left_to_the_user(options, arrays):
            return Description()
        family = next((family for family in FAMILIES if family.recognises(model)), None)
        described: Description = family.describe(model) if family else Description()
        if (arrays or options.preprocess is not None) and not (described.photo or described.text):
            return Description()  # a model of sound is described only where Shoal feeds it
        return described
    except (ModelError, InputError) as error:
        if options.decoder:
            raise type(error)(f"{model.name}: {error}") from error
        if not _can_be_fed(model, options, arrays):
            hint = "--decoder none ignores what describes it"
            raise type(error)(f"{model.name}: {error} ({hint})") from error
        notify(f"warning: ignoring what describes {model.name}: {error}")
        return Description()


def reads_text(model: Model, options: JobOptions) -> bool:
    """Known before the description, as it decides which files are inputs."""
    return not options.decoder and takes_text(model) and transformers.recognises(model)


def _can_be_fed(model: Model, options: JobOptions, arrays: bool) -> bool:
    """Whether the job can make the model's inputs with no description."""
    if arrays or options.preprocess is not None or options.given("mean", "std"):
        return True
    return bool(model.metadata.mean) or any(map(takes_pixels, model.inputs[:1]))


def _is_left_to_the_user(options: JobOptions, arrays: bool) -> bool:
    """Whoever makes the tensors wants tensors back, and a hook relies on the inputs it was for."""
    if arrays or options.preprocess is not None:
        return options.task == "auto"
    return options.postprocess is not None and bool(options.given("mean", "std"))


def _as_ultralytics(name: str, model: Model, options: JobOptions) -> Description:
    """What the file does say still counts, if it agrees."""
    with suppress(ModelError):  # --decoder is the way round damaged metadata
        own = ultralytics.describe(model, name) if ultralytics.recognises(model) else Description()
        if own.family == name:
            return own
    classes = None
    if options.labels is not None and options.task == "pose":
        classes = len(read_labels(Path(options.labels), None, lambda line: None))
    return ultralytics.describe_as(name, model, options.task, classes)


def decoder_hint(model: Model) -> str:
    """Names the decoders that the model's shapes allow. Empty if there is none."""
    layout = Layout.of(model.inputs[0]) if len(model.inputs) == 1 else None
    outputs = sorted(model.outputs, key=lambda tensor: tensor.rank)
    if not layout or not layout.size or [t.rank for t in outputs] not in ([3], [3, 4]):
        return ""
    _, first, second = (size or 0 for size in outputs[0].shape)
    cells, is_plain = cell_counts(layout.size), len(outputs) == 1
    fits = {
        "yolov5": first / 3 in cells and second > 5,
        "yolov8": second in cells and first > 4,
        "yolox": first in cells and second > 5 and is_plain,
    }
    if not any(fits.values()) and first == QUERIES:
        has_more = not is_plain or second == 7 or second % 3 == 0  # a mask, an angle or points
        fits = {"end2end": second >= 6 and has_more, "rtdetr": second > 4 and is_plain}
    names = [f"--decoder {name}" for name, is_fit in fits.items() if is_fit]
    if len(names) > 1:
        return f"its outputs fit both {' and '.join(names)}: give the one that it was exported as"
    return f"its outputs fit {names[0]}" if names else ""
