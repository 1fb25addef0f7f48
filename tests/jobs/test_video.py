"""Videos as inputs, against a plain loop over PyAV."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from shoal import InputError
from shoal.jobs import input_choice

from support.finders import finder
from support.jobs import echo, encoded, ids, job, rows, write
from support.media import add_sound, chirp, moving, save_sound, save_video, whole_video

MODEL = echo((1, None, None, 3), np.uint8)
FRAMES = moving(130, 96, 64)
OPEN = {"x264-params": "keyint=30:open-gop=1:scenecut=0:b-adapt=0"}


def seen(path, **options):
    """The frames that the model got, their numbers and times, and the errors."""
    job(MODEL, path, "out.npz", overwrite=True, **options)
    with np.load("out.npz") as found:
        columns = (found[name].tolist() for name in ("frame", "time", "errors"))
        return found["x_out"], *columns


def with_sound(file, stream):
    return add_sound(file, chirp(6, 22050), 22050, "aac")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"g": "12"}),
        ("a.mp4", {"x264-params": "keyint=infinite:scenecut=0:b-adapt=0", "adjust": with_sound}),
        ("a.mp4", {"muxing": {"use_editlist": "0"}, **OPEN}),
        ("a.mp4", {"muxing": {"movflags": "frag_keyframe+empty_moov"}, "g": "20"}),
        ("a.mov", {"codec": "libx265", "x265-params": "keyint=40:log-level=none"}),
        ("a.mov", {"pixel_format": "yuv420p10le", "colorspace": "bt709", "color_range": "pc"}),
        ("a.mp4", {"x264-params": "keyint=20:intra-refresh=1"}),
        ("a.mkv", OPEN),
        ("a.webm", {"codec": "libvpx-vp9", "g": "60", "cpu-used": "8"}),
        ("a.webm", {"codec": "vp8", "g": "60", "auto-alt-ref": "1", "lag-in-frames": "16"}),
        ("a.avi", {"codec": "mjpeg"}),
        ("a.avi", {"codec": "mpeg4", "bf": "2", "g": "15"}),
        ("a.avi", {"x264-params": "keyint=100:scenecut=0:b-adapt=0"}),
    ],
)
@pytest.mark.parametrize("every", [None, 0.36])
def test_cuts_leave_no_trace(name, options, every):
    path = save_video(name, FRAMES, **options)
    found, numbers, times, errors = seen(path, every=every)
    step = 9 if every else 1
    assert (numbers, errors) == (list(range(0, 130, step)), [])
    np.testing.assert_allclose(times, np.array(numbers) / 25)
    np.testing.assert_array_equal(found, [pixels for _, pixels in whole_video(path)][::step])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate(name):
    times = np.cumsum([0, *np.random.default_rng(0).choice([10, 33, 700], 59)]).tolist()
    path = save_video(name, FRAMES[:60], times=times, g="25")
    assert seen(path)[2] == [time / 1000 for time in times]
    due = {int(np.searchsorted(times, second)) for second in range(0, times[-1] + 1, 500)}
    assert seen(path, every=0.5)[1] == sorted(due)


def test_an_edit_list_hides_the_frames_before_a_trim():
    with av.open(save_video("a.mp4", FRAMES, g="50")) as whole, av.open("b.mp4", "w") as trimmed:
        stream = trimmed.add_stream_from_template(whole.streams.video[0])
        for packet in (packet for packet in whole.demux() if packet.size):
            shift = 7 * packet.duration
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            trimmed.mux(packet)
    found, numbers, times, _ = seen("b.mp4")
    assert (numbers, times[:2]) == (list(range(123)), [0, 0.04])
    np.testing.assert_array_equal(found, seen("a.mp4")[0][7:])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotated_video_is_upright(degrees, mirrored):
    """The rotation is counter-clockwise, and comes before the mirror."""

    def rotate(file, stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = save_video("a.mov", FRAMES[:3], adjust=rotate)
    upright = np.rot90([pixels for _, pixels in whole_video(path)], degrees // 90, (1, 2))
    np.testing.assert_array_equal(seen(path)[0], upright[:, :, ::-1] if mirrored else upright)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("percent", [55, 70, 80])
def test_a_file_that_breaks_off_keeps_its_good_rows(name, percent):
    path = save_video(name, FRAMES, muxing={"movflags": "faststart"}, g="40", qp="5")
    data = path.read_bytes()
    found, numbers, _, (error,) = seen(write(f"b{path.suffix}", data[: len(data) * percent // 100]))
    assert error.startswith("the file breaks off after ")
    assert numbers == list(range(len(found)))
    assert len(found) > percent * 0.8
    np.testing.assert_array_equal(found, seen(path)[0][: len(found)])


@pytest.mark.parametrize("filler", [b"\xff", b"\x55"], ids=["framing", "content"])
def test_damage_costs_one_row_up_to_the_next_key_frame(filler):
    path = save_video("a.mp4", FRAMES, **{"x264-params": "keyint=100:scenecut=0:bframes=0:qp=5"})
    with av.open(path) as file:
        packet = list(file.demux())[20]
    data, at = bytearray(path.read_bytes()), packet.pos + (0 if filler == b"\xff" else 12)
    data[at : packet.pos + packet.size] = filler * (packet.pos + packet.size - at)
    found, numbers, _, errors = seen(write("b.mp4", data))
    assert errors == ["the video is damaged from here to the next key frame"]
    assert numbers == [*range(20), *range(100, 130)]
    np.testing.assert_array_equal(found, seen(path)[0][numbers])


def test_a_file_that_is_no_video_costs_one_row():
    write("in/a.mp4", save_video("a.mp4", FRAMES).read_bytes()[:2000])
    write("in/b.mp4", save_sound("b.m4a", chirp(1, 8000), 8000).read_bytes())
    job(MODEL, "in")
    assert rows() == [
        {"id": "a.mp4", "error": "not a video, or its header or index is lost"},
        {"id": "b.mp4", "error": "the file has no video track"},
    ]


@pytest.fixture
def mixed():
    """A video, and each of its frames as a photo."""
    path = save_video("in/v.mp4", moving(3, 128, 96))
    for number, (_, pixels) in enumerate(whole_video(path)):
        write(f"in/{number}.png", encoded(pixels))


@pytest.mark.parametrize("task", ["detect", "obb", "pose", "segment"])
def test_a_frame_gives_what_the_same_photo_gives(mixed, task):
    job(finder(task), "in", draw="seen", crops="cut")
    for number, (photo, frame) in enumerate(zip(rows()[:3], rows()[3:], strict=True)):
        assert list(frame.items())[:3] == [
            ("id", "v.mp4"),
            ("frame", number),
            ("time", number / 25),
        ]
        assert frame["drawing"] == f"seen/v.mp4/00000{number}.jpg"
        assert frame["boxes"][0]["crop"] == f"cut/0_cat/v.mp4/00000{number}.1.jpg"
        assert Path(frame["drawing"]).read_bytes() == Path(photo["drawing"]).read_bytes()
        for own, other in zip(frame["boxes"], photo["boxes"], strict=True):
            assert Path(own.pop("crop")).read_bytes() == Path(other.pop("crop")).read_bytes()
            assert own == other


@pytest.mark.parametrize("shape", [(1, 20, 20, 1), (1, 3, 20, 20)])
def test_frames_are_resized_as_photos_are(mixed, shape):
    job(echo(shape), "in", mean=100, std=50, resize="crop", task="raw")
    assert [row["outputs"] for row in rows()[:3]] == [row["outputs"] for row in rows()[3:]]


def test_masks_of_frames(mixed):
    job(echo((1, 8, 8, 3)), "in", mean=0, std=1, task="segment")
    assert rows()[5]["mask"] == "out.jsonl.masks/v.mp4/000002.png"
    assert Image.open(rows()[5]["mask"]).tobytes() == Image.open(rows()[2]["mask"]).tobytes()


def test_frames_in_the_formats_of_other_tools(mixed):
    job(finder(), "in", "md.json", format="megadetector", every=0.08)
    *photos, video = json.loads(Path("md.json").read_text())["images"]
    assert (video["frame_rate"], video["frames_processed"], len(photos)) == (25, [0, 2], 3)
    assert [found["frame_number"] for found in video["detections"]] == [0, 0, 2, 2]
    job(finder(), "in", "coco.json", format="coco")
    assert json.loads(Path("coco.json").read_text())["images"][4] == {
        "id": 5, "file_name": "v.mp4", "frame": 1, "time": 0.04, "width": 128, "height": 96,
    }  # fmt: skip
    job(finder(), "in", "yolo", format="yolo")
    assert Path("yolo/labels/v.mp4/000001.txt").read_text() == Path("yolo/labels/1.txt").read_text()
    job(finder(), "in", "out.csv", max_boxes=1)
    lines = [line.split(",")[:4] for line in Path("out.csv").read_text().splitlines()]
    assert lines[::3] == [["id", "frame", "time", "index"], ["2.png", "", "", "0"], lines[6]]
    assert lines[6] == ["v.mp4", "2", "0.08", "0"]


def test_a_hook_gets_frames_only_with_every(mixed):
    options = {"preprocess": lambda item: np.float32([len(item)]), "overwrite": True}
    job(echo((1,)), "in/v.mp4", every=0.04, **options)
    assert [row["outputs"]["x_out"] for row in rows()] == [[96]] * 3
    job(echo((1,)), "in/v.mp4", **options)
    assert rows() == [{"id": "v.mp4", "outputs": {"x_out": [Path("in/v.mp4").stat().st_size]}}]


def test_a_job_gains_a_video_unless_its_columns_are_fixed(mixed):
    Path("in/v.mp4").rename("v.mp4")
    for results in "out.jsonl", "out.csv", "old.jsonl":
        job(finder(), "in", results)
    with closing(sqlite3.connect("old.jsonl.resume")) as record, record:
        record.execute("DELETE FROM settings WHERE name = 'reading videos'")
    Path("v.mp4").rename("in/v.mp4")
    assert job(finder(), "in").rows == 6
    for results in "out.csv", "old.jsonl":
        summary = job(finder(), "in", results)
        assert (summary.rows, summary.skipped) == (3, {".mp4": 1})
        assert any("--overwrite reads them" in line for line in summary.notices)
    with pytest.raises(InputError, match="--every was not set, now 1"):
        job(finder(), "in", every=1)


def test_without_the_extra_photos_are_still_read(mixed, monkeypatch):
    monkeypatch.setattr(input_choice, "find_spec", lambda name: None)
    assert any("shoal[media]" in line for line in job(finder(), "in").notices)
    assert ids() == ["0.png", "1.png", "2.png"]
