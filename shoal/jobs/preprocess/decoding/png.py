"""Decodes a PNG only if all of its picture is there.

Pillow skips the checksums of the pixels, accepts a stream that ends after too few rows, and
refuses a file for damage to its metadata.
"""

import io
import zlib

from PIL import Image, PngImagePlugin

from shoal.jobs.preprocess.decoding.loss import MISSING

SIGNATURE_BYTES = 8
DEPTH_AT = 24
PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
ORIENTATION = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # as EXIF or XMP

# Editors write histories far beyond Pillow's 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 256 << 20


class Png:
    """A file's still picture and its orientation, with their checksums checked."""

    def __init__(self, data: bytes) -> None:
        parts, at = [data[:SIGNATURE_BYTES]], SIGNATURE_BYTES
        while (kind := data[at + 4 : at + 8]).isalpha() and kind != b"IEND":
            end = at + 8 + int.from_bytes(data[at : at + 4])
            checksum = zlib.crc32(data[at + 4 : end]).to_bytes(4)
            is_sound = end <= len(data) and checksum.startswith(data[end : end + 4])
            if kind in PICTURE and not is_sound:
                raise ValueError(f"{MISSING} (its {kind.decode()} chunk is cut or corrupt)")
            if kind in PICTURE + ORIENTATION and is_sound:
                parts += data[at:end], checksum
            at = end + 4
        self._stream = b"".join([*parts, b"\0\0\0\0IEND\xae\x42\x60\x82"])

    def open(self) -> Image.Image:
        return PngImagePlugin.PngImageFile(io.BytesIO(self._stream))

    def decode(self) -> Image.Image:
        """Rows that the file lacks keep the colour that they had before, which reveals them."""
        image = self._decoded_over(0xA5)
        blank = Image.new(image.mode, (1, 1), 0xA5).getpixel((0, 0))
        # An interlaced picture ends with its last odd row.
        ends = [(image.width - 1, y) for y in range(image.height)[-2:]]
        if suspects := [end for end in ends if image.getpixel(end) == blank]:
            again = self._decoded_over(0)
            if any(again.getpixel(end) != blank for end in suspects):
                raise ValueError(MISSING)
        # Pillow brings these samples to eight bits, but not the colour that is transparent.
        depth, clear = self._stream[DEPTH_AT], image.info.get("transparency")
        if clear and image.mode == "RGB" and depth == 16:
            image.info["transparency"] = tuple(sample >> 8 for sample in clear)
        elif clear and image.mode == "L" and clear < 2**depth:
            image.info["transparency"] = clear * 255 // (2**depth - 1)
        return image

    def _decoded_over(self, colour: int) -> Image.Image:
        image = self.open()
        image.im = Image.new(image.mode, image.size, colour).im
        image.load()
        return image
