"""Builds the preprocessor that the model's family and the options ask for."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shoal.api.items import ItemChecker
from shoal.graph.errors import InputError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.jobs.families.description import Description, PhotoInput
from shoal.jobs.families.recognition import decoder_hint
from shoal.jobs.hooks import Hook
from shoal.jobs.options import PHOTO_OPTIONS, JobOptions
from shoal.jobs.preprocess.numbers import Numbers
from shoal.jobs.preprocess.pixels import Layout, Normalizer, real_range, takes_pixels
from shoal.jobs.preprocess.preprocessor import Preprocessor, quantized
from shoal.jobs.preprocess.resize import Fit, Resizer
from shoal.jobs.preprocess.waveform import Waveform
from shoal.jobs.sources.inputs import Inputs
from shoal.wording import Notify

CROP_FRACTION = 0.875
USUAL_CHOICES = (
    "--mean 127.5 --std 127.5 (-1 to 1), --mean 0 --std 255 (0 to 1), --mean 0 --std 1 (0 to 255) "
    "and --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 (ImageNet)"
)


def choose_preprocessor(
    model: Model,
    described: Description,
    inputs: Inputs,
    options: JobOptions,
    *,
    classifier: bool,
    notify: Notify,
    waveform: Waveform | None = None,
) -> Preprocessor:
    """Refuses what cannot work for any item, and says what it will do to each."""
    plain = Preprocessor(model.inputs, ItemChecker(model.inputs))
    if options.preprocess is not None:
        options.refuse(*PHOTO_OPTIONS, because="--preprocess makes the inputs")
        return replace(
            plain, hook=Hook.load(options.preprocess, "--preprocess", options.hook_files)
        )
    _check_arrays(inputs, model.inputs, plain.check, notify)
    if waveform:
        options.refuse(*PHOTO_OPTIONS, because="the model takes sound")
        return replace(plain, waveform=waveform)
    if described.text and not inputs.has_only_arrays:
        options.refuse(*PHOTO_OPTIONS, because="the model takes text")
        notify(f"text: {described.text}, from {described.origin}")
        return replace(plain, encoder=described.text)
    if inputs.table and inputs.table.type == "text":
        raise InputError("the model does not take text: --preprocess can make its inputs")
    if not inputs.has_files:
        options.refuse(*PHOTO_OPTIONS, because="the inputs are arrays, not photos")
        return replace(plain, numbers=_choose_numbers(inputs, model.inputs, notify))
    photo = described.photo
    layout = Layout.of(model.inputs[0]) if len(model.inputs) == 1 else None
    if (layout := photo.layout if photo else layout) is None:
        shapes = ", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in model.inputs)
        raise InputError(f"the model takes {shapes}, not a photo: give arrays, or --preprocess")
    if layout.channels == 1:
        options.refuse("bgr", because="the model takes one channel")
    bgr = options.bgr or bool(photo and photo.bgr)
    resizer, how = _choose_resizer(layout, described, options, classifier)
    notify(f"photos: upright {'grey' if layout.channels == 1 else 'BGR' if bgr else 'RGB'}, {how}")
    normalize = _choose_normalizer(model, layout, described, options, notify)
    return replace(plain, resizer=resizer, normalize=replace(normalize, bgr=bgr))


def _check_arrays(
    inputs: Inputs, tensors: Sequence[Tensor], check: ItemChecker, notify: Notify
) -> None:
    quantised: dict[str, Tensor] = {}
    for rows in inputs.arrays:
        try:
            given = check.values(rows.blank_row())
            values = list(map(quantized, given, tensors))
            check(values)
        except InputError as error:
            raise InputError(f"a row of {rows.path} does not fit: {error}") from error
        quantised |= {
            t.name: t for t, a, b in zip(tensors, given, values, strict=True) if a is not b
        }
    for name, tensor in quantised.items():
        notify(f"arrays: floats are quantised to {tensor.dtype}, as input {name!r} asks")


def _choose_numbers(inputs: Inputs, tensors: Sequence[Tensor], notify: Notify) -> Numbers | None:
    if not inputs.table:
        return None
    quantised = [tensor for tensor in tensors if tensor.quantization]
    are_real = bool(quantised) and inputs.table.has_floats
    for tensor in quantised:
        how = "floats are quantised to" if are_real else "whole numbers are taken as quantised"
        notify(f"arrays: {how} {tensor.dtype}, as input {tensor.name!r} asks")
    return Numbers(are_real)


def _choose_resizer(
    layout: Layout, described: Description, options: JobOptions, classifier: bool
) -> tuple[Resizer, str]:
    """Also says what it does, and why."""
    mode, size = "L" if layout.channels == 1 else "RGB", layout.size
    if scaler := described.photo and described.photo.scaler:
        if options.resize in (None, scaler.resize) and options.crop_fraction is None:
            return replace(scaler, mode=mode), f"{scaler} (from {described.origin})"
        size = size or scaler.input_size
    if size is None:
        options.refuse("resize", "crop_fraction", because="the model takes photos of any size")
        return Fit(None, mode), "each at its own size"
    asked = bool(options.given("resize", "crop_fraction"))
    resize = options.resize or ("crop" if classifier or asked else "stretch")
    shown = "{}x{}".format(*size)
    why = "as asked" if asked else "for a classifier" if classifier else "by default"
    if resize != "crop":
        options.refuse("crop_fraction", because=f"--resize is {resize}")
        return Fit(size, mode, resize), f"{resize} to {shown} ({why})"
    fraction = options.crop_fraction or CROP_FRACTION
    why += "" if asked else "; one of that size is used whole"
    how = f"crop of the central {fraction:g} to {shown} ({why})"
    return Fit(size, mode, resize, fraction, crop_exact=asked), how


def _choose_normalizer(
    model: Model, layout: Layout, described: Description, options: JobOptions, notify: Notify
) -> Normalizer:
    tensor, flags = model.inputs[0], options.given("mean", "std")
    known = described.photo or PhotoInput(layout, None, model.metadata.mean, model.metadata.std)
    # Integers with no scale cannot hold normalised values: such a model normalises for itself.
    is_unscaled = tensor.dtype.kind != "f" and tensor.quantization is None
    if not flags and (not known.mean or is_unscaled):
        ends = real_range(tensor)
        if not takes_pixels(tensor):
            scaled = " for {:.4g} to {:.4g}".format(*ends) if ends else ""
            signed = "; --mean 128 --std 1 gives pixel - 128" if tensor.dtype == np.int8 else ""
            choices = f"the usual choices are {USUAL_CHOICES}{signed if is_unscaled else ''}"
            wants_decoder = not options.given("decoder", "postprocess") and options.task != "raw"
            raise InputError(
                f"the model takes {tensor.dtype}{scaled} and does not say how to normalise pixels; "
                f"{(wants_decoder and decoder_hint(model)) or choices}"
            )
        rule = "as they are" if tensor.dtype == np.uint8 else "less 128"
        why = "for {:.3g} to {:.3g}".format(*ends) if ends else "with no scale"
        notify(f"pixels: {rule} (the input is {tensor.dtype}, {why})")
        return Normalizer(tensor, layout)
    mean = _per_channel("mean", options.mean, known.mean or 0.0, layout.channels)
    std = _per_channel("std", options.std, known.std or 1.0, layout.channels)
    if 0 in std:
        raise InputError("--std must not be 0")
    origin = described.origin if described.photo else "the model's metadata"
    origins = flags + [origin] * (len(flags) < 2 and bool(known.mean))
    then = f", quantised to {tensor.dtype}" if tensor.quantization else ""
    notify(f"pixels: (pixel - {_show(mean)}) / {_show(std)}{then} (from {' and '.join(origins)})")
    if all(0 < value < 1 for value in mean + std):
        notify("warning: mean and std are in pixel units, 0 to 255; these look like 0 to 1")
    return Normalizer(tensor, layout, mean=mean, std=std)


def _per_channel(
    name: str,
    given: float | Sequence[float] | None,
    default: float | Sequence[float],
    channels: int,
) -> tuple[float, ...]:
    values = tuple(map(float, np.atleast_1d(default if given is None else given)))
    if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
        allowed = "one finite number" + (" or three" if channels == 3 else "")
        raise InputError(f"--{name} takes {allowed} for this model, not {_show(values)}")
    return values * (channels // len(values))


def _show(values: tuple[float, ...]) -> str:
    shown = [f"{value:g}" for value in values]
    return shown[0] if len(set(shown)) == 1 else f"[{', '.join(shown)}]"
