"""A photo that viewers show whole is read, and one that has lost part of its picture is not.

The files in `photos/` are `scene(128, 96)`, saved by pillow-heif.
"""

import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shoal import InputError
from shoal.jobs import Fit

from support.jobs import encoded
from support.photos import distance, opened, scene

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

PHOTOS = Path(__file__).parent / "photos"
NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
GREY = np.asarray(scene(40, 30).convert("L"))
END = b"\xff\xd9"
JPEGS = {
    "baseline": encoded(NOISE, "JPEG"),
    "progressive": encoded(NOISE, "JPEG", progressive=True),
    "restarts": encoded(NOISE, "JPEG", restart_marker_rows=1),
    "grey": encoded(NOISE[..., 0], "JPEG", optimize=True),
    "cmyk": encoded(Image.fromarray(NOISE).convert("CMYK"), "JPEG"),
}


def pixels(data, mode="RGB"):
    return Fit(mode=mode)(data)[0]


def assert_lost(data):
    for fit in (Fit(), Fit((8, 8))):
        with pytest.raises(InputError, match="the photo is damaged"):
            fit(data)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(size, depth, colour, rows, extra=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour, 0, 0, 0))
    stream = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + extra + chunk(b"IDAT", stream) + chunk(b"IEND", b"")


def tiff(samples, bits, photometric=1, sample_format=1):
    """`GREY`'s size, with one strip."""
    tags = {256: 40, 257: 30, 258: bits, 259: 1, 262: photometric, 273: 8, 277: 1, 278: 30}
    tags |= {279: len(samples), 339: sample_format}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(samples))
    return header + samples + struct.pack("<H", len(tags)) + table + bytes(4)


def test_a_tiled_heic_is_turned_once():
    data = (PHOTOS / "turned_tiles.heic").read_bytes()
    upright, frame = Fit()(data)
    assert frame.size == (96, 128)
    assert distance(upright, scene(128, 96).rotate(-90, expand=True)) <= 8
    assert distance(pixels(data[:8] + b"mif1" + data[12:]), upright) == 0


def test_a_ten_bit_heic_keeps_its_tones():
    data = (PHOTOS / "grey_10_bit.heic").read_bytes()
    assert distance(pixels(data, "L"), scene(128, 96).convert("L")) <= 3


@pytest.mark.parametrize("format", ["MPO", "GIF", "PNG", "WEBP", "AVIF", "TIFF"])
def test_the_first_of_several_pictures_is_used(format):
    first = scene(40, 30)
    data = encoded(first, format, save_all=True, append_images=[first.rotate(180)])
    assert distance(pixels(data), first) < 30


def test_a_tiffs_preview_is_passed_over():
    photo = scene(40, 30)
    photo.encoderinfo = {"tiffinfo": {254: 0}}
    data = encoded(scene(4, 3), "TIFF", tiffinfo={254: 1}, save_all=True, append_images=[photo])
    assert distance(pixels(data), photo) == 0


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-2],
        lambda data: data[:-2] + bytes(5000),
        lambda data: data[:-2] + b"\0\0TAIL" + NOISE.tobytes(),
        lambda data: data[:-2] + b"padding " * 9 + END,
        lambda data: data + JPEGS["baseline"][:999],
        lambda data: data.replace(b"\xff\xdb", b"stray\xff\xdb", 1),
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
        lambda data: data.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00"),
    ],
)
def test_a_whole_jpeg_is_read_whatever_surrounds_it(kind, change):
    data = JPEGS[kind]
    assert distance(pixels(change(data)), opened(data).convert("RGB")) == 0
    assert distance(Fit((12, 8))(change(data))[0], Fit((12, 8))(data)[0]) == 0


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("share", [0.4, 0.7, 0.98])
def test_a_jpeg_that_lost_its_end_is_refused_whatever_follows(kind, share):
    data = JPEGS[kind]
    kept = data[: int(len(data) * share)]
    for tail in (b"", END, bytes(len(data)), bytes(len(data)) + END):
        assert_lost(kept + tail)
    assert_lost(kept.replace(b"\xff\xdb", b"stray\xff\xdb", 1) + END)  # an earlier warning


@pytest.mark.parametrize("kind", ["baseline", "restarts"])
def test_a_jpeg_with_a_gap_is_refused(kind):
    assert_lost(JPEGS[kind][:1500] + JPEGS[kind][2500:])


def test_a_progressive_jpeg_needs_every_scan():
    data = JPEGS["progressive"]
    scans = [found.start() for found in re.finditer(b"\xff\xda", data)]
    assert len(scans) == 10
    for start in scans:
        assert_lost(data[:start] + END)


def test_a_png_is_read_despite_its_metadata_or_a_missing_end():
    large = b"name\0\0" + zlib.compress(bytes(3 << 20))
    corrupt = chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)
    for extra in (chunk(b"iCCP", large), chunk(b"zTXt", large), corrupt, chunk(b"pHYs", b"")):
        data = png((40, 30), 8, 0, GREY, extra)
        assert distance(pixels(data, "L"), GREY) == distance(pixels(data[:-12], "L"), GREY) == 0


@pytest.mark.parametrize("value", [0, 0xA5, 255])
def test_a_png_with_too_few_rows_is_refused(value):
    rows = np.full((30, 40), value, np.uint8)
    assert distance(pixels(png((40, 30), 8, 0, rows), "L"), rows) == 0
    assert_lost(png((40, 30), 8, 0, rows[:-1]))


@pytest.mark.parametrize(
    ("depth", "colour", "row", "clear"),
    [
        (4, 0, b"\x32", b"\0\3"),
        (16, 0, b"\x10\x22\x22\x22", b"\x10\x22"),
        (16, 2, b"\x10\x22" * 3 + b"\x22\x22" * 3, b"\x10\x22" * 3),
    ],
)
def test_a_pngs_transparent_colour_is_white_at_any_depth(depth, colour, row, clear):
    data = png((2, 1), depth, colour, [row], chunk(b"tRNS", clear))
    assert pixels(data, "L").tolist() == [[255, 0x22]]


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP", "AVIF"])
def test_a_photo_whose_end_was_never_written_is_refused(format):
    data = encoded(NOISE, format)
    assert_lost(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_a_heic_without_its_last_tiles_is_refused():
    data = (PHOTOS / "turned_tiles.heic").read_bytes()
    for lost in (1, 300, 600):
        assert_lost(data[:-lost])
    assert_lost(data[:-600] + bytes(600))


def test_a_webp_may_end_in_zeros_where_its_picture_ends_in_one_colour():
    photo = Image.new("RGB", (300, 200), "white")
    photo.paste(Image.fromarray(NOISE))
    data = encoded(photo, "WEBP", lossless=True, method=0, quality=0)
    assert data.endswith(bytes(1000))
    assert distance(pixels(data), photo) == 0


def test_a_tiff_with_a_cut_jpeg_strip_is_refused():
    data = encoded(NOISE, "TIFF", compression="jpeg")
    assert distance(pixels(data), opened(data)) == 0
    assert_lost(data[:2000] + END + data[2002:])


def test_a_tiffs_depth_and_polarity_are_honoured():
    wide = GREY.astype("<u2") * 257
    twelve = np.packbits((wide.reshape(-1, 1) >> np.arange(15, 3, -1) & 1).astype(np.uint8))
    for data in (tiff(twelve.tobytes(), 12), tiff((~wide).tobytes(), 16, photometric=0)):
        assert distance(pixels(data, "L"), GREY) == 0


@pytest.mark.parametrize(("bits", "sample_format"), [(8, 2), (16, 2), (32, 1), (32, 3), (14, 1)])
def test_samples_with_no_known_black_and_white_are_refused(bits, sample_format):
    with pytest.raises(InputError, match="kind of samples is not supported"):
        pixels(tiff(bytes(GREY.size * bits // 8), bits, sample_format=sample_format))


@pytest.mark.parametrize("stored", ["LAB", "YCbCr"])
@pytest.mark.parametrize("wanted", ["RGB", "L"])
def test_a_tiffs_colour_space_is_converted(stored, wanted):
    photo = scene(40, 30).point(lambda value: 64 + value // 2)
    data = encoded(photo.convert(stored), "TIFF")
    assert distance(pixels(data, wanted), photo.convert(wanted)) <= 8  # Lab's steps are coarse
