"""How a recording is cut into windows for a model, and what its other inputs get."""

from typing import NamedTuple

import numpy as np

from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.model import Model
from shoal.jobs.families import sound
from shoal.jobs.families.description import SoundInput, shapes
from shoal.jobs.options import SOUND_OPTIONS, JobOptions
from shoal.jobs.preprocess.waveform import Waveform, Windows
from shoal.wording import Notify


class Sound(NamedTuple):
    windows: Windows
    waveform: Waveform | None  # None where a hook makes the inputs
    feedback: dict[str, str]  # the input that each output of state goes back to


def may_read_sound(model: Model, options: JobOptions) -> bool:
    """Known before the inputs are, as it decides which files they are."""
    if options.given(*SOUND_OPTIONS):
        return True
    return options.preprocess is None and sound.waveform_input(model) is not None


def has_sample_rate(model: Model, options: JobOptions) -> bool:
    return bool(options.sample_rate or sound.describe(model).rate)


def choose_sound(model: Model, options: JobOptions, notify: Notify) -> Sound:
    described = SoundInput() if options.decoder == "none" else sound.describe(model)
    tensor = None if options.preprocess is not None else sound.waveform_input(model)
    if tensor is None and options.preprocess is None:
        raise InputError(
            f"the model takes {shapes(model.inputs)}, not a waveform: with --preprocess, "
            "--sample-rate and --window, your function makes its inputs from each window"
        )
    windows = _windows(tensor, described, options)
    origin = "--sample-rate" if options.sample_rate else described.origin
    notify(f"sound: mono at {windows} (the rate is from {origin})")
    if described.rate not in (None, windows.rate):
        notify(f"warning: {described.origin} says {described.rate:,} Hz")
    if tensor is None:
        return Sound(windows, None, {})
    size = windows.size + windows.context
    shape = _shape(tensor, size)
    constants, feedback, free = dict[str, Array](), dict[str, str](), list(model.outputs)
    for other in (other for other in model.inputs if other is not tensor):
        if (value := _constant(other, windows.rate, size)) is not None:
            constants[other.name] = value
        elif state := next((t for t in free if _could_feed(t, other)), None):
            free.remove(state)
            feedback[state.name] = other.name
            notify(f"state: output {state.name!r} is the next window's input {other.name!r}")
        else:
            raise InputError(
                f"the model also takes {shapes([other])}, which no output could feed: "
                "--preprocess can make its inputs from each window"
            )
    return Sound(windows, Waveform(tensor, shape, constants, described.standardizes), feedback)


def _windows(tensor: Tensor | None, described: SoundInput, options: JobOptions) -> Windows:
    if not (rate := options.sample_rate or described.rate):
        raise InputError(
            "the model does not say at what rate it takes sound: give --sample-rate, such as 16000"
        )
    fixed = tensor and tensor.shape[sound.samples_axis(tensor) or 0]
    size, context = _samples(options.window, rate, "--window"), 0
    if fixed and size not in (None, fixed):
        raise InputError(f"--window does not apply: the model takes {fixed / rate:g} s")
    if not (fixed or size) and tensor and described.window:
        size, context = round(described.window * rate), round(described.context * rate)
    if not (size := fixed or size):
        why = "the model takes sound of any length" if tensor else "--preprocess gets windows"
        raise InputError(f"{why}: give --window SECONDS")
    return Windows(rate, size, _samples(options.hop, rate, "--hop") or size, context)


def _samples(seconds: float | None, rate: int, flag: str) -> int | None:
    if seconds is None:
        return None
    if (samples := round(seconds * rate)) < 1:
        raise InputError(f"{flag} is in seconds, and {seconds:g} is less than one sample")
    if flag == "--window" and 4 * samples > TENSOR_BYTES.value:
        raise InputError(f"--window is {TENSOR_BYTES.refusal(TENSOR_BYTES.value)}")
    return samples


def _shape(tensor: Tensor, size: int) -> tuple[int, ...]:
    return tuple(size if axis == sound.samples_axis(tensor) else 1 for axis in range(tensor.rank))


def _constant(tensor: Tensor, rate: int, size: int) -> Array | None:
    """The value of an input that its name explains."""
    name, one = tensor.name.casefold(), [dim or 1 for dim in tensor.shape]
    if name == "attention_mask":
        return np.ones((*one[:-1], size), tensor.dtype)
    if set(one) <= {1} and (name in sound.RATE_INPUTS or "length" in name):
        return np.full(one, size if "length" in name else rate, tensor.dtype)
    return None


def _could_feed(output: Tensor, input: Tensor) -> bool:
    if (output.dtype, output.rank) != (input.dtype, input.rank):
        return False
    pairs = zip(output.shape, input.shape, strict=True)
    return all(None in pair or pair[0] == pair[1] for pair in pairs)
