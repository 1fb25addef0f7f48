"""Decodes a photo as a viewer shows it: whole, upright, and with eight bits a channel."""

import io
import math
import struct
import warnings
from collections.abc import Callable

import numpy as np
from PIL import Image, JpegImagePlugin
from PIL.ExifTags import Base as Tag

from shoal.graph.errors import InputError
from shoal.graph.ir import Array
from shoal.graph.limits import PIXELS
from shoal.jobs.preprocess.decoding.jpeg import Jpeg
from shoal.jobs.preprocess.decoding.loss import check_heif, check_webp
from shoal.jobs.preprocess.decoding.png import Png
from shoal.jobs.preprocess.decoding.tiff import load_tiff, open_tiff

Size = tuple[int, int]  # width, height

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF")
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, struct.error)

# What makes a photo upright, by its EXIF orientation. The last four swap width and height.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A photo is either used or gets an error row. Pillow's warnings name no file, and would only
# break into the progress line.
warnings.filterwarnings("ignore", module=r"PIL\.")


def size_of(image: Image.Image | Array) -> Size:
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def as_image(image: Image.Image | Array) -> Image.Image:
    return image if isinstance(image, Image.Image) else Image.fromarray(image)


def decode(
    data: bytes, mode: str, max_pixels: int, scale: Callable[[Size], float]
) -> tuple[Image.Image | Array, Size]:
    """The upright photo, and its full size. `scale` says, from that size, how far it may be
    reduced. Only RGB comes as an array."""
    if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit must not stand in the way of a raised one
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
    format = _format(data)
    try:
        if format == "JPEG":
            image, size, orientation = _load_jpeg(data, max_pixels, scale)
        else:
            image = _load(data, format, max_pixels)
            size, orientation = image.size, _orientation(image)
        if mode != "RGB" or isinstance(image, Image.Image):
            image = _flatten(as_image(image), mode)
    except Image.DecompressionBombError as error:
        raise InputError(f"the photo is {PIXELS.refusal(max_pixels)}") from error
    except DAMAGE as error:
        raise InputError(f"the photo is damaged: {' '.join(str(error).split())}") from error
    if orientation in TURNS:
        image = as_image(image).transpose(TURNS[orientation])
    return image, _turned(size, orientation)


def _format(data: bytes) -> str:
    if not data:
        raise InputError("the file is empty")
    # AVIF and HEIC may begin with the same brand. The rest of that first box tells.
    is_heic = data[4:8] == b"ftyp" and b"avi" not in data[8 : int.from_bytes(data[:4])]
    if is_heic:
        import pi_heif  # only jobs that need its libraries load them

        pi_heif.register_heif_opener()
    for format in ("HEIF",) if is_heic else FORMATS:
        if format not in Image.OPEN:
            Image.init()
        _, accepts = Image.OPEN[format]
        if accepts and accepts(data[:16]) is True:
            return format
    raise InputError("not a JPEG, PNG, HEIC, AVIF, WebP, GIF, BMP or TIFF photo")


def _load_jpeg(
    data: bytes, max_pixels: int, scale: Callable[[Size], float]
) -> tuple[Image.Image | Array, Size, int]:
    """The picture, perhaps reduced; its full size as stored; and its orientation."""
    jpeg, header = Jpeg(data), JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    size, orientation = header.size, _orientation(header)
    factor = scale(_turned(size, orientation))
    at_least = math.ceil(size[0] * factor), math.ceil(size[1] * factor)
    if jpeg.is_reducible:
        header.draft(None, at_least)
    _check_size(header, max_pixels)
    return jpeg.decode(at_least), size, orientation


def _load(data: bytes, format: str, max_pixels: int) -> Image.Image:
    if format == "PNG":
        png = Png(data)
        _check_size(png.open(), max_pixels)
        return png.decode()
    if format == "TIFF":
        tiff = open_tiff(data)
        _check_size(tiff, max_pixels)
        return load_tiff(tiff, data)

    def load(content: bytes) -> Image.Image:
        # Image.open would hide the reason why a file of a known format cannot be opened.
        opener, _ = Image.OPEN[format]
        image = opener(io.BytesIO(content), "")
        _check_size(image, max_pixels)
        image.load()  # which turns a HEIC upright
        return image

    image = load(data)
    if format in ("AVIF", "HEIF"):
        check_heif(data, image, load)
    elif format == "WEBP":
        check_webp(data, image)
    return image


def _check_size(image: Image.Image, max_pixels: int) -> None:
    if math.prod(image.size) > max_pixels:
        raise Image.DecompressionBombError


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(Tag.Orientation, 1))
    except Exception:  # damaged EXIF raises all sorts, and viewers show such photos as stored
        return 1


def _flatten(image: Image.Image, mode: str) -> Image.Image:
    """In the model's mode, with white behind anything transparent."""
    if image.mode == "I;16":
        samples = np.asarray(image)
        is_clear = samples == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, samples >> 8).astype(np.uint8))
    elif image.mode in ("LAB", "La"):  # each converts to one other mode only
        image = image.convert("RGB" if image.mode == "LAB" else "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
