"""What a model's files say of the sound that it takes, and what its inputs' shapes show."""

from dataclasses import replace

from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.jobs.families.config import Config, Folder
from shoal.jobs.families.description import SoundInput
from shoal.jobs.families.image_processors import FILE
from shoal.jobs.options import MOST_SAMPLE_RATE

OWN = "the model's metadata"
RATE_KEYS = ("sample_rate", "sampling_rate")
RATE_INPUTS = ("sr", "rate", *RATE_KEYS)
# Silero's detectors of speech leave their input's length open, but were trained on one.
SILERO_INPUTS = {"input", "state", "sr"}
SILERO_SECONDS, SILERO_CONTEXT = 0.032, 0.004


def samples_axis(tensor: Tensor) -> int | None:
    """Its one long axis, if it could hold a waveform. A leading open axis is the batch."""
    is_real = tensor.dtype.kind == "f" or tensor.quantization or tensor.dtype == "int16"
    axes = [axis for axis, dim in enumerate(tensor.shape) if dim != 1]
    if len(axes) == 2 and tensor.shape[0] is None:
        del axes[0]
    return axes[0] if is_real and len(axes) == 1 else None


def waveform_input(model: Model) -> Tensor | None:
    return next((tensor for tensor in model.inputs if samples_axis(tensor) is not None), None)


def describe(model: Model) -> SoundInput:
    described = SoundInput()
    if {tensor.name for tensor in model.inputs} == SILERO_INPUTS:
        described = SoundInput(window=SILERO_SECONDS, context=SILERO_CONTEXT)
    properties, folder = model.metadata.properties, Folder(model)
    if key := next((key for key in RATE_KEYS if key in properties), None):
        text = properties[key].strip()
        config = Config({key: float(text) if text.replace(".", "", 1).isdecimal() else text}, OWN)
    elif folder.mentions(FILE, key := "sampling_rate"):
        config = folder.config(FILE)
    else:
        return described
    rate = round(config.number(key, 0, 1, MOST_SAMPLE_RATE))
    standardizes = config.flag("do_normalize")
    return replace(described, rate=rate, origin=config.origin, standardizes=standardizes)
