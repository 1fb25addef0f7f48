"""From an item as it travels to the model's inputs. It runs beside the backend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.api.items import ItemChecker
from shoal.backends.host.hooks import Prepared
from shoal.graph.errors import InputError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.jobs.hooks import Hook
from shoal.jobs.options import PHOTO_OPTIONS, JobOptions
from shoal.jobs.preprocess.pixels import Layout, Normalizer, real_range, takes_pixels
from shoal.jobs.preprocess.resize import Fit
from shoal.jobs.sources.inputs import Inputs
from shoal.wording import Notify

CROP_FRACTION = 0.875
USUAL_CHOICES = (
    "--mean 127.5 --std 127.5 (-1 to 1), --mean 0 --std 255 (0 to 1), --mean 0 --std 1 (0 to 255) "
    "and --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 (ImageNet)"
)


@dataclass(frozen=True)
class Feed:
    tensors: tuple[Tensor, ...]
    check: ItemChecker
    fit: Fit | None = None
    normalize: Normalizer | None = None
    hook: Hook | None = None

    def __call__(self, item: Any) -> Prepared:
        """`item` is a file's bytes, a line, an array's row, or the error from reading it."""
        if isinstance(item, InputError):
            raise item
        if isinstance(item, bytes) and self.fit and self.normalize:
            pixels, frame = self.fit(item)
            return Prepared(self.normalize(pixels), frame)
        made = self.hook(item) if self.hook else item
        inputs, context = made if isinstance(made, Prepared) else (made, None)
        return Prepared(list(map(_quantized, self.check.values(inputs), self.tensors)), context)


def _quantized(value: Any, tensor: Tensor) -> Any:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    if tensor.quantization is None or not is_real:
        return value
    if np.isnan(value).any():
        raise InputError(f"NaN cannot be quantised for input {tensor.name!r}")
    return tensor.quantization.quantize(value, tensor.dtype)


def choose_feed(
    model: Model, inputs: Inputs, options: JobOptions, *, classifier: bool, notify: Notify
) -> Feed:
    """Refuses what cannot work for any item, and says what it will do to each."""
    check = ItemChecker(model.inputs)
    if options.preprocess is not None:
        options.refuse(*PHOTO_OPTIONS, because="--preprocess makes the inputs")
        return Feed(
            model.inputs,
            check,
            hook=Hook.load(options.preprocess, "--preprocess", options.hook_files),
        )
    _check_arrays(inputs, model.inputs, check, notify)
    if not inputs.has_files:
        options.refuse(*PHOTO_OPTIONS, because="the inputs are arrays, not photos")
        return Feed(model.inputs, check)
    layout = Layout.of(model.inputs[0]) if len(model.inputs) == 1 else None
    if layout is None:
        shapes = ", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in model.inputs)
        raise InputError(f"the model takes {shapes}, not a photo: give arrays, or --preprocess")
    fit = _choose_fit(layout, options, classifier, notify)
    return Feed(model.inputs, check, fit, _choose_normalizer(model, layout, options, notify))


def _check_arrays(
    inputs: Inputs, tensors: Sequence[Tensor], check: ItemChecker, notify: Notify
) -> None:
    quantised: dict[str, Tensor] = {}
    for rows in inputs.arrays:
        try:
            given = check.values(rows.blank_row())
            values = list(map(_quantized, given, tensors))
            check(values)
        except InputError as error:
            raise InputError(f"a row of {rows.path} does not fit: {error}") from error
        quantised |= {
            t.name: t for t, a, b in zip(tensors, given, values, strict=True) if a is not b
        }
    for name, tensor in quantised.items():
        notify(f"arrays: floats are quantised to {tensor.dtype}, as input {name!r} asks")


def _choose_fit(layout: Layout, options: JobOptions, classifier: bool, notify: Notify) -> Fit:
    if layout.channels == 1:
        options.refuse("bgr", because="the model takes one channel")
    mode, colour = (
        ("L", "grey") if layout.channels == 1 else ("RGB", "BGR" if options.bgr else "RGB")
    )
    if layout.size is None:
        options.refuse("resize", "crop_fraction", because="the model takes photos of any size")
        notify(f"photos: upright {colour}, each at its own size")
        return Fit(None, mode)
    asked = bool(options.given("resize", "crop_fraction"))
    resize = options.resize or ("crop" if classifier or asked else "stretch")
    size = "{}x{}".format(*layout.size)
    why = "as asked" if asked else "for a classifier" if classifier else "by default"
    if resize != "crop":
        options.refuse("crop_fraction", because=f"--resize is {resize}")
        notify(f"photos: upright {colour}, {resize} to {size} ({why})")
        return Fit(layout.size, mode, resize)
    fraction = options.crop_fraction or CROP_FRACTION
    why += "" if asked else "; one of that size is used whole"
    notify(f"photos: upright {colour}, crop of the central {fraction:g} to {size} ({why})")
    return Fit(layout.size, mode, resize, fraction, crop_exact=asked)


def _choose_normalizer(
    model: Model, layout: Layout, options: JobOptions, notify: Notify
) -> Normalizer:
    tensor, metadata = model.inputs[0], model.metadata
    flags = options.given("mean", "std")
    # Integers with no scale cannot hold normalised values: such a model normalises for itself.
    is_unscaled = tensor.dtype.kind != "f" and tensor.quantization is None
    if not flags and (not metadata.mean or is_unscaled):
        if not takes_pixels(tensor):
            ends = real_range(tensor)
            scaled = " for {:.4g} to {:.4g}".format(*ends) if ends else ""
            signed = "; --mean 128 --std 1 gives pixel - 128" if tensor.dtype == np.int8 else ""
            raise InputError(
                f"the model takes {tensor.dtype}{scaled} and does not say how to normalise pixels; "
                f"the usual choices are {USUAL_CHOICES}{signed if is_unscaled else ''}"
            )
        rule = "as they are" if tensor.dtype == np.uint8 else "less 128"
        ends = real_range(tensor)
        why = "for {:.3g} to {:.3g}".format(*ends) if ends else "with no scale"
        notify(f"pixels: {rule} (the input is {tensor.dtype}, {why})")
        return Normalizer(tensor, layout, options.bgr)
    mean = _per_channel("mean", options.mean, metadata.mean or 0.0, layout.channels)
    std = _per_channel("std", options.std, metadata.std or 1.0, layout.channels)
    if 0 in std:
        raise InputError("--std must not be 0")
    origins = flags + ["the model's metadata"] * (len(flags) < 2 and bool(metadata.mean))
    then = f", quantised to {tensor.dtype}" if tensor.quantization else ""
    notify(f"pixels: (pixel - {_show(mean)}) / {_show(std)}{then} (from {' and '.join(origins)})")
    if all(0 < value < 1 for value in mean + std):
        notify("warning: mean and std are in pixel units, 0 to 255; these look like 0 to 1")
    return Normalizer(tensor, layout, options.bgr, mean, std)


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
