"""Recordings as inputs, against a plain loop over PyAV."""

import gc
import struct
import sys
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest

import shoal
from shoal import InputError
from shoal.api import chunks
from shoal.jobs.media import sound_cutting, wav

from support.jobs import echo, ids, job, rows, save_digits, write
from support.media import add_sound, chirp, moving, resampled, save_sound, save_video, whole_sound
from support.needs import corpus

RATE, SIZE = 8000, 2000
MODEL = echo((1, SIZE), properties={"sample_rate": str(RATE)})


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(sound_cutting, "PIECE_SECONDS", 1)


def heard(path, **options):
    """The windows that the model got, their starts, and the errors."""
    job(MODEL, path, "out.npz", overwrite=True, **options)
    with np.load("out.npz") as found:
        return found.get("x_out"), found.get("start"), found["errors"].tolist()


def windows(samples, hop=SIZE):
    count = 1 + -(-max(len(samples) - SIZE, 0) // hop)
    padded = np.pad(samples, (0, SIZE + hop))
    return np.array([padded[at * hop :][:SIZE] for at in range(count) if at * hop < len(samples)])


@pytest.mark.parametrize(
    ("name", "rate", "channels", "options", "error"),
    [
        ("a.wav", 44100, 2, {}, 0),
        ("a.wav", 8000, 1, {"codec": "pcm_u8"}, 0),
        ("a.wav", 96000, 6, {"codec": "pcm_s24le"}, 1e-6),  # a mean of six rounds either way
        ("a.wav", 22051, 1, {"codec": "pcm_f64le"}, 1e-6),
        ("a.wav", 4000, 1, {"codec": "pcm_mulaw"}, 0),
        ("a.wav", 16000, 2, {"codec": "adpcm_ima_wav"}, 0),
        ("a.wav", 16000, 1, {"codec": "adpcm_ms"}, 0),
        ("a.wav", 48000, 1, {"muxing": {"rf64": "always"}}, 0),
        ("a.aiff", 32000, 2, {}, 0),
        ("a.flac", 48000, 2, {}, 0),
        ("a.mp3", 44100, 2, {}, 0),
        ("a.mp3", 16000, 1, {"muxing": {"write_xing": "0"}, "abr": "1", "b": "24000"}, 0),
        ("a.ogg", 44100, 2, {}, 0),
        ("a.opus", 48000, 2, {}, 0),
        ("a.opus", 16000, 1, {"application": "voip", "b": "12000", "frame_duration": "60"}, 0),
        ("a.m4a", 22050, 2, {"aac_pns": "0"}, 0),
        ("a.m4a", 44100, 1, {"codec": "alac"}, 0),
        ("a.aac", 44100, 1, {"codec": "aac", "aac_pns": "0"}, 0),
        ("a.webm", 48000, 1, {}, 0),
        ("a.mka", 44100, 2, {"codec": "vorbis"}, 0),
        ("a.mka", 44100, 2, {"codec": "pcm_s16le"}, 0),
    ],
)
def test_cuts_leave_no_trace(name, rate, channels, options, error):
    path = save_sound(name, chirp(4.1, rate, channels), rate, **options)
    found, starts, errors = heard(path)
    expected = windows(whole_sound(path, RATE))
    assert (errors, starts.tolist()) == ([], [at / 4 for at in range(17)])
    np.testing.assert_allclose(found[:-1], expected[:-1], rtol=0, atol=error)
    np.testing.assert_allclose(found[-1, :700], expected[-1, :700], rtol=0, atol=error)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".opus", ".m4a", ".webm"])
def test_an_encoders_delay_and_padding_are_no_sound(suffix):
    samples = chirp(2.1, 48000)
    job(MODEL, save_sound(f"a{suffix}", samples, 48000))
    assert [(row["start"], row["end"]) for row in rows()][-2:] == [(1.75, 2), (2, 2.1)]
    found = np.array([row["outputs"]["x_out"][0] for row in rows()])
    assert np.abs(found - windows(resampled(samples.mean(axis=0), 48000, RATE))).mean() < 0.01


@pytest.mark.parametrize("hop", [0.0625, 0.3, 1.7, 100])
@pytest.mark.parametrize("seconds", [0.1, 2, 5.03])
def test_windows_start_at_each_hop(hop, seconds):
    path = save_sound("a.mp3", chirp(seconds, 32000), 32000)
    found, starts, _ = heard(path, hop=hop)
    np.testing.assert_array_equal(found, windows(whole_sound(path, RATE), round(hop * RATE)))
    np.testing.assert_allclose(starts, hop * np.arange(len(found)))


def with_length(data, length):
    at = data.index(b"data") + 4
    return data[:at] + struct.pack("<I", length) + data[at + 4 :]


GUANO = b"guan" + struct.pack("<I", 4001) + b"x" * 4001


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: with_length(data, 0),
        lambda data: with_length(data, 4096),
        lambda data: with_length(data, 0x7FFFF000),
        lambda data: with_length(data, 0xFFFFFFFF),
        lambda data: data[:4] + bytes(4) + data[8:],
        lambda data: data + GUANO,
        lambda data: data + b"TAG" + b"x" * 125,
    ],
)
def test_a_wav_header_may_be_wrong_about_the_length(saved):
    path = save_sound("a.wav", chirp(2.1, 16000), 16000)
    found, _, errors = heard(write("b.wav", saved(path.read_bytes())))
    assert not errors
    np.testing.assert_array_equal(found, heard(path)[0])


def test_a_wav_over_4_gb_is_read_to_its_end():
    data = save_sound("a.wav", chirp(1, 16000), 16000).read_bytes()
    with Path("a.wav").open("r+b") as file:
        file.seek(len(data) + 2**32)  # the file is sparse
        file.write(GUANO)
        file.flush()
        found = wav.read_wav(file)
    assert (found.end, found.is_broken) == (len(data) + 2**32, False)


def test_tags_and_junk_around_an_mp3_are_no_sound():
    samples = chirp(3, 44100)
    with av.open("cover.mp3", "w") as file:
        cover = file.add_stream("mjpeg", width=48, height=32, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        write_sound = add_sound(file, samples, 44100, "libmp3lame")
        file.mux(cover.encode(av.VideoFrame.from_ndarray(moving(1)[0])) + cover.encode(None))
        write_sound()
    plain = save_sound("a.mp3", samples, 44100)
    np.testing.assert_array_equal(heard("cover.mp3")[0], heard(plain)[0])
    bare = save_sound("b.mp3", samples, 44100, muxing={"write_xing": "0", "id3v2_version": "0"})
    found, _, errors = heard(write("c.mp3", bare.read_bytes() + b"APETAGEX" + bytes(3000)))
    assert not errors
    np.testing.assert_array_equal(found, heard(bare)[0])
    found, _, errors = heard(write("d.mp3", bare.read_bytes()[1001:-100]))
    assert (len(found), errors) == (12, [])


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm"])
def test_a_file_that_breaks_off_keeps_its_good_rows(suffix):
    path = save_sound(f"a{suffix}", chirp(6, 48000), 48000, muxing={"movflags": "faststart"})
    data = path.read_bytes()
    found, _, (error,) = heard(write(f"b{suffix}", data[: len(data) * 6 // 10]))
    assert error.startswith("the file breaks off at ")
    assert 7 <= len(found) <= 15
    np.testing.assert_allclose(found, heard(path)[0][: len(found)], atol=1e-3)


@pytest.mark.parametrize("suffix", [".flac", ".m4a", ".opus"])
def test_damage_costs_one_row_and_shifts_no_other(suffix):
    path = save_sound(f"a{suffix}", chirp(8, 48000), 48000, muxing={"page_duration": "100000"})
    data = bytearray(path.read_bytes())
    at = len(data) * 43 // 100
    data[at : at + 600] = b"\xff" * 600
    job(MODEL, path, "whole.jsonl")
    summary = job(MODEL, write(f"b{suffix}", data))
    (lost,) = (row for row in rows() if "error" in row)
    assert (summary.failed, lost["error"]) == (1, "the sound is damaged here")
    assert 2.5 < lost["start"] < lost["end"] < 4.5
    kept = [row for row in rows("whole.jsonl") if not lost["start"] <= row["start"] < lost["end"]]
    assert [row["start"] for row in rows() if row != lost] == [row["start"] for row in kept]
    assert rows()[-1]["outputs"] == kept[-1]["outputs"]


def test_vorbis_with_blocks_of_two_sizes():
    """The file is a gated tone, from the reference encoder. PyAV's own uses one size."""
    path = Path(__file__).parent / "sounds" / "libvorbis.ogg"
    found, _, errors = heard(path)
    assert errors == []
    np.testing.assert_array_equal(found[:-1], windows(whole_sound(path, RATE))[:-1])


def test_a_file_that_is_no_recording_costs_one_row():
    save_sound("in/a.wav", chirp(0.5, RATE), RATE)
    write("in/b.wav", "")
    write("in/c.mp3", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n")
    write("in/d.m4a", save_sound("d.m4a", chirp(1, RATE), RATE).read_bytes()[:3000])
    save_video("in/e.mp4", moving(3)).rename("in/e.m4a")
    write("in/f.wav", Path("in/a.wav").read_bytes()[:78])
    summary = job(MODEL, "in")
    assert [row.get("error") for row in rows()] == [
        None,
        None,
        "the file is empty",
        *["not a sound or video file, or its header or index is lost"] * 2,
        "the file has no sound track",
        "the file has no sound that can be decoded",
    ]
    assert (summary.total, summary.rows, summary.failed) == (6, 7, 5)


def test_the_sound_of_a_video_is_read():
    def add(file, stream):
        return add_sound(file, chirp(2, 44100), 44100, "flac")

    path = save_video("in/a.mkv", moving(50), adjust=add)
    np.testing.assert_array_equal(heard("in")[0], windows(whole_sound(path, RATE)))


def test_a_recording_is_found_among_other_files_and_in_a_table():
    save_sound("in/a.wav", chirp(0.5, RATE), RATE)
    save_digits("in/1.png", "in/2.png")
    assert job(MODEL, "in").skipped == {".png": 2}
    write("t.csv", "name,file\nx,in/a.wav\n")
    job(MODEL, "t.csv", "table.jsonl", column="file", id_column="name")
    assert rows("table.jsonl") == [row | {"id": "x"} for row in rows()]
    assert ids() == ["a.wav"] * 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (echo((1, SIZE)), {}, "give --sample-rate"),
        (echo((1, None)), {"sample_rate": RATE}, "any length: give --window"),
        (MODEL, {"window": 1}, "the model takes 0.25 s"),
        (MODEL, {"hop": 1e-9}, "less than one sample"),
        (MODEL, {"hop": float("nan")}, "positive number of seconds"),
        (MODEL, {"every": 1}, "--every does not apply"),
        (MODEL, {"mean": 1}, "the model takes sound"),
        (echo((1, 49, 10)), {"sample_rate": RATE}, "not a waveform"),
        (echo((1, SIZE), inputs=("x", "y")), {"sample_rate": RATE, "truth": "a.wav"}, "--truth"),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        job(model, save_sound("a.wav", chirp(1, RATE), RATE), **options)
    assert not Path("out.jsonl").exists()


def test_the_extra_is_named(monkeypatch):
    path = save_sound("a.wav", chirp(1, RATE), RATE)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"pip install 'shoal\[media\]'"):
        job(MODEL, path)


def test_a_model_of_integers_and_any_length():
    path = save_sound("a.wav", chirp(1, RATE, 1), RATE)
    job(echo((None, None), np.int16), path, "out.npz", sample_rate=RATE, window=0.5)
    stored = np.frombuffer(path.read_bytes()[-2 * RATE :], "<i2")
    np.testing.assert_array_equal(np.load("out.npz")["x_out"], stored.reshape(2, -1))


def test_a_hook_can_take_each_window():
    path = save_sound("a.flac", chirp(3, 44100), 44100)
    job(echo((1,)), path, preprocess=lambda x: x.max(keepdims=True), sample_rate=RATE, window=0.25)
    peaks = [row["outputs"]["x_out"][0] for row in rows()]
    assert peaks == windows(whole_sound(path, RATE)).max(axis=1).tolist()


def test_many_labels_at_once():
    samples = np.float32([[0.5, -0.5, 0.25, 0.75, -0.5, -0.5, -0.5, -0.5]])
    path = save_sound("a.wav", samples, RATE)
    options = {"sample_rate": RATE, "sigmoid": True, "min_score": 0.6}
    job(echo((1, 4)), path, **options)
    assert [[top["index"] for top in row["top"]] for row in rows()] == [[3, 0], []]
    assert rows()[0]["top"][1]["score"] == pytest.approx(1 / (1 + np.exp(-0.5)))
    job(echo((1, 4)), path, "all.csv", **options)
    lines = [line.split(",") for line in Path("all.csv").read_text().splitlines()]
    assert [line[:4] for line in lines] == [
        ["id", "start", "end", "index"],
        ["a.wav", "0.0", "0.0005", "3"],
        ["a.wav", "0.0", "0.0005", "0"],
        ["a.wav", "0.0005", "0.001", ""],
    ]
    job(echo((1, 4)), path, "top.csv", top_k=1, **options)
    assert Path("top.csv").read_text().splitlines()[2] == "a.wav,0.0005,0.001,,,,"


def test_embeddings_are_listed_with_their_windows():
    job(MODEL, save_sound("a.wav", chirp(0.5, RATE), RATE), "out.npy")
    assert np.load("out.npy").shape == (2, SIZE)
    assert rows("out.npy.ids.jsonl")[1] == {"id": "a.wav", "start": 0.25, "end": 0.5}


def test_memory_does_not_grow_with_a_recordings_length(monkeypatch):
    def peak(hours):
        header = with_length(save_sound("a.wav", chirp(0.1, RATE, 1), RATE).read_bytes(), 0)
        with write("long.wav", header).open("r+b") as file:
            file.truncate(round(hours * 3600 * RATE * 2))
        tracemalloc.start()
        summary = job(model, "long.wav", top_k=1, overwrite=True)
        assert summary.rows == hours * 720
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    monkeypatch.setattr(sound_cutting, "PIECE_SECONDS", 30)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 20)  # so that both fill the read-ahead
    model = echo((1, 5 * RATE), properties={"sample_rate": str(RATE)})
    assert peak(2)[0] < peak(1 / 6)[0] + 30e6  # the longer one holds 230 MB of samples


def test_resamplers_do_not_wait_for_a_collection():
    def count():
        return sum(type(value) is av.filter.Graph for value in gc.get_objects())

    path = save_sound("a.wav", chirp(8, 2 * RATE), 2 * RATE)
    gc.disable()
    try:
        before = count()
        assert job(MODEL, path, top_k=1).rows == 32
        assert count() == before
    finally:
        gc.enable()


def test_yamnet_hears_the_same_speech_in_any_format():
    speech = whole_sound(corpus("recent", "sentences_16k.wav"), 16000)
    forms = {"a.wav": 16000, "b.flac": 44100, "c.mp3": 22050, "d.opus": 48000, "e.m4a": 32000}
    for name, rate in forms.items():
        samples = resampled(speech, 16000, rate)
        save_sound(f"in/{name}", np.stack([samples] * (1 + (rate > 30000))), rate)
    shoal.run_job(
        corpus("models", "tfs_yamnet.tflite"), "in", "out.jsonl", top_k=1, in_process=True
    )
    heard = {name: [r["top"][0]["label"] for r in rows() if r["id"] == name] for name in forms}
    assert all(labels == heard["a.wav"] for labels in heard.values()), heard
    assert heard["a.wav"].count("Speech") >= 9
