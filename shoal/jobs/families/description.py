"""What a model's family knows about it. Flags override it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.graph.errors import ModelError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.graph.ops import Sigmoid, Softmax
from shoal.graph.ops.conversion import Conversion
from shoal.graph.ops.layout import View
from shoal.jobs.postprocess.detection.decoder import Decoder
from shoal.jobs.postprocess.detection.task import Thresholds
from shoal.jobs.postprocess.embedding import Embed
from shoal.jobs.postprocess.labels import Labels
from shoal.jobs.postprocess.tasks import Activation
from shoal.jobs.preprocess.pixels import Layout
from shoal.jobs.preprocess.scaling import Scaler
from shoal.jobs.preprocess.tokenizer import TextEncoder
from shoal.wording import count

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True)
class PhotoInput:
    layout: Layout
    scaler: Scaler | None  # None keeps each photo's own size
    mean: tuple[float, ...] = (0.0,)  # in pixel units, and in the model's channel order
    std: tuple[float, ...] = (255.0,)
    bgr: bool = False


@dataclass(frozen=True)
class SoundInput:
    rate: int | None = None
    origin: str = ""  # what gives the rate
    standardizes: bool = False
    window: float | None = None  # in seconds, for an input of any length
    context: float = 0.0


@dataclass(frozen=True)
class Description:
    """With no fields given, it is that of a model that says nothing."""

    family: str | None = None  # the record keeps it, as --decoder
    origin: str = ""  # what says so, for the job's opening lines
    photo: PhotoInput | None = None
    text: TextEncoder | None = None

    task: str | None = None
    labels: Labels = ()
    output: Tensor | None = None  # a classifier's scores, or the classes of each pixel
    activation: Activation | None = None
    decoder: Decoder | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    embedding: Embed | None = None


def picture_layout(model: Model, origin: str) -> Layout:
    """Of the first input. Some exporters leave even the number of channels open."""
    tensor = model.inputs[0]
    match Layout.of(tensor), tensor.shape:
        case Layout() as layout, (_, _, _, _):
            return layout
        case _, (1 | None, None, height, width):
            return Layout(height, width, 3, channels_first=True)
        case _, (int(batch), _, _, _) if batch > 1:
            raise ModelError(f"it takes {batch} photos at a time: export it with a batch of 1")
    raise ModelError(f"by {origin} it takes photos, but its input is {shapes([tensor])}")


def check_classes(labels: Labels, tensor: Tensor, axis: int, origin: str) -> None:
    if labels and tensor.shape[axis] not in (None, len(labels)):
        raise ModelError(
            f"{origin} has {count(len(labels), 'label')}, but the output is {shapes([tensor])}"
        )


def activation(model: Model, scores: Tensor, wanted: Activation) -> Activation | None:
    """None for an export that ends with its own."""
    node = model.graph.producers.get(scores.name)
    while node and isinstance(node.op, Conversion | View):
        node = model.graph.producers.get(node.inputs[0].name)
    return None if node and isinstance(node.op, Softmax | Sigmoid) else wanted


def shapes(tensors: Sequence[Tensor]) -> str:
    shown = ", ".join(f"{t.name} {t.dtype}{list(t.shape)}" for t in tensors[:4])
    hidden = len(tensors) - 4
    return shown + (f" and {count(hidden, 'other')}" if hidden > 0 else "")
