"""Decodes a JPEG only if all of its picture is there.

libjpeg fills in what is missing, and reports it as a warning. Pillow drops those warnings, so
simplejpeg decodes. It gives only the first warning, so harmless causes are removed beforehand.
"""

import io
import re

import numpy as np
import simplejpeg
from PIL import Image, JpegImagePlugin

from shoal.graph.ir import Array
from shoal.jobs.preprocess.decoding.loss import FILLER, MISSING, UNWRITTEN, check_same

START, END = b"\xff\xd8", b"\xff\xd9"
MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # any but a restart, which belongs to its scan
SCAN, EOI, JFIF, EXIF, ADOBE = 0xDA, 0xD9, 0xE0, 0xE1, 0xEE
SEQUENTIAL, PROGRESSIVE, LOSSLESS = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA), (0xC3, 0xCB)
TABLES = (0xC4, 0xCC, 0xDB, 0xDD)

# Cameras leave spare bytes at the end, and a few before a restart. Any others follow a gap.
LOSS = re.compile(
    r"premature end|bad (Huffman|arithmetic)|instead of RST"
    r"|before marker 0x(c4|da)|\d\d extraneous bytes before marker 0xd[0-7]"
)

# For each of Pillow's modes: simplejpeg's name for it, and how Pillow unpacks the result.
COLOURS = {"RGB": ("RGB", "RGB"), "L": ("GRAY", "L"), "CMYK": ("CMYK", "CMYK;I")}


def header_markers(data: bytes) -> set[int]:
    """Those up to the first scan's, or up to a stray byte. Another kind of file has none."""
    markers, at = set[int](), len(START) if data.startswith(START) else len(data)
    while SCAN not in markers and (found := MARKER.match(data, at)):
        markers.add(found[0][1])
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return markers


class Jpeg:
    """A file's first picture, without metadata, stray bytes or whatever follows its last scan."""

    def __init__(self, data: bytes) -> None:
        self._frame = self._scans = 0
        self._missing: set[tuple[int, int]] = set()  # (component, coefficient)
        parts, at, view = list[bytes | memoryview]([START]), len(START), memoryview(data)
        while self._missing or not self._scans:
            found = MARKER.search(data, at)
            if not found or (marker := found[0][1]) == EOI:
                raise ValueError(MISSING)
            start = found.start()
            at = start + 2 + int.from_bytes(data[start + 2 : start + 4])
            if at > len(data):
                raise ValueError(MISSING)
            parts.append(self._segment(marker, data[start:at]))
            if marker == SCAN:
                following = MARKER.search(data, at)
                start, at = at, following.start() if following else len(data)
                # Zeros at the very end were never written, and would decode as picture.
                parts.append(view[start:at] if following else data[start:].rstrip(b"\0"))
        self._stream = b"".join([*parts, END])

    def _segment(self, marker: int, segment: bytes) -> bytes:
        """What the decoder needs of a segment."""
        if marker in (*SEQUENTIAL, *PROGRESSIVE, *LOSSLESS):
            self._frame = marker
            self._missing = {(c, k) for c in segment[10::3] for k in range(64)}
            return segment
        if marker == SCAN:
            self._scans += 1
            first, last, bits = segment[-3:] if self._frame in PROGRESSIVE else (0, 63, 0)
            if not bits & 0xF:  # this scan brings the lowest bit
                self._missing -= {(c, k) for c in segment[5:-3:2] for k in range(first, last + 1)}
            # Some phones leave these three fields zero, as a sequential scan does not use them.
            return segment[:-3] + b"\0\x3f\0" if self._frame in SEQUENTIAL else segment
        if marker == JFIF and segment[4:9] == b"JFIF\0":
            return segment[:9] + b"\1" + segment[10:]  # any other version is a warning
        return segment if marker in (*TABLES, ADOBE) else b""

    @property
    def is_reducible(self) -> bool:
        """Whether decoding at a smaller size takes less memory: several scans are held whole."""
        return self._frame in SEQUENTIAL and self._scans == 1

    def decode(self, at_least: tuple[int, int] | None = None) -> Image.Image | Array:
        """The picture, reduced by up to eight where that leaves `at_least` this size."""
        at_least = None if self._frame in LOSSLESS else at_least
        image = _opened(self._stream, at_least)
        colours, packing = COLOURS[image.mode]
        width, height = image.size
        try:
            pixels = simplejpeg.decode_jpeg(
                self._stream, colours, min_width=width, min_height=height
            )
        except ValueError as warning:
            if LOSS.search(str(warning)):
                raise ValueError(f"{MISSING} ({warning})") from warning
        else:
            if pixels.shape[:2] == (height, width):
                if image.mode == "RGB":
                    return np.asarray(pixels)
                return Image.frombytes(image.mode, image.size, pixels, "raw", packing)
        # Spare bytes after a scan, or a layout that only Pillow reads. The picture is whole if it
        # depends neither on unwritten bytes nor on any beyond its end.
        written = self._stream.removesuffix(END).partition(UNWRITTEN)[0].rstrip(b"\0")
        size = at_least if self.is_reducible else None  # late scans show only at full size
        check_same(_opened(self._stream, size), _opened(written + FILLER + END, size))
        return image


def _opened(stream: bytes, at_least: tuple[int, int] | None) -> Image.Image:
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(stream))
    image.draft(None, at_least)
    return image
