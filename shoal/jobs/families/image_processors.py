"""Reads Hugging Face's preprocessor_config.json. What it leaves out depends on its class."""

import re
from typing import Any

from shoal.graph.errors import ModelError
from shoal.graph.model import Model
from shoal.jobs.families.config import Config, Folder
from shoal.jobs.families.description import PhotoInput, picture_layout, shapes
from shoal.jobs.preprocess.decoding.photo import Size
from shoal.jobs.preprocess.interpolation import PILLOW_FILTERS
from shoal.jobs.preprocess.scaling import Cover, Letterbox, Scaler
from shoal.wording import shortened

FILE = "preprocessor_config.json"
BILINEAR, BICUBIC = 2, 3
HALVES = {"image_mean": 0.5, "image_std": 0.5}
IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# Where this is false, a bare number for `size` is the shortest edge, and not both.
SQUARE = "default_to_square"
CROPPED = {SQUARE: False, "size": 224, "do_center_crop": True, "crop_size": 224}
DETR = {SQUARE: False, "size": {"shortest_edge": 800, "longest_edge": 1333}, **IMAGENET}
DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"size": 224, **HALVES},
    "beit": {"size": 224, "resample": BICUBIC, **HALVES},
    "deit": {**CROPPED, SQUARE: True, "size": 256, "resample": BICUBIC, **HALVES},
    "bit": {**CROPPED, "resample": BICUBIC, **CLIP},
    "clip": {**CROPPED, "resample": BICUBIC, **CLIP},
    "siglip": {"size": 224, "resample": BICUBIC, **HALVES},
    "convnext": {SQUARE: False, "size": 384, "crop_pct": 0.875, "resample": BICUBIC, **HALVES},
    "poolformer": {**CROPPED, "crop_pct": 0.9, "resample": BICUBIC, **IMAGENET},
    "levit": {**CROPPED, "crop_pct": 0.875, "resample": BICUBIC, **IMAGENET},
    "mobilenetv1": {**CROPPED, "size": 256, **HALVES},
    "mobilenetv2": {**CROPPED, "size": 256, **HALVES},
    "mobilevit": {
        **CROPPED,
        "crop_size": 256,
        "do_normalize": False,
        "do_flip_channel_order": True,
    },
    "efficientnet": {"size": 346, "resample": BICUBIC, "include_top": True, **HALVES},
    "segformer": {"size": 512, **IMAGENET},
    "rtdetr": {"size": 640, "do_normalize": False},
    **dict.fromkeys(("detr", "conditionaldetr", "deformabledetr", "yolos"), DETR),
}


def takes_photos(model: Model, folder: Folder) -> bool:
    others = {tensor.name for tensor in model.inputs[1:]}
    return others <= {"pixel_mask"} and not folder.mentions(FILE, "sampling_rate")


def photo_input(model: Model, folder: Folder, model_config: Config) -> PhotoInput:
    given, layout = folder.config(FILE), picture_layout(model, FILE)
    name = given.text("image_processor_type") or given.text("feature_extractor_type")
    kind = re.sub("(imageprocessor|featureextractor).*|_", "", name.lower())
    kind = kind or model_config.text("model_type").replace("_", "")
    if kind not in DEFAULTS:  # its class may pad, tile or round in ways that no value shows
        unknown = shortened(name or kind, 60) or "unnamed"
        raise ModelError(f"{FILE} is for a processor that Shoal does not know: {unknown}")
    config = Config({**DEFAULTS[kind], **given.values}, FILE)
    if config.flag("do_pad") and "pad_size" in config:
        raise config.wrong("pad_size", "null: Shoal does not pad")
    scaler = _scaler(config, kind)
    if layout.size and (scaler is None or scaler.crop is None):  # the export fixed one shape
        scaler = Scaler(layout.size, filter=_filter(config))
    elif layout.size and scaler and scaler.crop != layout.size:
        raise ModelError(f"{FILE} says to {scaler}, but the input is {shapes(model.inputs[:1])}")
    mean, std = _normalization(config, layout.channels)
    bgr = config.flag("do_flip_channel_order")
    return PhotoInput(layout, scaler, mean, std, bgr)


def _filter(config: Config) -> str:
    return PILLOW_FILTERS[config.choice("resample", PILLOW_FILTERS, BILINEAR)]


def _scaler(config: Config, kind: str) -> Scaler | None:
    filter = _filter(config)
    crop = _size(config, "crop_size") if config.flag("do_center_crop") else None
    if not config.flag("do_resize", True):
        if crop:
            raise config.wrong("do_resize", "true: Shoal crops only what it has resized")
        return None
    edges = _edges(config)
    if "max_height" in edges:
        (width,), (height,) = (edges.sizes(key, (), 1) for key in ("max_width", "max_height"))
        return Letterbox((width, height), filter=filter, fill=(0,), stride=1)
    has_margin = "crop_pct" in DEFAULTS[kind]  # the other classes ignore it
    if "shortest_edge" not in edges:
        if has_margin:
            raise config.wrong("size", "a shortest edge")
        return Scaler(_size(config, "size"), crop, filter=filter)
    (side,) = edges.sizes("shortest_edge", (), 1)
    if kind == "convnext":
        if side >= 384:
            return Scaler((side, side), filter=filter)
        crop = (side, side)
    if has_margin:
        side = int(side / config.number("crop_pct", 1, 0.1, 2))
    longest = edges.sizes("longest_edge", (), 1)[0] if "longest_edge" in edges else None
    multiple = 16 if kind == "yolos" else 1
    return Cover((side, side), crop, filter=filter, longest=longest, multiple=multiple)


def _edges(config: Config) -> Config:
    """`size` as names and values, where an older file has a bare number."""
    size = config.values.get("size")
    if isinstance(size, int) and not config.flag(SQUARE, True):
        longest = config.values.get("max_size", 1333 if "format" in config else None)
        return Config({"shortest_edge": size, "longest_edge": longest}, FILE)
    return Config(size if isinstance(size, dict) else {}, FILE)


def _size(config: Config, key: str) -> Size:
    if isinstance(config.values.get(key), dict):
        (width,), (height,) = (
            config.section(key).sizes(side, (), 1) for side in ("width", "height")
        )
    else:
        height, width = config.sizes(key, (), 2)
    return width, height


def _normalization(config: Config, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """In pixel units."""
    scale = config.number("rescale_factor", 1 / 255, 1e-9) if config.flag("do_rescale", True) else 1
    offset = config.flag("rescale_offset")
    mean, std = (0.0,) * channels, (1.0,) * channels
    if config.flag("do_normalize", True):
        mean, std = (config.numbers(key, (), channels) for key in ("image_mean", "image_std"))
    if config.flag("include_top"):  # EfficientNet's then divides once more
        again = config.numbers("image_std", (), channels)
        std = tuple(first * second for first, second in zip(std, again, strict=True))
    if 0 in std:
        raise config.wrong("image_std", "other than 0")
    return tuple((m + offset) / scale for m in mean), tuple(s / scale for s in std)
