"""Opens a TIFF at its first full picture, and reads what its tags say of the samples."""

import io

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from shoal.graph.errors import InputError
from shoal.jobs.preprocess.decoding.jpeg import END, START, Jpeg

PREVIEW = 1  # a bit of NewSubfileType
JPEG_COMPRESSION = 7
UNSIGNED = 1

# Pillow's own reader misreads planar and YCbCr files, and leaves missing strips black.
TiffImagePlugin.READ_LIBTIFF = True


def open_tiff(data: bytes) -> TiffImagePlugin.TiffImageFile:
    try:
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
    except SyntaxError as error:
        if "unknown pixel mode" in str(error):
            raise _unusual() from error
        raise
    while image.tag_v2.get(Tag.NewSubfileType, 0) & PREVIEW and image.tell() + 1 < image.n_frames:
        image.seek(image.tell() + 1)
    if image.mode == "I" or set(image.tag_v2.get(Tag.SampleFormat, ())) - {UNSIGNED}:
        raise _unusual()
    return image


def _unusual() -> InputError:
    return InputError(
        "the TIFF's kind of samples is not supported (signed, floating point, or an unusual depth "
        "or colour space): use --preprocess"
    )


def load_tiff(image: TiffImagePlugin.TiffImageFile, data: bytes) -> Image.Image:
    tags = image.tag_v2
    if tags.get(Tag.Compression) == JPEG_COMPRESSION:  # libtiff fills in a damaged strip
        tables = tags.get(Tag.JPEGTables, START).removesuffix(END)
        starts = tags.get(Tag.TileOffsets) or tags.get(Tag.StripOffsets, ())
        sizes = tags.get(Tag.TileByteCounts) or tags.get(Tag.StripByteCounts, ())
        for start, size in zip(starts, sizes, strict=False):
            Jpeg(tables + data[start : start + size].removeprefix(START)).decode((1, 1))
    image.load()  # which turns it upright
    if not image.mode.startswith("I;16"):
        return image
    # Pillow heeds the depth and the polarity only up to eight bits.
    grey = np.asarray(image) >> (tags[Tag.BitsPerSample][0] - 8)
    zero_is_white = tags.get(Tag.PhotometricInterpretation) == 0
    return Image.fromarray((255 - grey if zero_is_white else grey).astype(np.uint8))
