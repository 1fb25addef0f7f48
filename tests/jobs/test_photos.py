"""Decoding and fitting, against Pillow's own high-level calls."""

import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from shoal import InputError
from shoal.jobs import Fit

from support.jobs import encoded
from support.photos import distance, opened, scene

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

BILINEAR = Image.Resampling.BILINEAR


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF"])
def test_each_format_is_read(format):
    data = encoded(scene(40, 30), format)
    assert distance(Fit()(data)[0], opened(data).convert("RGB")) == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_rotation_is_undone(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = scene(40, 24)
    data = encoded(stored, format, exif=exif, lossless=True, subsampling="4:4:4")
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    pixels, frame = Fit()(data)
    assert frame.size == upright.size
    assert distance(pixels, upright) <= (12 if format in ("JPEG", "AVIF") else 0)


def test_damaged_exif_leaves_the_photo_as_stored():
    data = encoded(scene(40, 24), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense")
    assert distance(Fit()(data)[0], opened(data)) == 0


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("1", "PNG"),
        ("L", "JPEG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("P", "BMP"),
        ("RGBA", "PNG"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
    ],
)
@pytest.mark.parametrize("wanted", ["RGB", "L"])
def test_every_colour_mode_becomes_the_models(mode, format, wanted):
    data = encoded(scene(40, 30).convert(mode), format)
    expected = opened(data).convert(wanted).resize((20, 20), BILINEAR)
    assert distance(Fit((20, 20), wanted)(data)[0], expected) == 0


@pytest.mark.parametrize(("format", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">")])
def test_sixteen_bit_photos_keep_their_tones(format, order):
    grey = np.asarray(scene(40, 30).convert("L"))
    data = encoded((grey.astype(np.uint16) * 257).astype(f"{order}u2"), format)
    assert distance(Fit()(data)[0], np.dstack([grey] * 3)) == 0


def test_what_is_transparent_is_white():
    pixels = np.array([[[10, 20, 30, 0], [10, 20, 30, 255]]], np.uint8)
    assert Fit()(encoded(pixels))[0].tolist() == [[[255, 255, 255], [10, 20, 30]]]


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_a_jpeg_at_the_models_scale_is_cut_without_pillow(subsampling, progressive, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (64, 85, 3), np.uint8)
    data = encoded(noise, "JPEG", subsampling=subsampling, progressive=progressive)
    expected = opened(data).crop((14, 4, 70, 60))
    monkeypatch.delattr("shoal.jobs.preprocess.resize.decode")
    pixels, frame = Fit((56, 56), resize="crop", crop_fraction=0.875)(data)
    assert distance(pixels, expected) == 0
    assert frame == ((85, 64), (14, 4, 70, 60))


def test_a_crop_takes_the_centre():
    photo = scene(120, 80)
    pixels, _ = Fit((20, 20), resize="crop", crop_fraction=0.5)(encoded(photo))
    assert distance(pixels, photo.resize((20, 20), BILINEAR, (40, 20, 80, 60))) == 0


def test_a_letterbox_pads_and_its_frame_leads_back_to_the_photo():
    photo = scene(80, 40)
    pixels, frame = Fit((20, 20), resize="letterbox")(encoded(photo))
    assert distance(pixels[5:15], photo.resize((20, 10), BILINEAR)) == 0
    assert not pixels[:5].any() and not pixels[15:].any()
    boxes = frame.to_pixels([[0.25, 0.25, 0.5, 0.5], [-1, 0, 2, 1]])
    assert boxes.tolist() == [[20, 0, 40, 20], [0, 0, 80, 40]]


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 1)])
@pytest.mark.parametrize("resize", ["crop", "stretch", "letterbox"])
def test_a_sliver_still_fits(size, resize):
    pixels, _ = Fit((16, 12), "RGB", resize, 0.875)(
        encoded(Image.new("RGB", size, "white"), "JPEG")
    )
    assert pixels.shape == (12, 16, 3) and pixels.max() == 255


def test_a_large_jpeg_is_decoded_at_reduced_size(monkeypatch):
    photo = scene(1600, 1200)
    monkeypatch.setenv("SHOAL_MAX_PIXELS", str(200 * 150))
    pixels, frame = Fit((64, 64), resize="crop")(encoded(photo, "JPEG"))
    assert frame.size == (1600, 1200)
    assert distance(pixels, photo.resize((64, 64), BILINEAR, (200, 0, 1400, 1200))) <= 4
    with pytest.raises(InputError, match="over the limit"):
        Fit((64, 64))(encoded(photo, "JPEG", progressive=True))


def test_pillows_own_limit_does_not_stop_a_jpeg_that_is_reduced(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    data = encoded(scene(160, 160), "JPEG")
    assert Fit((16, 16), max_pixels=400)(data)[0].shape == (16, 16, 3)


def test_a_raised_limit_travels_with_the_job_and_outranks_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setenv("SHOAL_MAX_PIXELS", "64")
    sent = pickle.dumps(Fit())
    monkeypatch.setenv("SHOAL_MAX_PIXELS", "63")  # a board's own
    assert pickle.loads(sent)(encoded(scene(8, 8)))[0].shape == (8, 8, 3)
    with pytest.raises(InputError, match="raise SHOAL_MAX_PIXELS"):
        Fit()(encoded(scene(8, 8)))


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_decompression_bomb_is_refused_from_its_header(side):
    png = bytearray(encoded(scene(8, 8)))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = bytearray(encoded(scene(8, 8), "JPEG"))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = struct.pack(">HH", side, side)
    for data in (png, jpeg):
        with pytest.raises(InputError, match="over the limit of 80,000,000 pixels"):
            Fit()(bytes(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF"])
def test_a_photo_cut_anywhere_is_an_input_error(format):
    data = encoded(scene(40, 30), format)
    for length in range(0, len(data) - 30, 17):
        with pytest.raises(InputError):
            Fit()(data[:length])
