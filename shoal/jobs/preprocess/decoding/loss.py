"""Finds lost data that the decoders of HEIC, AVIF and WebP fill in without a word."""

import re
from collections.abc import Callable

from PIL import Image

MISSING = "part of the picture is missing"
UNWRITTEN = bytes(256)  # an interrupted copy or a bad sector leaves zeros
FILLER = b"\x5a\xa7" * 128


def check_same(image: Image.Image, probe: Image.Image) -> None:
    """`probe` was decoded with other bytes in place of some that a whole picture does not use."""
    if image.tobytes() != probe.tobytes():
        raise ValueError(MISSING)


def check_heif(data: bytes, image: Image.Image, load: Callable[[bytes], Image.Image]) -> None:
    """HEIC and AVIF keep their coded tiles in `mdat` boxes, beside metadata that may be zeros."""
    at = 0
    while at + 8 <= len(data):
        size = int.from_bytes(data[at : at + 4]) or len(data) - at
        end = at + max(int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size, 8)
        if data[at + 4 : at + 8] == b"mdat":
            if end > len(data):
                raise ValueError(MISSING)
            if UNWRITTEN in data[at:end]:
                filled = data[at:end].replace(UNWRITTEN, FILLER)
                check_same(image, load(data[:at] + filled + data[end:]))
        at = end


def check_webp(data: bytes, image: Image.Image) -> None:
    """A sound stream may end in zeros too: in a few, or where the picture ends in one colour."""
    at = 12
    while at < len(data) and not re.match(b"VP8[ L]|ANMF", data[at : at + 4]):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        at += 8 + size + size % 2
    stream = data[at : at + 8 + int.from_bytes(data[at + 4 : at + 8], "little")]
    width, height = image.size
    if stream.endswith(UNWRITTEN + bytes(width * height // 1000)):
        last_row = image.crop((0, height - 1, width, height))
        if last_row.getcolors(1) is None:
            raise ValueError(MISSING)
