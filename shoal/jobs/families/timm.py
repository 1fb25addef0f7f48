"""A model that lies beside timm's config.json."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from shoal.graph.errors import ModelError
from shoal.graph.model import Model
from shoal.jobs.families.config import Config, Folder
from shoal.jobs.families.description import (
    Description,
    PhotoInput,
    activation,
    check_classes,
    picture_layout,
    shapes,
)
from shoal.jobs.postprocess.embedding import Embed
from shoal.jobs.postprocess.labels import Labels
from shoal.jobs.preprocess.interpolation import PILLOW_FILTERS
from shoal.jobs.preprocess.pixels import Layout
from shoal.jobs.preprocess.scaling import Cover, Letterbox, Scaler

ORIGIN = "timm's config.json"
SCALERS = {"center": Cover, "squash": Scaler, "border": Letterbox}
IMAGENET_CLASSES = 1000


def recognises(model: Model) -> bool:
    mentions = partial(Folder(model).mentions, "config.json")
    # Older files have the same values at their top.
    return mentions("pretrained_cfg") or (mentions("architecture") and mentions("crop_pct"))


def describe(model: Model) -> Description:
    config = Folder(model).config("config.json")
    pretrained = config.section("pretrained_cfg") if "pretrained_cfg" in config else config
    photo, output = _photo(pretrained, picture_layout(model, ORIGIN)), model.outputs[0]
    if len(model.inputs) > 1 or output.rank != 2:
        tensors = shapes([*model.inputs, output])
        raise ModelError(f"by {ORIGIN} it gives one vector for a photo, but it has {tensors}")
    described = Description("timm", ORIGIN, photo)
    classes = int(config.number("num_classes", pretrained.number("num_classes", 0)))
    # The same config goes with an export that stops before the classifier.
    if not classes or output.shape[1] == config.number("num_features", 0) != classes:
        return replace(described, task="embed", embedding=Embed(output))
    if output.shape[1] not in (None, classes):
        raise ModelError(f"{ORIGIN} has {classes:,} classes, but the output is {shapes([output])}")
    labels, last = _labels(config, classes), activation(model, output, "softmax")
    check_classes(labels, output, 1, ORIGIN)
    return replace(described, task="classify", labels=labels, output=output, activation=last)


def _photo(config: Config, layout: Layout) -> PhotoInput:
    _, height, width = config.sizes("input_size", (), 3)
    size, fraction = layout.size or (width, height), config.number("crop_pct", 0.875, 0.1, 2)
    _, test_height, test_width = config.sizes("test_input_size", (3, height, width), 3)
    if size == (test_width, test_height) != (width, height):
        fraction = config.number("test_crop_pct", fraction, 0.1, 2)
    mean, std = (
        tuple(255 * value for value in config.numbers(key, (), layout.channels))
        for key in ("mean", "std")
    )
    if 0 in std:
        raise config.wrong("std", "other than 0")
    kind = SCALERS[config.choice("crop_mode", SCALERS, "center")]
    scaler = kind(
        (math.floor(size[0] / fraction), math.floor(size[1] / fraction)),
        size,
        filter=config.choice("interpolation", PILLOW_FILTERS.values(), "bicubic"),
        fill=tuple(round(value) % 256 for value in mean) if kind is Letterbox else (0,),
        rounds_to_even=True,
    )
    return PhotoInput(layout, scaler, mean, std)


def _labels(config: Config, classes: int) -> Labels:
    """timm names no classes for ImageNet, and takes any thousand unnamed ones to be those."""
    for key in ("id2label", "label_names"):
        if names := config.labels(key):
            fuller = config.section("label_descriptions")
            return tuple(name and fuller.text(name, name) for name in names)
    if classes != IMAGENET_CLASSES:
        return ()
    lines = Path(__file__).with_name("imagenet.txt").read_text().splitlines()
    return tuple(line for line in lines if not line.startswith("#"))
